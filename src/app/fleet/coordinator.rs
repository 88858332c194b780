//! Enlists the agents, leads them through each rail's rounds, and retests the outliers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    Mission,
    hosts::Member,
    launch::{Launched, Stage},
    rails::{self, Rail},
};
use crate::{
    app::{
        conductor::{Steer, Wheel},
        hub::Hub,
    },
    diagnosis::fleet_rules,
    engine::plan::{Carrier, Direction, Verb},
    failure::{Cause, Failure, Result},
    peer::{Adapter, Agent, Order, Target, Word},
    timeline::{
        event::{Event, NoticeKind},
        finding::Finding,
        fleet::{Absence, Board, Host, News, Pair, PairResult, Pattern, Report, Roster, Verdict},
    },
};

/// How long the slowest agent of a launch may take after the first.
const STRAGGLING: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(200);
/// The next round waits while more events than this are unread, so that a stuck reader costs time and not memory.
const MOST_UNREAD: usize = 2048;

struct Coordinator<'a> {
    mission: &'a Mission,
    hub: &'a Hub,
    board: Board,
    agents: Vec<Option<Agent>>,
    /// Second connections to one agent. Closing one would dismiss it.
    twins: Vec<Agent>,
    words: mpsc::Receiver<(Host, Word)>,
    /// Rails whose findings have been told.
    judged: usize,
    failed: (usize, Option<(Pair, Failure)>),
}

/// Starts the fleet in the background. It ends with `Event::Finished`, once the launched agents have gone.
pub fn start(mut mission: Mission, hub: Hub) -> Wheel {
    let (wheel, mut steering) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let hosts = mission.members.iter().map(|member| member.spelling.clone()).collect();
        let roster = Arc::new(Roster { plan: mission.order.plan.clone(), pattern: mission.pattern, hosts });
        hub.feed.send(Event::Asked(Arc::new(mission.intent.clone())));
        hub.feed.send(Event::Fleet(News::Planned(roster.clone())));
        let launched =
            mission.job.take().map(|job| Launched::start(job, &mission.members, &mission.token, hub.feed.clone()));
        let (mouth, words) = mpsc::channel(64);
        let mut coordinator = Coordinator {
            mission: &mission,
            hub: &hub,
            board: Board::new(roster, false),
            agents: mission.members.iter().map(|_| None).collect(),
            twins: Vec::new(),
            words,
            judged: 0,
            failed: (0, None),
        };
        let stopped = async { while !matches!(steering.recv().await, None | Some(Steer::Stop)) {} };
        let surveyed = tokio::select! {
            surveyed = coordinator.survey(launched.as_ref(), mouth) => surveyed,
            () = stopped => Ok(()),
        };
        surveyed
            .and(coordinator.conclude())
            .err()
            .into_iter()
            .for_each(|failure| hub.feed.send(Event::Failed(failure)));
        if let Some(launched) = launched {
            launched.stop().await;
        }
        hub.feed.send(Event::Finished);
    });
    wheel
}

/// A launched agent is tried until it answers, its launcher ends, or it is far behind the others.
async fn reach(
    mission: &Mission,
    host: Host,
    mut stage: Option<watch::Receiver<Stage>>,
    words: mpsc::Sender<(Host, Word)>,
) -> Result<Agent> {
    let Member { name, port, .. } = &mission.members[usize::from(host)];
    let target =
        Target { host: Some(name.clone()), port: *port, ipv6_control: mission.ipv6_control, ..Target::default() };
    loop {
        let since = match stage.as_mut().map(|stage| stage.borrow_and_update().clone()) {
            Some(Stage::Starting) => {
                sleep(RETRY / 4).await;
                continue;
            }
            Some(Stage::Ended(said)) => {
                let hint = "See that the launcher reaches the host, and that this program has the same path there, or give --agent.";
                return Err(Failure::new(Cause::NoContact, said, hint));
            }
            Some(Stage::Up(since)) => Some(since),
            None => None,
        };
        match Agent::enlist(host, &target, &mission.token, words.clone()).await {
            Err(failure)
                if failure.cause == Cause::NoContact && since.is_some_and(|since| since.elapsed() < STRAGGLING) =>
            {
                sleep(RETRY).await
            }
            enlisted => return enlisted,
        }
    }
}

