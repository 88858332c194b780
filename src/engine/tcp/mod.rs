//! The built-in transport: the verbs, carried out by the two engines over kernel TCP.
//!
//! Both ends know the plan, so nothing is framed. Each QP is one connection per direction: requests flow one way and
//! answers the other. A ping-pong uses a single connection, and its replies stand in for the acknowledgements.

mod flow;
mod requester;
mod responder;

use std::{io, net::TcpStream, os::fd::OwnedFd, sync::Arc, time::Duration};

use rustix::event::{PollFlags, epoll};

use self::{flow::Payloads, requester::Requester, responder::Responder};
use super::{
    layout::Layout,
    memory::Memory,
    plan::{Direction, Plan, Side},
    transport::{Arrival, POLL_BATCH, Ticket, Transport},
};
use crate::failure::{Cause, Failure, Result};

pub fn sockets_per_lane(plan: &Plan) -> usize {
    if plan.direction == Direction::Both { 2 } else { 1 }
}

pub struct Tcp {
    memory: Arc<Memory>,
    requesters: Vec<Requester>,
    responders: Vec<Responder>,
    epoll: OwnedFd,
    /// What epoll watches on each socket, requesters first.
    watched: Vec<PollFlags>,
    /// Something moved since the last sleep, so more may be possible without an event.
    busy: bool,
    /// The lanes that go first, in turn, when a poll cannot serve all.
    first: (usize, usize),
}

#[cold]
fn broken(error: io::Error) -> Failure {
    let what =
        if error.kind() == io::ErrorKind::UnexpectedEof { "the peer closed it".to_owned() } else { error.to_string() };
    Failure::new(Cause::PeerLost, format!("a data connection ended: {what}"), "See whether the peer is still running.")
}

impl Tcp {
    /// `sockets` holds each lane's connections in turn; of two, the first carries the client's requests.
    pub fn new(plan: &Plan, side: Side, layout: Layout, memory: Arc<Memory>, sockets: Vec<TcpStream>) -> Result<Self> {
        let open = || {
            let (walk, size) = (layout.walk(plan.size), plan.size as usize);
            let (mut requesters, mut responders) = (Vec::new(), Vec::new());
            for (lane, sockets) in sockets.chunks(sockets_per_lane(plan)).enumerate() {
                let socket_of = |side: Side| -> io::Result<TcpStream> {
                    let socket = &sockets[if side == Side::Client { 0 } else { sockets.len() - 1 }];
                    socket.set_nodelay(true)?;
                    socket.set_nonblocking(true)?;
                    socket.try_clone()
                };
                if plan.posts(side) {
                    let source = Payloads::new(layout.source(lane).start, walk, size);
                    requesters.push(Requester::new(socket_of(side)?, source, plan));
                }
                if plan.posts(side.other()) {
                    let target = Payloads::new(layout.target(lane).start, walk, size);
                    responders.push(Responder::new(socket_of(side.other())?, lane, target, plan));
                }
            }
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let watched = vec![PollFlags::empty(); requesters.len() + responders.len()];
            Ok(Self { memory, requesters, responders, epoll, watched, busy: false, first: (0, 0) })
        };
        open().map_err(|error: io::Error| {
            Failure::setup(format!("cannot prepare the TCP connections: {error}"), "Lower -q, or raise `ulimit -n`.")
        })
    }

    fn wait(&mut self, nanos: u64) -> io::Result<()> {
        let requesters = self.requesters.iter().map(|lane| (&lane.socket, lane.interest()));
        let responders = self.responders.iter().map(|lane| (&lane.socket, lane.interest()));
        for ((socket, wanted), watched) in requesters.chain(responders).zip(&mut self.watched) {
            let (data, flags) =
                (epoll::EventData::new_u64(0), epoll::EventFlags::from_bits_retain(wanted.bits().into()));
            match std::mem::replace(watched, wanted) {
                before if before == wanted => {}
                before if before.is_empty() => epoll::add(&self.epoll, socket, data, flags)?,
                _ if wanted.is_empty() => epoll::delete(&self.epoll, socket)?,
                _ => epoll::modify(&self.epoll, socket, data, flags)?,
            }
        }
        super::wait_readable(&self.epoll, Duration::from_nanos(nanos)).map(drop)
    }
}

/// Visits every lane once, starting one further along each time.
fn in_turn<'a, L>(lanes: &'a mut [L], first: &mut usize) -> impl Iterator<Item = &'a mut L> {
    *first = if *first + 1 < lanes.len() { *first + 1 } else { 0 };
    let (before, after) = lanes.split_at_mut(*first);
    after.iter_mut().chain(before)
}

impl Transport for Tcp {
    fn begin(&mut self, _size: u32) {}

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn post(&mut self, lane: usize, messages: u32, ticket: Option<Ticket>) -> Result<()> {
        self.requesters[lane].post(messages, ticket);
        Ok(())
    }

    fn flush(&mut self, lane: usize) -> Result<()> {
        self.requesters[lane].send(&self.memory).map(drop).map_err(broken)
    }

    fn poll_completions(&mut self, completions: &mut Vec<Ticket>) -> Result<()> {
        for lane in in_turn(&mut self.requesters, &mut self.first.0) {
            self.busy |= lane.poll(&self.memory, completions).map_err(broken)?;
        }
        Ok(())
    }

    fn poll_arrivals(&mut self, arrivals: &mut Vec<Arrival>) -> Result<()> {
        for lane in in_turn(&mut self.responders, &mut self.first.1) {
            self.busy |= lane.poll(&self.memory, arrivals).map_err(broken)? || arrivals.len() == POLL_BATCH;
        }
        Ok(())
    }

    fn replenish(&mut self) -> Result<()> {
        Ok(())
    }

    fn sleep(&mut self, nanos: u64) -> Result<()> {
        if std::mem::take(&mut self.busy) { Ok(()) } else { self.wait(nanos).map_err(broken) }
    }
}
