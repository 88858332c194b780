//! Everything that has happened, in the form that the console draws. Times are seconds since the program started.

pub mod endurance;
pub mod event;
pub mod finding;
pub mod fleet;
pub mod host;
pub mod intent;
pub mod inventory;
pub mod measurement;
pub mod parts;
pub mod periods;
pub mod segment;
pub mod series;
pub mod sweep;
#[cfg(test)]
pub mod synthetic;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use self::{
    endurance::{Endurance, Outage},
    event::{Entry, Event, NoticeKind, Reading, Whose},
    finding::{Ceiling, Finding},
    fleet::Board,
    host::HostHistory,
    measurement::{Figures, Measurement},
    segment::Segment,
    series::{Heat, Series, Sketch},
};
use crate::{
    engine::{distribution::Distribution, meter::SAMPLE_NANOS, plan::Test},
    failure::Failure,
    text::Text,
};

const MOST_NOTICES: usize = 1000;
const MOST_RESULTS: usize = 1000;
const MOST_EPISODES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Status {
    #[default]
    Idle,
    Connecting(Test, Option<Text>),
    Watching,
    Running,
    Paused,
    Done,
    Failed(Failure),
}

#[derive(Clone)]
pub struct Notice {
    pub at: f64,
    /// Nothing for a failure.
    pub kind: Option<NoticeKind>,
    pub message: Text,
}

#[derive(Clone)]
pub struct Record {
    /// Counts from one.
    pub run: usize,
    pub measurement: Arc<Measurement>,
}

impl Record {
    pub fn key(&self) -> (usize, usize) {
        (self.run, self.measurement.segment.index)
    }

    /// `2.1` is the first segment of the second run.
    pub fn name(&self) -> String {
        format!("{}.{}", self.run, self.measurement.segment.index + 1)
    }
}

/// A finding, for as long as it held.
#[derive(Clone)]
pub struct Episode {
    pub finding: Arc<Finding>,
    pub began: f64,
    pub ended: Option<f64>,
}

/// The latest segment, running or not.
#[derive(Clone)]
pub struct Current {
    pub segment: Arc<Segment>,
    pub began: f64,
    pub total: Figures,
    /// Messages a second, smoothed over the last few samples; once it has ended, over all of it.
    pub rate: Option<f64>,
    pub latency: Distribution,
    pub probe: Distribution,
    pub ceiling: Option<Ceiling>,
    recent: VecDeque<(u64, u64)>,
}

#[derive(Clone, Default)]
pub struct Timeline {
    pub now: f64,
    pub status: Status,
    pub run: usize,
    /// When the run's first segment began, and when the run ended.
    pub run_span: (f64, Option<f64>),
    pub current: Option<Current>,
    pub throughput: Series,
    pub ceiling: Sketch,
    pub message_rate: Series,
    pub p50: Series,
    pub p99: Series,
    pub max: Series,
    pub heat: Series<Heat>,
    pub probe_p50: Series,
    pub idle_probe: Option<Distribution>,
    pub here: HostHistory,
    pub peer: HostHistory,
    /// Since when the counters' changes are added up.
    pub baseline: f64,
    /// The host whose counters are watched, where there is no test.
    pub watched: Option<Text>,
    pub episodes: VecDeque<Episode>,
    pub endurance: Endurance,
    pub outages: VecDeque<Outage>,
    pub is_recorded: bool,
    /// The wall clock at the latest entry, and that entry's time.
    pub clock: Option<(SystemTime, f64)>,
    pub notices: VecDeque<Notice>,
    pub results: VecDeque<Record>,
    pub fleet: Option<Board>,
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, most: usize) {
    if queue.len() >= most {
        queue.pop_front();
    }
    queue.push_back(item);
}

