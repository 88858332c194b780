//! Turns entries into records. Details are gathered, and written once a second.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::format::{Changes, Load, MOST_PORTS, Record, Tick, is_slow};
use crate::{
    counters::{
        cpu::{Classes, Core, CpuReading},
        port::{Counter, PortReading, Status},
        sysfs::PortId,
    },
    timeline::event::{Entry, Event, Reading, Whose},
    units::nanos,
};

const TICK: Duration = Duration::from_millis(950);
/// A larger difference between the two clocks is a step.
const CLOCK_SLACK_NANOS: u64 = 20_000_000;
const CORES_KEPT: usize = 4;

struct Slot {
    number: u16,
    /// As a reader of the records knows it.
    written: Option<Arc<PortReading>>,
    gathered: Option<PortReading>,
}

#[derive(Default)]
pub struct Encoder {
    clock: Option<i64>,
    ticked_at: Duration,
    tick: Tick,
    /// The segment's latest totals, and the size of the latest sample in this tick.
    totals: (u64, u64),
    step: (u64, u64),
    slots: BTreeMap<(Whose, PortId), Slot>,
}

fn load(cpu: &CpuReading) -> Load {
    let mut cores: Vec<&Core> = cpu.cores.iter().collect();
    cores.sort_by(|a, b| b.busy.total_cmp(&a.busy));
    let core = |core: &&Core| {
        let Classes { user, system, irq, softirq, iowait, steal } = core.classes;
        (core.number as u16, [user, system, irq, softirq, iowait, steal].map(|share| (share * 100.0).round() as u8))
    };
    Load {
        busy: (cpu.busy * 1e3).round() as u16,
        engines: cpu.engines.map(|cores| (cores * 1e3).round() as u32),
        cores: cores.iter().take(CORES_KEPT).map(core).collect(),
    }
}

/// Nothing, if more has changed than a rise of some counters.
fn changes(slot: u16, before: &PortReading, now: &PortReading) -> Option<Changes> {
    let is_alike = (&before.state, before.rate_gbps, &before.adapter, &before.owners)
        == (&now.state, now.rate_gbps, &now.adapter, &now.owners);
    let mut changes = (is_alike && before.counters.keys().eq(now.counters.keys())).then_some(Changes {
        slot,
        micros: [0; 2],
        counters: Vec::new(),
    })?;
    for (place, ((name, now), before)) in now.counters.iter().zip(before.counters.values()).enumerate() {
        let Counter { value, delta, seconds, status } = *now;
        let change = match status {
            _ if status != before.status => return None,
            Status::Ok => Some(delta?)
                .filter(|delta| before.value.and_then(|before| before.checked_add(*delta)) == value)
                .map(|delta| (delta > 0).then_some(delta))?,
            Status::Gauge => value.filter(|_| value != before.value),
            _ => (value == before.value).then_some(None)?,
        };
        changes.counters.extend(change.map(|change| (place as u16, change)));
        let micros = &mut changes.micros[usize::from(is_slow(name))];
        *micros = (*micros).max((seconds * 1e6).round() as u32);
    }
    (now.counters.len() <= usize::from(u16::MAX)).then_some(changes)
}

impl Encoder {
    /// The records that are due. Where there are any, nothing is left waiting.
    pub fn take(&mut self, entry: &Entry) -> Vec<Record> {
        let mut records = Vec::new();
        match &entry.event {
            Event::Reading(reading) => self.add(reading),
            Event::Probe { idle: false, latency } => self.tick.probe.add(latency),
            Event::Observed(whose, observation) => {
                self.tick.cpus[*whose as usize] =
                    observation.cpu.as_deref().map(load).or(self.tick.cpus[*whose as usize].take());
                observation.ports.iter().for_each(|reading| self.gather(*whose, reading));
            }
            event => {
                self.close_tick(entry, &mut records);
                if let Event::Began(_) = event {
                    self.totals = (0, 0);
                }
                records.push(Record::Event(nanos(entry.at), event.clone()));
            }
        }
        if entry.at.saturating_sub(self.ticked_at) >= TICK {
            self.close_tick(entry, &mut records);
        }
        records
    }

    /// A new part knows nothing of the earlier ones.
    pub fn start_part(&mut self) {
        self.clock = None;
        self.slots.values_mut().for_each(|slot| slot.written = None);
    }

    pub fn clock(&mut self, entry: &Entry) -> Option<Record> {
        let offset = nanos(entry.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
            .wrapping_sub(nanos(entry.at)) as i64;
        self.clock
            .is_none_or(|known| known.abs_diff(offset) > CLOCK_SLACK_NANOS)
            .then(|| Record::Clock(*self.clock.insert(offset)))
    }

    fn add(&mut self, reading: &Reading) {
        if self.tick.samples.is_empty() {
            (self.tick.before, self.step) = (self.totals, (0, 0));
        }
        let step = (reading.elapsed_ns.wrapping_sub(self.totals.0), reading.messages.wrapping_sub(self.totals.1));
        self.tick.samples.push((step.0.wrapping_sub(self.step.0) as i64, step.1.wrapping_sub(self.step.1) as i64));
        self.tick.latency.add(&reading.latency);
        (self.totals, self.step) = ((reading.elapsed_ns, reading.messages), step);
    }

    fn gather(&mut self, whose: Whose, reading: &PortReading) {
        let (key, number) = ((whose, reading.id.clone()), self.slots.len());
        if number < MOST_PORTS || self.slots.contains_key(&key) {
            let slot = self.slots.entry(key).or_insert(Slot { number: number as u16, written: None, gathered: None });
            let mut joined = reading.clone();
            slot.gathered.iter().for_each(|earlier| joined.extend_back(earlier));
            slot.gathered = Some(joined);
        }
    }

    pub fn close_tick(&mut self, entry: &Entry, records: &mut Vec<Record>) {
        let mut tick = Tick { at: nanos(entry.at), ..std::mem::take(&mut self.tick) };
        self.ticked_at = entry.at;
        records.extend(self.clock(entry));
        for ((whose, _), slot) in &mut self.slots {
            let Some(reading) = slot.gathered.take().map(Arc::new) else { continue };
            match slot.written.replace(reading.clone()).and_then(|before| changes(slot.number, &before, &reading)) {
                Some(changes) => tick.ports.push(changes),
                None => records.push(Record::Port { at: tick.at, slot: slot.number, whose: *whose, reading }),
            }
        }
        if !tick.samples.is_empty()
            || !tick.ports.is_empty()
            || !tick.probe.is_empty()
            || tick.cpus.iter().any(Option::is_some)
        {
            records.push(Record::Tick(Box::new(tick)));
        }
    }
}
