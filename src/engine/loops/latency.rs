//! The latency loops: one message in flight, timed from just before its post.

use std::sync::atomic::Ordering;

use super::{Loops, PeerKind, SECOND, SENDER_GONE_NANOS, pacer::Pacer};
use crate::{
    engine::{
        clock::Clock,
        meter::Phase,
        plan::{Length, Verb},
        transport::{Ticket, Transport},
    },
    failure::Result,
};

const TICKET: Ticket = Ticket { lane: 0, messages: 1, stamp: 0 };
/// On an unreliable path, a ping with no answer after this long counts as lost.
pub(super) const LOST_AFTER_NANOS: u64 = SECOND / 4;
/// The end of a wait is spun, since a sleep may overshoot by about this much.
const WAKING_NANOS: u64 = 200_000;
/// perftest calibrates its clock after the last handshake, and answers nothing until then.
const PERFTEST_CALIBRATION_NANOS: u64 = SECOND / 4;

/// How a side learns that the peer's message has come.
#[derive(Clone, Copy)]
enum Signal {
    Arrival,
    /// A plain write changes the last byte of the target.
    LastByte {
        source: usize,
        target: usize,
    },
}

impl<T: Transport, C: Clock> Loops<'_, T, C> {
    /// Reads and atomics: the completion is the answer.
    pub(super) fn round_trips(&mut self) -> Result<()> {
        let mut now = self.meter.begin();
        let mut pacer = self.pacer(now);
        for _ in 0..self.run.length.messages().unwrap_or(u64::MAX) {
            let Some(due) = self.await_turn(now, &mut pacer)? else { break };
            let posted = self.post_one()?;
            let Some(completed) = self.await_completion()? else { break };
            now = completed;
            self.meter.record_one(now.saturating_sub(posted.min(due)));
            self.meter.completed(0, 1, now);
        }
        self.use_up(pacer)
    }

    /// Writes and sends: the peer answers each with one of its own.
    pub(super) fn ping_pong(&mut self, byte: &mut u8) -> Result<()> {
        let last = self.run.size as usize - 1;
        let signal = match self.plan.has_arrivals() {
            true => Signal::Arrival,
            false => Signal::LastByte {
                source: self.layout.source(0).start + last,
                target: self.layout.target(0).start + last,
            },
        };
        if self.run.peer == PeerKind::Perftest && !self.plan.is_alone() {
            self.meter.clock.sleep(PERFTEST_CALIBRATION_NANOS);
        }
        // In perftest's write test, the side that would otherwise answer speaks first.
        let swapped = self.run.peer == PeerKind::Perftest && self.plan.test.verb() == Verb::Write;
        if self.plan.initiates(self.side) != swapped { self.lead(signal, byte) } else { self.follow(signal, byte) }
    }

    fn lead(&mut self, signal: Signal, byte: &mut u8) -> Result<()> {
        // perftest may still be calibrating, and it counts on an answer to every message.
        let is_stock = self.run.peer == PeerKind::Perftest && !self.plan.is_alone();
        let limit = if self.plan.is_reliable() || is_stock { u64::MAX } else { LOST_AFTER_NANOS };
        let mut now = self.meter.begin();
        let mut pacer = self.pacer(now);
        for round in 0..self.run.length.messages().unwrap_or(u64::MAX) {
            let Some(due) = self.await_turn(now, &mut pacer)? else { break };
            *byte = byte.wrapping_add(1);
            self.mark(signal, *byte);
            let posted = self.post_one()?;
            self.transport.replenish()?;
            let answer = self.await_message(signal, |seen| seen == *byte, posted.saturating_add(limit), true)?;
            if let Some((answered, _)) = answer {
                if round > 0 || !is_stock {
                    self.meter.record_one(posted.saturating_sub(due) + (answered.saturating_sub(posted) >> 1));
                }
                self.meter.completed(0, 1, answered);
            } else if self.meter.phase() != Phase::Over {
                self.meter.unanswered();
            }
            let Some(completed) = self.await_completion()? else { break };
            now = completed;
        }
        if self.meter.totals().sent == 0 && self.meter.phase() == Phase::Running {
            return Err(self.meter.no_response(limit));
        }
        self.use_up(pacer)
    }

    /// Answers at once. Only against perftest does it keep times too, since that peer reports none.
    fn follow(&mut self, signal: Signal, byte: &mut u8) -> Result<()> {
        let alone = self.run.peer == PeerKind::Perftest;
        let mut previous_post: Option<u64> = None;
        self.meter.begin();
        for _ in 0..self.run.length.messages().filter(|_| alone).unwrap_or(u64::MAX) {
            // Only silence tells a raw receiver that its sender has ended.
            let ends_in_silence = self.plan.is_alone() && self.run.length != Length::Endless;
            let until = previous_post.filter(|_| ends_in_silence).map_or(u64::MAX, |posted| posted + SENDER_GONE_NANOS);
            let owed = alone && !self.plan.is_alone();
            let Some((arrived, seen)) = self.await_message(signal, |seen| seen != *byte, until, owed)? else { break };
            *byte = seen;
            self.mark(signal, seen);
            let posted = self.post_one()?;
            self.transport.replenish()?;
            match previous_post.replace(posted).map(|previous| arrived.saturating_sub(previous) >> 1) {
                Some(nanos) if alone => self.meter.record_one(nanos),
                Some(nanos) => self.meter.keep(nanos),
                None => {}
            }
            self.meter.release(arrived);
            self.meter.completed(0, 1, arrived);
            if self.await_completion()?.is_none() || (alone && self.meter.phase() != Phase::Running) {
                break;
            }
            self.meter.attend(posted, false)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn mark(&self, signal: Signal, byte: u8) {
        if let Signal::LastByte { source, .. } = signal {
            self.transport.memory().byte(source).store(byte, Ordering::Release);
        }
    }

    #[inline(always)]
    fn post_one(&mut self) -> Result<u64> {
        self.completions.clear();
        self.transport.post_timed(TICKET, || self.meter.clock.now())
    }

    /// When the request's completion was seen, unless the run was over first.
    #[inline(always)]
    fn await_completion(&mut self) -> Result<Option<u64>> {
        loop {
            if self.completions.is_empty() {
                self.transport.poll_completions(&mut self.completions)?;
            }
            let now = self.meter.clock.now();
            if !self.completions.is_empty() {
                return Ok(Some(now));
            }
            self.meter.attend(now, true)?;
            if self.meter.phase() == Phase::Over {
                return Ok(None);
            }
            self.idle(now, u64::MAX)?;
        }
    }

    /// When the peer's message came, and its last byte. `owed` says that silence is a fault.
    #[inline(always)]
    fn await_message(
        &mut self,
        signal: Signal,
        is_new: impl Fn(u8) -> bool,
        until: u64,
        owed: bool,
    ) -> Result<Option<(u64, u8)>> {
        loop {
            self.arrivals.clear();
            self.transport.poll_arrivals(&mut self.arrivals)?;
            let seen = match signal {
                Signal::Arrival => (!self.arrivals.is_empty()).then_some(0),
                Signal::LastByte { target, .. } => {
                    Some(self.transport.memory().byte(target).load(Ordering::Acquire)).filter(|byte| is_new(*byte))
                }
            };
            let now = self.meter.clock.now();
            if let Some(byte) = seen {
                return Ok(Some((now, byte)));
            }
            // A failed request shows here, and would otherwise look like a silent peer.
            self.transport.poll_completions(&mut self.completions)?;
            self.meter.attend(now, owed)?;
            let over = if owed {
                self.meter.phase() == Phase::Over
            } else {
                let is_up = self.plan.is_alone() && self.meter.phase() != Phase::Running;
                is_up || self.meter.aborted() || self.meter.peer_sent().is_some()
            };
            if over || now >= until {
                return Ok(None);
            }
            self.idle(now, until)?;
        }
    }

    /// Waits out the gap or the pace. Returns when the message was due, or nothing once the run is ending.
    #[inline(always)]
    pub(super) fn await_turn(&mut self, now: u64, pacer: &mut Option<Pacer>) -> Result<Option<u64>> {
        self.meter.attend(now, true)?;
        let due = pacer.as_ref().map_or(u64::MAX, Pacer::due);
        if pacer.is_some() || self.plan.gap_ns > 0 {
            let until = if pacer.is_some() { due } else { now.saturating_add(self.plan.gap_ns) };
            self.rest(until, Phase::Draining)?;
        }
        if self.meter.phase() != Phase::Running {
            return Ok(None);
        }
        pacer.iter_mut().for_each(|pacer| pacer.spend(1));
        Ok(Some(due))
    }

    pub(super) fn use_up(&mut self, pacer: Option<Pacer>) -> Result<()> {
        pacer.map_or(Ok(()), |pacer| self.rest(pacer.due(), Phase::Over))
    }

    fn rest(&mut self, until: u64, unless: Phase) -> Result<()> {
        loop {
            let now = self.meter.clock.now();
            self.meter.attend(now, false)?;
            if self.meter.has_used_up(until, now) || [unless, Phase::Over].contains(&self.meter.phase()) {
                return Ok(());
            }
            let spun = if self.plan.gap_ns > 0 && !self.spins { 0 } else { WAKING_NANOS };
            if until - now > spun {
                self.meter.clock.sleep(self.meter.slack(now).min(until - now - spun));
            }
        }
    }
}
