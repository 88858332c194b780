//! Reads one port's counters, and turns each pair of readings into changes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Instant,
};

use serde::{Deserialize, Serialize};

use super::{
    meaning::{self, TRAFFIC},
    sysfs::{self, PortId},
};
use crate::text::Text;

/// On mlx5 this file alone renews the cached snapshot, so reading it first saves a firmware query for each of the rest.
const READ_FIRST: &str = "hw_counters/rx_write_requests";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Gauge,
    Pegged,
    #[serde(other)]
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub value: Option<u64>,
    /// Unknown on a first reading and after a reset.
    pub delta: Option<u64>,
    pub status: Status,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortReading {
    pub id: PortId,
    pub state: Option<Text>,
    pub rate_gbps: Option<f64>,
    /// Since the previous reading.
    pub seconds: f64,
    pub counters: BTreeMap<Text, Counter>,
}

impl PortReading {
    /// Bits per second sent and received, where the port counts bytes.
    pub fn traffic(&self) -> Option<(f64, f64)> {
        let rate = |names: &[&str]| -> Option<f64> {
            let bits = |name: &&str| {
                Some(self.counters.get(&Text::from(*name))?.delta? as f64 * meaning::of(name).unit.bits()?)
            };
            Some(names.iter().map(bits).sum::<Option<f64>>()? / self.seconds)
        };
        TRAFFIC.iter().find_map(|(sent, received)| rate(sent).zip(rate(received)))
    }
}

struct Source {
    name: Text,
    /// Dropped after a failed read: on some adapters each failure adds a line to the kernel log.
    path: Option<PathBuf>,
    previous: Option<u64>,
}

pub struct PortReader {
    id: PortId,
    root: PathBuf,
    sources: Vec<Source>,
    previous: Option<Instant>,
}

fn change(name: &str, before: Option<u64>, now: u64) -> (Option<u64>, Status) {
    const WRAP: u64 = 1 << 32;
    let meaning = meaning::of(name);
    let delta = before.and_then(|before| {
        // Drivers' own counters may be 32 bits wide and wrap. Any other fall is a reset.
        let wrapped = meaning.ceiling.is_none() && (WRAP / 4 * 3..WRAP).contains(&before) && now < WRAP / 4;
        if wrapped { Some(now + WRAP - before) } else { now.checked_sub(before) }
    });
    match meaning.ceiling {
        _ if meaning.is_gauge => (None, Status::Gauge),
        Some(ceiling) if now == ceiling => (delta.filter(|delta| *delta > 0), Status::Pegged),
        _ => (delta, Status::Ok),
    }
}

impl PortReader {
    pub fn new(root: &Path, id: PortId) -> Self {
        Self { id, root: root.to_owned(), sources: Vec::new(), previous: None }
    }

    fn find_sources(&self) -> Vec<Source> {
        let port = self.id.folder(&self.root);
        let in_folder = |folder: &'static str| {
            let files = sysfs::list(port.join(folder)).into_iter().filter(|file| file != "lifespan");
            files.map(move |file| format!("{folder}/{file}"))
        };
        let names = ["hw_counters", "counters", "counters_ext", "statistics"].into_iter().flat_map(in_folder);
        let mut sources: Vec<Source> =
            names.map(|name| Source { path: Some(port.join(&name)), name: name.into(), previous: None }).collect();
        sources.sort_by_key(|source| &*source.name != READ_FIRST);
        sources
    }

    pub fn read(&mut self, now: Instant) -> PortReading {
        let state = self.id.state(&self.root);
        // A device that went away may come back, with other counters.
        if self.sources.iter().all(|source| source.path.is_none()) && (state.is_none() || self.sources.is_empty()) {
            self.sources = self.find_sources();
        }
        let read = |source: &mut Source| {
            let value = source.path.as_ref().and_then(sysfs::read).and_then(|text| text.parse().ok());
            let before = std::mem::replace(&mut source.previous, value);
            source.path.take_if(|_| value.is_none());
            let (delta, status) =
                value.map_or((None, Status::Unavailable), |value| change(&source.name, before, value));
            (source.name.clone(), Counter { value, delta, status })
        };
        PortReading {
            id: self.id.clone(),
            rate_gbps: state.as_ref().filter(|state| &***state == "active").and_then(|_| self.id.rate_gbps(&self.root)),
            state,
            seconds: self.previous.replace(now).map_or(0.0, |previous| (now - previous).as_secs_f64()),
            counters: self.sources.iter_mut().map(read).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use super::*;

    /// Reads a synthetic port twice, a second apart; each file has its two contents.
    fn twice(files: &[(&str, &str, &str)]) -> PortReading {
        let root = tempfile::tempdir().unwrap();
        let id = PortId { device: "dev0".into(), port: Some(1) };
        let write = |name: &str, text: &str| {
            let path = id.folder(root.path()).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("state", "4: ACTIVE");
        let (mut reader, start) = (PortReader::new(root.path(), id.clone()), Instant::now());
        files.iter().for_each(|(name, first, _)| write(name, first));
        assert_eq!(reader.read(start).traffic(), None);
        files.iter().for_each(|(name, _, second)| write(name, second));
        reader.read(start + Duration::from_secs(1))
    }

    fn counter(name: &str, first: &str, second: &str) -> (Option<u64>, Status) {
        let counter = twice(&[(name, first, second)]).counters[&Text::from(name)];
        (counter.delta, counter.status)
    }

    #[test]
    fn port_data_counts_words_and_drivers_count_bytes() {
        let words = twice(&[("counters/port_xmit_data", "7", "250000007"), ("counters/port_rcv_data", "0", "0")]);
        assert_eq!(words.traffic(), Some((8e9, 0.0)));
        let bytes = twice(&[("hw_counters/tx_bytes", "0", "1000"), ("hw_counters/rx_bytes", "0", "0")]);
        assert_eq!(bytes.traffic(), Some((8000.0, 0.0)));
    }

    #[test]
    fn wraps_resets_and_pegs_never_make_a_spike() {
        assert_eq!(counter("hw_counters/rx_write_requests", "4294967290", "4"), (Some(10), Status::Ok));
        assert_eq!(counter("hw_counters/rx_write_requests", "5000", "4"), (None, Status::Ok));
        assert_eq!(counter("counters/port_xmit_data", "4294967290", "4"), (None, Status::Ok));
        assert_eq!(counter("counters/link_downed", "255", "255"), (None, Status::Pegged));
        assert_eq!(counter("hw_counters/active_qps", "3", "9"), (None, Status::Gauge));
    }

    #[test]
    fn a_counter_that_failed_once_is_left_alone() {
        assert_eq!(counter("counters/symbol_error", "N/A (no PMA)", "3"), (None, Status::Unavailable));
    }

    #[test]
    fn lifespan_is_no_counter_and_a_rate_may_have_decimals() {
        let port = twice(&[("hw_counters/lifespan", "10", "10"), ("rate", "", "2.5 Gb/sec (1X SDR)")]);
        assert_eq!((port.counters.len(), port.rate_gbps), (0, Some(2.5)));
    }
}
