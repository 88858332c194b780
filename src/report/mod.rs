//! The timeline's events as lines: plain text for people, JSON for programs.

pub mod checkup;
pub mod classic;
pub mod comparison;
pub mod digest;
mod fleet;
mod fleet_page;
pub mod html;
pub mod inventory;
mod json;
pub mod metrics;
mod plain;
mod ports;
mod svg;
pub mod tables;
mod tally;

use std::{
    collections::HashMap,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use self::tally::RunTally;
use crate::{
    counters::{
        catalogue::{self, Severity},
        sampler::Observation,
    },
    failure::{Cause, Failure},
    text::{Text, host_name},
    timeline::{
        event::{Entry, Event, NoticeKind, Whose},
        fleet::{Board, News},
        periods::Periods,
    },
    units,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Plain,
    Json,
}

pub struct Reporter {
    format: Format,
    period: Duration,
    /// The counters that `-W` asked for, each with whether its name has been checked. None stands for all.
    chosen: Vec<(Text, bool)>,
    host: Text,
    /// By client; a run of our own is number zero.
    runs: HashMap<u64, RunTally>,
    fleet: Option<Board>,
}

impl Reporter {
    /// `period` is the time between interval lines; `Duration::MAX` gives none.
    pub fn new(format: Format, period: Duration) -> Self {
        Self { format, period, chosen: Vec::new(), host: host_name(), runs: HashMap::new(), fleet: None }
    }

    /// For a recording, which was made on another host.
    pub fn speak_for(&mut self, host: Text) {
        self.host = host;
    }

    pub fn with_counters(self, chosen: &[String]) -> Self {
        Self { chosen: chosen.iter().map(|name| (name.trim().into(), false)).collect(), ..self }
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
        let Said { text, objects, remarks } = self.say(entry);
        let label = if entry.client == 0 { String::new() } else { format!("[{}] ", entry.client) };
        remarks.iter().try_for_each(|remark| writeln!(errors, "{label}{remark}"))?;
        if self.format == Format::Json {
            for (host, object) in objects {
                writeln!(out, "{}", json::line(object, entry.time, host.as_ref().unwrap_or(&self.host), entry.client))?;
            }
        } else {
            text.lines().try_for_each(|line| writeln!(out, "{label}{line}"))?;
        }
        Ok(())
    }

    fn say(&mut self, entry: &Entry) -> Said {
        let (run, mut said) = (self.runs.entry(entry.client).or_default(), Said::default());
        let elapsed = entry.at.saturating_sub(run.started);
        run.endurance.apply(entry);
        match &entry.event {
            Event::Asked(intent) => {
                *run = RunTally { started: entry.at, hides_peak: intent.hides_peak, ..RunTally::default() }
            }
            Event::Connecting(..) => run.started = entry.at,
            Event::Outage(outage) => {
                said.add([json::outage(elapsed, outage, outage.began_on(entry))]);
                said.text = format!("{} {}\n", units::moment(entry.time), outage.describe());
            }
            Event::Watching(end) => {
                (*run, self.host) =
                    (RunTally { started: entry.at, is_watch: true, ..RunTally::default() }, end.host.clone());
                said.text.extend((self.period != Duration::MAX).then(ports::heading));
            }
            Event::Met(meeting) => {
                (run.peer_host, self.host) = (Some(meeting.peer.host.clone()), meeting.here.host.clone())
            }
            Event::Began(segment) => {
                said.add(run.segment.is_none().then(|| json::start(segment)));
                run.begin(segment.clone());
                said.text = plain::opening(segment, self.period != Duration::MAX);
            }
            Event::Ceiling(ceiling) => run.ceiling = Some(ceiling.clone()),
            Event::Reading(reading) => {
                if let Some(interval) = run
                    .periods
                    .as_mut()
                    .filter(|_| self.period != Duration::MAX)
                    .and_then(|periods| periods.add(reading, units::nanos(self.period)))
                {
                    said.text = plain::interval(&interval);
                    said.add([json::interval(&interval)]);
                }
            }
            Event::Ended(measurement) => {
                said.add(run.periods.as_mut().and_then(Periods::rest).as_ref().map(json::interval));
                said.add(json::parts(measurement).chain([json::result(
                    measurement,
                    run.ceiling.as_ref(),
                    !run.hides_peak,
                )]));
                said.text = plain::summary(measurement, run);
            }
            Event::Observed(whose, observation) => {
                return self.say_of_ports(entry.client, elapsed, *whose, observation);
            }
            Event::Found(finding) => {
                said.objects.push((Some(finding.subject.host.clone()), json::finding(finding)));
                said.text.extend((finding.severity > Severity::Info).then(|| plain::finding(finding)));
            }
            Event::Cleared(finding) => {
                let message = format!("{} at {} has ended", finding.id, finding.subject);
                said.add([json::event(elapsed, "finding-cleared", &message)]);
                said.text.extend((finding.severity >= Severity::Warn).then(|| format!("over  {message}\n")));
            }
            Event::Notice(kind, message) => {
                said.add([json::event(elapsed, kind, message)]);
                match kind {
                    NoticeKind::Note | NoticeKind::Recording | NoticeKind::RecordingEnded => {
                        said.remarks.extend((self.format == Format::Plain).then(|| format!("note: {message}")))
                    }
                    NoticeKind::Listening | NoticeKind::ClientCame | NoticeKind::ClientLeft => {
                        said.text = format!("{message}\n")
                    }
                    NoticeKind::PlanChanged | NoticeKind::Paused | NoticeKind::Resumed => {}
                    _ => said.text = format!("event {message}\n"),
                }
            }
            Event::Failed(failure) => {
                let mut failure = failure.clone();
                if let Some(moved) = run.what_moved().filter(|_| failure.cause == Cause::NoResponse) {
                    failure.message = format!("{}; {moved}", failure.message).into();
                }
                said.add([json::error(&failure)]);
                said.remarks.push(failure.to_string());
            }
            Event::Finished => {
                said.text.extend(
                    run.rises(Whose::Here, true).filter(|_| run.is_watch).map(|rises| format!("errors: {rises}\n")),
                );
                if entry.client == 0 && run.endurance.length().is_some() {
                    said.text = plain::endurance(&run.endurance);
                    said.add([json::summary(&run.endurance)]);
                }
                self.runs.remove(&entry.client);
                if let Some(board) = self.fleet.take() {
                    said.text = fleet::summary(&board);
                    said.add(fleet::rails(&board));
                }
            }
            Event::Fleet(news) => {
                Board::follow(&mut self.fleet, news, 0.0, false);
                match (news, &self.fleet) {
                    (News::Planned(roster), _) => {
                        said.text = fleet::title(roster) + "\n";
                        said.add([fleet::start(roster)]);
                    }
                    (News::Measured(result), Some(board)) if self.format == Format::Json => {
                        said.add([fleet::pair(board, result)])
                    }
                    (News::Measured(result), Some(board)) if self.period != Duration::MAX => {
                        said.text = fleet::pair_row(board, result)
                    }
                    _ => {}
                }
            }
            Event::Probe { .. } | Event::Broke(_) => {}
        }
        said
    }

    fn say_of_ports(&mut self, client: u64, elapsed: Duration, whose: Whose, observation: &Observation) -> Said {
        let (run, mut said) = (self.runs.entry(client).or_default(), Said::default());
        observation.cpu.iter().filter(|_| whose == Whose::Here).for_each(|cpu| run.add_cpu(cpu));
        for (wanted, is_checked) in self.chosen.iter_mut().filter(|(_, is_checked)| !is_checked && whose == Whose::Here)
        {
            *is_checked = true;
            if !observation
                .ports
                .iter()
                .flat_map(|port| port.counters.keys())
                .any(|name| catalogue::is_chosen(wanted, name))
            {
                said.remarks.push(format!(
                    "note: no port here has a counter named {wanted}. `rdmascope watch --count 1 --json` lists them."
                ));
            }
        }
        let is_chosen = |name: &str| {
            self.chosen.is_empty() || self.chosen.iter().any(|(wanted, _)| catalogue::is_chosen(wanted, name))
        };
        let choice = (!self.chosen.is_empty()).then_some(&is_chosen as &dyn Fn(&str) -> bool);
        for reading in &observation.ports {
            let Some(line) = run.add_port(whose, reading, self.period) else { continue };
            match (self.format, run.is_watch) {
                (Format::Json, _) => said.objects.push((
                    run.peer_host.clone().filter(|_| whose == Whose::Peer),
                    json::port(whose, &line, is_chosen),
                )),
                (Format::Plain, true) => {
                    said.text += &ports::row(elapsed.as_secs_f64(), &line, choice);
                    said.text.extend(run.has_new_owners(&line).then(|| ports::owners(&line)));
                }
                (Format::Plain, false) => {
                    said.text.extend(choice.map(|choice| ports::chosen(whose.name(), &line, choice)))
                }
            }
        }
        said
    }
}

/// What there is to say of one entry.
#[derive(Default)]
struct Said {
    text: String,
    /// Each with the host that it describes, where that may not be this one.
    objects: Vec<(Option<Text>, json::Object)>,
    remarks: Vec<String>,
}

impl Said {
    fn add(&mut self, objects: impl IntoIterator<Item = json::Object>) {
        self.objects.extend(objects.into_iter().map(|object| (None, object)));
    }
}
