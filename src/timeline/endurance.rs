//! The account of an endless run, over all its segments: totals, outages and the worst seconds.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    event::{Entry, Event, Reading},
    periods::Periods,
};
use crate::{engine::distribution::Distribution, text::Text};

const WORST_KEPT: usize = 5;
const SECOND: u64 = 1_000_000_000;

/// A time in which no message completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// Since the program started.
    pub began: Duration,
    /// Nothing while it lasts.
    pub length: Option<Duration>,
    pub cause: Text,
}

impl Outage {
    pub fn describe(&self) -> String {
        match self.length {
            Some(length) => format!("Traffic is back, after {:.1} s: {}", length.as_secs_f64(), self.cause),
            None => format!("Traffic has stopped: {}", self.cause),
        }
    }

    /// Its start by the wall clock, going by the entry that tells of it.
    pub fn began_on(&self, entry: &Entry) -> SystemTime {
        entry.time.checked_sub(entry.at.saturating_sub(self.began)).unwrap_or(entry.time)
    }
}

#[derive(Clone, Copy)]
pub struct Second {
    pub ended: SystemTime,
    pub bits_per_second: f64,
}

#[derive(Clone, Default)]
pub struct Endurance {
    /// From the first segment's start to the latest entry. Nothing, unless the run is an endless one.
    span: Option<(Duration, Duration)>,
    pub messages: u64,
    pub bytes: u128,
    /// Of the segments that have ended.
    pub latency: Distribution,
    pub outages: u64,
    pub open: Option<Outage>,
    ended_downtime: Duration,
    longest_ended: Duration,
    /// The slowest whole seconds in which traffic ran, the slowest first.
    pub worst: Vec<Second>,
    seconds: Option<Periods>,
    /// The latest whole second. It counts once the next has shown that no outage cut it short.
    last_second: Option<Second>,
    is_disturbed: bool,
}

impl Endurance {
    pub fn apply(&mut self, entry: &Entry) {
        match &entry.event {
            Event::Connecting(..) => *self = Self::default(),
            Event::Began(segment) if segment.plan.endures => {
                self.span.get_or_insert((entry.at, entry.at));
                (self.seconds, self.last_second) = (Some(Periods::new(segment.clone())), None);
            }
            Event::Reading(Reading { elapsed_ns, messages, .. }) => {
                self.add(Reading { elapsed_ns: *elapsed_ns, messages: *messages, ..Reading::default() }, entry.time)
            }
            Event::Ended(measurement) if self.span.is_some() => {
                (self.messages, self.bytes) = (
                    self.messages.saturating_add(measurement.total.messages),
                    self.bytes.saturating_add(measurement.total.bytes()),
                );
                self.latency.merge(&measurement.latency);
                let last = self.last_second.take().filter(|_| measurement.is_complete);
                self.rank(last);
            }
            Event::Outage(outage) => {
                self.outages += u64::from(self.open.is_none());
                self.open = outage.length.is_none().then(|| outage.clone());
                self.ended_downtime = self.ended_downtime.saturating_add(outage.length.unwrap_or_default());
                self.longest_ended = self.longest_ended.max(outage.length.unwrap_or_default());
                (self.last_second, self.is_disturbed) = (None, true);
            }
            _ => {}
        }
        self.span.iter_mut().for_each(|(_, latest)| *latest = entry.at.max(*latest));
    }

    fn add(&mut self, reading: Reading, time: SystemTime) {
        let Some(interval) = self.seconds.as_mut().and_then(|seconds| seconds.add(&reading, SECOND)) else { return };
        let is_whole = !std::mem::replace(&mut self.is_disturbed, self.open.is_some()) && interval.figures.messages > 0;
        let second = interval
            .figures
            .bits_per_second()
            .filter(|_| is_whole)
            .map(|bits_per_second| Second { ended: time, bits_per_second });
        let previous = std::mem::replace(&mut self.last_second, second);
        self.rank(previous.filter(|_| is_whole));
    }

    fn rank(&mut self, second: Option<Second>) {
        self.worst.extend(second);
        self.worst.sort_by(|a, b| a.bits_per_second.total_cmp(&b.bits_per_second));
        self.worst.truncate(WORST_KEPT);
    }

    pub fn length(&self) -> Option<Duration> {
        self.span.map(|(first, latest)| latest.saturating_sub(first))
    }

    fn open_length(&self) -> Duration {
        self.open
            .as_ref()
            .zip(self.span)
            .map_or(Duration::ZERO, |(outage, (_, latest))| latest.saturating_sub(outage.began))
    }

    pub fn downtime(&self) -> Duration {
        self.ended_downtime.saturating_add(self.open_length())
    }

    pub fn longest_outage(&self) -> Duration {
        self.longest_ended.max(self.open_length())
    }

    /// The share of the time in which traffic ran.
    pub fn availability(&self) -> Option<f64> {
        self.length()
            .filter(|length| !length.is_zero())
            .map(|length| (1.0 - self.downtime().div_duration_f64(length)).max(0.0))
    }

    /// Over the whole time, outages included.
    pub fn bits_per_second(&self) -> Option<f64> {
        self.length().filter(|length| !length.is_zero()).map(|length| self.bytes as f64 * 8.0 / length.as_secs_f64())
    }
}
