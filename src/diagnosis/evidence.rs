//! The last few seconds at both ends, as the rules see them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use crate::{
    counters::{
        catalogue::{self, Meaning, Signal},
        cpu::CpuReading,
        port::PortReading,
        sampler::Observation,
        sysfs::PortId,
    },
    engine::{distribution::Distribution, plan::Plan},
    text::Text,
    timeline::{
        event::{Reading, Whose},
        finding::{Ceiling, Subject},
        segment::{End, Meeting, Segment},
    },
    units,
};

/// Seconds of history that the rules weigh.
pub const WINDOW: f64 = 2.2;
/// A peer chooses how many it reports.
const MOST_PORTS: usize = 256;
const MOST_RISES: usize = 8192;

pub struct Rise {
    pub at: f64,
    pub name: Text,
    pub meaning: &'static Meaning,
    pub amount: u64,
}

pub struct Port {
    pub subject: Subject,
    pub reading: Arc<PortReading>,
    pub rises: VecDeque<Rise>,
    pub was_active: bool,
    pub best_rate_gbps: Option<f64>,
}

/// `name +12, name +3`.
pub fn listed<'a>(rises: impl Iterator<Item = &'a Rise>) -> Option<String> {
    let mut sums: BTreeMap<&str, u64> = BTreeMap::new();
    for rise in rises {
        let sum = sums.entry(catalogue::short(&rise.name)).or_default();
        *sum = sum.saturating_add(rise.amount);
    }
    let sums: Vec<String> =
        sums.iter().take(6).map(|(name, sum)| format!("{name} +{}", units::count(*sum as f64))).collect();
    (!sums.is_empty()).then(|| sums.join(", "))
}

impl Port {
    pub fn showing<'a>(&'a self, signals: &'a [Signal]) -> impl Iterator<Item = &'a Rise> {
        self.rises.iter().filter(|rise| rise.meaning.signal.is_some_and(|signal| signals.contains(&signal)))
    }

    pub fn is_in(&self, state: &str) -> bool {
        self.reading.state.as_deref() == Some(state)
    }
}

#[derive(Default)]
pub struct EndEvidence {
    pub end: End,
    pub ports: BTreeMap<PortId, Port>,
    pub cpu: Option<Arc<CpuReading>>,
    pub heard_at: f64,
}

impl EndEvidence {
    /// The rises with these signals since a time. Nothing, where no port has such a counter.
    pub fn count_since(&self, signal: Signal, since: f64) -> Option<u64> {
        let sum = |port: &Port| {
            port.showing(&[signal])
                .filter(|rise| rise.at > since)
                .fold(0, |sum: u64, rise| sum.saturating_add(rise.amount))
        };
        self.ports.values().filter(|port| port.reading.has_signal(signal)).map(sum).reduce(u64::saturating_add)
    }

    pub fn shows(&self, signals: &[Signal]) -> bool {
        self.ports.values().any(|port| port.showing(signals).next().is_some())
    }
}

#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub seconds: f64,
    pub messages: u64,
    pub waited_ns: u64,
}

/// The present segment.
pub struct Traffic {
    pub segment: Arc<Segment>,
    pub began: f64,
    pub ceiling: Option<Ceiling>,
    pub is_over: bool,
    /// When a message last completed, in seconds of the segment.
    pub progressed: f64,
    /// The latencies of the last whole window, and of the one that is filling, with its start.
    pub latency: Distribution,
    filling: (f64, Distribution),
    marks: VecDeque<Mark>,
}

impl Traffic {
    pub fn plan(&self) -> &Plan {
        &self.segment.plan
    }

    pub fn latest(&self) -> Mark {
        self.marks.back().copied().unwrap_or_default()
    }

    /// What the window added.
    pub fn recent(&self) -> Mark {
        let (first, last) = (self.marks.front().copied().unwrap_or_default(), self.latest());
        Mark {
            seconds: last.seconds - first.seconds,
            messages: last.messages.saturating_sub(first.messages),
            waited_ns: last.waited_ns.saturating_sub(first.waited_ns),
        }
    }
}

#[derive(Default)]
pub struct Evidence {
    pub now: f64,
    pub ends: [EndEvidence; 2],
    /// There is a test, and not just a watch.
    pub has_met: bool,
    pub is_local: bool,
    pub traffic: Option<Traffic>,
    /// The run has failed for want of an answer.
    pub has_given_up: bool,
}

impl Evidence {
    pub fn end(&self, whose: Whose) -> &EndEvidence {
        &self.ends[whose as usize]
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.ends.iter().flat_map(|end| end.ports.values())
    }

    /// A test within one port reports it twice.
    pub fn is_echo(&self, whose: Whose) -> bool {
        whose == Whose::Peer && self.is_local && self.ends[0].end.ports() == self.ends[1].end.ports()
    }

