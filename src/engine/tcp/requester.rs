//! The end of a connection that makes requests and waits for their answers.

use std::{collections::VecDeque, io, net::TcpStream};

use rustix::event::PollFlags;

use super::flow::{self, Payloads};
use crate::engine::{
    memory::Memory,
    plan::Plan,
    transport::{POLL_BATCH, Ticket},
};

/// System calls in one turn, so that one lane cannot starve the others.
const CALLS_PER_TURN: usize = 16;
/// Messages of this size measure the path and not the call, so those that wait share calls of about this many bytes.
const BULK: u32 = 16 << 10;
const BULK_CALL: u32 = 512 << 10;

pub struct Requester {
    pub socket: TcpStream,
    source: Payloads,
    fetches: bool,
    /// The reply of a ping-pong is proof enough that a message arrived.
    acknowledged: bool,
    list: usize,
    unsent: usize,
    posted: u64,
    answered: u64,
    /// Each ticket, behind the number of answers that completes it.
    tickets: VecDeque<(u64, Ticket)>,
}

impl Requester {
    pub fn new(socket: TcpStream, source: Payloads, plan: &Plan) -> Self {
        Self {
            socket,
            source,
            fetches: plan.test.fetches(),
            acknowledged: !plan.test.is_ping_pong(),
            list: plan.post_list.max(if plan.size >= BULK { BULK_CALL / plan.size } else { 1 }) as usize,
            unsent: 0,
            posted: 0,
            answered: 0,
            tickets: VecDeque::with_capacity(plan.tx_depth as usize),
        }
    }

    pub fn post(&mut self, messages: u32, ticket: Option<Ticket>) {
        self.unsent += messages as usize;
        self.posted += u64::from(messages);
        self.tickets.extend(ticket.map(|ticket| (self.posted, ticket)));
    }

    /// Returns whether anything moved.
    pub fn send(&mut self, memory: &Memory) -> io::Result<bool> {
        let mut calls = 0;
        while self.unsent > 0 && calls < CALLS_PER_TURN {
            let taken = match self.fetches {
                true => flow::send_tokens(&self.socket, &mut self.unsent, self.list)?,
                false => self.source.send(memory, &self.socket, &mut self.unsent, self.list)?,
            };
            if !taken {
                break;
            }
            calls += 1;
        }
        Ok(calls > 0)
    }

    fn unanswered(&self) -> usize {
        (self.posted - self.answered) as usize - self.unsent
    }

    pub fn poll(&mut self, memory: &Memory, completions: &mut Vec<Ticket>) -> io::Result<bool> {
        let mut moved = self.send(memory)?;
        let unanswered = self.unanswered();
        if !self.acknowledged {
            self.answered += unanswered as u64;
        } else if unanswered > 0 && self.fetches {
            moved |= self.source.receive(memory, &self.socket, unanswered, |_| self.answered += 1)?;
        } else if unanswered > 0 {
            self.answered += flow::receive_tokens(&self.socket, unanswered)? as u64;
        }
        while completions.len() < POLL_BATCH
            && let Some((_, ticket)) = self.tickets.pop_front_if(|(needed, _)| *needed <= self.answered)
        {
            completions.push(ticket);
        }
        Ok(moved)
    }

    pub fn interest(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::OUT, self.unsent > 0);
        flags.set(PollFlags::IN, self.acknowledged && self.unanswered() > 0);
        flags
    }
}