impl Coordinator<'_> {
    fn tell(&mut self, news: News) {
        self.board.apply(&news, 0.0);
        self.hub.feed.send(Event::Fleet(news));
    }

    fn find(&self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.hub.feed.send(Event::Found(Arc::new(finding))));
    }

    fn mark(&mut self, host: Host, absence: Absence, why: &Failure) {
        self.tell(News::Absent(host, absence, why.message.clone()));
        self.find([fleet_rules::absent(&self.board.roster, host, absence, why)]);
    }

    async fn enlist(&mut self, launched: Option<&Launched>, words: mpsc::Sender<(Host, Word)>) {
        let mission = self.mission;
        let attempts: Vec<_> = (0..mission.members.len() as Host)
            .map(|host| {
                let (stage, words) =
                    (launched.map(|launched| launched.stages[usize::from(host)].clone()), words.clone());
                async move { (host, reach(mission, host, stage, words).await) }
            })
            .collect();
        let mut answers = stream::iter(attempts).buffer_unordered(512);
        while let Some((host, answer)) = answers.next().await {
            match answer {
                Ok(agent) => {
                    self.agents[usize::from(host)] = Some(agent);
                    self.tell(News::Enlisted(host));
                }
                Err(failure) => self.mark(host, Absence::Unreachable, &failure),
            }
        }
    }

    /// A host that is listed under two names would be tested against itself.
    fn set_twins_aside(&mut self) {
        let mut seen = HashMap::new();
        for (host, member) in (0..).zip(&self.mission.members) {
            let slot = &mut self.agents[usize::from(host)];
            let first = slot.as_ref().map(|agent| *seen.entry((agent.address, member.port)).or_insert(member));
            if let Some(first) = first.filter(|first| *first != member) {
                self.twins.extend(slot.take());
                let why =
                    Failure::setup(format!("it is {} under another name", first.spelling), "List each host once.");
                self.mark(host, Absence::Unreachable, &why);
            }
        }
    }

    /// Each rail, with the hosts that are on it.
    fn chart(&mut self) -> Result<Vec<(Rail, Vec<Host>)>> {
        if self.agents.iter().flatten().count() < 2 {
            return Err(Failure::setup("fewer than two hosts answered", "Each host's finding says why."));
        }
        let (tcp, is_tcp) =
            ([Adapter { name: "tcp".into(), is_active: true }], self.mission.order.plan.transport == Carrier::Tcp);
        let adapters =
            self.agents.iter().map(|agent| agent.as_ref().map(|agent| if is_tcp { &tcp[..] } else { &agent.adapters }));
        let rails = rails::chart(&adapters.collect::<Vec<_>>(), &self.mission.devices);
        let mut charted = Vec::new();
        for (index, rail) in (0..).zip(rails) {
            let mut hosts = Vec::new();
            for (host, adapter) in (0..).zip(&rail.adapters) {
                match adapter {
                    _ if self.agents[usize::from(host)].is_none() => {}
                    Ok(_) => hosts.push(host),
                    Err(why) => {
                        let why = Failure::setup(why.as_str(), "`rdmascope devices` there lists its ports.");
                        self.mark(host, Absence::NoPort(index), &why);
                    }
                }
            }
            if self.mission.pattern == Pattern::ManyToOne && hosts.first() != Some(&0) {
                let message =
                    format!("{}, which all would send to, is absent on {}", self.board.roster.name(0), rail.name);
                return Err(Failure::setup(message, "Put another host first in the list."));
            }
            charted.push((rail, hosts));
        }
        let rounds = charted.iter().map(|(_, hosts)| self.mission.pattern.rounds(hosts.len()) as u32).sum();
        self.tell(News::Charted { rails: charted.iter().map(|(rail, _)| rail.name.clone()).collect(), rounds });
        let hint = "`rdmascope doctor` on a host says why. -d tcp tests the network without RDMA.";
        if rounds == 0 {
            Err(Failure::new(Cause::NoDevice, "no two hosts have an active RDMA port in common", hint))
        } else {
            Ok(charted)
        }
    }

    async fn survey(&mut self, launched: Option<&Launched>, words: mpsc::Sender<(Host, Word)>) -> Result<()> {
        self.enlist(launched, words).await;
        self.set_twins_aside();
        let (pattern, mut earlier) = (self.mission.pattern, 0);
        'rails: for (index, (rail, hosts)) in (0..).zip(self.chart()?) {
            let (first, rounds) = (earlier + 1, pattern.rounds(hosts.len()));
            earlier += rounds as u32;
            for (round, number) in (0..rounds).zip(first..) {
                let is_hopeless = |verdict: &Verdict| verdict.failed >= 8 && verdict.typical.is_none();
                if round == 2 && self.board.verdict(index.into()).is_some_and(is_hopeless) {
                    let message = format!("Giving {} up, since every pair of its first two rounds failed.", rail.name);
                    self.hub.feed.notice(NoticeKind::Note, message);
                    continue 'rails;
                }
                self.tell(News::Round { rail: index, number });
                self.measure(&rail, index, pattern.round(&hosts, round), Some(number)).await;
            }
            if rounds == 0 {
                continue;
            }
            let verdict = self.board.verdict(index.into()).filter(|verdict| verdict.typical.is_some());
            let retests =
                verdict.map(|verdict| verdict.retests(&self.board.rails[usize::from(index)])).unwrap_or_default();
            self.tell(News::Retesting(retests.len() as u32));
            for pair in retests {
                self.measure(&rail, index, vec![self.turned(pair)], None).await;
            }
            self.tell(News::Retesting(0));
            self.judge(usize::from(index) + 1);
        }
        Ok(())
    }

    /// Results go from where the payload leaves, and tests from their client. This turns either kind of pair into the other.
    fn turned(&self, pair: Pair) -> Pair {
        let plan = &self.mission.order.plan;
        let flows_back = (plan.test.verb() == Verb::Read) != (plan.direction == Direction::In);
        if flows_back && plan.direction != Direction::Both { Pair { from: pair.to, to: pair.from } } else { pair }
    }

    fn order(&self, rail: &Rail, pair: Pair) -> Option<Order> {
        let [from, to] = pair.ends().map(usize::from);
        let (member, address) = (&self.mission.members[to], self.agents[to].as_ref()?.address);
        let devices = [from, to].map(|end| rail.adapters[end].clone().unwrap_or_default());
        Some(Order {
            // A host's own name may lead to its loopback address here, and elsewhere to the right one.
            host: if address.is_loopback() { member.name.clone() } else { address.to_string().into() },
            port: member.port,
            devices: (self.mission.order.plan.transport == Carrier::Verbs).then_some(devices),
            ..self.mission.order.clone()
        })
    }

    /// One round. Its pairs connect first, and start only once all have.
    async fn measure(&mut self, rail: &Rail, index: u8, pairs: Vec<Pair>, round: Option<u32>) {
        while self.hub.unread() > MOST_UNREAD {
            sleep(Duration::from_millis(2)).await;
        }
        // By client: its pair, and whether it has connected.
        let mut running: HashMap<Host, (Pair, bool)> = HashMap::new();
        for pair in pairs {
            if let Some((agent, order)) = self.agents[usize::from(pair.from)].as_ref().zip(self.order(rail, pair)) {
                agent.order(order);
                running.insert(pair.from, (pair, false));
            }
        }
        let (mut connecting, mut has_started) = (running.len(), false);
        while !running.is_empty() {
            let Some((host, word)) = self.words.recv().await else { return };
            let was_connecting = running.get_mut(&host).is_some_and(|(_, is_armed)| !std::mem::replace(is_armed, true));
            connecting -= usize::from(was_connecting);
            let report = match word {
                Word::Armed => None,
                Word::Report(report) => Some(*report),
                Word::Lost(failure) => {
                    self.agents[usize::from(host)] = None;
                    self.mark(host, Absence::Lost, &failure);
                    Some(Report::failed(failure))
                }
            };
            if let Some((mut report, (tested, _))) = report.and_then(|report| Some((report, running.remove(&host)?))) {
                let pair = self.turned(tested);
                report.ends.rotate_left((pair != tested).into());
                if let Some(failure) = report.failure.as_ref().filter(|_| round.is_some()) {
                    self.failed = (self.failed.0 + 1, self.failed.1.take().or_else(|| Some((pair, failure.clone()))));
                }
                self.tell(News::Measured(Arc::new(PairResult { rail: index, pair, round, report })));
            }
            if connecting == 0 && !std::mem::replace(&mut has_started, true) {
                running.keys().filter_map(|host| self.agents[usize::from(*host)].as_ref()).for_each(Agent::go);
            }
        }
    }

    fn judge(&mut self, rails: usize) {
        (self.judged..rails).for_each(|rail| self.find(fleet_rules::of_rail(&self.board, rail)));
        self.judged = rails;
    }

    /// Lets the agents go. Fails if a host or a pair could not be tested.
    fn conclude(mut self) -> Result<()> {
        self.judge(self.board.rails.len());
        self.find(fleet_rules::misses(&self.board));
        match (self.board.absences.len(), self.failed) {
            (0, (_, None)) => Ok(()),
            (0, (count, Some((pair, first)))) => {
                let message = format!(
                    "{count} pair(s) failed. The first was {}: {}",
                    self.board.roster.route(pair),
                    first.message
                );
                Err(Failure { cause: Cause::Traffic, message: message.into(), ..first })
            }
            (hosts, _) => Err(Failure::setup(
                format!("{hosts} host(s) could not be tested in full"),
                "Each one's finding says why.",
            )),
        }
    }
}
