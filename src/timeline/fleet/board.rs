//! Every pair's score so far, at four bytes a pair.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

use super::{Absence, Host, MOST_HOSTS, MOST_RAILS, News, Pair, PairResult, Roster, Verdict};
use crate::text::Text;

/// Past this many whole reports, the more ordinary half is dropped.
const MOST_DETAILS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    Untested,
    Failed,
    Score(f32),
}

impl Cell {
    fn of(stored: f32) -> Self {
        match stored {
            0.0 => Self::Untested,
            score if score > 0.0 => Self::Score(score),
            _ => Self::Failed,
        }
    }
}

#[derive(Clone, Default)]
pub struct Rail {
    pub name: Text,
    /// It has had all its rounds.
    pub is_complete: bool,
    hosts: usize,
    /// Row by row, for each sender. Empty until the first result.
    scores: Vec<f32>,
    retests: BTreeMap<Pair, f32>,
    verdict: OnceLock<Verdict>,
}

impl Rail {
    /// What the pair gave in its round.
    pub fn cell(&self, pair: Pair) -> Cell {
        self.row(pair.from).nth(pair.to.into()).unwrap_or(Cell::Untested)
    }

    pub fn row(&self, from: Host) -> impl Iterator<Item = Cell> {
        let start = usize::from(from) * self.hosts;
        self.scores.get(start..start + self.hosts).unwrap_or_default().iter().copied().map(Cell::of)
    }

    /// What the pair gave alone.
    pub fn retest(&self, pair: Pair) -> Cell {
        self.retests.get(&pair).copied().map_or(Cell::Untested, Cell::of)
    }

    pub fn retests(&self) -> impl Iterator<Item = (Pair, Cell)> {
        self.retests.iter().map(|(pair, score)| (*pair, Cell::of(*score)))
    }

    /// Calls `visit` for each pair that has had its round.
    pub fn each(&self, mut visit: impl FnMut(Pair, Cell)) {
        for from in 0..self.hosts as Host {
            let measured = (0..).zip(self.row(from)).filter(|(_, cell)| *cell != Cell::Untested);
            measured.for_each(|(to, cell)| visit(Pair { from, to }, cell));
        }
    }
}

#[derive(Clone)]
pub struct Board {
    pub roster: Arc<Roster>,
    pub enlisted: usize,
    pub absences: BTreeMap<Host, Vec<(Absence, Text)>>,
    pub rails: Vec<Rail>,
    /// The rail of the latest round.
    pub rail: usize,
    /// The latest round, and how many there will be.
    pub rounds: (u32, u32),
    pub retests_left: u32,
    /// Pairs that missed a threshold in their round, and the first of them.
    pub misses: (usize, Option<Arc<PairResult>>),
    /// When the first round began, and when the latest did.
    began: (f64, f64),
    /// By rail, pair and whether it was alone. Nothing where no view asks for them.
    details: Option<HashMap<(u8, Pair, bool), Arc<PairResult>>>,
}

impl Board {
    pub fn new(roster: Arc<Roster>, keeps_details: bool) -> Self {
        let (absences, rails, misses, details) =
            (BTreeMap::new(), Vec::new(), (0, None), keeps_details.then(HashMap::new));
        Self {
            roster,
            enlisted: 0,
            absences,
            rails,
            rail: 0,
            rounds: (0, 0),
            retests_left: 0,
            misses,
            began: (0.0, 0.0),
            details,
        }
    }

    /// Follows the news of a fleet that may not have begun yet.
    pub fn follow(board: &mut Option<Self>, news: &News, at: f64, keeps_details: bool) {
        match (news, board) {
            (News::Planned(roster), board) => *board = Some(Self::new(roster.clone(), keeps_details)),
            (_, board) => board.iter_mut().for_each(|board| board.apply(news, at)),
        }
    }

    pub fn hosts(&self) -> usize {
        self.roster.hosts.len().min(MOST_HOSTS)
    }

