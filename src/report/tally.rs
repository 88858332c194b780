//! Adds readings up to the period of the report.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    counters::{cpu::CpuReading, meaning, port::PortReading, sysfs::PortId},
    engine::{distribution::Distribution, meter::SAMPLE_NANOS},
    text::Text,
    timeline::{
        event::{Reading, Whose},
        measurement::{Figures, Measurement},
        segment::Segment,
    },
    units,
};

/// A peer chooses how many ports and counters it reports.
const MOST_PORTS: usize = 64;
const MOST_COUNTERS: usize = 4096;

pub struct Interval {
    pub segment: Arc<Segment>,
    pub elapsed_ns: u64,
    pub figures: Figures,
    pub latency: Distribution,
}

#[derive(Default)]
pub struct RunTally {
    pub started: Duration,
    pub segment: Option<Arc<Segment>>,
    /// The totals at the previous line, and the latest.
    pub(super) reported: (u64, u64),
    pub(super) latest: Reading,
    pub(super) ports: BTreeMap<(Whose, PortId), PortReading>,
    /// How far each counter has risen during the run.
    pub(super) moved: BTreeMap<(Whose, Text), u64>,
    pub(super) host_busy: (f32, u32),
    /// The points of a sweep so far.
    pub(super) points: Vec<Measurement>,
}

impl RunTally {
    pub fn begin(&mut self, segment: Arc<Segment>) {
        (self.segment, self.reported, self.latest, self.host_busy) =
            (Some(segment), (0, 0), Reading::default(), (0.0, 0));
    }

    pub fn peer_host(&self) -> Option<Text> {
        self.segment.as_ref().map(|segment| segment.peer.host.clone())
    }

    /// Returns an interval when one is full.
    pub fn add(&mut self, reading: &Reading, period: Duration) -> Option<Interval> {
        (self.latest.elapsed_ns, self.latest.messages) = (reading.elapsed_ns, reading.messages);
        self.latest.latency.merge(&reading.latency);
        let line_of = |elapsed_ns: u64| elapsed_ns.saturating_add(SAMPLE_NANOS / 4) / units::nanos(period);
        if line_of(reading.elapsed_ns) > line_of(self.reported.0) { self.take() } else { None }
    }

    /// What came after the last full interval, so that the intervals add up to the result.
    pub fn rest(&mut self) -> Option<Interval> {
        if self.latest.messages > self.reported.1 { self.take() } else { None }
    }

    fn take(&mut self) -> Option<Interval> {
        let (segment, elapsed_ns, messages) = (self.segment.clone()?, self.latest.elapsed_ns, self.latest.messages);
        let (since, before) = std::mem::replace(&mut self.reported, (elapsed_ns, messages));
        let figures = Figures {
            messages: messages.saturating_sub(before),
            size: segment.plan.size,
            nanos: elapsed_ns.saturating_sub(since),
        };
        Some(Interval { segment, elapsed_ns, figures, latency: std::mem::take(&mut self.latest.latency) })
    }

    /// Returns a reading that covers the time since that port's previous line, when one is due.
    pub fn add_port(&mut self, whose: Whose, reading: &PortReading, period: Duration) -> Option<PortReading> {
        let mut joined = reading.clone();
        for (name, counter) in &reading.counters {
            if let Some(delta) = counter.delta.filter(|delta| *delta > 0 && self.moved.len() < MOST_COUNTERS) {
                let total = self.moved.entry((whose, name.clone())).or_default();
                *total = total.saturating_add(delta);
            }
        }
        let key = (whose, reading.id.clone());
        if let Some(earlier) = self.ports.remove(&key) {
            joined.seconds += earlier.seconds;
            for (name, counter) in &mut joined.counters {
                counter.delta = counter
                    .delta
                    .zip(earlier.counters.get(name).and_then(|earlier| earlier.delta))
                    .map(|(a, b)| a.saturating_add(b));
            }
        }
        if joined.seconds >= period.as_secs_f64() * 0.9 {
            return Some(joined).filter(|joined| !joined.counters.is_empty());
        }
        if joined.seconds > 0.0 && self.ports.len() < MOST_PORTS {
            self.ports.insert(key, joined);
        }
        None
    }

    pub fn add_cpu(&mut self, reading: &CpuReading) {
        self.host_busy = (self.host_busy.0 + reading.busy, self.host_busy.1 + 1);
    }

    pub fn host_busy(&self) -> Option<f32> {
        (self.host_busy.1 > 0).then(|| self.host_busy.0 / self.host_busy.1 as f32)
    }

    /// `name +12, name +3`, trouble first.
    pub fn rises(&self, whose: Whose, only_trouble: bool) -> Option<String> {
        let mut rises: Vec<(bool, &str, u64)> = (self.moved.iter())
            .filter(|((side, _), _)| *side == whose)
            .map(|((_, name), rise)| (!meaning::of(name).is_trouble, name.rsplit('/').next().unwrap_or(name), *rise))
            .filter(|(is_ordinary, ..)| !(only_trouble && *is_ordinary))
            .collect();
        rises.sort();
        let rises: Vec<String> =
            rises.iter().take(6).map(|(_, name, rise)| format!("{name} +{}", units::count(*rise as f64))).collect();
        (!rises.is_empty()).then(|| rises.join(", "))
    }

    /// Nothing, if no counter moved on either side: they may simply not exist.
    pub fn what_moved(&self) -> Option<String> {
        let (here, there) = (self.rises(Whose::Here, false), self.rises(Whose::Peer, false));
        let has_peer_counters = self.segment.as_ref().is_some_and(|segment| !segment.peer.endpoints.is_empty());
        let there = there.or(has_peer_counters.then(|| "no counter moved".to_owned())).unwrap_or("unknown".to_owned());
        (!self.moved.is_empty())
            .then(|| format!("here: {}; at the peer: {there}", here.as_deref().unwrap_or("no counter moved")))
    }
}
