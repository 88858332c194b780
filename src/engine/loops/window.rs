//! Keeps every send queue as full as its depth allows, and decides which requests are signalled.

use std::collections::VecDeque;

use crate::{
    engine::{
        clock::Clock,
        transport::{Ticket, Transport},
    },
    failure::Result,
};

#[derive(Clone, Copy)]
struct Lane {
    unposted: u64,
    in_flight: u32,
    /// Posted since the last signalled request.
    unsignalled: u32,
    is_ready: bool,
}

pub struct Window {
    lanes: Vec<Lane>,
    /// The lanes with room. Only these are visited, so the cost does not grow with the number of QPs.
    ready: VecDeque<u16>,
    depth: u32,
    moderation: u32,
    list: u32,
    /// When each signalled request in flight was posted.
    stamps: Vec<u64>,
    free_stamps: Vec<u32>,
}

impl Window {
    pub fn new(lanes: usize, messages: u64, depth: u32, moderation: u32, list: u32) -> Self {
        let most_signalled = lanes * depth as usize;
        Self {
            lanes: vec![Lane { unposted: messages, in_flight: 0, unsignalled: 0, is_ready: true }; lanes],
            ready: (0..lanes).map(|lane| lane as u16).collect(),
            depth,
            moderation,
            list,
            stamps: Vec::with_capacity(most_signalled),
            free_stamps: Vec::with_capacity(most_signalled),
        }
    }

    #[inline(always)]
    pub fn awaits_completions(&self) -> bool {
        self.stamps.len() > self.free_stamps.len()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        !self.has_room() && !self.awaits_completions()
    }

    /// Posts no more, except one signalled request where it takes that to learn the fate of unsignalled ones.
    pub fn wind_down(&mut self) {
        self.ready.clear();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            lane.unposted = lane.unposted.min((lane.unsignalled > 0).into());
            lane.is_ready = lane.unposted > 0;
            if lane.is_ready {
                self.ready.push_back(index as u16);
            }
        }
    }

    /// Gives each ready lane one turn, and returns how many messages were posted: at most `allowance`.
    /// The requests of one turn share their time of posting, since reading the clock costs as much as several posts.
    #[inline(always)]
    pub fn fill(
        &mut self,
        transport: &mut impl Transport,
        clock: &impl Clock,
        mut now: u64,
        allowance: u64,
    ) -> Result<u64> {
        let mut posted = 0;
        for _ in 0..self.ready.len() {
            let index = self.ready[0];
            let mut lane = self.lanes[usize::from(index)];
            if allowance - posted < lane.unposted.min(self.list.into()) {
                break;
            }
            let room = (self.depth - lane.in_flight).min(transport.credit(index.into()));
            let burst = self.whole_lists(u64::from(room).min(allowance - posted), lane.unposted);
            if posted > 0 {
                now = clock.now();
            }
            self.post(transport, now, index, &mut lane, burst)?;
            posted += u64::from(burst);
            lane.is_ready = self.can_post(&lane);
            self.lanes[usize::from(index)] = lane;
            self.ready.pop_front();
            if lane.is_ready {
                self.ready.push_back(index);
            }
        }
        Ok(posted)
    }

    #[inline(always)]
    fn can_post(&self, lane: &Lane) -> bool {
        lane.unposted > 0 && u64::from(self.depth - lane.in_flight) >= lane.unposted.min(self.list.into())
    }

    /// Only a lane's very last list may be short.
    #[inline(always)]
    fn whole_lists(&self, room: u64, unposted: u64) -> u32 {
        if unposted <= room || self.list == 1 {
            return unposted.min(room) as u32;
        }
        let mut burst = 0;
        while u64::from(burst + self.list) <= room {
            burst += self.list;
        }
        burst
    }

    #[inline(always)]
    fn post(
        &mut self,
        transport: &mut impl Transport,
        now: u64,
        index: u16,
        lane: &mut Lane,
        burst: u32,
    ) -> Result<()> {
        lane.unposted -= u64::from(burst);
        lane.in_flight += burst;
        let mut left = burst;
        while left > 0 {
            let group = left.min(self.moderation - lane.unsignalled);
            left -= group;
            lane.unsignalled += group;
            // Unsignalled requests hold their slots, so they must never leave less room than the next list needs.
            let would_stick = left == 0 && (lane.unposted == 0 || self.depth - lane.unsignalled < self.list);
            let signalled = lane.unsignalled == self.moderation || would_stick;
            if signalled {
                let ticket = Ticket { lane: index, messages: lane.unsignalled as u16, stamp: self.stamp(now) };
                lane.unsignalled = 0;
                transport.post(index.into(), group, Some(ticket))?;
            } else {
                transport.post(index.into(), group, None)?;
            }
        }
        transport.flush(index.into())
    }

    #[inline(always)]
    fn stamp(&mut self, now: u64) -> u32 {
        let Some(stamp) = self.free_stamps.pop() else {
            self.stamps.push(now);
            return self.stamps.len() as u32 - 1;
        };
        self.stamps[stamp as usize] = now;
        stamp
    }

    /// Frees the ticket's slots, and returns when it was posted.
    #[inline(always)]
    pub fn complete(&mut self, ticket: Ticket) -> u64 {
        let index = usize::from(ticket.lane);
        self.lanes[index].in_flight -= u32::from(ticket.messages);
        if !self.lanes[index].is_ready && self.can_post(&self.lanes[index]) {
            self.lanes[index].is_ready = true;
            self.ready.push_back(ticket.lane);
        }
        self.free_stamps.push(ticket.stamp);
        self.stamps[ticket.stamp as usize]
    }
}
