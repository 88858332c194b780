//! Holds a run to the limits that the user gave.

use std::sync::Arc;

use crate::{
    counters::catalogue::{self, Severity},
    engine::{distribution::Distribution, plan::Length},
    text::Text,
    timeline::{
        event::{Entry, Event, Whose},
        finding::{Finding, Subject},
        intent::{Intent, THRESHOLD_MISSED, Thresholds},
        measurement::Figures,
        periods::Periods,
    },
    units,
};

#[derive(Default)]
pub struct Judge {
    intent: Arc<Intent>,
    hosts: [Text; 2],
    /// Only for a run without end, whose every interval counts.
    periods: Option<Periods>,
    open: Option<Arc<Finding>>,
    /// One finding for each end tells of errors; the counters have the rest.
    has_told_errors: [bool; 2],
}

fn misses(limits: &Thresholds, figures: Option<&Figures>, latency: &Distribution) -> Vec<String> {
    let below = |value: Option<f64>, least: Option<f64>, scale: f64, option: &str, show: fn(f64) -> String| {
        value
            .zip(least)
            .filter(|(value, least)| *value < least * scale)
            .map(|(value, least)| format!("{} is below {option} {least}", show(value)))
    };
    let above = |name: &str, share: f64, most: Option<u64>, option: &str| {
        let (most, nanos) = most.map(|most| (most, latency.quantile(share))).filter(|(most, nanos)| nanos > most)?;
        Some(format!(
            "{name} {} is above {option} {}",
            units::latency(nanos as f64),
            units::round(&units::latency(most as f64))
        ))
    };
    let misses = [
        below(figures.and_then(Figures::bits_per_second), limits.min_gbps, 1e9, "--min-gbps", units::bit_rate),
        below(figures.and_then(Figures::per_second), limits.min_mpps, 1e6, "--min-mpps", units::message_rate),
        above("p99", 0.99, limits.max_p99_ns.filter(|_| figures.is_some()), "--max-p99"),
        above("a latency of", 1.0, limits.max_latency_ns, "--max-latency"),
    ];
    misses.into_iter().flatten().collect()
}

impl Judge {
    pub fn take(&mut self, entry: &Entry) -> Vec<Event> {
        let limits = self.intent.thresholds;
        match &entry.event {
            Event::Asked(intent) => self.intent = intent.clone(),
            _ if limits == Thresholds::default() => {}
            Event::Watching(end) => self.hosts[0] = end.host.clone(),
            Event::Met(meeting) => self.hosts = [meeting.here.host.clone(), meeting.peer.host.clone()],
            Event::Began(segment) => {
                self.periods = (segment.plan.length == Length::Endless).then(|| Periods::new(segment.clone()))
            }
            Event::Reading(reading) => {
                if let Some(interval) =
                    self.periods.as_mut().and_then(|periods| periods.add(reading, self.intent.period_ns))
                {
                    let evidence = format!(
                        "over the {} s up to {}",
                        units::figure(interval.figures.seconds()),
                        units::moment(entry.time)
                    );
                    return self.verdict(misses(&limits, Some(&interval.figures), &interval.latency), evidence);
                }
            }
            // The figures of a run that broke are no result, but a slow message was slow all the same.
            Event::Ended(result) => {
                let is_judged = result.is_complete
                    && (self.periods.is_none()
                        || result.total.nanos < self.intent.period_ns && result.segment.index == 0);
                let misses = misses(&limits, is_judged.then_some(&result.total), &result.latency);
                if !misses.is_empty() {
                    let evidence = format!(
                        "{} {}, over {} s",
                        result.segment.plan.test,
                        result.segment.plan.shape(),
                        units::figure(result.total.seconds())
                    );
                    self.open.take_if(|_| is_judged);
                    return self.verdict(misses, evidence);
                }
            }
            Event::Outage(outage)
                if outage.length.is_none()
                    && limits != (Thresholds { max_p99_ns: limits.max_p99_ns, ..Thresholds::default() }) =>
            {
                return self.verdict(vec!["traffic has stopped".to_owned()], outage.cause.to_string());
            }
            Event::Observed(whose, observation) if limits.no_errors && !self.has_told_errors[*whose as usize] => {
                for port in &observation.ports {
                    let errors = port.risen().filter(|(name, _)| port.meaning(name).is_trouble());
                    let errors: Vec<String> =
                        errors.take(6).map(|(name, rise)| format!("{} +{rise}", catalogue::short(name))).collect();
                    if !errors.is_empty() {
                        self.has_told_errors[*whose as usize] = true;
                        let subject = Subject {
                            whose: *whose,
                            host: self.hosts[*whose as usize].clone(),
                            port: Some(port.id.clone()),
                        };
                        return vec![Event::Found(missed(
                            &subject,
                            format!("error counters rose at {subject}, against --no-errors"),
                            errors.join(", "),
                        ))];
                    }
                }
            }
            _ => {}
        }
        Vec::new()
    }

    /// A stretch of misses is told once, and so is its end.
    fn verdict(&mut self, misses: Vec<String>, evidence: String) -> Vec<Event> {
        match (misses.is_empty(), &self.open) {
            (true, _) => self.open.take().map(Event::Cleared).into_iter().collect(),
            (false, Some(_)) => Vec::new(),
            (false, None) => {
                let subject = Subject { whose: Whose::Here, host: self.hosts[0].clone(), port: None };
                vec![Event::Found(self.open.insert(missed(&subject, misses.join("; "), evidence)).clone())]
            }
        }
    }
}

fn missed(subject: &Subject, what: String, evidence: String) -> Arc<Finding> {
    Arc::new(subject.finds(
        THRESHOLD_MISSED,
        Severity::Crit,
        format!("Missed: {what}."),
        evidence,
        "The other findings and the counters at that time may say why.",
    ))
}
