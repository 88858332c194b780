//! Turns records back into entries. Latencies and counters can be joined over a longer stride, which is far faster.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::format::{Changes, Load, MOST_PORTS, Record, Tick, is_slow};
use crate::{
    counters::{
        cpu::{Classes, Core, CpuReading},
        port::{PortReading, Status},
        sampler::Observation,
    },
    engine::distribution::packed::Packed,
    timeline::{
        event::{Entry, Event, Reading, Whose},
        measurement::{Extremes, Measurement},
        segment::Segment,
    },
};

struct Slot {
    whose: Whose,
    reading: Arc<PortReading>,
    is_gauge: Vec<bool>,
    /// What has come since `reading` was given out, for each counter.
    changes: Vec<Option<u64>>,
    micros: Option<[u64; 2]>,
}

impl Slot {
    fn add(&mut self, changes: &Changes) {
        let micros = self.micros.get_or_insert_default();
        micros.iter_mut().zip(changes.micros).for_each(|(sum, more)| *sum += u64::from(more));
        for &(place, change) in &changes.counters {
            if let Some((sum, is_gauge)) =
                self.changes.get_mut(usize::from(place)).zip(self.is_gauge.get(usize::from(place)))
            {
                *sum = Some(if *is_gauge { change } else { sum.unwrap_or(0).saturating_add(change) });
            }
        }
    }

    fn take(&mut self) -> Option<Arc<PortReading>> {
        let (seconds, reading) =
            (self.micros.take()?.map(|micros| micros as f64 / 1e6), Arc::make_mut(&mut self.reading));
        reading.seconds = if seconds[0] > 0.0 { seconds[0] } else { seconds[1] };
        for ((name, counter), change) in reading.counters.iter_mut().zip(self.changes.iter_mut().map(Option::take)) {
            (counter.value, counter.delta) = match counter.status {
                Status::Ok => {
                    (counter.value.map(|value| value.saturating_add(change.unwrap_or(0))), change.or(Some(0)))
                }
                _ => (change.or(counter.value), None),
            };
            counter.seconds = seconds[usize::from(is_slow(name))] as f32;
        }
        Some(self.reading.clone())
    }
}

/// The segment that has begun and not ended.
struct Unfinished {
    segment: Arc<Segment>,
    began: u64,
    last: (u64, u64),
    latency: Packed,
    extremes: Extremes,
}

#[derive(Default)]
pub struct Decoder {
    pub entries: VecDeque<Entry>,
    pub stride: Duration,
    /// The time of the latest record.
    pub at: u64,
    clock: i64,
    given_at: u64,
    slots: BTreeMap<u16, Slot>,
    /// The latest loads, each with the sum and the number of its host's shares in this stride.
    cpus: [Option<(Load, u64, u64)>; 2],
    /// The latencies that wait for the stride's end, and since when in the segment.
    latency: Option<(u64, Packed)>,
    probe: Packed,
    /// Held back, to carry those latencies.
    reading: Option<Reading>,
    unfinished: Option<Unfinished>,
    is_finished: bool,
}

fn cpu_reading((load, busy, count): (Load, u64, u64), seconds: f64) -> CpuReading {
    let core = |(number, shares): (u16, [u8; 6])| {
        let [user, system, irq, softirq, iowait, steal] = shares.map(|share| f32::from(share) / 100.0);
        Core {
            number: number.into(),
            busy: user + system + irq + softirq + steal,
            classes: Classes { user, system, irq, softirq, iowait, steal },
            ..Core::default()
        }
    };
    let mut cores: Vec<Core> = load.cores.into_iter().map(core).collect();
    cores.sort_by_key(|core| core.number);
    CpuReading {
        seconds,
        busy: busy as f32 / count as f32 / 1e3,
        cores,
        engines: load.engines.map(|cores| cores as f32 / 1e3),
    }
}

impl Decoder {
    pub fn push(&mut self, at: u64, event: Event) {
        match &event {
            Event::Began(segment) => {
                self.unfinished = Some(Unfinished {
                    segment: segment.clone(),
                    began: at,
                    last: (0, 0),
                    latency: Packed::default(),
                    extremes: Extremes::default(),
                })
            }
            Event::Ended(_) => self.unfinished = None,
            Event::Connecting(..) | Event::Watching(_) | Event::Finished => {
                self.is_finished = matches!(event, Event::Finished)
            }
            _ => {}
        }
        let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(at.saturating_add_signed(self.clock));
        self.entries.push_back(Entry { at: Duration::from_nanos(at), time, client: 0, event });
    }

