//! The one stream of events that the console and every report read.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{measurement::Measurement, segment::Segment};
use crate::{
    counters::sampler::Observation,
    engine::{distribution::Distribution, plan::Test},
    failure::Failure,
    text::Text,
};

/// Past this many unread events, those that only add resolution are left out.
const MOST_UNREAD: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Whose {
    Here,
    Peer,
}

/// Totals since the segment began, and the latencies since the previous reading.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub elapsed_ns: u64,
    pub messages: u64,
    pub latency: Distribution,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoticeKind {
    Note,
    PlanChanged,
    Paused,
    Resumed,
    Listening,
    ClientCame,
    ClientLeft,
}

impl NoticeKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Note => "note",
            Self::PlanChanged => "plan-changed",
            Self::Paused => "paused",
            Self::Resumed => "resumed",
            Self::Listening => "listening",
            Self::ClientCame => "client-connected",
            Self::ClientLeft => "client-left",
        }
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    Connecting(Test, Option<Text>),
    Began(Arc<Segment>),
    Reading(Reading),
    /// Round trips of the probe: on the idle link, or since its previous event.
    Probe {
        idle: bool,
        latency: Distribution,
    },
    Ended(Arc<Measurement>),
    Observed(Whose, Observation),
    Notice(NoticeKind, Text),
    Failed(Failure),
    /// Nothing more comes of this run, and all that it held is free.
    Finished,
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// Since the program started, on a clock that never steps.
    pub at: Duration,
    pub time: SystemTime,
    /// Which of a server's clients this is about; zero for the program itself.
    pub client: u64,
    pub event: Event,
}

/// The writing end. It never blocks, so a stuck terminal cannot stop a test.
#[derive(Clone)]
pub struct Feed {
    entries: UnboundedSender<Entry>,
    unread: Arc<AtomicUsize>,
    origin: Instant,
    client: u64,
}

pub struct Entries {
    entries: UnboundedReceiver<Entry>,
    unread: Arc<AtomicUsize>,
}

pub fn feed() -> (Feed, Entries) {
    let ((sender, entries), unread) = (unbounded_channel(), Arc::new(AtomicUsize::new(0)));
    (Feed { entries: sender, unread: unread.clone(), origin: Instant::now(), client: 0 }, Entries { entries, unread })
}

impl Feed {
    pub fn for_client(&self, client: u64) -> Self {
        Self { client, ..self.clone() }
    }

    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    pub fn send(&self, event: Event) {
        // Strangers decide how many events a server has, so there is a limit for the other kinds too.
        let is_detail = matches!(event, Event::Reading(_) | Event::Observed(..) | Event::Probe { .. });
        let most = if is_detail {
            MOST_UNREAD
        } else if self.client > 0 {
            4 * MOST_UNREAD
        } else {
            usize::MAX
        };
        if self.unread.load(Ordering::Relaxed) < most {
            self.unread.fetch_add(1, Ordering::Relaxed);
            let _ = self.entries.send(Entry { at: self.now(), time: SystemTime::now(), client: self.client, event });
        }
    }

    pub fn notice(&self, kind: NoticeKind, message: impl Into<Text>) {
        self.send(Event::Notice(kind, message.into()));
    }
}

impl Entries {
    /// Nothing, once every feed is gone.
    pub async fn next(&mut self) -> Option<Entry> {
        self.entries.recv().await.inspect(|_| self.mark_read())
    }

    pub fn try_next(&mut self) -> Option<Entry> {
        self.entries.try_recv().ok().inspect(|_| self.mark_read())
    }

    fn mark_read(&self) {
        self.unread.fetch_sub(1, Ordering::Relaxed);
    }
}
