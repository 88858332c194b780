//! Stands between those who make events and those who show them. It adds the diagnosis, and feeds the recorder and
//! the metrics, none of which a stuck terminal can hold up.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};

use crate::{
    counters::sampler::Observation,
    diagnosis::{Analyst, outages::Outages, thresholds::Judge},
    failure::Result,
    recording::{Context, Destination, Recorder},
    report::metrics::Metrics,
    timeline::event::{self, Backlog, Entries, Entry, Event, Feed, NoticeKind, Whose},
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

enum Order {
    ToggleRecording,
    Close(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Hub {
    pub feed: Feed,
    orders: mpsc::UnboundedSender<Order>,
    shown: Backlog,
}

struct Relay {
    feed: Feed,
    onward: Feed,
    conclusions: Conclusions,
    context: Context,
    recorder: Option<Recorder>,
    metrics: Option<Metrics>,
}

impl Relay {
    fn pass(&mut self, entry: Entry) {
        for entry in self.conclusions.take(entry) {
            self.context.follow(&entry);
            self.recorder.iter().for_each(|recorder| recorder.record(entry.clone()));
            self.metrics.iter().for_each(|metrics| metrics.apply(&entry));
            self.onward.forward(entry);
        }
    }

    async fn relay(mut self, mut raw: Entries, mut orders: mpsc::UnboundedReceiver<Order>) {
        loop {
            tokio::select! {
                biased;
                Some(entry) = raw.next() => self.pass(entry),
                order = orders.recv() => {
                    let running = self.recorder.take().and_then(|mut recorder| recorder.is_running().then_some(recorder));
                    match (order, running) {
                        (Some(Order::ToggleRecording), Some(recorder)) => drop(tokio::spawn(recorder.finish())),
                        (Some(Order::ToggleRecording), None) => {
                            let started = Recorder::start(Destination { path: ".".into(), ..Destination::default() }, self.context.clone(), &self.feed);
                            self.recorder = started.inspect_err(|failure| self.feed.notice(NoticeKind::Note, format!("Not recording: {}.", failure.message))).ok();
                        }
                        (closing, running) => {
                            if let Some(recorder) = running {
                                recorder.finish().await;
                            }
                            std::iter::from_fn(|| raw.try_next()).for_each(|entry| self.pass(entry));
                            if let Some(Order::Close(waiter)) = closing {
                                let _ = waiter.send(());
                            }
                            return;
                        }
                    }
                }
            }
        }
    }
}

impl Hub {
    /// What is sent to its feed comes out of the entries.
    pub fn start(destination: Option<Destination>, metrics: Option<Metrics>) -> Result<(Self, Entries)> {
        let ((feed, raw), (orders, inbox)) = (event::feed(), mpsc::unbounded_channel());
        let (onward, entries) = feed.sibling();
        let recorder =
            destination.map(|destination| Recorder::start(destination, Context::default(), &feed)).transpose()?;
        let shown = onward.backlog();
        let relay = Relay {
            feed: feed.clone(),
            onward,
            conclusions: Conclusions::default(),
            context: Context::default(),
            recorder,
            metrics,
        };
        tokio::spawn(relay.relay(raw, inbox));
        Ok((Self { feed, orders, shown }, entries))
    }

    /// Events that have been sent and not yet shown.
    pub fn unread(&self) -> usize {
        self.feed.backlog().len() + self.shown.len()
    }

    /// A new recording goes to the current folder.
    pub fn toggle_recording(&self) {
        let _ = self.orders.send(Order::ToggleRecording);
    }

    /// Completes the recording. What there is to say of it is among the entries afterwards.
    pub async fn close(&self) {
        let (waiter, closed) = oneshot::channel();
        let _ = self.orders.send(Order::Close(waiter));
        let _ = closed.await;
    }
}
