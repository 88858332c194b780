//! A test of many hosts: its events, the board that they fill, and what the board says of hosts and paths.

mod blocks;
mod board;
mod pattern;
#[cfg(test)]
pub mod tests;
mod verdict;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::{
    blocks::Worst,
    board::{Board, Cell, Rail},
    pattern::Pattern,
    verdict::{Blame, Grade, HostStanding, PairStanding, Verdict},
};
use super::{finding::Finding, intent::THRESHOLD_MISSED, measurement::Figures};
use crate::{
    engine::{distribution::Summary, plan::Plan},
    failure::Failure,
    text::Text,
    units,
};

pub const MOST_HOSTS: usize = 4096;
pub const MOST_RAILS: usize = 32;

/// A place in the host list.
pub type Host = u16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pair {
    pub from: Host,
    pub to: Host,
}

impl Pair {
    pub fn ends(self) -> [Host; 2] {
        [self.from, self.to]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub plan: Plan,
    pub pattern: Pattern,
    /// As the list spells them.
    pub hosts: Vec<Text>,
}

impl Roster {
    pub fn name(&self, host: Host) -> &str {
        self.hosts.get(usize::from(host)).map_or("?", |name| name)
    }

    pub fn route(&self, pair: Pair) -> String {
        format!("{} → {}", self.name(pair.from), self.name(pair.to))
    }

    /// A pair's score is its median latency in a latency test, and otherwise its throughput.
    pub fn show(&self, score: f32) -> String {
        if self.plan.test.is_latency() { units::latency(score.into()) } else { units::bit_rate(score.into()) }
    }

    pub fn show_cell(&self, cell: Cell) -> String {
        match cell {
            Cell::Untested => "-".to_owned(),
            Cell::Failed => "failed".to_owned(),
            Cell::Score(score) => self.show(score),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Absence {
    Unreachable,
    Lost,
    /// It has no active port on this rail.
    NoPort(u8),
}

impl Absence {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Lost => "lost",
            Self::NoPort(_) => "no-port",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rise {
    pub name: Text,
    pub by: u64,
    pub is_trouble: bool,
}

/// The counters that rose at one end of a pair, and the time that they cover.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EndReport {
    pub port: Text,
    pub seconds: f32,
    pub rises: Vec<Rise>,
}

/// What the sending agent tells of one pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub figures: Figures,
    pub latency: Option<Summary>,
    pub failure: Option<Failure>,
    pub ends: [EndReport; 2],
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn failed(failure: Failure) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }

    pub fn miss(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| &*finding.id == THRESHOLD_MISSED)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PairResult {
    pub rail: u8,
    pub pair: Pair,
    /// Counts from one over all rails. Nothing for a pair that was measured alone, afterwards.
    pub round: Option<u32>,
    pub report: Report,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum News {
    /// Comes first.
    Planned(Arc<Roster>),
    Enlisted(Host),
    Absent(Host, Absence, Text),
    /// Every host has answered, or never will.
    Charted {
        rails: Vec<Text>,
        rounds: u32,
    },
    Round {
        rail: u8,
        number: u32,
    },
    /// The rail has had its rounds, and this many pairs will now be measured alone.
    Retesting(u32),
    Measured(Arc<PairResult>),
}
