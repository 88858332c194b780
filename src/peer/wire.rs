//! Our own protocol's messages. docs/protocol.md describes the order in which they pass.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fleet::{Adapter, Order};
use crate::{
    counters::sampler::Observation,
    engine::{
        keys::Keys,
        meter::Outcome,
        plan::{Carrier, Length, Plan},
        ring::Sample,
    },
    failure::Failure,
    text::Text,
    timeline::{fleet::Report, segment::End},
};

pub const VERSION: u32 = 1;

pub type Nonce = [u8; 16];

/// Which of the server's ports the client wants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub transport: Carrier,
    pub devices: Vec<Text>,
    pub ipv6: Option<bool>,
    pub both_ports: bool,
    pub needs_gid: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Message {
    /// A challenge is there only where the sender has a token.
    Hello {
        version: u32,
        challenge: Option<Nonce>,
    },
    Proof {
        mac: Vec<u8>,
    },
    Locate {
        wanted: Wanted,
    },
    Located {
        end: End,
        notes: Vec<Text>,
    },
    Prepare {
        plan: Box<Plan>,
        mtu: u32,
        end: End,
        keys: Vec<Keys>,
    },
    /// The cookie admits the TCP transport's data connections.
    Prepared {
        end: End,
        keys: Vec<Keys>,
        cookie: Nonce,
    },
    Ready,
    Echo {
        words: Vec<Option<u32>>,
    },
    Start {
        length: Length,
        warm_up: bool,
    },
    Started,
    Sample {
        sample: Sample,
    },
    Observed {
        observation: Arc<Observation>,
    },
    Finish,
    Abort,
    Sent {
        messages: Vec<u64>,
    },
    Outcomes {
        outcomes: Vec<Outcome>,
    },
    Enlist,
    Enlisted {
        adapters: Vec<Adapter>,
    },
    Order {
        order: Box<Order>,
    },
    Armed,
    Go,
    Report {
        report: Box<Report>,
    },
    Failed {
        failure: Failure,
    },
    Heartbeat,
    /// From a later release; passed over.
    #[serde(other)]
    Unknown,
}
