//! A whole recording in bounded memory, for the summary, the page and the comparison.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use super::{Format, Reporter, plain};
use crate::{
    counters::catalogue::{self, Severity},
    engine::{
        distribution::Distribution,
        endpoint::Endpoint,
        plan::{Length, Plan},
    },
    text::Text,
    timeline::{
        Timeline,
        event::{Entry, Event, Reading, Whose},
        measurement::Figures,
        segment::End,
    },
    units,
};

const MOST_LINES: usize = 2000;
const MOST_GROUPS: usize = 256;
const MOST_BATCHES: usize = 16;

/// A stretch of a run. The spread between batches is the measure of its noise.
#[derive(Clone, Default)]
pub struct Batch {
    pub figures: Figures,
    pub latency: Distribution,
}

impl Batch {
    fn add(&mut self, figures: Figures, latency: &Distribution) {
        let Figures { messages, nanos, .. } = self.figures;
        self.figures = Figures {
            messages: messages.saturating_add(figures.messages),
            nanos: nanos.saturating_add(figures.nanos),
            ..figures
        };
        self.latency.merge(latency);
    }
}

/// All the segments with one plan.
pub struct Group {
    pub plan: Plan,
    pub total: Batch,
    pub batches: Vec<Batch>,
    batch_ns: u64,
}

impl Group {
    fn add(&mut self, figures: Figures, latency: &Distribution) {
        if self.batches.last().is_none_or(|batch| batch.figures.nanos >= self.batch_ns) {
            if self.batches.len() == MOST_BATCHES {
                let joined = |pair: &[Batch]| {
                    let mut first = pair[0].clone();
                    first.add(pair[1].figures, &pair[1].latency);
                    first
                };
                (self.batches, self.batch_ns) =
                    (self.batches.chunks_exact(2).map(joined).collect(), self.batch_ns.saturating_mul(2));
            }
            self.batches.push(Batch::default());
        }
        self.batches.last_mut().into_iter().for_each(|batch| batch.add(figures, latency));
    }
}

pub struct Digest {
    pub host: Text,
    pub span: Range<f64>,
    pub command: Text,
    pub ends: [End; 2],
    pub timeline: Timeline,
    pub groups: Vec<Group>,
    /// The results, findings and events as the run printed them, and how many lines did not fit.
    pub story: (Vec<String>, usize),
    reporter: Reporter,
    /// The present segment's group, and its latest totals.
    current: Option<(usize, u64, u64)>,
}

