//! `--probe`: a second, slow latency test beside the first, on a connection and an engine of its own.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{sync::watch, task::JoinSet};

use super::request::Request;
use crate::{
    engine::{
        distribution::Distribution,
        placement::Placement,
        plan::{Carrier, Connection, Length, Plan, Test},
    },
    failure::Result,
    peer::{Halt, Run, Session, Target},
    timeline::event::{self, Event, Feed, NoticeKind},
};

const IDLE_TIME: Duration = Duration::from_millis(300);
const GAP_NANOS: u64 = 1_000_000;

pub struct Probe {
    pub idle: Distribution,
    loaded: Arc<Mutex<Distribution>>,
    halt: watch::Sender<Halt>,
    tasks: JoinSet<()>,
}

impl Probe {
    /// Returns once the idle link has been measured. Reads are used since they need no core at the other end.
    pub async fn start(request: &Request, feed: &Feed) -> Result<Self> {
        let Plan { transport, rdma_cm, path, mtu, .. } = request.plan;
        let plan = Plan {
            transport,
            rdma_cm,
            path,
            mtu,
            gap_ns: GAP_NANOS,
            events: transport == Carrier::Tcp,
            // EFA has no RC.
            connection: if request.plan.connection == Connection::Srd { Connection::Srd } else { Connection::Rc },
            ..Plan::new(Test::ReadLat)
        };
        let placement =
            Placement { cores: Vec::new(), mapped_file: None, accelerator: None, ..request.placement.clone() };
        let port = if request.target.host.is_some() { request.target.port } else { 0 };
        let target = Target { both_ports: false, port, ..request.target.clone() };
        let (own_feed, mut entries) = event::feed();
        let mut session = Session::open(&target, &plan, &placement, &own_feed).await?;
        session.prepare(&plan).await?;
        let (segment, (halt, halted)) = (Arc::new(session.segment(0, &plan, None)), watch::channel(Halt::No));
        let (idle, failure) = session
            .run(Run { segment: segment.clone(), feed: None, halt: halted.clone() }, Length::of(IDLE_TIME))
            .await?;
        failure.map_or(Ok(()), Err)?;
        feed.send(Event::Probe { idle: true, latency: idle.latency.clone() });

        let (loaded, mut tasks) = (Arc::new(Mutex::new(Distribution::default())), JoinSet::new());
        let (sink, outer) = (loaded.clone(), feed.clone());
        tasks.spawn(async move {
            while let Some(entry) = entries.next().await {
                if let Event::Reading(reading) = entry.event {
                    sink.lock().unwrap_or_else(PoisonError::into_inner).merge(&reading.latency);
                    outer.send(Event::Probe { idle: false, latency: reading.latency });
                }
            }
        });
        let outer = feed.clone();
        tasks.spawn(async move {
            if let Ok((_, Some(failure))) | Err(failure) =
                session.run(Run { segment, feed: Some(own_feed), halt: halted }, Length::Endless).await
            {
                outer.notice(NoticeKind::Note, format!("The probe stopped: {}", failure.message));
            }
            let _ = session.close(None, async {}).await;
        });
        Ok(Self { idle: idle.latency, loaded, halt, tasks })
    }

    /// The round trips since the previous call.
    pub fn take(&self) -> Distribution {
        std::mem::take(&mut self.loaded.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub async fn stop(mut self) {
        self.halt.send_replace(Halt::Now);
        self.tasks.join_next().await;
    }
}
