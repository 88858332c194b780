//! Where a test runs on this host. None of this is ever sent to the peer.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum LinkLayer {
    #[value(name = "IB")]
    InfiniBand,
    #[value(name = "Ethernet")]
    Ethernet,
    #[value(skip)]
    #[serde(other)]
    Unspecified,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MappedFile {
    pub path: PathBuf,
    pub offset: u64,
}

/// The NUMA node that an engine and its buffers prefer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Home {
    #[default]
    NearDevice,
    Node(u32),
    Anywhere,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// Empty leaves the choice to the route to the peer.
    pub devices: Vec<Text>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub cores: Vec<usize>,
    pub link_layer: Option<LinkLayer>,
    pub destination_lid: Option<u16>,
    pub completion_vector: u32,
    pub mapped_file: Option<MappedFile>,
    pub payload: Option<Arc<[u8]>>,
    pub home: Home,
    /// The most completions that one poll takes, where that is below the usual.
    pub poll_batch: Option<usize>,
    /// How many latency samples are kept one by one, beside the histogram.
    pub kept_samples: usize,
    /// Listen for rdma_cm here, as perftest does, and not on a free port of the device's address.
    pub rdma_cm_listener: Option<SocketAddr>,
    /// `-m`, `-I` and `-o` drop to what the device allows, as perftest's callers expect, and are not refused.
    pub settles_for_less: bool,
    pub sysfs: PathBuf,
}
