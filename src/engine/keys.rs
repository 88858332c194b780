//! What one engine tells its peer so that their QPs can be connected.

use std::net::{Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::frames::Mac;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneKey {
    pub qpn: u32,
    pub psn: u32,
    pub rkey: u32,
    pub address: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credit_address: Option<u64>,
    /// The shared queue that an XRC sender names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub srqn: Option<u32>,
}

/// All lanes of an engine share one address, so proving the path once proves it for each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub lid: u16,
    pub gid: Ipv6Addr,
    /// This side needs the GIDs in every packet.
    pub is_routed: bool,
    pub reads: u8,
    /// Where this side listens for rdma_cm.
    pub listener: Option<SocketAddr>,
    /// The interface's own address, in a raw test.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// One for each QP. Where a lane has two, all that send come first.
    pub lanes: Vec<LaneKey>,
}

impl Keys {
    /// Keys that lead nowhere: TCP has none, and perftest sends such before its QPs exist.
    pub fn blank(lanes: usize) -> Self {
        let lanes = vec![LaneKey::default(); lanes];
        Self { lid: 0, gid: Ipv6Addr::UNSPECIFIED, is_routed: false, reads: u8::MAX, listener: None, mac: None, lanes }
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    bytes
}

pub fn random_u32() -> u32 {
    u32::from_ne_bytes(random_bytes())
}
