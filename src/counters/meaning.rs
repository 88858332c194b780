//! How to read a counter, going by its name.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Events,
    Bytes,
    /// Four bytes each, whatever the width of the link.
    Words,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meaning {
    pub unit: Unit,
    /// A level, which has no rate.
    pub is_gauge: bool,
    /// A rise means loss, a stall or a fault.
    pub is_trouble: bool,
    /// The value at which it sticks, and new events become invisible.
    pub ceiling: Option<u64>,
}

/// The names of a port's sent and received bytes, best source first. Those in one row are added.
pub const TRAFFIC: [(&[&str], &[&str]); 6] = [
    (&["counters_ext/port_xmit_data_64"], &["counters_ext/port_rcv_data_64"]),
    (&["counters/port_xmit_data"], &["counters/port_rcv_data"]),
    (&["hw_counters/tx_bytes"], &["hw_counters/rx_bytes"]),
    (
        &["hw_counters/ip4OutOctets", "hw_counters/ip6OutOctets"],
        &["hw_counters/ip4InOctets", "hw_counters/ip6InOctets"],
    ),
    (&["hw_counters/tx_bytes_cnt"], &["hw_counters/rx_bytes_cnt"]),
    (&["statistics/tx_bytes"], &["statistics/rx_bytes"]),
];

const TROUBLE: [&str; 12] = [
    "err",
    "drop",
    "discard",
    "out_of_",
    "duplicate",
    "dup_req",
    "downed",
    "retrans",
    "exceed",
    "rnr",
    "missed",
    "ignored",
];

/// `name` is a folder and a file, such as `counters/symbol_error`.
pub fn of(name: &str) -> Meaning {
    let (folder, file) = name.split_once('/').unwrap_or(("", name));
    let bits = match file {
        _ if folder != "counters" => None,
        "local_link_integrity_errors" | "excessive_buffer_overrun_errors" => Some(4),
        "link_error_recovery" | "link_downed" | "port_xmit_constraint_errors" | "port_rcv_constraint_errors" => Some(8),
        _ if file.ends_with("_data") || file.ends_with("_packets") || file == "port_xmit_wait" => Some(32),
        _ => Some(16),
    };
    let lower = file.to_ascii_lowercase();
    Meaning {
        unit: match file {
            _ if file.starts_with("port_xmit_data") || file.starts_with("port_rcv_data") => Unit::Words,
            _ if lower.contains("bytes") || lower.ends_with("octets") => Unit::Bytes,
            _ => Unit::Events,
        },
        is_gauge: file.starts_with("active_") || file.starts_with("watermark_") || file == "db_fifo_register",
        is_trouble: file != "ack_deferred" && TROUBLE.iter().any(|word| lower.contains(word)),
        ceiling: bits.map(|bits| (1 << bits) - 1),
    }
}

impl Unit {
    pub fn bits(self) -> Option<f64> {
        match self {
            Self::Events => None,
            Self::Bytes => Some(8.0),
            Self::Words => Some(32.0),
        }
    }
}