    pub fn apply(&mut self, news: &News, at: f64) {
        match news {
            News::Planned(_) => {}
            News::Enlisted(_) => self.enlisted += 1,
            News::Absent(host, absence, why) => {
                self.absences.entry(*host).or_default().push((*absence, why.clone()));
                self.rails.iter_mut().for_each(|rail| drop(rail.verdict.take()));
            }
            News::Charted { rails, rounds } => {
                let rail = |name: &Text| Rail { name: name.clone(), hosts: self.hosts(), ..Rail::default() };
                self.rails = rails.iter().take(MOST_RAILS).map(rail).collect();
                (self.rounds, self.began) = ((0, *rounds), (at, at));
            }
            News::Round { rail, number } => (self.rail, self.rounds.0, self.began.1) = ((*rail).into(), *number, at),
            News::Retesting(count) => {
                self.retests_left = *count;
                self.rails.iter_mut().skip(self.rail).take(1).for_each(|rail| rail.is_complete = true);
            }
            News::Measured(result) => self.enter(result),
        }
    }

    fn score(&self, result: &PairResult) -> f32 {
        let report = &result.report;
        let score = match self.roster.plan.test.is_latency() {
            true => report.latency.map(|latency| latency.p50.max(1) as f64),
            false => report.figures.bits_per_second(),
        };
        score.filter(|score| *score > 0.0 && report.failure.is_none()).map_or(-1.0, |score| score.min(1e30) as f32)
    }

    fn enter(&mut self, result: &Arc<PairResult>) {
        let (score, hosts, pair) = (self.score(result), self.hosts(), result.pair);
        let is_known = pair.ends().iter().all(|host| usize::from(*host) < hosts);
        let Some(rail) = self.rails.get_mut(usize::from(result.rail)).filter(|_| is_known) else { return };
        rail.verdict.take();
        if result.round.is_none() {
            rail.retests.insert(pair, score);
            self.retests_left = self.retests_left.saturating_sub(1);
        } else {
            if rail.scores.is_empty() {
                rail.scores = vec![0.0; hosts * hosts];
            }
            rail.scores[usize::from(pair.from) * hosts + usize::from(pair.to)] = score;
            if result.report.miss().is_some() {
                self.misses = (self.misses.0 + 1, self.misses.1.take().or_else(|| Some(result.clone())));
            }
        }
        let Some(mut details) = self.details.take() else { return };
        details.insert((result.rail, pair, result.round.is_none()), result.clone());
        if details.len() > MOST_DETAILS {
            let mut all: Vec<_> = details.drain().collect();
            all.select_nth_unstable_by(MOST_DETAILS / 2, |a, b| {
                self.ordinariness(&a.1).total_cmp(&self.ordinariness(&b.1))
            });
            details.extend(all.into_iter().take(MOST_DETAILS / 2));
        }
        self.details = Some(details);
    }

    fn ordinariness(&self, result: &PairResult) -> f32 {
        match self.score(result) {
            _ if result.round.is_none() => -2.0,
            score if score > 0.0 && self.roster.plan.test.is_latency() => score.recip(),
            score => score,
        }
    }

    pub fn detail(&self, rail: usize, pair: Pair, is_retest: bool) -> Option<&PairResult> {
        self.details.as_ref()?.get(&(rail as u8, pair, is_retest)).map(|result| &**result)
    }

    /// Why the host takes no part on this rail, or no longer does.
    pub fn absence(&self, host: Host, rail: usize) -> Option<&(Absence, Text)> {
        let applies = |absence: Absence| !matches!(absence, Absence::NoPort(other) if usize::from(other) != rail);
        self.absences.get(&host)?.iter().find(|(absence, _)| applies(*absence))
    }

    pub fn verdict(&self, rail: usize) -> Option<&Verdict> {
        self.rails.get(rail).map(|found| found.verdict.get_or_init(|| Verdict::of(self, rail)))
    }

    /// At the pace of the rounds so far. Retests count only once they are known.
    pub fn seconds_left(&self) -> Option<f64> {
        let ((current, all), (first, latest)) = (self.rounds, self.began);
        let pace = (current > 1).then(|| (latest - first) / f64::from(current - 1))?;
        let in_progress = u32::from(self.retests_left == 0);
        Some(
            pace * f64::from(all.saturating_sub(current).saturating_add(self.retests_left).saturating_add(in_progress)),
        )
    }
}
