//! The history of one host's counters and CPU use.

use std::{collections::BTreeMap, sync::Arc};

use super::series::{Series, Sketch};
use crate::{
    counters::{catalogue::Meaning, cpu::CpuReading, port::PortReading, sampler::Observation, sysfs::PortId},
    text::Text,
};

/// A peer chooses how many it reports.
const MOST_PORTS: usize = 256;
const MOST_MOVERS: usize = 1024;
/// Over all ports. Beyond it, only counters that mean trouble get a history, up to twice as many.
const MOST_HISTORIES: usize = 256;

/// A counter that has moved.
#[derive(Clone)]
pub struct Mover {
    pub meaning: &'static Meaning,
    /// Since the baseline.
    pub rise: u64,
    /// Its own units a second, as last read.
    pub per_second: Option<f64>,
    pub history: Option<Box<Sketch>>,
}

#[derive(Clone, Default)]
pub struct PortHistory {
    pub reading: Arc<PortReading>,
    pub movers: BTreeMap<Text, Mover>,
    /// Sent and received: bits a second or, where the port counts no bytes, packets.
    pub traffic: [Sketch; 2],
    pub counts_packets: bool,
}

#[derive(Clone, Default)]
pub struct HostHistory {
    pub ports: BTreeMap<PortId, PortHistory>,
    pub heard_at: Option<f64>,
    pub cpu: Option<Arc<CpuReading>>,
    pub busy: Series,
    pub engines: Series,
    histories: usize,
}

impl PortHistory {
    fn add(&mut self, reading: &Arc<PortReading>, now: f64, histories: &mut usize) {
        for (name, counter) in
            reading.counters.iter().filter(|(_, counter)| counter.delta.is_none() || counter.seconds > 0.0)
        {
            if counter.rise().is_some() && self.movers.len() < MOST_MOVERS && !self.movers.contains_key(name) {
                let meaning = reading.meaning(name);
                let has_room = *histories < MOST_HISTORIES * if meaning.is_trouble() { 2 } else { 1 };
                *histories += usize::from(has_room);
                self.movers.insert(
                    name.clone(),
                    Mover { meaning, rise: 0, per_second: None, history: has_room.then(Box::default) },
                );
            }
            let Some(mover) = self.movers.get_mut(name) else { continue };
            mover.rise = mover.rise.saturating_add(counter.delta.unwrap_or(0));
            mover.per_second = counter.per_second().or(mover.per_second.filter(|_| counter.delta.is_some()));
            if let Some((history, rate)) = mover.history.as_mut().zip(counter.per_second()) {
                history.add_adjoining(now - f64::from(counter.seconds)..now, rate);
            }
        }
        let bits = reading.traffic();
        let had_bits = !self.counts_packets && self.traffic[0].over(now - 5.0..now).is_some();
        if let Some((sent, received)) = bits.or_else(|| (!had_bits).then(|| reading.packets()).flatten()) {
            if std::mem::replace(&mut self.counts_packets, bits.is_none()) != bits.is_none() {
                self.traffic = Default::default();
            }
            let seconds = reading
                .counters
                .values()
                .find(|counter| counter.seconds > 0.0)
                .map_or(reading.seconds, |counter| counter.seconds.into());
            self.traffic
                .iter_mut()
                .zip([sent, received])
                .for_each(|(series, rate)| series.add_adjoining(now - seconds..now, rate));
        }
        self.reading = reading.clone();
    }

    /// Rises that mean trouble, since the baseline.
    pub fn troubles(&self) -> u64 {
        self.movers
            .values()
            .filter(|mover| mover.meaning.is_trouble())
            .fold(0, |sum, mover| sum.saturating_add(mover.rise))
    }
}

impl HostHistory {
    pub fn observe(&mut self, observation: &Observation, now: f64) {
        self.heard_at = Some(now);
        for reading in &observation.ports {
            if self.ports.len() < MOST_PORTS || self.ports.contains_key(&reading.id) {
                self.ports.entry(reading.id.clone()).or_default().add(reading, now, &mut self.histories);
            }
        }
        if let Some(reading) = &observation.cpu {
            let span = now - reading.seconds..now;
            self.busy.add_adjoining(span.clone(), f64::from(reading.busy));
            reading.engines.into_iter().for_each(|cores| self.engines.add_adjoining(span.clone(), f64::from(cores)));
            self.cpu = Some(reading.clone());
        }
    }

    pub fn forget_ports(&mut self) {
        (self.ports, self.histories) = Default::default();
    }

    pub fn reset_baseline(&mut self) {
        self.ports.values_mut().flat_map(|port| port.movers.values_mut()).for_each(|mover| mover.rise = 0);
    }
}
