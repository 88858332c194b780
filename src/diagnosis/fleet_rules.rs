//! The findings of a fleet: hosts that are absent or bad, bad paths, and missed thresholds.

use crate::{
    counters::{catalogue::Severity::*, sysfs::PortId},
    failure::Failure,
    timeline::{
        event::Whose,
        finding::{Finding, Subject},
        fleet::{Absence, Blame, Board, Cell, Host, HostStanding, Roster},
        intent::THRESHOLD_MISSED,
    },
};

const MOST_PATHS_TOLD: usize = 16;

fn subject(roster: &Roster, host: Host, rail: Option<&str>) -> Subject {
    let port = rail.map(|device| PortId { device: device.into(), port: None });
    Subject { whose: Whose::Peer, host: roster.name(host).into(), port }
}

pub fn absent(roster: &Roster, host: Host, absence: Absence, why: &Failure) -> Finding {
    let (id, what) = match absence {
        Absence::Unreachable => ("host-unreachable", "takes no part"),
        Absence::Lost => ("host-lost", "was lost; the others go on"),
        Absence::NoPort(_) => ("no-port", "is left out of a rail"),
    };
    let message = format!("{} {what}.", roster.name(host));
    subject(roster, host, None).finds(id, Crit, message, why.message.clone(), why.hint.clone())
}

fn bad_host(board: &Board, rail: &str, standing: &HostStanding) -> Finding {
    let name = board.roster.name(standing.host);
    let roles = || standing.roles.iter().zip(["sending", "receiving"]).filter(|(role, _)| role.blame() == Blame::Host);
    let evidence = roles().map(|(role, doing)| {
        let share = role.standing().unwrap_or(0.0) * 100.0;
        format!(
            "{doing}: {} of {} pairs are outliers, at {share:.0}% of typical; so were {} of {} alone",
            role.outliers, role.pairs, role.confirmed, role.retested
        )
    });
    let fails = standing.standing() == Some(0.0);
    let doing = roles().map(|(_, doing)| doing).collect::<Vec<&str>>().join(" and ");
    subject(&board.roster, standing.host, Some(rail)).finds(
        "bad-host",
        if fails { Crit } else { Warn },
        format!("{name} {} at {doing} on {rail}, whoever the partner is.", if fails { "fails" } else { "is slow" }),
        evidence.collect::<Vec<String>>().join("; "),
        "Run `rdmascope doctor` there, and check its adapter, cable and switch port.",
    )
}

pub fn of_rail(board: &Board, index: usize) -> Vec<Finding> {
    let Some(verdict) = board.verdict(index).filter(|verdict| verdict.typical.is_some()) else { return Vec::new() };
    let (roster, rail) = (&board.roster, &board.rails[index]);
    let typical = verdict.typical.map(|score| roster.show(score)).unwrap_or_default();
    let bad_hosts = verdict.hosts.iter().filter(|host| host.blame() == Blame::Host);
    let mut findings: Vec<Finding> = bad_hosts.map(|host| bad_host(board, &rail.name, host)).collect();
    let blamed = |blame: Blame| verdict.pairs.iter().filter(move |standing| standing.blame == blame);
    for path in blamed(Blame::Path).take(MOST_PATHS_TOLD) {
        let alone = match rail.retest(path.pair) {
            Cell::Untested => "not retested".to_owned(),
            cell => format!("{} alone", roster.show_cell(cell)),
        };
        let is_cleared = |role: usize| {
            verdict.hosts.iter().any(|host| host.host == path.pair.ends()[role] && host.roles[role].can_be_judged())
        };
        let ends = if is_cleared(0) && is_cleared(1) { "and neither host is" } else { "or else one of its ends" };
        let others = format!("{} such paths in all", verdict.bad_paths);
        findings.push(subject(roster, path.pair.from, Some(&rail.name)).finds(
            "bad-path",
            if path.cell == Cell::Failed { Crit } else { Warn },
            format!("The path {} on {} is bad, {ends}.", roster.route(path.pair), rail.name),
            format!("{} in its round, {alone}, where {typical} is typical; {others}", roster.show_cell(path.cell)),
            "Trace the route between the two, and read the counters of the switches on it.",
        ));
    }
    findings.extend(blamed(Blame::Load).next().map(|example| {
        subject(roster, example.pair.from, Some(&rail.name)).finds(
            "slow-under-load",
            Note,
            format!("Some pairs on {} are slow only while others run.", rail.name),
            format!(
                "{} gave {}, where {typical} is typical",
                roster.route(example.pair),
                roster.show_cell(example.cell)
            ),
            "They share a link or a processor. Check the routing and the fabric's oversubscription.",
        )
    }));
    findings
}

pub fn misses(board: &Board) -> Option<Finding> {
    let (count, first) = (board.misses.0, board.misses.1.as_ref()?);
    Some(subject(&board.roster, first.pair.from, None).finds(
        THRESHOLD_MISSED,
        Crit,
        format!("{count} pair(s) missed a threshold."),
        format!("the first was {}. {}", board.roster.route(first.pair), first.report.miss()?.message),
        "The worst hosts and pairs show where to look.",
    ))
}
