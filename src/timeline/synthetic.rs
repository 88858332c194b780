//! A made-up run, for the tests of what draws, records and reports one.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    event::{Entry, Event, NoticeKind, Reading, Whose},
    measurement::{Extremes, Measurement},
    segment::{Axis, End, Segment, SweepPoint},
};
use crate::{
    counters::{
        adapter::Adapter,
        cpu::{Classes, Core, CpuReading},
        port::{Counter, Owner, PortReading, Status},
        sampler::Observation,
        sysfs::PortId,
    },
    engine::{
        distribution::Distribution,
        endpoint::Endpoint,
        loops::PeerKind,
        meter::{Outcome, SAMPLE_NANOS, Tally},
        payload::scramble,
        plan::{Plan, Side},
        worker::{EngineFacts, Features},
    },
    text::Text,
};

pub fn end(host: &str) -> End {
    let endpoint = Endpoint {
        device: "demo0".into(),
        port: Some(1),
        kind: "RoCE v2".into(),
        mtu: Some(4096),
        ..Endpoint::default()
    };
    let features = Some(Features { extended_posts: true, extended_polls: true, ..Features::default() });
    let engine =
        EngineFacts { device: "demo0".into(), port: Some(1), core: Some(3), features, ..EngineFacts::default() };
    End { host: host.into(), endpoints: vec![endpoint], engines: vec![engine], facts: None }
}

pub fn segment(index: usize, plan: Plan, sweep: Option<SweepPoint>) -> Arc<Segment> {
    let (here, peer) = (end("here"), end("there"));
    Arc::new(Segment {
        index,
        plan,
        side: Side::Client,
        here,
        peer,
        peer_kind: PeerKind::Ours,
        is_local: false,
        sweep,
        wiring: Default::default(),
    })
}

/// Half a second of a port, in which each of these counters rose by so much.
pub fn port(rises: &[(&str, u64)]) -> PortReading {
    let counter = |(name, rise): &(&str, u64)| {
        (
            (*name).into(),
            Counter { value: Some(rise.saturating_mul(1000)), delta: Some(*rise), seconds: 0.5, status: Status::Ok },
        )
    };
    PortReading {
        id: PortId { device: "demo0".into(), port: Some(1) },
        state: Some("active".into()),
        rate_gbps: Some(100.0),
        adapter: Arc::new(Adapter {
            driver: Some("mlx5".into()),
            link_layer: Some("Ethernet".into()),
            ..Adapter::default()
        }),
        seconds: 0.5,
        counters: rises.iter().map(counter).collect(),
        owners: None,
    }
}

pub fn cpu() -> CpuReading {
    let core = |number: usize| {
        let classes = Classes {
            user: if number == 3 { 1.0 } else { 0.1 },
            softirq: if number == 0 { 0.2 } else { 0.0 },
            ..Classes::default()
        };
        let (megahertz, governor) = (Some(3000), Some("performance".into()));
        Core {
            number,
            busy: classes.user + classes.softirq,
            classes,
            interrupts_per_second: Some(250.0),
            megahertz,
            governor,
        }
    };
    CpuReading { seconds: 0.5, busy: 0.375, cores: (0..4).map(core).collect(), engines: Some(1.0) }
}

/// Plays a run into a sink, on a clock of its own.
pub struct Player<Sink: FnMut(Entry)> {
    pub sink: Sink,
    pub at: Duration,
    pub client: u64,
    /// How many samples' time each reading covers.
    pub pace: u64,
    /// The wall clock at the start.
    pub epoch: SystemTime,
    pub extra_counters: Vec<Text>,
    pub cpu: Arc<CpuReading>,
    totals: BTreeMap<(Whose, Text), u64>,
    latencies: Vec<Distribution>,
}

impl<Sink: FnMut(Entry)> Player<Sink> {
    pub fn new(sink: Sink) -> Self {
        let sample = |seed: u64| {
            40_000 + scramble(seed) % 8000 + scramble(!seed) % 8000 + 30_000_000 / (1 + scramble(seed << 20) % 9973)
        };
        let latencies =
            (0..16).map(|set| (0..400).map(|n| sample(set * 400 + n)).collect::<Distribution>().coarsened()).collect();
        Self {
            sink,
            at: Duration::ZERO,
            client: 0,
            pace: 1,
            epoch: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            extra_counters: Vec::new(),
            totals: BTreeMap::new(),
            cpu: Arc::new(cpu()),
            latencies,
        }
    }

    pub fn send(&mut self, event: Event) {
        let time = self.epoch + self.at;
        (self.sink)(Entry { at: self.at, time, client: self.client, event });
    }

    pub fn observe(&mut self, whose: Whose, mut port: PortReading) {
        port.seconds *= self.pace as f64;
        for (name, counter) in &mut port.counters {
            let total = self.totals.entry((whose, name.clone())).or_default();
            *total = total.saturating_add(counter.delta.unwrap_or(0));
            (counter.value, counter.seconds) = (Some(*total), port.seconds as f32);
        }
        let observation = Observation { ports: vec![Arc::new(port)], cpu: Some(self.cpu.clone()), alerts: Vec::new() };
        self.send(Event::Observed(whose, Arc::new(observation)));
    }