    /// An end as a whole, with its port where it has just one.
    pub fn subject(&self, whose: Whose) -> Subject {
        let whose = if self.is_echo(whose) { Whose::Here } else { whose };
        let end = &self.end(whose).end;
        Subject { whose, host: end.host.clone(), port: <[PortId; 1]>::try_from(end.ports()).ok().map(|[port]| port) }
    }

    /// `place: name +12; place: name +3`, over both ends.
    pub fn describe(&self, signals: &[Signal]) -> String {
        let at_port = |port: &Port| Some(format!("{}: {}", port.subject, listed(port.showing(signals))?));
        self.ports().filter_map(at_port).take(4).collect::<Vec<String>>().join("; ")
    }

    pub fn meet(&mut self, meeting: &Meeting) {
        (self.has_met, self.is_local, self.has_given_up) = (true, meeting.is_local, false);
        (self.ends[0].end, self.ends[1].end) = (meeting.here.clone(), meeting.peer.clone());
        let is_echo = self.is_echo(Whose::Peer);
        for EndEvidence { end, ports, .. } in &mut self.ends {
            ports.retain(|id, port| end.ports().contains(id) && !(is_echo && port.subject.whose == Whose::Peer));
            ports.values_mut().for_each(|port| port.subject.host = end.host.clone());
        }
    }

    /// What the peer last said is no longer news.
    pub fn part(&mut self) {
        (self.traffic, self.has_given_up) = (None, false);
        self.ends[Whose::Peer as usize].ports.clear();
    }

    pub fn begin(&mut self, segment: Arc<Segment>) {
        (self.ends[0].end, self.ends[1].end) = (segment.here.clone(), segment.peer.clone());
        (self.has_met, self.is_local) = (true, segment.is_local);
        let (latency, filling, marks) = (Distribution::default(), Default::default(), [Mark::default()].into());
        self.traffic = Some(Traffic {
            segment,
            began: self.now,
            ceiling: None,
            is_over: false,
            progressed: 0.0,
            latency,
            filling,
            marks,
        });
    }

    pub fn advance(&mut self, reading: &Reading) {
        let Some(traffic) = &mut self.traffic else { return };
        let seconds = reading.elapsed_ns as f64 / 1e9;
        if reading.messages > traffic.latest().messages {
            traffic.progressed = seconds;
        }
        traffic.marks.push_back(Mark { seconds, messages: reading.messages, waited_ns: reading.waited_ns });
        while traffic.marks.len() > 64 || traffic.marks.get(1).is_some_and(|next| seconds - next.seconds >= WINDOW) {
            traffic.marks.pop_front();
        }
        if traffic.plan().test.is_latency() {
            traffic.filling.1.merge(&reading.latency);
            if seconds - traffic.filling.0 >= WINDOW {
                traffic.latency = std::mem::replace(&mut traffic.filling, (seconds, Distribution::default())).1;
            }
        }
    }

    /// Returns the changes of state, in words.
    pub fn observe(&mut self, whose: Whose, observation: &Observation) -> Vec<String> {
        let (now, is_echo, mut changes) = (self.now, self.is_echo(whose), Vec::new());
        for port in self.ends.iter_mut().flat_map(|end| end.ports.values_mut()) {
            while port.rises.pop_front_if(|rise| now - rise.at > WINDOW).is_some() {}
        }
        let EndEvidence { end, ports, cpu, heard_at } = &mut self.ends[whose as usize];
        *heard_at = now;
        *cpu = observation.cpu.clone().or(cpu.take());
        for reading in observation.ports.iter().filter(|_| !is_echo) {
            if ports.len() >= MOST_PORTS && !ports.contains_key(&reading.id) {
                continue;
            }
            let port = ports.entry(reading.id.clone()).or_insert_with(|| Port {
                subject: Subject { whose, host: end.host.clone(), port: Some(reading.id.clone()) },
                reading: reading.clone(),
                rises: VecDeque::new(),
                was_active: false,
                best_rate_gbps: None,
            });
            if let Some(state) = reading.state.as_ref().filter(|_| reading.state != port.reading.state) {
                changes.push(format!("{} is {state}", port.subject));
            }
            let room = MOST_RISES.saturating_sub(port.rises.len());
            port.rises.extend(reading.risen().take(room).map(|(name, amount)| Rise {
                at: now,
                name: name.clone(),
                meaning: reading.meaning(name),
                amount,
            }));
            port.best_rate_gbps = port.best_rate_gbps.into_iter().chain(reading.rate_gbps).reduce(f64::max);
            port.reading = reading.clone();
            port.was_active |= port.is_in("active");
        }
        changes
    }
}
