//! Stands between those who make events and those who show them. It adds the diagnosis, and feeds the recorder and
//! the metrics, none of which a stuck terminal can hold up.

use tokio::sync::{mpsc, oneshot};

use crate::{
    diagnosis::conclusions::Conclusions,
    failure::Result,
    recording::{Context, Destination, Recorder},
    report::metrics::Metrics,
    timeline::event::{self, Backlog, Entries, Entry, Feed, NoticeKind},
};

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
