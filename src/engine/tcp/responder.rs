//! The end of a connection that does what an adapter would: places payloads, serves reads and atomics, acknowledges.

use std::{io, net::TcpStream};

use rustix::event::PollFlags;

use super::flow::{self, Payloads};
use crate::engine::{
    memory::Memory,
    plan::{AtomicKind, Plan, Verb},
    transport::{Arrival, POLL_BATCH},
};

pub struct Responder {
    pub socket: TcpStream,
    lane: usize,
    target: Payloads,
    verb: Verb,
    adds: bool,
    acknowledges: bool,
    reports_arrivals: bool,
    depth: usize,
    /// Requests taken and not yet answered.
    owed: usize,
    /// The former values of the words that atomics have changed.
    fetched: Vec<u8>,
}

impl Responder {
    pub fn new(socket: TcpStream, lane: usize, target: Payloads, plan: &Plan) -> Self {
        let (verb, depth) = (plan.test.verb(), plan.tx_depth as usize);
        Self {
            socket,
            lane,
            target,
            verb,
            adds: plan.atomic == AtomicKind::FetchAndAdd,
            acknowledges: !plan.test.is_ping_pong(),
            reports_arrivals: plan.has_arrivals(),
            depth,
            owed: 0,
            fetched: Vec::with_capacity(if verb == Verb::Atomic { depth * 8 } else { 0 }),
        }
    }

    /// A peer that exceeds its depth is not read from, so nothing here can grow.
    fn room(&self) -> usize {
        self.depth - self.owed - self.fetched.len().div_ceil(8)
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self, memory: &Memory, arrivals: &mut Vec<Arrival>) -> io::Result<bool> {
        match self.verb {
            Verb::Write | Verb::Send => self.take_payloads(memory, arrivals),
            Verb::Read => {
                self.owed += self.take_requests()?;
                Ok(self.owed > 0 && self.target.send(memory, &self.socket, &mut self.owed, 16)?)
            }
            Verb::Atomic => {
                for _ in 0..self.take_requests()? {
                    let word = self.target.step();
                    let before = memory.read_u64(word);
                    memory.write(word, &before.wrapping_add(self.adds.into()).to_ne_bytes());
                    self.fetched.extend(before.to_ne_bytes());
                }
                let sent = if self.fetched.is_empty() { 0 } else { flow::send_bytes(&self.socket, &self.fetched)? };
                self.fetched.drain(..sent);
                Ok(sent > 0)
            }
        }
    }

    fn take_requests(&self) -> io::Result<usize> {
        if self.room() == 0 { Ok(0) } else { flow::receive_tokens(&self.socket, self.room()) }
    }

    fn take_payloads(&mut self, memory: &Memory, arrivals: &mut Vec<Arrival>) -> io::Result<bool> {
        let most = if self.reports_arrivals { self.room().min(POLL_BATCH - arrivals.len()) } else { self.room() };
        let len = self.target.size as u32;
        let moved = most > 0
            && self.target.receive(memory, &self.socket, most, |offset| {
                self.owed += usize::from(self.acknowledges);
                if self.reports_arrivals {
                    arrivals.push(Arrival { lane: self.lane, offset, len });
                }
            })?;
        // Acknowledge in batches while data keeps coming: each one costs a system call at both ends.
        if self.owed > 0 && (!moved || self.owed * 4 >= self.depth) {
            flow::send_tokens(&self.socket, &mut self.owed, usize::MAX)?;
        }
        Ok(moved)
    }

    pub fn interest(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.room() > 0);
        flags.set(PollFlags::OUT, self.room() < self.depth);
        flags
    }
}
