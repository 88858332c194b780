//! The fuzz targets as quick properties: each seed as it is, and with a few edits of a fixed random choice.

use std::fs;

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

use super::Reach;

const EXTREMES: [&str; 9] = ["0", "1", "-1", "255", "65535", "4294967295", "18446744073709551615", "1e38", "1e-38"];

#[derive(Clone, Debug)]
enum Edit {
    Byte(u8),
    Remove(usize),
    Repeat(usize),
    /// Replaces the next number that is written in digits.
    Number(&'static str),
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, Edit)]) -> Vec<u8> {
    for (place, edit) in edits {
        let at = place.index(bytes.len() + 1);
        let until = |len: usize| (at + len).min(bytes.len());
        let (range, new) = match *edit {
            Edit::Byte(byte) => (at..until(1), vec![byte]),
            Edit::Remove(len) => (at..until(len), Vec::new()),
            Edit::Repeat(len) => (at..at, bytes[at..until(len)].to_vec()),
            Edit::Number(text) => {
                let start = at + bytes[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
                let len = bytes[start..].iter().take_while(|byte| b"0123456789.".contains(byte)).count();
                (start..start + len, text.into())
            }
        };
        bytes.splice(range, new);
    }
    bytes
}

fn holds(name: &str, target: fn(&[u8]) -> Reach) {
    let files = |folder: &str| {
        let entries = fs::read_dir(format!("{}/fuzz/{folder}/{name}", env!("CARGO_MANIFEST_DIR")));
        let mut all: Vec<Vec<u8>> =
            entries.into_iter().flatten().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        all.sort();
        all
    };
    let seeds = files("seeds");
    assert!(seeds.iter().all(|seed| target(seed).unwrap() > 0), "a seed is no longer understood");
    assert!(files("regressions").iter().all(|input| target(input).is_ok()));
    let edit = prop_oneof![
        2 => any::<u8>().prop_map(Edit::Byte),
        1 => (1..40usize).prop_map(Edit::Remove),
        1 => (1..400usize).prop_map(Edit::Repeat),
        8 => select(&EXTREMES[..]).prop_map(Edit::Number),
    ];
    let inputs = (0..seeds.len(), prop::collection::vec((any::<Index>(), edit), 1..5));
    let config = Config { rng_seed: RngSeed::Fixed(18515), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&inputs, |(seed, edits)| {
        target(&edited(seeds[seed].clone(), &edits))?;
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn no_control_message_does_harm() {
    holds("control", super::control);
}

#[test]
fn no_stock_peer_does_harm() {
    holds("perftest", super::perftest);
}

#[test]
fn no_recording_does_harm() {
    holds("recording", super::recording);
}

#[test]
fn a_profile_that_loads_is_saved_the_same() {
    holds("profile", super::profile);
}

#[test]
fn a_host_list_holds_only_inert_names() {
    holds("hosts", super::hosts);
}

#[test]
fn no_sysfs_value_does_harm() {
    holds("sysfs", super::sysfs);
}
