//! Adds readings up to the period of the report.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    counters::{
        catalogue,
        cpu::CpuReading,
        port::{Owner, PortReading},
        sysfs::PortId,
    },
    engine::plan::Carrier,
    text::Text,
    timeline::{
        endurance::Endurance, event::Whose, finding::Ceiling, measurement::Measurement, periods::Periods,
        segment::Segment,
    },
    units,
};

/// A peer chooses how many ports and counters it reports.
const MOST_PORTS: usize = 512;
const MOST_COUNTERS: usize = 4096;

#[derive(Default)]
pub struct RunTally {
    pub started: Duration,
    pub segment: Option<Arc<Segment>>,
    pub ceiling: Option<Ceiling>,
    pub peer_host: Option<Text>,
    pub is_watch: bool,
    /// The processes that were last said to have QPs on each port.
    pub(super) owners: BTreeMap<PortId, Vec<Owner>>,
    pub periods: Option<Periods>,
    pub endurance: Endurance,
    pub hides_peak: bool,
    pub(super) ports: BTreeMap<(Whose, PortId), PortReading>,
    /// How far each counter has risen during the run, and whether that means trouble.
    pub(super) moved: BTreeMap<(Whose, Text), (u64, bool)>,
    pub(super) host_busy: (f32, u32),
    /// The points of a sweep so far.
    pub(super) points: Vec<Measurement>,
}

impl RunTally {
    pub fn begin(&mut self, segment: Arc<Segment>) {
        (self.periods, self.ceiling, self.host_busy) = (Some(Periods::new(segment.clone())), None, (0.0, 0));
        self.moved.retain(|_, _| segment.index == 0);
        self.segment = Some(segment);
    }

    /// Returns a reading that covers the time since that port's previous line, when one is due.
    pub fn add_port(&mut self, whose: Whose, reading: &PortReading, period: Duration) -> Option<PortReading> {
        for (name, rise) in reading.risen().take(MOST_COUNTERS.saturating_sub(self.moved.len())) {
            let (total, _) =
                self.moved.entry((whose, name.clone())).or_insert_with(|| (0, reading.meaning(name).is_trouble()));
            *total = total.saturating_add(rise);
        }
        if period == Duration::MAX {
            return None;
        }
        let (key, mut joined) = ((whose, reading.id.clone()), reading.clone());
        if let Some(earlier) = self.ports.remove(&key) {
            joined.extend_back(&earlier);
        }
        let period = period.as_secs_f64();
        if joined.seconds >= period - (period / 2.0).min(0.25) || (self.is_watch && joined.seconds == 0.0) {
            return Some(joined).filter(|joined| self.is_watch || !joined.counters.is_empty());
        }
        if joined.seconds > 0.0 && self.ports.len() < MOST_PORTS {
            self.ports.insert(key, joined);
        }
        None
    }

    /// Whether other processes have QPs on the port than when this was last asked.
    pub fn has_new_owners(&mut self, reading: &PortReading) -> bool {
        let owners: Vec<Owner> = reading.owners.iter().flatten().filter(|owner| owner.pid.is_some()).cloned().collect();
        self.owners.insert(reading.id.clone(), owners.clone()).unwrap_or_default() != owners
    }

    pub fn add_cpu(&mut self, reading: &CpuReading) {
        self.host_busy = (self.host_busy.0 + reading.busy, self.host_busy.1 + 1);
    }

    pub fn host_busy(&self) -> Option<f32> {
        (self.host_busy.1 > 0).then(|| self.host_busy.0 / self.host_busy.1 as f32)
    }

    /// Otherwise the interface's traffic is not the test's.
    fn is_in_kernel(&self) -> bool {
        self.segment.as_ref().is_some_and(|segment| segment.plan.transport != Carrier::Verbs)
    }

    /// `name +12, name +3`, trouble first.
    pub fn rises(&self, whose: Whose, only_trouble: bool) -> Option<String> {
        let mut rises: Vec<(bool, &str, u64)> = (self.moved.iter())
            .filter(|((side, _), _)| *side == whose)
            .filter(|((_, name), (_, is_trouble))| {
                *is_trouble || self.is_in_kernel() || !name.starts_with("statistics/")
            })
            .map(|((_, name), (rise, is_trouble))| (!is_trouble, catalogue::short(name), *rise))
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
