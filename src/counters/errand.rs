//! A read that may block on an adapter's firmware, done on a thread of its own.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

const STUCK_AFTER: Duration = Duration::from_secs(2);

/// The reads that are under way in this process. One that is stuck outlives its errand, and must get no twin.
fn under_way() -> MutexGuard<'static, Vec<(String, Instant)>> {
    static UNDER_WAY: Mutex<Vec<(String, Instant)>> = Mutex::new(Vec::new());
    UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Errand<T> {
    name: String,
    orders: Sender<Instant>,
    answers: Receiver<(Instant, T)>,
    sent_at: Option<Instant>,
    is_blocked: bool,
}

impl<T: Send + 'static> Errand<T> {
    /// `name` says what `read` reads. Without a thread there are no answers, which shows as stale.
    pub fn new(name: String, mut read: impl FnMut() -> T + Send + 'static) -> Self {
        let ((orders, inbox), (outbox, answers), own_name) = (mpsc::channel(), mpsc::channel(), name.clone());
        let _ = thread::Builder::new().name("reader".into()).spawn(move || {
            while let Ok(sent_at) = inbox.recv() {
                let answer = read();
                under_way().retain(|(name, since)| (name, *since) != (&own_name, sent_at));
                let _ = outbox.send((Instant::now(), answer));
            }
        });
        Self { name, orders, answers, sent_at: None, is_blocked: false }
    }

    /// Does nothing while the previous read is still out.
    pub fn send(&mut self) {
        let (mut under_way, now) = (under_way(), Instant::now());
        self.is_blocked = under_way.iter().any(|(name, since)| *name == self.name && now - *since > STUCK_AFTER);
        if self.sent_at.is_none() && !self.is_blocked && self.orders.send(now).is_ok() {
            self.sent_at = Some(now);
            under_way.push((self.name.clone(), now));
        }
    }

    /// The answer and when it was complete, if it comes by the deadline.
    pub fn collect(&mut self, deadline: Instant) -> Option<(Instant, T)> {
        self.sent_at?;
        let patience =
            if self.is_blocked { Duration::ZERO } else { deadline.saturating_duration_since(Instant::now()) };
        self.answers.recv_timeout(patience).ok().inspect(|_| self.sent_at = None)
    }

    pub fn is_overdue(&self) -> bool {
        self.sent_at.map_or(self.is_blocked, |sent_at| sent_at.elapsed() > STUCK_AFTER / 4)
    }
}
