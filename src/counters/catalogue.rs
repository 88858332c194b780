//! What each counter means. The data is `assets/counters.md`.

use std::{collections::HashMap, sync::LazyLock};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

const PAGE: &str = include_str!("../../assets/counters.md");

/// In the order of the Counters screen.
pub const GROUPS: [&str; 8] = ["traffic", "QoS", "VF traffic", "diagnostics", "PCI", "physical", "IB port", "other"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Note,
    Warn,
    Crit,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["info", "note", "warn", "crit"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Wraps,
    Saturates,
    Gauge,
}

/// What a rise tells the diagnosis, whatever the driver calls the counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Signal {
    PacketsOut,
    PacketsIn,
    PriorityBytes,
    CreditWait,
    PauseIn,
    PauseOut,
    Ecn,
    EcnIgnored,
    PcieStall,
    BufferDrop,
    Oversize,
    Physical,
    Upstream,
    LinkDown,
    NoReceive,
    PeerNotReady,
    GapSeen,
    GapReported,
    ResponseLost,
    Resend,
    Duplicate,
    RetriesExhausted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meaning {
    pub unit: &'static str,
    pub kind: Kind,
    pub bits: u32,
    pub group: &'static str,
    pub severity: Severity,
    pub signal: Option<Signal>,
    pub text: &'static str,
    pub next_step: &'static str,
}

static UNKNOWN: Meaning = Meaning {
    unit: "events",
    kind: Kind::Wraps,
    bits: 64,
    group: "other",
    severity: Severity::Info,
    signal: None,
    text: "The catalogue does not know this counter. The driver's documentation may.",
    next_step: "",
};

impl Meaning {
    /// A rise means loss, a stall or a fault.
    pub fn is_trouble(&self) -> bool {
        self.severity >= Severity::Warn
    }

    /// Bits in one step, where it counts data. A word is four bytes, whatever the width of the link.
    pub fn step_bits(&self) -> Option<f64> {
        match self.unit {
            "bytes" => Some(8.0),
            "words" => Some(32.0),
            _ => None,
        }
    }
}

/// A counter of the Windows WinOF-2 driver.
pub struct WindowsName {
    pub set: &'static str,
    pub name: &'static str,
    linux: Vec<&'static str>,
    note: &'static str,
}

#[derive(Default)]
struct Catalogue {
    /// For each name, its meaning by driver.
    meanings: HashMap<&'static str, Vec<(&'static str, Meaning)>>,
    windows: Vec<WindowsName>,
}

static CATALOGUE: LazyLock<Catalogue> = LazyLock::new(|| {
    let (mut catalogue, mut driver) = (Catalogue::default(), "");
    for line in PAGE.lines() {
        driver = line.strip_prefix("## ").unwrap_or(driver);
        match *line.split('|').map(str::trim).collect::<Vec<&str>>() {
            ["", set, name, linux, note, ""] if !["Set", "---"].contains(&set) => {
                catalogue.windows.push(WindowsName { set, name, linux: quoted(linux).collect(), note });
            }
            ["", names, ref cells @ .., ""] if names.starts_with('`') => {
                let meaning = catalogue.row(cells).expect("a test reads every row");
                quoted(names).for_each(|name| catalogue.meanings.entry(name).or_default().push((driver, meaning)));
            }
            _ => {}
        }
    }
    catalogue
});