impl Timeline {
    pub fn apply(&mut self, entry: &Entry) {
        let at = entry.at.as_secs_f64();
        (self.now, self.clock) = (self.now.max(at), Some((entry.time, at)));
        self.endurance.apply(entry);
        match &entry.event {
            Event::Connecting(test, host) => {
                (self.status, self.current, self.idle_probe) = (Status::Connecting(*test, host.clone()), None, None);
                (self.peer, self.baseline) = (HostHistory::default(), at);
                self.here.forget_ports();
                self.episodes.iter_mut().for_each(|episode| episode.ended = episode.ended.or(Some(at)));
            }
            Event::Watching(end) => {
                (self.status, self.watched, self.run_span) = (Status::Watching, Some(end.host.clone()), (at, None))
            }
            Event::Fleet(news) => {
                if self.fleet.is_none() {
                    (self.status, self.run_span) = (Status::Running, (at, None));
                }
                Board::follow(&mut self.fleet, news, at, true);
            }
            Event::Asked(_) | Event::Met(_) | Event::Broke(_) => {}
            Event::Outage(outage) => {
                self.outages.pop_back_if(|last| last.length.is_none() && last.began == outage.began);
                push_bounded(&mut self.outages, outage.clone(), MOST_EPISODES);
                push_bounded(
                    &mut self.notices,
                    Notice { at, kind: Some(NoticeKind::Note), message: outage.describe().into() },
                    MOST_NOTICES,
                );
            }
            Event::Ceiling(ceiling) => {
                self.current.iter_mut().for_each(|current| current.ceiling = Some(ceiling.clone()))
            }
            Event::Found(finding) => match self.open_episode(finding) {
                Some(episode) => episode.finding = finding.clone(),
                None => push_bounded(
                    &mut self.episodes,
                    Episode { finding: finding.clone(), began: at, ended: None },
                    MOST_EPISODES,
                ),
            },
            Event::Cleared(finding) => {
                self.open_episode(finding).into_iter().for_each(|episode| episode.ended = Some(at))
            }
            Event::Began(segment) => self.begin(segment, at),
            Event::Reading(reading) => self.add(reading),
            Event::Probe { idle: true, latency } => self.idle_probe = Some(latency.clone()),
            Event::Probe { latency, .. } => {
                self.current.iter_mut().for_each(|current| current.probe.merge(latency));
                latency.summary().into_iter().for_each(|summary| self.probe_p50.add(at - 0.11..at, summary.p50 as f64));
            }
            Event::Ended(measurement) => {
                if let Some(current) = &mut self.current {
                    (current.total, current.rate) = (measurement.total, measurement.total.per_second());
                    current.latency = measurement.latency.clone();
                }
                push_bounded(
                    &mut self.results,
                    Record { run: self.run, measurement: measurement.clone() },
                    MOST_RESULTS,
                );
            }
            Event::Observed(Whose::Here, observation) => self.here.observe(observation, at),
            Event::Observed(Whose::Peer, observation) => self.peer.observe(observation, at),
            Event::Notice(kind, message) => {
                match kind {
                    NoticeKind::Paused => self.status = Status::Paused,
                    NoticeKind::Recording | NoticeKind::RecordingEnded => {
                        self.is_recorded = *kind == NoticeKind::Recording
                    }
                    _ => {}
                }
                push_bounded(
                    &mut self.notices,
                    Notice { at, kind: Some(*kind), message: message.clone() },
                    MOST_NOTICES,
                );
            }
            Event::Failed(failure) => {
                self.status = Status::Failed(failure.clone());
                push_bounded(
                    &mut self.notices,
                    Notice { at, kind: None, message: failure.message.clone() },
                    MOST_NOTICES,
                );
            }
            Event::Finished => {
                self.run_span.1 = Some(at);
                if !matches!(self.status, Status::Failed(_)) {
                    self.status = Status::Done;
                }
            }
        }
    }

    fn open_episode(&mut self, finding: &Finding) -> Option<&mut Episode> {
        self.episodes.iter_mut().rfind(|episode| episode.ended.is_none() && episode.finding.is_same_as(finding))
    }

