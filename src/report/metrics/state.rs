//! What the metrics keep from the stream of events.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    counters::{port::PortReading, sysfs::PortId},
    text::Text,
    timeline::{
        endurance::Endurance,
        event::{Entry, Event, Whose},
        finding::Finding,
        periods::Periods,
        segment::Segment,
    },
};

/// The upper bounds of the latency histogram, in nanoseconds.
pub const BOUNDS: [u64; 20] = [
    500,
    1000,
    2000,
    5000,
    10_000,
    20_000,
    50_000,
    100_000,
    200_000,
    500_000,
    1_000_000,
    2_000_000,
    5_000_000,
    10_000_000,
    20_000_000,
    50_000_000,
    100_000_000,
    200_000_000,
    500_000_000,
    1_000_000_000,
];
const MOST_PORTS: usize = 512;

/// Over every run of one test.
#[derive(Default)]
pub struct Totals {
    pub messages: u64,
    pub bytes: f64,
    /// The last is for those above every bound.
    pub latencies: [u64; BOUNDS.len() + 1],
    pub latency_sum_ns: f64,
}

#[derive(Default)]
pub struct Run {
    pub segment: Option<(Arc<Segment>, Periods)>,
    messages: u64,
    /// Over the last whole second.
    pub bytes_per_second: f64,
    pub findings: Vec<Arc<Finding>>,
}

#[derive(Default)]
pub struct State {
    /// By test and peer. A server names no peer, since strangers would choose its labels.
    pub totals: BTreeMap<(String, Text), Totals>,
    pub runs: BTreeMap<u64, Run>,
    pub hosts: [Text; 2],
    pub ports: BTreeMap<(Whose, PortId), Arc<PortReading>>,
    pub busy: [Option<f32>; 2],
    pub endurance: Endurance,
    pub clients_served: u64,
}

pub fn key(client: u64, segment: &Segment) -> (String, Text) {
    (segment.plan.test.to_string(), if client == 0 { segment.peer.host.clone() } else { Text::default() })
}

impl State {
    pub fn apply(&mut self, entry: &Entry) {
        if entry.client == 0 {
            self.endurance.apply(entry);
        }
        self.clients_served = self.clients_served.max(entry.client);
        let run = self.runs.entry(entry.client).or_default();
        match &entry.event {
            Event::Watching(end) => self.hosts[0] = end.host.clone(),
            Event::Met(meeting) => self.hosts = [meeting.here.host.clone(), meeting.peer.host.clone()],
            Event::Began(segment) => {
                (run.segment, run.messages) = (Some((segment.clone(), Periods::new(segment.clone()))), 0);
                self.totals.entry(key(entry.client, segment)).or_default();
            }
            Event::Reading(reading) => {
                let Some((segment, periods)) = &mut run.segment else { return };
                let totals = self.totals.entry(key(entry.client, segment)).or_default();
                let messages = reading.messages.saturating_sub(std::mem::replace(&mut run.messages, reading.messages));
                (totals.messages, totals.bytes) = (
                    totals.messages.saturating_add(messages),
                    totals.bytes + messages as f64 * f64::from(segment.plan.size),
                );
                for (nanos, count) in reading.latency.buckets() {
                    let bucket = &mut totals.latencies[BOUNDS.partition_point(|bound| bound < nanos)];
                    *bucket = bucket.saturating_add(*count);
                }
                totals.latency_sum_ns +=
                    reading.latency.summary().map_or(0.0, |summary| summary.mean * reading.latency.count() as f64);
                let second = periods.add(reading, 1_000_000_000).and_then(|second| second.figures.bits_per_second());
                run.bytes_per_second = second.map_or(run.bytes_per_second, |bits| bits / 8.0);
            }
            Event::Ended(_) => (run.segment, run.bytes_per_second) = (None, 0.0),
            Event::Observed(whose, observation) => {
                self.busy[*whose as usize] =
                    observation.cpu.as_ref().map(|cpu| cpu.busy).or(self.busy[*whose as usize]);
                self.ports.extend(
                    observation.ports.iter().take(MOST_PORTS).map(|port| ((*whose, port.id.clone()), port.clone())),
                );
                while self.ports.len() > MOST_PORTS && self.ports.pop_last().is_some() {}
            }
            Event::Found(finding) | Event::Cleared(finding) => {
                run.findings.retain(|open| !open.is_same_as(finding));
                run.findings.extend(matches!(entry.event, Event::Found(_)).then(|| finding.clone()));
            }
            // What is no longer read must not pass for present.
            Event::Broke(_) => {
                self.ports.retain(|(whose, _), _| *whose == Whose::Here);
                self.busy[Whose::Peer as usize] = None;
            }
            Event::Finished => {
                self.runs.remove(&entry.client);
                (self.ports, self.busy) = Default::default();
            }
            _ => {}
        }
    }
}
