//! Reads a host's ports and CPUs in rounds, away from the display and the engines.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{
    cpu::{CpuReader, CpuReading},
    errand::Errand,
    ledger::{Ledger, Values},
    port::{Owner, PortReading},
    sources::{Files, Link, Questions},
    sysfs::PortId,
};
use crate::text::Text;

pub const PERIOD: Duration = Duration::from_millis(500);
/// How long a round waits for its reads. Later answers count in the next round.
const PATIENCE: Duration = Duration::from_millis(250);
/// The least time between two reads of a slow source, with some slack for the rounds' own jitter.
const SLOW_PERIOD: Duration = Duration::from_millis(900);
/// sysinfo needs this long between two readings.
const CPU_PERIOD: Duration = Duration::from_millis(200);

/// One round.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observation {
    pub ports: Vec<Arc<PortReading>>,
    pub cpu: Option<Arc<CpuReading>>,
    /// The devices' asynchronous events since the previous round.
    pub alerts: Vec<Text>,
}

struct Watcher {
    files: Errand<(Link, Values)>,
    /// Nothing for a copied tree, of which the kernel knows nothing.
    questions: Option<Errand<(Values, Option<Vec<Owner>>)>>,
    ledgers: [Ledger; 2],
    link: Link,
    owners: Option<Vec<Owner>>,
    slow_round_at: Option<Instant>,
}

impl Watcher {
    fn new(root: &Path, id: &PortId, with_owners: bool) -> Self {
        let (mut files, mut questions) = (Files::new(root, id.clone()), Questions::new(root, id.clone(), with_owners));
        Self {
            files: Errand::new(id.folder(root).display().to_string(), move || files.read()),
            questions: (root == Path::new("/sys")).then(|| Errand::new(id.to_string(), move || questions.read())),
            ledgers: Default::default(),
            link: Link::default(),
            owners: None,
            slow_round_at: None,
        }
    }

    fn send(&mut self, is_last: bool) {
        let is_slow_round = is_last || self.slow_round_at.is_none_or(|then| then.elapsed() >= SLOW_PERIOD);
        if is_slow_round {
            self.slow_round_at = Some(Instant::now());
            self.questions.iter_mut().for_each(Errand::send);
        }
        // This driver renews its figures once a second.
        if is_slow_round || self.link.adapter.driver.as_deref() != Some("bnxt_re") {
            self.files.send();
        }
    }

    fn collect(&mut self, id: &PortId, seconds: f64, deadline: Instant) -> PortReading {
        let (mut counters, [fast, slow]) = (BTreeMap::new(), &mut self.ledgers);
        match self.files.collect(deadline) {
            Some((at, (link, values))) => {
                counters.extend(fast.enter(link.adapter.driver.as_deref(), values, at));
                self.link = link;
            }
            None => counters.extend(fast.repeat(self.files.is_overdue())),
        }
        let Link { state, rate_gbps, adapter } = self.link.clone();
        match self.questions.as_mut().map(|questions| (questions.collect(deadline), questions.is_overdue())) {
            Some((Some((at, (values, owners))), _)) => {
                counters.extend(slow.enter(adapter.driver.as_deref(), values, at));
                self.owners = owners;
            }
            Some((None, is_overdue)) => counters.extend(slow.repeat(is_overdue)),
            None => {}
        }
        // With no answer at all there is no counter to mark.
        let state = state.or((counters.is_empty() && self.files.is_overdue()).then(|| "stale".into()));
        PortReading { id: id.clone(), state, rate_gbps, adapter, seconds, counters, owners: self.owners.clone() }
    }
}

/// What to sample.
pub struct Survey {
    pub sysfs: PathBuf,
    /// Asked in each round. A port that it once gave stays in the readings.
    pub ports: Box<dyn Fn() -> Vec<PortId> + Send>,
    pub alerts: Box<dyn Fn() -> Vec<Text> + Send>,
    pub period: Duration,
    pub with_owners: bool,
}

/// Samples until it is dropped.
pub struct Sampler(mpsc::Sender<oneshot::Sender<()>>);

impl Survey {
    pub fn of(sysfs: &Path, ports: impl Fn() -> Vec<PortId> + Send + 'static) -> Self {
        Self {
            sysfs: sysfs.to_owned(),
            ports: Box::new(ports),
            alerts: Box::new(Vec::new),
            period: PERIOD,
            with_owners: false,
        }
    }

    /// The first round is at once, and has no changes.
    pub fn start(self, observe: impl FnMut(Arc<Observation>) + Send + 'static) -> Sampler {
        let (stop, stopped) = mpsc::channel();
        // Without the thread there are no readings, which shows as a gap.
        let _ = thread::Builder::new().name("sampler".into()).spawn(move || self.sample(&stopped, observe));
        Sampler(stop)
    }

    fn sample(self, stopped: &mpsc::Receiver<oneshot::Sender<()>>, mut observe: impl FnMut(Arc<Observation>)) {
        let (mut watchers, mut cpu) = (BTreeMap::<PortId, Watcher>::new(), CpuReader::new(self.sysfs.clone()));
        let (mut previous, mut due, mut cpu_read_at) = (None::<Instant>, Instant::now(), Instant::now());
        let mut waiter: Option<oneshot::Sender<()>> = None;
        loop {
            for id in (self.ports)() {
                watchers.entry(id).or_insert_with_key(|id| Watcher::new(&self.sysfs, id, self.with_owners));
            }
            let now = Instant::now();
            let seconds = previous.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
            watchers.values_mut().for_each(|watcher| watcher.send(waiter.is_some()));
            // The first round has no values to fall back on.
            let deadline = now + if seconds == 0.0 { 8 * PATIENCE } else { PATIENCE.min(self.period / 2) };
            let ports =
                watchers.iter_mut().map(|(id, watcher)| Arc::new(watcher.collect(id, seconds, deadline))).collect();
            let is_cpu_due = now.saturating_duration_since(cpu_read_at) >= CPU_PERIOD;
            cpu_read_at = if is_cpu_due { now } else { cpu_read_at };
            let cpu = is_cpu_due.then(|| cpu.read()).flatten().map(Arc::new);
            observe(Arc::new(Observation { ports, cpu, alerts: (self.alerts)() }));
            if waiter.is_some() {
                // Freed first, since the waiter may be about to open the same devices.
                return drop((self, observe));
            }
            due = (due + self.period).max(Instant::now() + self.period / 2);
            match stopped.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(asker) => waiter = Some(asker),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

impl Sampler {
    /// Takes one more round, so that nothing that happened up to now is missed.
    pub async fn finish(self) {
        let (waiter, done) = oneshot::channel();
        let _ = self.0.send(waiter);
        let _ = tokio::time::timeout(2 * PATIENCE, done).await;
    }
}
