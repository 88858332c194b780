//! A fleet's lines: one for each pair, and a summary of each rail.

use serde_json::{Map, Value, json};

use super::{
    json::{self, Object},
    plain,
};
use crate::{
    timeline::fleet::{Blame, Board, Cell, EndReport, HostStanding, PairResult, PairStanding, Roster, Verdict},
    units,
};

/// How many of the worst hosts and pairs a summary lists, unless more are at fault.
const LISTED: usize = 3;
const MOST_LISTED: usize = 20;

pub fn start(roster: &Roster) -> Object {
    let plan = &roster.plan;
    let fields = json!({
        "schema": json::SCHEMA,
        "test": plan.test,
        "device": null,
        "transport": plan.transport,
        "plan": plan,
        "pattern": roster.pattern,
        "hosts": roster.hosts,
    });
    ("start", fields)
}

pub fn title(roster: &Roster) -> String {
    format!("{} {}, {} of {} hosts", roster.plan.test, roster.plan.shape(), roster.pattern.name(), roster.hosts.len())
}

fn rail_name(board: &Board, rail: u8) -> &str {
    board.rails.get(usize::from(rail)).map_or("", |rail| &rail.name)
}

pub fn pair(board: &Board, result: &PairResult) -> Object {
    let (report, roster) = (&result.report, &board.roster);
    let rises = |end: &EndReport| {
        end.rises.iter().map(|rise| (rise.name.to_string(), rise.by.into())).collect::<Map<String, Value>>()
    };
    let head = json!({
        "from": roster.name(result.pair.from),
        "to": roster.name(result.pair.to),
        "rail": rail_name(board, result.rail),
        "round": result.round,
    });
    let mut figures = json::figures(&report.figures);
    if report.failure.is_some() {
        (figures["gbps"], figures["mpps"]) = (Value::Null, Value::Null);
    }
    let rest = json!({
        "latency_ns": report.latency,
        "error": report.failure.as_ref().map(|failure| &failure.message),
        "findings": report.findings.iter().map(|finding| &finding.id).collect::<Vec<_>>(),
        "from_counters": rises(&report.ends[0]),
        "to_counters": rises(&report.ends[1]),
    });
    // So that a script that counts pairs meets each one once.
    (if result.round.is_some() { "pair" } else { "retest" }, json::joined([head, figures, rest]))
}

pub fn pair_row(board: &Board, result: &PairResult) -> String {
    let (report, roster) = (&result.report, &board.roster);
    let width = roster.hosts.iter().take(64).map(|name| name.len()).max().unwrap_or(0);
    let when = result.round.map_or("alone".to_owned(), |round| format!("{round}/{}", board.rounds.1));
    let outcome = match (&report.failure, report.latency) {
        (Some(failure), _) => format!("failed: {}", failure.message),
        (_, latency) => {
            let [p50, p99] = [latency.map(|all| all.p50), latency.map(|all| all.p99)]
                .map(|nanos| units::or_dash(nanos.map(|nanos| nanos as f64), units::latency));
            format!(
                "{:>10}  p50 {p50:>8}  p99 {p99:>8}",
                units::or_dash(report.figures.bits_per_second(), units::bit_rate)
            )
        }
    };
    let [from, to] = result.pair.ends().map(|host| roster.name(host));
    format!("{when:>9}  {}  {from:>width$} → {to:<width$}  {outcome}\n", rail_name(board, result.rail))
}

fn verdicts(board: &Board) -> impl Iterator<Item = (usize, &Verdict)> {
    (0..board.rails.len()).filter_map(|rail| Some((rail, board.verdict(rail)?)))
}

pub fn rails(board: &Board) -> impl Iterator<Item = Object> {
    let (roster, is_latency) = (&board.roster, board.roster.plan.test.is_latency());
    verdicts(board).map(move |(rail, verdict)| {
        let hosts = |is_meant: fn(&HostStanding) -> bool| -> Vec<&str> {
            verdict.hosts.iter().filter(|host| is_meant(host)).map(|host| roster.name(host.host)).collect()
        };
        let paths = verdict.pairs.iter().filter(|standing| standing.blame == Blame::Path);
        let path = |standing: &PairStanding| json!({ "from": roster.name(standing.pair.from), "to": roster.name(standing.pair.to) });
        let fields = json!({
            "rail": board.rails[rail].name,
            "complete": board.rails[rail].is_complete,
            "pairs": verdict.measured,
            "failed": verdict.failed,
            "outliers": verdict.outliers,
            "typical_gbps": verdict.typical.filter(|_| !is_latency).map(|bits| f64::from(bits) / 1e9),
            "typical_p50_ns": verdict.typical.filter(|_| is_latency),
            "bad_hosts": hosts(|host| host.blame() == Blame::Host),
            "absent_hosts": hosts(|host| host.absence.is_some()),
            "bad_paths": paths.map(path).collect::<Vec<Value>>(),
        });
        ("rail", fields)
    })
}

pub fn headline(board: &Board, rail: usize, verdict: &Verdict) -> String {
    let typical = board.roster.show_cell(verdict.typical.map_or(Cell::Untested, Cell::Score));
    let state = if board.rails[rail].is_complete { "" } else { "cut short after " };
    format!(
        "{state}{} pairs, typically {typical}; {} outliers, of which {} failed",
        verdict.measured, verdict.outliers, verdict.failed
    )
}

/// Its name, its share of the typical score when sending and when receiving, and the verdict.
pub fn host_cells(board: &Board, rail: usize, host: &HostStanding) -> [String; 4] {
    let [sends, receives] =
        host.roles.map(|role| role.standing().map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0)));
    let why = board.absence(host.host, rail).map(|(_, why)| format!(": {why}")).unwrap_or_default();
    [board.roster.name(host.host).to_owned(), sends, receives, format!("{}{why}", host.word())]
}

/// Its route, its score in its round and alone, and the verdict.
pub fn pair_cells(board: &Board, rail: usize, standing: &PairStanding) -> [String; 4] {
    let [first, alone] =
        [standing.cell, board.rails[rail].retest(standing.pair)].map(|cell| board.roster.show_cell(cell));
    [board.roster.route(standing.pair), first, alone, standing.blame.word().to_owned()]
}

pub fn summary(board: &Board) -> String {
    let of_rail = |(rail, verdict): (usize, &Verdict)| {
        let hosts =
            verdict.hosts.iter().enumerate().take_while(|(place, host)| *place < LISTED || !host.word().is_empty());
        let hosts = hosts.take(MOST_LISTED).map(|(_, host)| {
            let [name, sends, receives, word] = host_cells(board, rail, host);
            ("host", format!("{name}  sends at {sends}, receives at {receives}  {word}").trim_end().to_owned())
        });
        let pairs =
            verdict.pairs.iter().enumerate().take_while(|(place, pair)| *place < LISTED || pair.blame == Blame::Path);
        let pairs = pairs.take(MOST_LISTED).map(|(_, pair)| {
            let [route, first, alone, word] = pair_cells(board, rail, pair);
            let alone = if alone == "-" { String::new() } else { format!(", alone {alone}") };
            ("pair", format!("{route}  {first}{alone}  {word}").trim_end().to_owned())
        });
        let heading = format!("\n{}: {}. The worst:", board.rails[rail].name, headline(board, rail, verdict));
        plain::block(&heading, hosts.chain(pairs))
    };
    verdicts(board).filter(|(_, verdict)| verdict.measured > 0).map(of_rail).collect()
}
