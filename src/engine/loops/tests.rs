//! The loops against a simulated device and an injected clock.

use std::{cell::Cell, collections::VecDeque, rc::Rc};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::engine::{
    layout::CYCLE,
    memory::{Backing, Memory},
    meter::Outcome,
    plan::{Rate, Test},
    ring::{self, Sample},
};

/// Moves on by `step` at every reading.
#[derive(Clone)]
struct Stepping {
    now: Rc<Cell<u64>>,
    step: u64,
}

impl Clock for Stepping {
    fn now(&self) -> u64 {
        self.now.replace(self.now.get() + self.step)
    }

    fn sleep(&self, nanos: u64) {
        self.now.set(self.now.get() + nanos);
    }
}

/// Like an adapter, it frees a request's slot only when a later signalled one has been polled.
struct Simulated {
    memory: Memory,
    clock: Stepping,
    depth: u64,
    list: u64,
    /// For each lane: posted, rung and retired.
    lanes: Vec<[u64; 3]>,
    signalled: VecDeque<(u64, u64, Ticket)>,
    batch: usize,
    delay: fn(u64) -> u64,
}

impl Transport for Simulated {
    fn begin(&mut self, _size: u32) {}

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn post(&mut self, lane: usize, messages: u32, ticket: Option<Ticket>) -> Result<()> {
        let [posted, _, retired] = &mut self.lanes[lane];
        *posted += u64::from(messages);
        assert!(*posted - *retired <= self.depth, "the send queue overran");
        self.signalled.extend(ticket.map(|ticket| (self.clock.now.get() + (self.delay)(*posted), *posted, ticket)));
        Ok(())
    }

    fn flush(&mut self, lane: usize) -> Result<()> {
        let [posted, rung, _] = &mut self.lanes[lane];
        assert!(*posted == *rung || *rung % self.list == 0, "a short list was not the last");
        *rung = *posted;
        Ok(())
    }

    fn poll_completions(&mut self, completions: &mut Vec<Ticket>) -> Result<()> {
        while completions.len() < self.batch
            && let Some((_, number, ticket)) = self.signalled.pop_front_if(|(due, ..)| *due <= self.clock.now.get())
        {
            let [_, rung, retired] = &mut self.lanes[usize::from(ticket.lane)];
            assert!(number <= *rung && number - *retired == u64::from(ticket.messages));
            *retired = number;
            completions.push(ticket);
        }
        Ok(())
    }

    fn poll_arrivals(&mut self, _arrivals: &mut Vec<Arrival>) -> Result<()> {
        Ok(())
    }

    fn replenish(&mut self) -> Result<()> {
        Ok(())
    }

    fn sleep(&mut self, _nanos: u64) -> Result<()> {
        Ok(())
    }
}

struct Ran {
    ended: Result<()>,
    outcome: Outcome,
    posted: Vec<u64>,
    samples: Vec<Sample>,
}

/// Nobody reads the ring until the run is over.
fn simulate(plan: &Plan, step: u64, batch: usize, delay: fn(u64) -> u64) -> Ran {
    plan.check().unwrap();
    let (clock, lanes) = (Stepping { now: Rc::default(), step }, plan.qps as usize);
    let memory = Memory::new(CYCLE, &Backing::Ordinary, None).unwrap();
    let (depth, list) = (plan.tx_depth.into(), plan.post_list.into());
    let mut device = Simulated {
        memory,
        clock: clock.clone(),
        depth,
        list,
        lanes: vec![[0; 3]; lanes],
        signalled: VecDeque::new(),
        batch,
        delay,
    };
    let run = Run { size: plan.size, length: plan.length, margin_ns: plan.margin_ns, peer: PeerKind::Ours };
    let (engine_end, mut watcher) = ring::pair();
    let mut meter = Meter::new(clock, engine_end, run.schedule(plan), lanes);
    let layout = Layout::new(plan, Side::Client, lanes, CYCLE);
    let ended = Loops::new(&mut device, &mut meter, plan, layout, Side::Client, run).run(&mut Turn::default(), drop);
    let posted = device.lanes.iter().map(|[posted, ..]| *posted).collect();
    Ran { ended, outcome: meter.outcome(), posted, samples: std::iter::from_fn(|| watcher.sample()).collect() }
}

