//! Adds findings, outages and missed thresholds to the stream of events.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{Analyst, outages::Outages, thresholds::Judge};
use crate::{
    counters::sampler::Observation,
    timeline::event::{Entry, Event, Whose},
};

/// Draws conclusions from an entry.
type Stage<'a> = &'a mut dyn FnMut(&Entry) -> Vec<Event>;

#[derive(Default)]
struct Followers {
    analyst: Analyst,
    outages: Outages,
    judge: Judge,
    /// The peer's latest round.
    heard: Option<(Duration, Arc<Observation>)>,
}

/// A server starts counting anew with each connection. What rose in between is what explains the outage.
fn bridge(entry: &mut Entry, heard: &mut Option<(Duration, Arc<Observation>)>) {
    let Event::Observed(Whose::Peer, observation) = &mut entry.event else { return };
    if let Some((then, earlier)) = heard.as_ref().filter(|_| observation.ports.iter().all(|port| port.seconds == 0.0)) {
        for (port, earlier) in Arc::make_mut(observation)
            .ports
            .iter_mut()
            .zip(&earlier.ports)
            .filter(|(port, earlier)| port.id == earlier.id)
        {
            Arc::make_mut(port).resume(earlier, entry.at.saturating_sub(*then).as_secs_f64());
        }
    }
    *heard = Some((entry.at, observation.clone()));
}

/// By client; a run of our own is number zero.
#[derive(Default)]
pub struct Conclusions(HashMap<u64, Followers>);

impl Conclusions {
    /// The entry, and what follows from it.
    pub fn take(&mut self, mut entry: Entry) -> Vec<Entry> {
        let Followers { analyst, outages, judge, heard } = self.0.entry(entry.client).or_default();
        bridge(&mut entry, heard);
        let (is_final, client) = (matches!(entry.event, Event::Finished), entry.client);
        let mut stages: [Stage<'_>; 3] = [
            &mut |entry| analyst.take(entry),
            &mut |entry| outages.take(entry).into_iter().filter(|_| client == 0).collect(),
            &mut |entry| judge.take(entry),
        ];
        let mut entries = vec![entry];
        for stage in &mut stages {
            let with_consequences = |entry: Entry| {
                let mut entries: Vec<Entry> = stage(&entry).into_iter().map(|event| Entry { event, ..entry }).collect();
                // A result or a failure is the last word.
                let is_last = matches!(entry.event, Event::Ended(_) | Event::Failed(_) | Event::Finished);
                entries.insert(if is_last { entries.len() } else { 0 }, entry);
                entries
            };
            entries = entries.into_iter().flat_map(with_consequences).collect();
        }
        if is_final {
            self.0.remove(&client);
        }
        entries
    }
}
