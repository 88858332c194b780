//! Adds a segment's readings up to intervals of one length.

use std::sync::Arc;

use super::{event::Reading, measurement::Figures, segment::Segment};
use crate::engine::{distribution::Distribution, meter::SAMPLE_NANOS};

pub struct Interval {
    pub segment: Arc<Segment>,
    pub elapsed_ns: u64,
    pub figures: Figures,
    pub latency: Distribution,
}

#[derive(Clone)]
pub struct Periods {
    segment: Arc<Segment>,
    /// The time and the messages at the end of the previous interval.
    reported: (u64, u64),
    latest: Reading,
}

impl Periods {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self { segment, reported: (0, 0), latest: Reading::default() }
    }

    /// Returns an interval when one is full.
    pub fn add(&mut self, reading: &Reading, period_ns: u64) -> Option<Interval> {
        (self.latest.elapsed_ns, self.latest.messages) = (reading.elapsed_ns, reading.messages);
        self.latest.latency.merge(&reading.latency);
        let line_of = |elapsed_ns: u64| elapsed_ns.saturating_add(SAMPLE_NANOS / 4) / period_ns.max(1);
        (line_of(reading.elapsed_ns) > line_of(self.reported.0)).then(|| self.take())
    }

    /// What came after the last full interval, so that the intervals add up to the result.
    pub fn rest(&mut self) -> Option<Interval> {
        (self.latest.messages > self.reported.1).then(|| self.take())
    }

    fn take(&mut self) -> Interval {
        let (segment, elapsed_ns, messages) = (self.segment.clone(), self.latest.elapsed_ns, self.latest.messages);
        let (since, before) = std::mem::replace(&mut self.reported, (elapsed_ns, messages));
        let figures = Figures {
            messages: messages.saturating_sub(before),
            size: segment.plan.size,
            nanos: elapsed_ns.saturating_sub(since),
        };
        Interval { segment, elapsed_ns, figures, latency: std::mem::take(&mut self.latest.latency) }
    }
}
