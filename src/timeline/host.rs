//! The history of one host's counters and CPU use.

use std::collections::BTreeMap;

use super::series::Series;
use crate::{
    counters::{
        cpu::CpuReading,
        meaning::{self, Meaning},
        port::PortReading,
        sampler::{Observation, PERIOD},
        sysfs::PortId,
    },
    text::Text,
};

/// A peer chooses how many it reports.
const MOST_PORTS: usize = 256;
const MOST_MOVED: usize = 256;

/// A counter that has moved.
#[derive(Clone)]
pub struct Mover {
    pub meaning: Meaning,
    pub rise: u64,
    /// Its own units a second.
    pub rate: Series,
}

#[derive(Clone, Default)]
pub struct HostHistory {
    /// The latest reading of each port, and when it came.
    pub ports: BTreeMap<PortId, (f64, PortReading)>,
    pub movers: BTreeMap<(PortId, Text), Mover>,
    pub cpu: Option<CpuReading>,
    pub busy: Series,
    pub engines: Series,
}

impl HostHistory {
    pub fn observe(&mut self, observation: &Observation, now: f64) {
        match observation {
            Observation::Port(reading) if self.ports.len() < MOST_PORTS || self.ports.contains_key(&reading.id) => {
                self.add_port(reading, now)
            }
            Observation::Port(_) => {}
            Observation::Cpu(reading) => {
                let span = now - PERIOD.as_secs_f64() * 1.02..now;
                self.busy.add(span.clone(), f64::from(reading.busy));
                reading.engines.into_iter().for_each(|cores| self.engines.add(span.clone(), f64::from(cores)));
                self.cpu = Some(reading.clone());
            }
        }
    }

    fn add_port(&mut self, reading: &PortReading, now: f64) {
        for (name, delta) in reading.counters.iter().filter_map(|(name, counter)| Some((name, counter.delta?))) {
            let key = (reading.id.clone(), name.clone());
            if delta > 0 && self.movers.len() < MOST_MOVED {
                self.movers.entry(key.clone()).or_insert_with(|| Mover {
                    meaning: meaning::of(name),
                    rise: 0,
                    rate: Series::default(),
                });
            }
            if let Some(mover) = self.movers.get_mut(&key).filter(|_| reading.seconds > 0.0) {
                mover.rise = mover.rise.saturating_add(delta);
                mover.rate.add(now - reading.seconds..now, delta as f64 / reading.seconds);
            }
        }
        self.ports.insert(reading.id.clone(), (now, reading.clone()));
    }
}
