//! Writes on a thread of its own, so that a slow or full disk never holds up a test.

use std::{sync::Arc, thread, time::Duration};

use tokio::sync::oneshot;

use super::writer::{Destination, Writer};
use crate::{
    counters::catalogue::Severity,
    failure::{Failure, Result},
    text::host_name,
    timeline::{
        event::{Entry, Event, Feed, NoticeKind, Whose},
        finding::Subject,
        fleet::News,
    },
    units,
};

const MOST_CONTEXT: usize = 256;

/// The events that still bear on the present, for a recording or a part that starts in the middle of a run.
#[derive(Clone, Default)]
pub struct Context(Vec<(Duration, Event)>);

impl Context {
    pub fn follow(&mut self, entry: &Entry) {
        let (kept, event) = (&mut self.0, &entry.event);
        match event {
            Event::Finished => return kept.clear(),
            Event::Ended(_) => return kept.retain(|(_, old)| !matches!(old, Event::Began(_) | Event::Ceiling(_))),
            Event::Found(finding) | Event::Cleared(finding) => {
                kept.retain(|(_, old)| !matches!(old, Event::Found(old) if old.is_same_as(finding)))
            }
            Event::Fleet(News::Planned(_) | News::Charted { .. } | News::Absent(..)) => {}
            Event::Asked(_)
            | Event::Connecting(..)
            | Event::Watching(_)
            | Event::Met(_)
            | Event::Began(_)
            | Event::Ceiling(_)
            | Event::Outage(_)
            | Event::Probe { idle: true, .. } => {
                kept.retain(|(_, old)| std::mem::discriminant(old) != std::mem::discriminant(event));
            }
            _ => return,
        }
        let has_ended =
            matches!(event, Event::Cleared(_)) || matches!(event, Event::Outage(outage) if outage.length.is_some());
        if !has_ended && kept.len() < MOST_CONTEXT {
            kept.push((entry.at, event.clone()));
        }
    }

    pub(super) fn events(&self) -> Vec<(u64, Event)> {
        self.0.iter().map(|(at, event)| (units::nanos(*at), event.clone())).collect()
    }
}

pub struct Recorder {
    entries: Feed,
    done: oneshot::Receiver<()>,
}

impl Recorder {
    /// It tells `feed` when it starts and ends, and why.
    pub fn start(destination: Destination, context: Context, feed: &Feed) -> Result<Self> {
        let mut writer = Writer::create(destination, context)?;
        let path = writer.destination.path.display().to_string();
        feed.notice(NoticeKind::Recording, format!("Recording to {path}."));
        let ((entries, mut inbox), (finished, done), feed) = (feed.sibling(), oneshot::channel(), feed.clone());
        let work = move || {
            let written = std::iter::from_fn(|| inbox.blocking_next()).try_for_each(|entry| writer.take(entry));
            match written.and_then(|()| writer.finish()) {
                Ok(()) => feed.notice(NoticeKind::RecordingEnded, format!("Recorded to {path}.")),
                Err(error) => {
                    let (subject, message) = (
                        Subject { whose: Whose::Here, host: host_name(), port: None },
                        format!("The recording to {path} has stopped: {error}."),
                    );
                    feed.notice(NoticeKind::RecordingEnded, message.clone());
                    let next_step =
                        "Free some space, and record anew. The test goes on, and what was written stays readable.";
                    feed.send(Event::Found(Arc::new(subject.finds(
                        "recording-stopped",
                        Severity::Warn,
                        message,
                        "a write failed",
                        next_step,
                    ))));
                }
            }
            drop::<oneshot::Sender<()>>(finished);
        };
        thread::Builder::new()
            .name("recorder".into())
            .spawn(work)
            .map_err(|error| Failure::setup(format!("cannot start the recorder: {error}"), "See `ulimit -u`."))?;
        Ok(Self { entries, done })
    }

    pub fn record(&self, entry: Entry) {
        self.entries.forward(entry);
    }

    pub fn is_running(&mut self) -> bool {
        self.done.try_recv() == Err(oneshot::error::TryRecvError::Empty)
    }

    /// Waits, for a while, until everything is in the file.
    pub async fn finish(mut self) {
        if self.is_running() {
            drop(self.entries);
            let _ = tokio::time::timeout(Duration::from_secs(5), self.done).await;
        }
    }
}
