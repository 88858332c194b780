//! The timeline's events as lines: plain text for people, JSON for programs.

pub mod inventory;
mod json;
mod plain;
mod tally;

use std::{
    collections::HashMap,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use self::tally::RunTally;
use crate::{
    counters::sampler::Observation,
    failure::{Cause, Failure},
    text::{Text, host_name},
    timeline::event::{Entry, Event, NoticeKind, Whose},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Plain,
    Json,
}

pub struct Reporter {
    format: Format,
    period: Duration,
    shows_peak: bool,
    host: Text,
    /// By client; a run of our own is number zero.
    runs: HashMap<u64, RunTally>,
}

impl Reporter {
    /// `period` is the time between interval lines; `Duration::MAX` gives none.
    pub fn new(format: Format, period: Duration) -> Self {
        Self { format, period, shows_peak: true, host: host_name(), runs: HashMap::new() }
    }

    pub fn with_peak(self, shows_peak: bool) -> Self {
        Self { shows_peak, ..self }
    }

    /// For a failure that belongs to no run.
    pub fn failure(&mut self, failure: &Failure, out: &mut impl Write, errors: &mut impl Write) -> io::Result<()> {
        self.report(
            &Entry { at: Duration::ZERO, time: SystemTime::now(), client: 0, event: Event::Failed(failure.clone()) },
            out,
            errors,
        )
    }

    /// Results go to `out`. Notes and failures go to `errors`, and in JSON to `out` as well.
    pub fn report(&mut self, entry: &Entry, out: &mut impl Write, errors: &mut impl Write) -> io::Result<()> {
        let (is_json, period) = (self.format == Format::Json, self.period);
        let run = self.runs.entry(entry.client).or_default();
        let label = if entry.client == 0 { String::new() } else { format!("[{}] ", entry.client) };
        let (mut text, mut objects, mut host) = (String::new(), Vec::new(), self.host.clone());
        match &entry.event {
            Event::Connecting(..) => *run = RunTally { started: entry.at, ..RunTally::default() },
            Event::Began(segment) => {
                run.begin(segment.clone());
                text = plain::opening(segment, period != Duration::MAX);
                objects.extend((segment.index == 0).then(|| json::start(segment)));
            }
            Event::Reading(reading) => {
                if let Some(interval) = run.add(reading, period) {
                    text = plain::interval(&interval);
                    objects.push(json::interval(&interval));
                }
            }
            Event::Ended(measurement) => {
                objects.extend(run.rest().as_ref().map(json::interval));
                objects.extend(json::parts(measurement));
                objects.push(json::result(measurement, self.shows_peak));
                text = plain::summary(measurement, run, self.shows_peak);
            }
            Event::Observed(whose, Observation::Port(reading)) => {
                if let Some(line) = run.add_port(*whose, reading, period) {
                    objects.push(json::port(&line));
                    host = run.peer_host().filter(|_| *whose == Whose::Peer).unwrap_or(host);
                }
            }
            Event::Observed(Whose::Here, Observation::Cpu(reading)) => run.add_cpu(reading),
            Event::Notice(kind, message) => {
                objects.push(json::event(entry.at.saturating_sub(run.started), *kind, message));
                match kind {
                    NoticeKind::Note if !is_json => writeln!(errors, "{label}note: {message}")?,
                    NoticeKind::Listening | NoticeKind::ClientCame | NoticeKind::ClientLeft => {
                        text = format!("{message}\n")
                    }
                    _ => {}
                }
            }
            Event::Failed(failure) => {
                let mut failure = failure.clone();
                if let Some(moved) = run.what_moved().filter(|_| failure.cause == Cause::NoResponse) {
                    failure.message = format!("{}; {moved}", failure.message).into();
                }
                objects.push(json::error(&failure));
                writeln!(errors, "{label}{failure}")?;
            }
            Event::Finished => drop(self.runs.remove(&entry.client)),
            Event::Observed(Whose::Peer, Observation::Cpu(_)) | Event::Probe { .. } => {}
        }
        if is_json {
            objects
                .into_iter()
                .try_for_each(|object| writeln!(out, "{}", json::line(object, entry.time, &host, entry.client)))?;
        } else {
            text.lines().try_for_each(|line| writeln!(out, "{label}{line}"))?;
        }
        out.flush()
    }
}
