//! Where a test runs on this host. None of this is ever sent to the peer.

use std::{path::PathBuf, sync::Arc};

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
    pub sysfs: PathBuf,
}