    pub fn take(&mut self, record: Record) {
        match record {
            Record::Head { .. } => {}
            Record::Clock(offset) => {
                self.give_out();
                self.clock = offset;
            }
            Record::Event(at, event) => {
                self.give_out();
                self.at = at;
                self.push(at, event);
            }
            Record::Port { at, slot, whose, reading } if usize::from(slot) < MOST_PORTS => {
                let earlier = self.slots.get_mut(&slot).and_then(Slot::take);
                self.observe(self.at, whose, earlier.into_iter().collect(), None);
                let is_gauge: Vec<bool> =
                    reading.counters.values().map(|counter| counter.status == Status::Gauge).collect();
                self.slots.insert(
                    slot,
                    Slot {
                        whose,
                        reading: reading.clone(),
                        changes: vec![None; is_gauge.len()],
                        is_gauge,
                        micros: None,
                    },
                );
                self.observe(at, whose, vec![reading], None);
            }
            Record::Port { .. } => {}
            Record::Tick(tick) => self.tick(*tick),
        }
    }

    fn tick(&mut self, tick: Tick) {
        // A recording that began late, or a part by itself, does not reach back to the program's start.
        self.given_at = if self.at == 0 { tick.at.saturating_sub(1_000_000_000) } else { self.given_at };
        self.at = tick.at;
        let ((mut elapsed_ns, mut messages), mut step) = (tick.before, (0u64, 0u64));
        for (length, count) in tick.samples {
            step = (step.0.wrapping_add_signed(length), step.1.wrapping_add_signed(count));
            (elapsed_ns, messages) = (elapsed_ns.wrapping_add(step.0), messages.wrapping_add(step.1));
            self.give_reading();
            self.reading = Some(Reading { elapsed_ns, messages, ..Reading::default() });
        }
        if !tick.latency.is_empty() {
            self.latency.get_or_insert_with(|| (tick.before.0, Packed::default())).1.merge(&tick.latency);
        }
        self.probe.merge(&tick.probe);
        tick.ports
            .iter()
            .for_each(|changes| self.slots.get_mut(&changes.slot).into_iter().for_each(|slot| slot.add(changes)));
        for (kept, load) in self.cpus.iter_mut().zip(tick.cpus).filter_map(|(kept, load)| Some((kept, load?))) {
            let (sum, count) = kept.as_ref().map_or((0, 0), |(_, sum, count)| (*sum, *count));
            *kept = Some((load.clone(), sum + u64::from(load.busy), count + 1));
        }
        if Duration::from_nanos(self.at.saturating_sub(self.given_at)) >= self.stride {
            self.give_out();
        }
    }

    fn give_reading(&mut self) {
        let (Some(reading), Some(unfinished)) = (self.reading.take(), &mut self.unfinished) else { return };
        unfinished.last = (reading.elapsed_ns, reading.messages);
        unfinished.extremes.add(&reading, 0..u64::MAX);
        let at = unfinished.began.saturating_add(reading.elapsed_ns).min(self.at);
        self.push(at, Event::Reading(reading));
    }

    fn observe(&mut self, at: u64, whose: Whose, ports: Vec<Arc<PortReading>>, cpu: Option<CpuReading>) {
        if !ports.is_empty() || cpu.is_some() {
            self.push(
                at,
                Event::Observed(whose, Arc::new(Observation { ports, cpu: cpu.map(Arc::new), alerts: Vec::new() })),
            );
        }
    }

    /// Everything that waits for the stride's end.
    pub fn give_out(&mut self) {
        if let (Some(reading), Some((since, latency))) = (&mut self.reading, self.latency.take()) {
            (reading.latency, reading.latency_since_ns) = (latency.unpack(), Some(since));
            self.unfinished.iter_mut().for_each(|unfinished| unfinished.latency.merge(&latency));
        }
        self.give_reading();
        if !self.probe.is_empty() {
            let latency = std::mem::take(&mut self.probe).unpack();
            self.push(self.at, Event::Probe { idle: false, latency });
        }
        let seconds = self.at.saturating_sub(std::mem::replace(&mut self.given_at, self.at)) as f64 / 1e9;
        for whose in Whose::BOTH {
            let ports = self.slots.values_mut().filter(|slot| slot.whose == whose).filter_map(Slot::take).collect();
            let cpu = self.cpus[whose as usize].take().map(|cpu| cpu_reading(cpu, seconds));
            self.observe(self.at, whose, ports, cpu);
        }
    }

    /// Ends a run that the recording left open, with a result from what was saved. Returns whether it had to.
    pub fn conclude(&mut self) -> bool {
        self.give_out();
        if let Some(Unfinished { segment, last: (elapsed_ns, messages), latency, extremes, .. }) =
            self.unfinished.take()
        {
            let last = Reading { elapsed_ns, messages, latency: latency.unpack(), ..Reading::default() };
            self.push(self.at, Event::Ended(Arc::new(Measurement::salvaged(segment, &last, extremes))));
        }
        let was_open = !self.is_finished;
        if was_open {
            self.push(self.at, Event::Finished);
        }
        was_open
    }
}
