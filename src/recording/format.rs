//! The records of format 1. Users keep these files, so a change needs a default or a new version with a migration.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    counters::port::PortReading,
    engine::distribution::packed::Packed,
    text::Text,
    timeline::event::{Event, Whose},
};

pub const VERSION: u32 = 1;
/// A frame that Zstandard's tools skip, of 13 bytes: this name, and then the version.
pub const SIGNATURE: &[u8; 17] = b"\x50\x2a\x4d\x18\x0d\0\0\0rdmascope";
pub const LARGEST_RECORD: usize = 16 << 20;
pub const MOST_PORTS: usize = 512;

/// `run.rec`, `run.rec.1`, `run.rec.2` and so on.
pub fn part_path(first: &Path, part: u32) -> PathBuf {
    let mut name = OsString::from(first);
    if part > 0 {
        name.push(format!(".{part}"));
    }
    name.into()
}

/// Times are nanoseconds since the program started, on a clock that never steps.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Record {
    /// Opens each part. `context` is what it takes to read the part without those before it.
    Head {
        id: u64,
        part: u32,
        host: Text,
        context: Vec<(u64, Event)>,
    },
    /// What to add to a time to get nanoseconds since 1970.
    Clock(i64),
    Event(u64, Event),
    /// A port in full, which later ticks name by its slot.
    Port {
        at: u64,
        slot: u16,
        whose: Whose,
        reading: Arc<PortReading>,
    },
    Tick(Box<Tick>),
}

/// About a second. Its structures are written as arrays, so their fields keep their order.
#[derive(Default, Serialize, Deserialize)]
pub struct Tick {
    pub at: u64,
    /// The segment's time and messages before these samples.
    pub before: (u64, u64),
    /// For each sample, by how much its length and its messages differ from those of the one before it in the tick.
    pub samples: Vec<(i64, i64)>,
    pub latency: Packed,
    pub probe: Packed,
    pub ports: Vec<Changes>,
    pub cpus: [Option<Load>; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Changes {
    pub slot: u16,
    /// Microseconds that the sysfs counters cover, and the slower ones.
    pub micros: [u32; 2],
    /// A counter's place among the port's sorted names, and its rise; for a gauge, its new value.
    pub counters: Vec<(u16, u64)>,
}

/// Shares of time, in thousandths.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub busy: u16,
    pub engines: Option<u32>,
    /// The busiest cores: each one's number, and its classes of time in hundredths.
    pub cores: Vec<(u16, [u8; 6])>,
}

pub fn is_slow(name: &str) -> bool {
    name.starts_with("ethtool/") || name.starts_with("netlink/")
}