impl Digest {
    pub fn new(host: Text, span: Range<f64>) -> Self {
        let (command, ends, timeline, groups, story) = Default::default();
        Self {
            host,
            span,
            command,
            ends,
            timeline,
            groups,
            story,
            reporter: Reporter::new(Format::Plain, Duration::MAX),
            current: None,
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        self.timeline.apply(entry);
        let said = self.reporter.say(entry);
        let is_dated =
            matches!(entry.event, Event::Found(_) | Event::Cleared(_) | Event::Notice(..) | Event::Failed(_));
        let lines = said.text.lines().chain(said.remarks.iter().flat_map(|remark| remark.lines()));
        for (place, line) in lines.enumerate() {
            match self.story.0.len() < MOST_LINES || matches!(entry.event, Event::Finished) {
                true => self.story.0.push(if is_dated && place == 0 {
                    format!("{} {line}", units::moment(entry.time))
                } else {
                    line.to_owned()
                }),
                false => self.story.1 += 1,
            }
        }
        match &entry.event {
            Event::Asked(intent) => self.command = intent.command.clone(),
            Event::Watching(end) => self.ends[0] = Arc::unwrap_or_clone(end.clone()),
            Event::Met(meeting) => self.ends = [meeting.here.clone(), meeting.peer.clone()],
            Event::Began(segment) => {
                self.ends = [segment.here.clone(), segment.peer.clone()];
                let plan = Plan { length: Length::Endless, ..segment.plan.clone() };
                if self.groups.len() < MOST_GROUPS && self.groups.iter().all(|group| group.plan != plan) {
                    self.groups.push(Group {
                        plan: plan.clone(),
                        total: Batch::default(),
                        batches: Vec::new(),
                        batch_ns: 90_000_000,
                    });
                }
                self.current = self.groups.iter().position(|group| group.plan == plan).map(|group| (group, 0, 0));
            }
            Event::Reading(Reading { elapsed_ns, messages, latency, .. }) => {
                let Some((group, since, before)) = self.current else { return };
                let size = self.groups[group].plan.size;
                self.groups[group].add(
                    Figures {
                        messages: messages.saturating_sub(before),
                        size,
                        nanos: elapsed_ns.saturating_sub(since),
                    },
                    latency,
                );
                self.current = Some((group, *elapsed_ns, *messages));
            }
            Event::Ended(result) => self
                .current
                .take()
                .into_iter()
                .for_each(|(group, ..)| self.groups[group].total.add(result.total, &result.latency)),
            _ => {}
        }
    }

    pub fn period(&self) -> String {
        let [from, to] =
            [self.span.start, self.span.end].map(|at| self.timeline.wall(at).map_or("?".to_owned(), units::moment));
        format!("{from} to {to} UTC ({})", units::clock(self.span.end - self.span.start))
    }

    /// Names and values for an end's host and ports. The first port's go without its name, so that two hosts compare.
    pub fn facts(&self, whose: Whose) -> Vec<(String, String)> {
        let end = &self.ends[whose as usize];
        let mut facts: Vec<(String, String)> =
            end.facts.iter().flat_map(|facts| facts.facts()).map(|(name, value)| (name.to_owned(), value)).collect();
        facts.extend(
            end.endpoints
                .first()
                .into_iter()
                .flat_map(|Endpoint { kind, mtu, .. }| {
                    [Some(("kind".to_owned(), kind.to_string())), mtu.map(|mtu| ("MTU".to_owned(), mtu.to_string()))]
                })
                .flatten(),
        );
        let ports = &self.timeline.host(whose).ports;
        for (id, port) in ports.iter().take(64) {
            let rate = port.reading.rate_gbps.map(|rate| ("link rate", units::round(&units::bit_rate(rate * 1e9))));
            let own = port.reading.adapter.facts().into_iter().chain(rate);
            facts.extend(
                own.map(|(name, value)| {
                    (if ports.len() > 1 { format!("{id} {name}") } else { name.to_owned() }, value)
                }),
            );
        }
        facts
    }

    /// How far each counter above `info` rose, over an end's ports.
    pub fn rises(&self, whose: Whose) -> BTreeMap<&str, u64> {
        let mut rises: BTreeMap<&str, u64> = BTreeMap::new();
        let movers = self.timeline.host(whose).ports.values().flat_map(|port| &port.movers);
        for (name, mover) in movers.filter(|(_, mover)| mover.meaning.severity > Severity::Info) {
            let sum = rises.entry(catalogue::short(name)).or_default();
            *sum = sum.saturating_add(mover.rise);
        }
        rises
    }

    pub fn text(&self) -> String {
        let mut text =
            format!("{}\nrecorded on {}, {}\n\n{}\n", self.command, self.host, self.period(), self.story.0.join("\n"));
        if self.story.1 > 0 {
            text += &format!("{} more lines are left out; --json has them all.\n", self.story.1);
        }
        for whose in Whose::BOTH {
            let (host, facts) = (&self.ends[whose as usize].host, self.facts(whose));
            let rises: Vec<String> = self.rises(whose).iter().map(|(name, rise)| format!("{name} +{rise}")).collect();
            let facts: Vec<String> = facts.iter().map(|(name, value)| format!("{name} {value}")).collect();
            if !facts.is_empty() {
                text += &plain::block(
                    &format!("\n{}: {host}", whose.name()),
                    [
                        ("facts", facts.join(", ")),
                        ("counters", if rises.is_empty() { "none of note rose".to_owned() } else { rises.join(", ") }),
                    ],
                );
            }
        }
        text
    }
}