    /// Those that still hold come first, the gravest at the top; then the rest, the latest first.
    pub fn episodes_by_weight(&self) -> Vec<&Episode> {
        let mut episodes: Vec<&Episode> = self.episodes.iter().rev().collect();
        episodes.sort_by_key(|episode| std::cmp::Reverse(episode.ended.is_none().then_some(episode.finding.severity)));
        episodes
    }

    /// A time on the timeline, by the wall clock.
    pub fn wall(&self, at: f64) -> Option<SystemTime> {
        let ((time, then), span) = (self.clock?, |seconds: f64| Duration::try_from_secs_f64(seconds).ok());
        if at < then { time.checked_sub(span(then - at)?) } else { time.checked_add(span(at - then)?) }
    }

    pub fn host(&self, whose: Whose) -> &HostHistory {
        if whose == Whose::Here { &self.here } else { &self.peer }
    }

    pub fn reset_baseline(&mut self) {
        self.baseline = self.now;
        self.here.reset_baseline();
        self.peer.reset_baseline();
    }

    fn begin(&mut self, segment: &Arc<Segment>, at: f64) {
        if segment.index == 0 || self.run == 0 {
            (self.run, self.run_span) = (self.run + 1, (at, None));
        }
        self.status = Status::Running;
        self.current = Some(Current {
            segment: segment.clone(),
            began: at,
            total: Figures { size: segment.plan.size, ..Figures::default() },
            rate: None,
            latency: Distribution::default(),
            probe: Distribution::default(),
            ceiling: None,
            recent: [(0, 0)].into(),
        });
    }

    fn add(&mut self, reading: &Reading) {
        let Some(current) = &mut self.current else { return };
        let (since, before) = (current.total.nanos, current.total.messages);
        let sample = Figures {
            messages: reading.messages.saturating_sub(before),
            nanos: reading.elapsed_ns.saturating_sub(since),
            ..current.total
        };
        (current.total.messages, current.total.nanos) = (reading.messages, reading.elapsed_ns.max(since));
        current.latency.merge(&reading.latency);
        push_bounded(&mut current.recent, (reading.elapsed_ns, reading.messages), 6);
        let (then, earlier) = current.recent[0];
        current.rate = Figures {
            messages: reading.messages.saturating_sub(earlier),
            nanos: reading.elapsed_ns.saturating_sub(then),
            size: 0,
        }
        .per_second();

        let span = current.began + since as f64 / 1e9..current.began + current.total.seconds();
        // The sliver at the end of a run is too short to give a rate.
        if let Some((bits, messages)) =
            sample.bits_per_second().zip(sample.per_second()).filter(|_| since == 0 || sample.nanos >= SAMPLE_NANOS / 2)
        {
            self.throughput.add(span.clone(), bits);
            current.ceiling.iter().for_each(|ceiling| self.ceiling.add(span.clone(), ceiling.bits_per_second));
            self.message_rate.add(span.clone(), messages);
        }
        if let Some(summary) = reading.latency.summary() {
            let span =
                reading.latency_since_ns.map_or(span.start, |since| current.began + since as f64 / 1e9)..span.end;
            for (series, nanos) in
                [(&mut self.p50, summary.p50), (&mut self.p99, summary.p99), (&mut self.max, summary.max)]
            {
                series.add(span.clone(), nanos as f64);
            }
            self.heat.add(span, Heat::of(reading.latency.buckets()));
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.status, Status::Connecting(..) | Status::Watching | Status::Running | Status::Paused)
    }

    /// The results of each sweep so far, by run.
    pub fn sweeps(&self) -> Vec<(usize, Vec<&Measurement>)> {
        let mut sweeps: Vec<(usize, Vec<&Measurement>)> = Vec::new();
        for record in self.results.iter().filter(|record| record.measurement.segment.sweep.is_some()) {
            match sweeps.last_mut() {
                Some((run, points)) if *run == record.run => points.push(&record.measurement),
                _ => sweeps.push((record.run, vec![&record.measurement])),
            }
        }
        sweeps
    }
}
