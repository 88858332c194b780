//! Fleets with made-up scores.

use std::collections::BTreeSet;

use clap::ValueEnum;

use super::*;
use crate::engine::plan::Test;

/// The news of a whole fleet. `gbps` is given each pair, and whether it runs alone; zero is a failure.
pub fn survey(hosts: usize, pattern: Pattern, gbps: impl Fn(Pair, bool) -> f64, mut tell: impl FnMut(News)) -> Board {
    let names = (1..=hosts).map(|number| format!("node{number:02}").into()).collect();
    let roster = Arc::new(Roster { plan: Plan::new(Test::WriteBw), pattern, hosts: names });
    let (mut board, all): (Board, Vec<Host>) = (Board::new(roster.clone(), true), (0..hosts as Host).collect());
    let mut tell = |board: &mut Board, news: News| {
        board.apply(&news, 0.0);
        tell(news);
    };
    let measured = |pair: Pair, round: Option<u32>| {
        let messages = (gbps(pair, round.is_none()) * 1e9 / 8.0 / 65536.0) as u64;
        let rises = vec![Rise { name: "counters/port_xmit_packets".into(), by: messages * 16, is_trouble: false }];
        let end = EndReport { port: "demo0/1".into(), seconds: 1.0, rises };
        let figures = Figures { messages, size: 65536, nanos: 1_000_000_000 };
        let report = Report { figures, ends: [end.clone(), end], ..Report::default() };
        News::Measured(Arc::new(PairResult { rail: 0, pair, round, report }))
    };
    tell(&mut board, News::Planned(roster));
    tell(&mut board, News::Charted { rails: vec!["demo0".into()], rounds: pattern.rounds(hosts) as u32 });
    for (index, number) in (0..pattern.rounds(hosts)).zip(1..) {
        tell(&mut board, News::Round { rail: 0, number });
        pattern.round(&all, index).into_iter().for_each(|pair| tell(&mut board, measured(pair, Some(number))));
    }
    for pair in board.verdict(0).unwrap().retests(&board.rails[0]) {
        tell(&mut board, measured(pair, None));
    }
    board
}

/// The bad hosts and the bad paths.
fn blamed(hosts: usize, pattern: Pattern, gbps: impl Fn(Pair, bool) -> f64) -> (Vec<Host>, Vec<[Host; 2]>) {
    let board = survey(hosts, pattern, gbps, drop);
    let verdict = board.verdict(0).unwrap();
    let bad = verdict.hosts.iter().filter(|host| host.blame() == Blame::Host).map(|host| host.host).collect();
    (bad, verdict.pairs.iter().filter(|pair| pair.blame == Blame::Path).map(|pair| pair.pair.ends()).collect())
}

#[test]
fn all_pairs_has_each_pair_once_in_rounds_that_share_no_host() {
    for count in (2..=33).chain([256]) {
        let (hosts, mut seen): (Vec<Host>, BTreeSet<Pair>) = ((0..count as Host).collect(), BTreeSet::new());
        assert!(Pattern::AllPairs.rounds(count) <= 2 * count);
        for number in 0..Pattern::AllPairs.rounds(count) {
            let round = Pattern::AllPairs.round(&hosts, number);
            assert_eq!(round.iter().flat_map(|pair| pair.ends()).collect::<BTreeSet<_>>().len(), count / 2 * 2);
            assert!(round.into_iter().all(|pair| seen.insert(pair)));
        }
        assert_eq!(seen.len(), count * (count - 1));
    }
}

#[test]
fn in_every_pattern_each_host_takes_part_and_sends_to_one_at_a_time() {
    for (pattern, count) in
        Pattern::value_variants().iter().flat_map(|pattern| [2, 3, 8, 131].map(|count| (pattern, count)))
    {
        let hosts: Vec<Host> = (0..count as Host).collect();
        let rounds: Vec<Vec<Pair>> = (0..pattern.rounds(count)).map(|number| pattern.round(&hosts, number)).collect();
        for round in &rounds {
            assert_eq!(round.iter().map(|pair| pair.from).collect::<BTreeSet<_>>().len(), round.len());
        }
        let pairs = rounds.concat();
        assert_eq!(pairs.iter().flat_map(|pair| pair.ends()).collect::<BTreeSet<_>>().len(), count);
        assert_eq!(pairs.iter().filter(|pair| pair.from != pair.to).collect::<BTreeSet<_>>().len(), pairs.len());
    }
}

#[test]
fn a_bad_host_is_told_from_a_bad_path_in_every_pattern_that_can() {
    let slow_if = |is_slow: bool| if is_slow { 100.0 } else { 390.0 };
    for pattern in [Pattern::AllPairs, Pattern::Ring, Pattern::Bisection] {
        assert_eq!(blamed(16, pattern, |pair, _| slow_if(pair.ends().contains(&5))), (vec![5], vec![]), "{pattern:?}");
        assert_eq!(blamed(16, pattern, |pair, _| slow_if(pair.to == 5)), (vec![5], vec![]), "{pattern:?}");
        let path = pattern.round(&(0..16).collect::<Vec<_>>(), 0)[2];
        assert_eq!(blamed(16, pattern, |pair, _| slow_if(pair == path)), (vec![], vec![path.ends()]), "{pattern:?}");
    }
    assert_eq!(blamed(3, Pattern::AllPairs, |pair, _| slow_if(pair.ends().contains(&0))), (vec![0], vec![]));
    assert_eq!(blamed(4, Pattern::AllPairs, |_, _| 0.0), (vec![], vec![]));
    let both = |pair: Pair, _| if pair.from == 7 { 0.0 } else { slow_if(pair.ends() == [1, 2]) };
    assert_eq!(blamed(64, Pattern::AllPairs, both), (vec![7], vec![[1, 2]]));
}

#[test]
fn what_is_fast_alone_is_not_blamed() {
    let shared =
        |pair: Pair, is_alone: bool| if !is_alone && (pair.from == 3 || pair.ends() == [1, 2]) { 190.0 } else { 390.0 };
    assert_eq!(blamed(16, Pattern::AllPairs, shared), (vec![], vec![]));
}

#[test]
fn a_large_fleet_keeps_the_reports_of_its_worst_pairs() {
    let board = survey(128, Pattern::AllPairs, |pair, _| 390.0 - f64::from(pair.from), drop);
    let is_kept = |from: Host| board.detail(0, Pair { from, to: 64 }, false).is_some();
    assert!(is_kept(127) && (0..64).filter(|from| is_kept(*from)).count() < 32);
}