fn queues() -> impl Strategy<Value = Plan> {
    (1..200u32).prop_flat_map(|depth| (Just(depth), 1..=depth, prop::option::of(1..=depth), 1..40u32)).prop_map(
        |(tx_depth, post_list, cq_mod, qps)| Plan { tx_depth, post_list, cq_mod, qps, size: 2, ..Plan::default() },
    )
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(18515), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_queue_shape_ends_and_posts_exactly_n_times_q(plan in queues(), n in 1..700u64, batch in 1..=POLL_BATCH) {
        let ran = simulate(&Plan { length: Length::Messages(n), ..plan.clone() }, 1000, batch, |number| number % 7 * 3000);
        prop_assert_eq!(ran.ended, Ok(()));
        prop_assert_eq!(&ran.posted, &vec![n; plan.qps as usize]);
        prop_assert_eq!(&ran.outcome.sent.lanes, &ran.posted);
    }

    #[test]
    fn any_timed_run_counts_all_that_it_posted(plan in queues(), batch in 1..=POLL_BATCH) {
        let ran = simulate(&Plan { length: Length::Nanos(300_000), ..plan }, 1000, batch, |_| 0);
        prop_assert_eq!(ran.ended, Ok(()));
        prop_assert_eq!(ran.outcome.sent.lanes, ran.posted);
    }
}

#[test]
fn a_run_of_57_hours_with_a_full_ring_has_exact_totals() {
    const NANOS: u64 = 57 * 3600 * SECOND;
    let ran = simulate(
        &Plan { length: Length::Nanos(NANOS), size: 2, tx_depth: 16384, cq_mod: Some(1024), ..Plan::default() },
        SECOND / 20,
        64,
        |_| 0,
    );
    assert_eq!((ran.ended, &ran.outcome.sent.lanes), (Ok(()), &ran.posted));
    assert!(ran.posted[0] > u64::from(u32::MAX / 2) && (NANOS..NANOS + 5 * SECOND).contains(&ran.outcome.sent.nanos));
    let published: u64 =
        ran.samples.iter().chain([&ran.outcome.last_sample]).map(|sample| sample.latency.count()).sum();
    assert_eq!((ran.samples.len(), published), (16, ran.outcome.latency.count()));
}

#[test]
fn pacing_holds_from_a_megabit_to_a_hundred_gigabits() {
    for (bits, burst) in [(1e6, None), (65e9, Some(50)), (100e9, None)] {
        let plan = Plan {
            rate: Some(Rate::BitsPerSecond(bits)),
            burst,
            qps: 3,
            length: Length::Nanos(2 * SECOND),
            ..Plan::default()
        };
        let sent = simulate(&plan, 2000, 64, |_| 0).outcome.sent;
        let achieved = sent.whole as f64 * 65536.0 * 8.0 / (sent.nanos as f64 / 1e9);
        assert!((achieved / bits - 1.0).abs() < 0.001, "{achieved} for {bits}");
    }
}

#[test]
fn alternating_latencies_keep_their_deviation() {
    let plan = Plan { length: Length::Messages(1000), ..Plan::new(Test::ReadLat) };
    let summary = simulate(&plan, 10, 1, |number| 1000 + number % 2 * 600).outcome.latency.summary().unwrap();
    assert_eq!((summary.stdev, summary.max - summary.min), (300.0, 600));
}

#[test]
fn a_paced_latency_test_charges_a_stall_to_the_messages_that_waited() {
    let plan = Plan {
        length: Length::Messages(1000),
        rate: Some(Rate::MessagesPerSecond(1000.0)),
        ..Plan::new(Test::ReadLat)
    };
    let summary = simulate(&plan, 1000, 1, |number| if number == 500 { SECOND / 10 } else { 1000 })
        .outcome
        .latency
        .summary()
        .unwrap();
    assert!(summary.p50 < 10_000 && summary.p99 > 85_000_000, "{summary:?}");
}

#[test]
fn a_silent_path_ends_the_run() {
    for test in [Test::WriteBw, Test::ReadLat] {
        let ran = simulate(&Plan { length: Length::Messages(10), ..Plan::new(test) }, 1_000_000, 1, |_| u64::MAX / 2);
        assert_eq!(ran.ended.unwrap_err().cause, crate::failure::Cause::NoResponse);
    }
}
