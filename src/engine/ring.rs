//! The lock-free rings between one engine and the rest of the program.

use rtrb::{Consumer, Producer, RingBuffer};
use serde::{Deserialize, Serialize};

use super::distribution::{Distribution, Recorder};

const SAMPLES: usize = 16;
const COMMANDS: usize = 8;

/// Messages since the run began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub sent: u64,
    pub received: u64,
    /// The time in which a sender had nothing to do but wait for the device.
    pub waited_ns: u64,
}

/// Cumulative totals, and the latencies since the previous sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub elapsed_ns: u64,
    pub totals: Totals,
    pub latency: Distribution,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Post no more, and wait for what is in flight.
    Finish,
    /// Leave at once.
    Abort,
    /// The peer has sent this many messages to this engine, and will send no more.
    PeerSent(u64),
}

struct Published {
    elapsed_ns: u64,
    totals: Totals,
    latency: Recorder,
}

pub struct EngineEnd {
    samples: Producer<Published>,
    clean: Consumer<Recorder>,
    commands: Consumer<Command>,
}

pub struct WatcherEnd {
    samples: Consumer<Published>,
    clean: Producer<Recorder>,
    commands: Producer<Command>,
}

pub fn pair() -> (EngineEnd, WatcherEnd) {
    let (publish, samples) = RingBuffer::new(SAMPLES);
    let (mut recycle, clean) = RingBuffer::new(SAMPLES);
    let (command, commands) = RingBuffer::new(COMMANDS);
    while !recycle.is_full() {
        let _ = recycle.push(Recorder::coarse());
    }
    (EngineEnd { samples: publish, clean, commands }, WatcherEnd { samples, clean: recycle, commands: command })
}

impl EngineEnd {
    /// Swaps `latency` for a clean recorder. With none to be had it publishes nothing, and `latency` keeps filling.
    pub fn publish(&mut self, elapsed_ns: u64, totals: Totals, latency: &mut Recorder) {
        if let Ok(clean) = self.clean.pop() {
            // There are only as many recorders as slots, so there is room.
            let _ = self.samples.push(Published { elapsed_ns, totals, latency: std::mem::replace(latency, clean) });
        }
    }

    pub fn command(&mut self) -> Option<Command> {
        self.commands.pop().ok().or_else(|| self.commands.is_abandoned().then_some(Command::Abort))
    }
}

impl WatcherEnd {
    pub fn sample(&mut self) -> Option<Sample> {
        let Published { elapsed_ns, totals, mut latency } = self.samples.pop().ok()?;
        let sample = Sample { elapsed_ns, totals, latency: latency.take() };
        let _ = self.clean.push(latency);
        Some(sample)
    }

    pub fn command(&mut self, command: Command) {
        // A full ring means an engine that has already left its loop.
        let _ = self.commands.push(command);
    }
}
