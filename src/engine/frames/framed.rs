//! What raw Ethernet adds to a transport: it counts only the test's own frames, and forwards or answers them.

use super::{CHECKSUM, Frames};
use crate::{
    engine::{
        layout::{Layout, Walk},
        memory::Memory,
        plan::Carrier,
        transport::{Arrival, POLL_BATCH, Ticket, Transport},
        worker::Assignment,
    },
    failure::{Cause, Failure, Result},
};

/// This many frames of one other length, before any of ours, mean that the two ends differ in -s.
const MOST_STRAYS: u32 = 32;

#[derive(Clone, Copy, Default)]
struct Answers {
    since_last: u32,
    in_flight: u32,
    offset: usize,
}

pub struct Framed<T> {
    inner: T,
    frames: Frames,
    layout: Layout,
    walk: Walk,
    len: u32,
    /// The kernel hands a frame over without its VLAN tag.
    untagged_len: u32,
    /// The length of the latest strays and their count, until a frame of ours has come.
    strays: Option<(u32, u32)>,
    /// One for each lane, at a side that answers.
    answers: Vec<Answers>,
    depth: u32,
    completions: Vec<Ticket>,
    copy: Vec<u8>,
}

impl<T: Transport> Framed<T> {
    pub fn new(inner: T, job: &Assignment, frames: Frames) -> Self {
        let (plan, layout, len) = (&job.plan, job.layout, job.plan.posted_size());
        let loses_tag = plan.transport == Carrier::Packet && frames.priority.is_some();
        Self {
            inner,
            frames,
            layout,
            walk: layout.walk(plan.size),
            len,
            untagged_len: if loses_tag { len - 4 } else { len },
            strays: (frames.is_alone && !frames.promiscuous && !frames.sniffs).then_some((0, 0)),
            answers: vec![Answers::default(); if plan.answers(job.side) { layout.lanes } else { 0 }],
            depth: plan.tx_depth,
            completions: Vec::with_capacity(POLL_BATCH),
            copy: vec![0; len as usize],
        }
    }

    #[cold]
    fn note_strays(&mut self, arrivals: &[Arrival]) -> Result<()> {
        for arrival in arrivals {
            self.strays = match self.strays {
                _ if [self.len, self.untagged_len].contains(&arrival.len) => None,
                Some((len, count)) if len == arrival.len => Some((len, count + 1)),
                strays => strays.map(|_| (arrival.len, 1)),
            };
            if let Some((len, MOST_STRAYS)) = self.strays {
                let message = format!("frames of {} bytes arrive, where -s is {}", len + CHECKSUM, self.len + CHECKSUM);
                return Err(Failure::new(
                    Cause::Traffic,
                    message,
                    "Give both ends the same -s, and --vlan-en at both or neither.",
                ));
            }
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        self.completions.clear();
        self.inner.poll_completions(&mut self.completions)?;
        self.completions.iter().for_each(|ticket| self.answers[usize::from(ticket.lane)].in_flight -= 1);
        Ok(())
    }

    /// Returns false where the send queue is full. The frame is then dropped, as a switch would drop it.
    fn answer(&mut self, arrival: Arrival) -> Result<bool> {
        let lane = &mut self.answers[arrival.lane];
        lane.since_last += 1;
        if lane.since_last < self.frames.reply_every {
            return Ok(true);
        }
        lane.since_last = 0;
        if lane.in_flight == self.depth {
            self.reap()?;
        }
        let lane = &mut self.answers[arrival.lane];
        if lane.in_flight == self.depth {
            return Ok(false);
        }
        if self.frames.forwards {
            self.inner.memory().read(arrival.offset, &mut self.copy);
            self.copy[..12].rotate_left(6);
            self.inner.memory().write(self.layout.source(arrival.lane).start + lane.offset, &self.copy);
        }
        (lane.in_flight, lane.offset) = (lane.in_flight + 1, self.walk.after(lane.offset));
        self.inner.post(arrival.lane, 1, Some(Ticket { lane: arrival.lane as u16, messages: 1, stamp: 0 }))?;
        self.inner.flush(arrival.lane).map(|()| true)
    }
}

impl<T: Transport> Transport for Framed<T> {
    /// The frames are built for one size, and each segment has frames of its own.
    fn begin(&mut self, _size: u32) {}

    fn memory(&self) -> &Memory {
        self.inner.memory()
    }

    #[inline(always)]
    fn post(&mut self, lane: usize, messages: u32, ticket: Option<Ticket>) -> Result<()> {
        self.inner.post(lane, messages, ticket)
    }

    #[inline(always)]
    fn flush(&mut self, lane: usize) -> Result<()> {
        self.inner.flush(lane)
    }

    #[inline(always)]
    fn poll_completions(&mut self, completions: &mut Vec<Ticket>) -> Result<()> {
        self.inner.poll_completions(completions)
    }

    #[inline(always)]
    fn poll_arrivals(&mut self, arrivals: &mut Vec<Arrival>) -> Result<()> {
        self.inner.poll_arrivals(arrivals)?;
        if self.strays.is_some() && !arrivals.is_empty() {
            self.note_strays(arrivals)?;
        }
        arrivals.retain(|arrival| arrival.len == self.len || arrival.len == self.untagged_len);
        if self.answers.is_empty() {
            return Ok(());
        }
        let mut failure = None;
        arrivals.retain(|arrival| self.answer(*arrival).map_err(|reason| failure = Some(reason)) == Ok(true));
        failure.map_or_else(|| self.reap(), Err)
    }

    #[inline(always)]
    fn replenish(&mut self) -> Result<()> {
        self.inner.replenish()
    }

    fn sleep(&mut self, nanos: u64) -> Result<()> {
        self.inner.sleep(nanos)
    }
}