    /// A real port has hundreds of counters, of which some dozens move with the traffic.
    fn background(&self, sample: u64) -> impl Iterator<Item = (Text, Counter)> {
        self.extra_counters.iter().zip(0..).map(move |(name, number)| {
            let rise = if number < 20 {
                (1 << (14 + number)) + scramble(sample << 8 | number) % (1 << (8 + number))
            } else {
                0
            };
            (name.clone(), Counter { value: None, delta: Some(rise), seconds: 0.5, status: Status::Ok })
        })
    }

    /// About 90 Gb/s for large messages, with a dip and lost packets at the 77th sample of every thousand.
    pub fn play(&mut self, segment: Arc<Segment>, samples: u64) -> Measurement {
        self.send(Event::Began(segment.clone()));
        let (size, qps) = (u64::from(segment.plan.size), u64::from(segment.plan.qps));
        let (usual, step) = (1_130_000_000 * self.pace / (size + 500), SAMPLE_NANOS * self.pace);
        let (mut messages, mut whole, mut extremes) = (0, Distribution::default(), Extremes::default());
        for sample in 1..=samples {
            self.at += Duration::from_nanos(step);
            let latency = self.latencies[scramble(sample) as usize % self.latencies.len()].clone();
            messages += if sample % 1000 == 77 { usual / 4 } else { usual - scramble(sample) % (usual / 50 + 1) };
            whole.merge(&latency);
            let reading = Reading {
                elapsed_ns: sample * step,
                messages,
                waited_ns: sample * step / 2,
                latency,
                latency_since_ns: None,
            };
            extremes.add(&reading, 0..u64::MAX);
            self.send(Event::Reading(reading));
            if sample % 5 == 0 {
                let (words, lost) =
                    (usual * (size + 82) * 5 / 4 + scramble(sample) % 99_999, 38 * u64::from(sample % 1000 == 80));
                let ends = [
                    (
                        Whose::Here,
                        [
                            ("counters/port_xmit_data", words),
                            ("counters/port_rcv_data", words / 900),
                            ("hw_counters/packet_seq_err", lost),
                        ],
                    ),
                    (
                        Whose::Peer,
                        [
                            ("counters/port_xmit_data", words / 900),
                            ("counters/port_rcv_data", words),
                            ("hw_counters/out_of_sequence", lost),
                        ],
                    ),
                ];
                for (whose, rises) in ends {
                    let mut port = port(&rises);
                    port.counters.extend(self.background(sample));
                    self.observe(whose, port);
                }
            }
        }
        let mut lanes = vec![messages / (qps * 2 - 1) * 2; qps as usize - 1];
        lanes.push(messages - lanes.iter().sum::<u64>());
        let sent = Tally { lanes, nanos: samples * step, whole: messages, peak: None };
        Measurement::new(
            segment,
            &[Outcome { cpu_ns: sent.nanos, sent, latency: whole, ..Outcome::default() }],
            &[],
            extremes,
            true,
        )
    }

    pub fn complete(&mut self, segment: Arc<Segment>, samples: u64) {
        let measurement = self.play(segment, samples);
        self.send(Event::Ended(Arc::new(measurement)));
    }

    /// Three ports for this many seconds. The second goes down halfway, and the third has a bad cable.
    pub fn watch(&mut self, seconds: u64) {
        self.send(Event::Watching(Arc::new(End { endpoints: Vec::new(), ..end("here") })));
        for round in 1..=seconds * 2 {
            self.at += Duration::from_millis(500);
            let port = |number: u64| {
                let is_up = number != 1 || round < seconds;
                let words = (900_000_000 + scramble(round + number) % 400_000_000) * u64::from(is_up);
                let rises = [
                    ("counters/port_xmit_data", words),
                    ("counters/port_rcv_data", words / 3),
                    ("counters/symbol_error", number / 2 * (round % 3)),
                ];
                let (id, state) = (
                    PortId { device: format!("demo{number}").into(), port: Some(1) },
                    if is_up { "active" } else { "down" },
                );
                let owners = Some(vec![Owner { pid: Some(4242), name: "trainer".into(), qps: 16 }]);
                Arc::new(PortReading {
                    id,
                    state: Some(state.into()),
                    rate_gbps: is_up.then_some(100.0),
                    owners,
                    ..port(&rises)
                })
            };
            self.send(Event::Observed(
                Whose::Here,
                Arc::new(Observation {
                    ports: (0..3).map(port).collect(),
                    cpu: Some(self.cpu.clone()),
                    alerts: Vec::new(),
                }),
            ));
        }
    }

    /// A sweep, then a run with one change, still going.
    pub fn visit(&mut self) {
        let plan = Plan { qps: 4, ..Plan::default() };
        self.send(Event::Connecting(plan.test, Some("there".into())));
        for index in 0..10 {
            let point = SweepPoint { axis: Axis::Size, index, count: 10, first: 64, last: 32768 };
            self.complete(segment(index, Plan { size: 64 << index, ..plan.clone() }, Some(point)), 5);
        }
        self.send(Event::Finished);
        self.send(Event::Connecting(plan.test, Some("there".into())));
        self.complete(segment(0, Plan { size: 2048, ..plan.clone() }, None), 60);
        self.send(Event::Notice(NoticeKind::PlanChanged, "size 4 KiB".into()));
        self.play(segment(1, Plan { size: 4096, ..plan }, None), 150);
    }
}