fn quoted(cell: &'static str) -> impl Iterator<Item = &'static str> {
    cell.split('`').skip(1).step_by(2)
}

impl Catalogue {
    fn row(&self, cells: &[&'static str]) -> Option<Meaning> {
        let [unit, kind, bits, group, severity, signal, text, next_step] = *cells else { return None };
        let (kind, bits) = (Kind::from_str(kind, false).ok()?, bits.parse().ok()?);
        if let Some(model) = text.strip_prefix("as ") {
            return Some(Meaning { kind, bits, ..self.meanings.get(quoted(model).next()?)?[0].1 });
        }
        let signal = if signal.is_empty() { None } else { Some(Signal::from_str(signal, false).ok()?) };
        let (group, severity) =
            (GROUPS.into_iter().find(|known| *known == group)?, Severity::from_str(severity, false).ok()?);
        Some(Meaning { unit, kind, bits, group, severity, signal, text, next_step })
    }
}

/// The name with `#` for its last run of digits.
fn pattern(name: &str) -> Option<String> {
    let end = name.rfind(|c: char| c.is_ascii_digit())? + 1;
    Some(format!("{}#{}", name[..end].trim_end_matches(|c: char| c.is_ascii_digit()), &name[end..]))
}

/// `name` is a source and a file, such as `counters/symbol_error`. Without a driver, the name alone decides.
pub fn lookup(driver: Option<&str>, name: &str) -> &'static Meaning {
    let meanings = &CATALOGUE.meanings;
    // The device-wide set, a switchdev port and netlink repeat the port's own names.
    let as_port_counter = || {
        let (source, file) = name.split_once('/').filter(|(source, _)| *source != "ethtool")?;
        meanings.get(&*format!("hw_counters/{}", file.trim_start_matches("vport_"))).filter(|_| source != "statistics")
    };
    let Some(rows) = meanings.get(name).or_else(|| meanings.get(&*pattern(name)?)).or_else(as_port_counter) else {
        return &UNKNOWN;
    };
    &rows.iter().find(|(section, _)| Some(*section) == driver).unwrap_or(&rows[0]).1
}

/// The name without its source.
pub fn short(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, file)| file)
}

/// Whether `-W wanted` asks for this counter: by its full name, its own, or its source.
pub fn is_chosen(wanted: &str, name: &str) -> bool {
    name == wanted
        || name.split_once('/').is_some_and(|(source, file)| wanted == file || wanted.trim_end_matches('/') == source)
}

impl WindowsName {
    /// Those that hold every word of the text. Windows adds "/Sec" to the name of a rate.
    pub fn search(text: &str) -> Vec<&'static Self> {
        let text = text.to_lowercase().replace("/sec", "");
        let holds_all = |windows: &&Self| {
            let whole = format!("{} {}", windows.set, windows.name).to_lowercase();
            text.split_whitespace().all(|word| whole.contains(word))
        };
        CATALOGUE.windows.iter().filter(holds_all).filter(|_| !text.trim().is_empty()).collect()
    }

    pub fn is(&self, name: &str) -> bool {
        self.linux.iter().any(|linux| *linux == name || pattern(name).is_some_and(|pattern| pattern == *linux))
    }

    pub fn describe(&self) -> String {
        let verdict = if self.linux.is_empty() {
            "has no Linux counter".to_owned()
        } else {
            format!("is {}", self.linux.join(", "))
        };
        format!("Windows \"{}\" ({}) {verdict}. {}", self.name, self.set, self.note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_reads_and_trouble_has_a_next_step() {
        for (name, rows) in &CATALOGUE.meanings {
            assert!(
                rows.iter().all(|(_, row)| !(row.text.is_empty() || row.is_trouble() && row.next_step.is_empty())),
                "{name}"
            );
        }
        for driver in ["mlx5", "mlx4", "bnxt_re", "efa", "irdma", "hfi1", "rxe"] {
            assert!(CATALOGUE.meanings.values().flatten().any(|(section, _)| *section == driver), "{driver}");
        }
        assert!(
            CATALOGUE
                .windows
                .iter()
                .flat_map(|windows| &windows.linux)
                .all(|name| CATALOGUE.meanings.contains_key(name))
        );
    }

    #[test]
    fn the_driver_decides_where_it_is_known_and_otherwise_the_name() {
        assert_eq!(lookup(None, "counters/port_rcv_errors").kind, Kind::Saturates);
        assert_eq!(lookup(Some("bnxt_re"), "counters/port_rcv_errors").kind, Kind::Wraps);
        assert_eq!(lookup(None, "hw_counters/RNR sent").signal, Some(Signal::NoReceive));
        assert_eq!(lookup(None, "ethtool/rx_prio3_pause").signal, Some(Signal::PauseIn));
        assert_eq!(lookup(None, "device_hw_counters/vport_out_of_sequence").signal, Some(Signal::GapSeen));
        assert_eq!(lookup(Some("mlx5"), "hw_counters/brand_new").group, "other");
    }

    #[test]
    fn a_windows_name_finds_its_counter_or_says_that_there_is_none() {
        assert!(WindowsName::search("port qos KBytes Received/Sec")[0].is("ethtool/rx_prio5_bytes"));
        assert!(WindowsName::search("L0 MTT miss")[0].describe().contains("has no Linux counter"));
    }
}
