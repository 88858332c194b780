//! The GPUs and other accelerators on this host's PCI bus, and how far each is from an adapter.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use super::sysfs;
use crate::{text::Text, vendor::Vendor};

pub struct Found {
    pub vendor: Vendor,
    pub address: Text,
    pub driver: Option<Text>,
    pub folder: PathBuf,
}

/// What lies between two PCI devices, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    Switch,
    HostBridge,
    Node,
    Sockets,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Switch => "on one PCIe switch",
            Self::HostBridge => "under one host bridge",
            Self::Node => "under two host bridges",
            Self::Sockets => "on two NUMA nodes",
        })
    }
}

pub fn list(root: &Path) -> Vec<Found> {
    let bus = root.join("bus/pci/devices");
    let examine = |address: String| {
        let folder = bus.join(&address);
        let class = sysfs::read(folder.join("class"))?;
        // Display controllers, processing accelerators, and Neuron's "other system peripheral".
        let vendor = match (&*sysfs::read(folder.join("vendor"))?, class.get(..4)?) {
            ("0x10de", "0x03") => Vendor::Cuda,
            ("0x1002", "0x03" | "0x12") => Vendor::Rocm,
            ("0x1d0f", _) if class.starts_with("0x0880") => Vendor::Neuron,
            ("0x1da3", "0x12") => Vendor::Habana,
            _ => return None,
        };
        let uevent = sysfs::read(folder.join("uevent")).unwrap_or_default();
        let driver = uevent.lines().find_map(|line| line.strip_prefix("DRIVER=")).map(Text::from);
        Some(Found { vendor, address: address.into(), driver, folder })
    };
    sysfs::list(&bus).into_iter().filter_map(examine).collect()
}

/// Nothing, unless both folders are those of PCI devices.
pub fn distance(first: &Path, second: &Path) -> Option<Distance> {
    // The host bridge, the root port, the bridges below it, and the device.
    let chain = |folder: &Path| {
        let path = folder.canonicalize().ok()?;
        let parts = path.iter().map(|part| part.to_string_lossy().into_owned());
        Some(parts.skip_while(|part| !(part.starts_with("pci") && part.contains(':'))).collect::<Vec<String>>())
            .filter(|chain| chain.len() > 1)
    };
    let node = |folder: &Path| sysfs::read(folder.join("numa_node"));
    Some(match chain(first)?.iter().zip(&chain(second)?).take_while(|(first, second)| first == second).count() {
        0 if node(first) == node(second) => Distance::Node,
        0 => Distance::Sockets,
        1 => Distance::HostBridge,
        _ => Distance::Switch,
    })
}
