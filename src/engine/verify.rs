//! `--verify`: wraps a transport, gives each message bytes of its own, and checks them where they land.

use super::{
    layout::{Layout, Walk},
    memory::Memory,
    payload::scramble,
    plan::{AtomicKind, Plan, Verb},
    transport::{Arrival, Ticket, Transport},
};
use crate::failure::{Cause, Failure, Result};

const CHUNK: usize = 512;

/// Where a lane's next message lies, and its number.
#[derive(Clone, Copy, Default)]
struct Cursor {
    message: u64,
    offset: usize,
    laps: u64,
}

impl Cursor {
    fn advance(&mut self, walk: &Walk) -> Self {
        let current = *self;
        self.message += 1;
        self.offset = walk.after(self.offset);
        self.laps += u64::from(self.offset == 0);
        current
    }
}

pub struct Verified<T: Transport> {
    pub inner: T,
    layout: Layout,
    walk: Walk,
    size: usize,
    verb: Verb,
    atomic: AtomicKind,
    reliable: bool,
    /// The number of lane 0 among all the test's QPs.
    first_qp: usize,
    posted: Vec<Cursor>,
    fetched: Vec<Cursor>,
    arrived: Vec<Cursor>,
}

/// Hands each chunk of a message's bytes to `each`. The first word is the message's number.
fn pattern<E>(
    qp: usize,
    message: u64,
    size: usize,
    mut each: impl FnMut(usize, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let seed = scramble(message ^ (qp as u64) << 48);
    let mut chunk = [0; CHUNK];
    for start in (0..size).step_by(CHUNK) {
        let len = CHUNK.min(size - start);
        for (index, word) in chunk[..len.next_multiple_of(8)].chunks_exact_mut(8).enumerate() {
            let position = (start + index * 8) as u64;
            let value =
                if position == 0 { !message } else { seed.wrapping_add(position.wrapping_mul(0x9e37_79b9_7f4a_7c15)) };
            word.copy_from_slice(&value.to_le_bytes());
        }
        each(start, &chunk[..len])?;
    }
    Ok(())
}

fn stamp(memory: &Memory, offset: usize, qp: usize, message: u64, size: usize) {
    let Ok(()) = pattern::<std::convert::Infallible>(qp, message, size, |start, bytes| {
        memory.write(offset + start, bytes);
        Ok(())
    });
}

impl<T: Transport> Verified<T> {
    pub fn new(inner: T, plan: &Plan, layout: Layout, first_qp: usize, is_target: bool) -> Self {
        let (walk, size, verb) = (layout.walk(plan.size), plan.size as usize, plan.test.verb());
        if verb == Verb::Read && is_target {
            for lane in 0..layout.lanes {
                for offset in (0..walk.slots).map(|slot| walk.offset_of(slot)) {
                    stamp(inner.memory(), layout.target(lane).start + offset, first_qp + lane, offset as u64, size);
                }
            }
        }
        let cursors = vec![Cursor::default(); layout.lanes];
        let (posted, fetched, arrived) = (cursors.clone(), cursors.clone(), cursors);
        let (atomic, reliable) = (plan.atomic, plan.is_reliable());
        Self { inner, layout, walk, size, verb, atomic, reliable, first_qp, posted, fetched, arrived }
    }

    fn compare(&self, lane: usize, message: u64, start: usize, offset: usize, expected: &[u8]) -> Result<()> {
        let found = &mut [0; CHUNK][..expected.len()];
        self.inner.memory().read(offset + start, found);
        if found == expected {
            return Ok(());
        }
        let bad = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        let (qp, byte, found, expected) = (self.first_qp + lane, start + bad, found[bad], expected[bad]);
        Err(Failure::new(
            Cause::Traffic,
            format!("bad payload on QP {qp}, message {message}: byte {byte} is {found:#04x}, not {expected:#04x}"),
            "Links check their own CRC, so suspect an adapter, PCIe or memory. Try --disable-pcie-relaxed.",
        ))
    }

    fn check(&self, lane: usize, message: u64, key: u64, offset: usize) -> Result<()> {
        pattern(self.first_qp + lane, key, self.size, |start, bytes| self.compare(lane, message, start, offset, bytes))
    }
}

impl<T: Transport> Transport for Verified<T> {
    fn begin(&mut self, size: u32) {
        self.inner.begin(size);
    }

    fn memory(&self) -> &Memory {
        self.inner.memory()
    }

    fn credit(&self, lane: usize) -> u32 {
        self.inner.credit(lane)
    }

    fn post(&mut self, lane: usize, messages: u32, ticket: Option<Ticket>) -> Result<()> {
        for _ in 0..messages {
            let next = self.posted[lane].advance(&self.walk);
            let (memory, start) = (self.inner.memory(), self.layout.source(lane).start + next.offset);
            match self.verb {
                Verb::Write | Verb::Send => stamp(memory, start, self.first_qp + lane, next.message, self.size),
                // Spoil the slot, or the previous lap's answer would pass for this one.
                Verb::Read | Verb::Atomic => memory.fill(start..start + self.size, &[0xa5; CHUNK]),
            }
        }
        self.inner.post(lane, messages, ticket)
    }

    fn flush(&mut self, lane: usize) -> Result<()> {
        self.inner.flush(lane)
    }

    fn poll_completions(&mut self, completions: &mut Vec<Ticket>) -> Result<()> {
        self.inner.poll_completions(completions)?;
        for ticket in completions.iter().filter(|_| matches!(self.verb, Verb::Read | Verb::Atomic)) {
            let lane = usize::from(ticket.lane);
            for _ in 0..ticket.messages {
                let next = self.fetched[lane].advance(&self.walk);
                let offset = self.layout.source(lane).start + next.offset;
                if self.verb == Verb::Read {
                    self.check(lane, next.message, next.offset as u64, offset)?;
                } else {
                    let before = if self.atomic == AtomicKind::FetchAndAdd { next.laps } else { 0 };
                    self.compare(lane, next.message, 0, offset, &before.to_ne_bytes())?;
                }
            }
        }
        Ok(())
    }

    fn poll_arrivals(&mut self, arrivals: &mut Vec<Arrival>) -> Result<()> {
        self.inner.poll_arrivals(arrivals)?;
        for &Arrival { lane, offset, .. } in arrivals.iter() {
            let next = self.arrived[lane].advance(&self.walk);
            let offset = if self.verb == Verb::Write { self.layout.target(lane).start + next.offset } else { offset };
            // After a loss only the message itself can say which one it is.
            let message = if self.reliable { next.message } else { !u64::from_le(self.memory().read_u64(offset)) };
            self.check(lane, message, message, offset)?;
        }
        Ok(())
    }

    fn replenish(&mut self) -> Result<()> {
        self.inner.replenish()
    }

    fn sleep(&mut self, nanos: u64) -> Result<()> {
        self.inner.sleep(nanos)
    }
}
