//! Reads the stream of events, and says what is likely wrong or in the way. It does no I/O, except in `checkup`.

mod ceiling;
pub mod checkup;
pub mod conclusions;
mod evidence;
pub mod fleet_rules;
pub mod gpu_path;
mod link_rules;
mod loss_rules;
pub mod outages;
mod rate_rules;
mod silence_rules;
#[cfg(test)]
mod tests;
pub mod thresholds;

use std::sync::Arc;

use self::evidence::Evidence;
use crate::{
    counters::catalogue::Severity,
    failure::Cause,
    timeline::{
        event::{Entry, Event, NoticeKind},
        finding::Finding,
    },
};

/// A finding ends once its evidence has not been seen for this many seconds.
const QUIET: f64 = 3.0;

/// Follows one run, or one watch.
#[derive(Default)]
pub struct Analyst {
    evidence: Evidence,
    /// Each finding that holds, and when it was last seen to.
    open: Vec<(Arc<Finding>, f64)>,
}

impl Analyst {
    /// What follows from this entry.
    pub fn take(&mut self, entry: &Entry) -> Vec<Event> {
        let (evidence, mut events) = (&mut self.evidence, Vec::new());
        evidence.now = entry.at.as_secs_f64();
        match &entry.event {
            Event::Watching(end) => evidence.ends[0].end = (**end).clone(),
            Event::Met(meeting) => evidence.meet(meeting),
            Event::Began(segment) => {
                evidence.begin(segment.clone());
                // What held the previous plan back need not hold this one.
                self.open
                    .iter_mut()
                    .filter(|(finding, _)| finding.severity <= Severity::Note)
                    .for_each(|(_, seen)| *seen = f64::MIN);
            }
            Event::Reading(reading) => evidence.advance(reading),
            Event::Ended(_) => {}
            Event::Observed(whose, observation) => {
                let changes = evidence.observe(*whose, observation);
                events.extend(changes.into_iter().map(|change| Event::Notice(NoticeKind::PortChanged, change.into())));
                let alerts = observation.alerts.iter().filter(|_| !evidence.is_echo(*whose));
                events.extend(alerts.map(|alert| {
                    Event::Notice(NoticeKind::DeviceEvent, format!("{} {alert}", evidence.end(*whose).end.host).into())
                }));
            }
            Event::Failed(failure) | Event::Broke(failure) => {
                evidence.has_given_up = failure.cause == Cause::NoResponse
            }
            _ => return events,
        }
        if let Event::Reading(_) = entry.event {
            return events;
        }
        let ceiling = ceiling::of(evidence);
        if let Some(traffic) =
            evidence.traffic.as_mut().filter(|traffic| traffic.ceiling != ceiling && ceiling.is_some())
        {
            traffic.ceiling.clone_from(&ceiling);
            events.extend(ceiling.map(Event::Ceiling));
        }
        events.extend(self.review());
        match entry.event {
            Event::Ended(_) => self.evidence.traffic.iter_mut().for_each(|traffic| traffic.is_over = true),
            Event::Broke(_) => self.evidence.part(),
            _ => {}
        }
        events
    }

    fn review(&mut self) -> Vec<Event> {
        let (evidence, now) = (&self.evidence, self.evidence.now);
        let mut findings = link_rules::apply(evidence);
        let silence = silence_rules::apply(evidence);
        // A dead path makes counters of loss rise too, and a troubled one explains a low rate.
        findings.extend(loss_rules::apply(evidence, !silence.is_empty()));
        findings.extend(silence);
        findings.extend(rate_rules::apply(evidence, &findings));

        let mut events = Vec::new();
        for finding in findings.into_iter().map(Arc::new) {
            match self.open.iter_mut().find(|(open, _)| open.is_same_as(&finding)) {
                Some((open, seen)) if finding.severity > open.severity => (*open, *seen) = (finding.clone(), now),
                Some((_, seen)) => {
                    *seen = now;
                    continue;
                }
                None => self.open.push((finding.clone(), now)),
            }
            events.push(Event::Found(finding));
        }
        events.extend(
            self.open.extract_if(.., |(_, seen)| now - *seen > QUIET).map(|(finding, _)| Event::Cleared(finding)),
        );
        events
    }
}
