//! Tells a bad host from a bad path: a host is slow with nearly every partner, a path with two hosts that are not.

use std::collections::BinaryHeap;

use super::{Absence, Board, Cell, Host, Pair, Rail};

/// A pair is an outlier below this share of the typical throughput, or above the typical latency over this.
/// Latency differs by the number of switches on the way, so it gets more room.
const THROUGHPUT_BAR: f32 = 0.8;
const LATENCY_BAR: f32 = 0.5;
const MOST_LISTED_PAIRS: usize = 100;
const MOST_RETESTS: usize = 32;
/// How many partners it takes to judge a host.
const ENOUGH_PARTNERS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Failed,
    Bad,
    Slow,
    Fair,
    Good,
}

impl Grade {
    pub fn is_outlier(self) -> bool {
        self <= Self::Slow
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blame {
    Path,
    Host,
    /// It was an outlier in its round, and is none alone.
    Load,
    Nothing,
}

impl Blame {
    pub fn word(self) -> &'static str {
        ["bad path", "bad host", "only under load", ""][self as usize]
    }
}

/// One host's pairs as the sender, or as the receiver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Role {
    pub pairs: u32,
    pub outliers: u32,
    pub retested: u32,
    pub confirmed: u32,
    standings: f32,
}

impl Role {
    fn add(&mut self, standing: f32, is_outlier: bool) {
        (self.pairs, self.outliers) = (self.pairs + 1, self.outliers + u32::from(is_outlier));
        self.standings += standing.min(1.0);
    }

    /// The mean of its pairs, each counted as at most typical.
    pub fn standing(&self) -> Option<f32> {
        (self.pairs > 0).then(|| self.standings / self.pairs as f32)
    }

    pub fn can_be_judged(&self) -> bool {
        self.pairs >= 2
    }

    pub fn blame(&self) -> Blame {
        match self.can_be_judged() && self.outliers * 4 >= self.pairs * 3 {
            true if self.confirmed * 2 < self.retested => Blame::Load,
            true => Blame::Host,
            false => Blame::Nothing,
        }
    }
}

#[derive(Clone, Debug)]
pub struct HostStanding {
    pub host: Host,
    pub absence: Option<Absence>,
    /// Sending, then receiving.
    pub roles: [Role; 2],
}

impl HostStanding {
    pub fn blame(&self) -> Blame {
        self.roles[0].blame().min(self.roles[1].blame())
    }

    pub fn standing(&self) -> Option<f32> {
        self.roles.iter().filter_map(Role::standing).reduce(f32::min)
    }

    pub fn word(&self) -> &'static str {
        self.absence.map_or(self.blame().word(), Absence::word)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PairStanding {
    pub pair: Pair,
    pub cell: Cell,
    pub blame: Blame,
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// The score that a quarter of the pairs beat. A median would be a bad one in a fleet of three with one bad host.
    pub typical: Option<f32>,
    pub measured: usize,
    pub failed: usize,
    pub outliers: usize,
    /// Outliers that no host explains, and that no retest has cleared.
    pub bad_paths: usize,
    /// All of them, the worst first.
    pub hosts: Vec<HostStanding>,
    /// The worst: bad paths first.
    pub pairs: Vec<PairStanding>,
    is_latency: bool,
}

impl Verdict {
    pub(super) fn of(board: &Board, index: usize) -> Self {
        let (rail, is_latency) = (&board.rails[index], board.roster.plan.test.is_latency());
        let mut scores = Vec::new();
        rail.each(|_, cell| {
            if let Cell::Score(score) = cell {
                scores.push(score);
            }
        });
        let rank = if is_latency { scores.len() / 4 } else { scores.len() * 3 / 4 };
        let typical = (!scores.is_empty()).then(|| *scores.select_nth_unstable_by(rank, f32::total_cmp).1);
        let standing = |host: Host| HostStanding {
            host,
            absence: board.absence(host, index).map(|(absence, _)| *absence),
            roles: Default::default(),
        };
        let mut verdict = Self { typical, is_latency, ..Self::default() };
        let mut hosts: Vec<HostStanding> = (0..board.hosts() as Host).map(standing).collect();
        // Where nothing works, nothing stands out.
        typical.iter().for_each(|_| verdict.weigh_hosts(rail, &mut hosts));
        verdict.weigh_pairs(rail, &hosts);
        let badness =
            |host: &HostStanding| (host.absence.is_none(), host.blame(), host.standing().unwrap_or(2.0).to_bits());
        hosts.sort_by_cached_key(badness);
        Self { hosts, ..verdict }
    }

    /// One is typical, and less is worse.
    pub fn standing(&self, cell: Cell) -> Option<f32> {
        match cell {
            Cell::Untested => None,
            Cell::Failed => Some(0.0),
            Cell::Score(score) => {
                self.typical.map(|typical| if self.is_latency { typical / score } else { score / typical })
            }
        }
    }

    pub fn grade_of(&self, standing: f32) -> Grade {
        let bar = if self.is_latency { LATENCY_BAR } else { THROUGHPUT_BAR };
        match standing {
            _ if standing >= (1.0 + bar) / 2.0 => Grade::Good,
            _ if standing >= bar => Grade::Fair,
            _ if standing >= bar * 0.6 => Grade::Slow,
            _ if standing > 0.0 => Grade::Bad,
            _ => Grade::Failed,
        }
    }

