//! Finds the times in which an endless run carried nothing, by its traffic and not by its connection.

use std::{sync::Arc, time::Duration};

use crate::{
    text::Text,
    timeline::{
        endurance::Outage,
        event::{Entry, Event, NoticeKind},
        segment::Segment,
    },
};

/// The shortest silence that is an outage, on a connection that has not broken.
const SILENCE: f64 = 0.6;
/// The control connection may give up on a fault that the traffic has just come through. That is the same fault.
const AFTERMATH: Duration = Duration::from_secs(5);

/// The more direct cause wins.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Rank {
    Failure,
    LinkDown,
}

#[derive(Default)]
pub struct Outages {
    segment: Option<Arc<Segment>>,
    /// When its latest reading came, and that one's time and messages.
    latest: (Duration, u64, u64),
    /// When a message last completed. Nothing while none is expected to.
    progressed: Option<Duration>,
    /// The rate while traffic last ran, by which a slow link is told from a dead one.
    bits_per_second: f64,
    open: Option<Duration>,
    cause: Option<(Rank, Text)>,
    recovered: Option<Duration>,
}

impl Outages {
    pub fn take(&mut self, entry: &Entry) -> Option<Event> {
        match &entry.event {
            Event::Began(segment) if segment.plan.endures => {
                (self.segment, self.latest) = (Some(segment.clone()), (entry.at, 0, 0));
            }
            Event::Reading(reading) => {
                let (segment, now) = (self.segment.as_ref()?, entry.at);
                let (_, elapsed_ns, messages) =
                    std::mem::replace(&mut self.latest, (now, reading.elapsed_ns, reading.messages));
                let before = now.saturating_sub(Duration::from_nanos(reading.elapsed_ns.saturating_sub(elapsed_ns)));
                if reading.messages <= messages {
                    self.progressed.get_or_insert(before);
                    return self.check(now);
                }
                let bits = (reading.messages - messages) as f64 * f64::from(segment.plan.size) * 8.0;
                self.bits_per_second = bits
                    / now
                        .saturating_sub(self.progressed.filter(|_| self.open.is_none()).unwrap_or(before))
                        .as_secs_f64()
                        .max(0.1);
                self.progressed = Some(now);
                let Some(began) = self.open.take() else { return self.cause.take().and(None) };
                self.recovered = Some(now);
                let outage = self.outage(began, Some(before.saturating_sub(began)));
                self.cause = None;
                return Some(outage);
            }
            // A change of plan or a pause: the user's own doing.
            Event::Ended(measurement) if measurement.is_complete && self.open.is_none() => self.progressed = None,
            Event::Notice(NoticeKind::Paused, _) => {
                self.progressed = None;
                return self.open.take().map(|began| self.outage(began, Some(entry.at.saturating_sub(began))));
            }
            Event::Notice(NoticeKind::PortChanged, change) if !change.ends_with("active") => {
                self.blame(Rank::LinkDown, change)
            }
            Event::Found(finding) if &*finding.id == "link-down" => self.blame(Rank::LinkDown, &finding.message),
            Event::Broke(failure) => {
                self.blame(Rank::Failure, &failure.message);
                self.progressed.get_or_insert(entry.at);
                if self.recovered.is_none_or(|recovered| entry.at.saturating_sub(recovered) > AFTERMATH) {
                    return self.begin();
                }
                return self.check(entry.at);
            }
            // These keep coming while there is no connection.
            Event::Observed(..) if self.cause.is_some() || entry.at.saturating_sub(self.latest.0) > AFTERMATH / 2 => {
                return self.check(entry.at);
            }
            _ => {}
        }
        None
    }

    fn blame(&mut self, rank: Rank, cause: &Text) {
        if self.cause.as_ref().is_none_or(|(known, _)| rank > *known) {
            self.cause = Some((rank, cause.clone()));
        }
    }

    fn check(&mut self, now: Duration) -> Option<Event> {
        let plan = &self.segment.as_ref()?.plan;
        let usual_gap = plan.bits_per_completion() / self.bits_per_second.max(10e6);
        let is_silent =
            now.saturating_sub(self.progressed?).as_secs_f64() > SILENCE + plan.longest_pause().max(2.0 * usual_gap);
        if is_silent { self.begin() } else { None }
    }

    fn begin(&mut self) -> Option<Event> {
        let began = self.progressed.filter(|_| self.open.is_none())?;
        self.open = Some(began);
        Some(self.outage(began, None))
    }

    fn outage(&self, began: Duration, length: Option<Duration>) -> Event {
        let cause = self
            .cause
            .as_ref()
            .map_or("nothing came back from the peer".into(), |(_, cause)| cause.trim_end_matches('.').into());
        Event::Outage(Outage { began, length, cause })
    }
}
