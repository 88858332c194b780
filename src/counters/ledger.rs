//! Turns the successive values of one source's counters into changes.

use std::{collections::BTreeMap, time::Instant};

use super::{
    catalogue::{self, Kind, Meaning},
    port::{Counter, Status},
};
use crate::text::Text;

/// Each counter's value, where it could be read.
pub type Values = Vec<(Text, Option<u64>)>;

#[derive(Default)]
pub struct Ledger {
    previous: BTreeMap<Text, (&'static Meaning, Counter)>,
    read_at: Option<Instant>,
}

fn change(meaning: &Meaning, before: Option<u64>, now: u64) -> (Option<u64>, Status) {
    let top = u64::MAX >> (64 - meaning.bits);
    let rise = before.and_then(|before| now.checked_sub(before));
    match meaning.kind {
        Kind::Gauge => (None, Status::Gauge),
        // A wider counter than the catalogue's passes this value, but does not stand on it.
        Kind::Saturates if now == top => (rise.filter(|rise| *rise > 0), Status::Pegged),
        Kind::Saturates => (rise, Status::Ok),
        Kind::Wraps => {
            // Any other fall is a reset.
            let wrapped = before.filter(|before| (top / 4 * 3..=top).contains(before) && now < top / 4);
            (rise.or(wrapped.map(|before| top - before + now + 1)), Status::Ok)
        }
    }
}

impl Ledger {
    pub fn enter(
        &mut self,
        driver: Option<&str>,
        values: Values,
        at: Instant,
    ) -> impl Iterator<Item = (Text, Counter)> {
        let seconds = self.read_at.replace(at).map_or(0.0, |then| (at - then).as_secs_f32());
        let entry = |(name, value): (Text, Option<u64>)| {
            let (meaning, before) = match self.previous.get(&name) {
                Some((meaning, counter)) => (*meaning, counter.value),
                None => (catalogue::lookup(driver, &name), None),
            };
            let (delta, status) = value.map_or((None, Status::Unavailable), |value| change(meaning, before, value));
            (name, (meaning, Counter { value, delta, seconds, status }))
        };
        self.previous = values.into_iter().map(entry).collect();
        self.previous.iter().map(|(name, (_, counter))| (name.clone(), *counter))
    }

    /// The last values, for a round in which the source was not read, or did not answer.
    pub fn repeat(&self, is_stale: bool) -> impl Iterator<Item = (Text, Counter)> {
        self.previous.iter().map(move |(name, (_, last))| {
            let (delta, status) = if is_stale { (None, Status::Stale) } else { (last.delta.map(|_| 0), last.status) };
            (name.clone(), Counter { value: last.value, delta, seconds: 0.0, status })
        })
    }
}