    pub fn grade(&self, cell: Cell) -> Option<Grade> {
        self.standing(cell).map(|standing| self.grade_of(standing))
    }

    fn is_outlier(&self, cell: Cell) -> bool {
        self.grade(cell).is_some_and(Grade::is_outlier)
    }

    fn weigh_hosts(&self, rail: &Rail, hosts: &mut [HostStanding]) {
        let add = |hosts: &mut [HostStanding], pair: Pair, cell: Cell| {
            // A pair that broke as its host went away says nothing of the other end.
            let is_explained =
                cell == Cell::Failed && pair.ends().iter().any(|end| hosts[usize::from(*end)].absence.is_some());
            if let Some(standing) = self.standing(cell).filter(|_| !is_explained) {
                let is_outlier = self.grade_of(standing).is_outlier();
                hosts[usize::from(pair.from)].roles[0].add(standing, is_outlier);
                hosts[usize::from(pair.to)].roles[1].add(standing, is_outlier);
            }
        };
        rail.each(|pair, cell| add(hosts, pair, cell));
        for (pair, cell) in rail.retests() {
            if rail.cell(pair) == Cell::Untested {
                add(hosts, pair, cell);
                continue;
            }
            for (role, host) in pair.ends().into_iter().enumerate() {
                let role = &mut hosts[usize::from(host)].roles[role];
                (role.retested, role.confirmed) =
                    (role.retested + 1, role.confirmed + u32::from(self.is_outlier(cell)));
            }
        }
    }

    fn weigh_pairs(&mut self, rail: &Rail, hosts: &[HostStanding]) {
        let mut worst: BinaryHeap<(Blame, u32, Pair)> = BinaryHeap::new();
        rail.each(|pair, cell| {
            let (standing, is_outlier) = (self.standing(cell).unwrap_or(0.0), self.is_outlier(cell));
            let [from, to] = pair.ends().map(|end| &hosts[usize::from(end)]);
            let blame = match () {
                _ if !is_outlier || self.typical.is_none() => Blame::Nothing,
                _ if cell == Cell::Failed && (from.absence.is_some() || to.absence.is_some()) => Blame::Host,
                _ => match from.roles[0].blame().min(to.roles[1].blame()) {
                    Blame::Nothing if self.grade(rail.retest(pair)).is_some_and(|grade| !grade.is_outlier()) => {
                        Blame::Load
                    }
                    Blame::Nothing => Blame::Path,
                    of_host => of_host,
                },
            };
            self.measured += 1;
            self.failed += usize::from(cell == Cell::Failed);
            self.outliers += usize::from(is_outlier);
            self.bad_paths += usize::from(blame == Blame::Path);
            // The bits of a number above zero rise with it.
            let key = (blame, standing.to_bits(), pair);
            if worst.len() < MOST_LISTED_PAIRS {
                worst.push(key);
            } else if let Some(mut best) = worst.peek_mut().filter(|best| key < **best) {
                *best = key;
            }
        });
        let standing = |(blame, _, pair): (Blame, u32, Pair)| PairStanding { pair, cell: rail.cell(pair), blame };
        self.pairs = worst.into_sorted_vec().into_iter().map(standing).collect();
    }

    /// What to measure alone: two pairs of each suspect host, the suspect paths, and, where the pattern gave a path's
    /// end too few partners to judge it by, that end with healthy hosts.
    pub fn retests(&self, rail: &Rail) -> Vec<Pair> {
        let present = || self.hosts.iter().filter(|host| host.absence.is_none());
        let with = |host: Host, role: usize, other: Host| match role {
            0 => Pair { from: host, to: other },
            _ => Pair { from: other, to: host },
        };
        let mut retests = Vec::new();
        for suspect in present().filter(|host| host.blame() == Blame::Host) {
            for role in (0..2).filter(|role| suspect.roles[*role].blame() == Blame::Host) {
                let pairs = present().rev().map(|other| with(suspect.host, role, other.host));
                retests.extend(pairs.filter(|pair| self.is_outlier(rail.cell(*pair))).take(2));
            }
            if retests.len() >= MOST_RETESTS / 2 {
                break;
            }
        }
        let standing_of = |host: Host| present().find(|standing| standing.host == host);
        for path in self.pairs.iter().filter(|standing| standing.blame == Blame::Path).map(|standing| standing.pair) {
            let (Some(from), Some(to), true) =
                (standing_of(path.from), standing_of(path.to), retests.len() < MOST_RETESTS)
            else {
                continue;
            };
            retests.push(path);
            for (role, end) in [from, to].into_iter().enumerate() {
                let healthy =
                    present().rev().filter(|other| other.host != end.host && other.roles[1 - role].outliers == 0);
                let pairs = healthy
                    .map(|other| with(end.host, role, other.host))
                    .filter(|pair| rail.cell(*pair) == Cell::Untested);
                retests.extend(pairs.take(ENOUGH_PARTNERS.saturating_sub(end.roles[role].pairs) as usize));
            }
        }
        retests.sort();
        retests.dedup();
        retests
    }
}
