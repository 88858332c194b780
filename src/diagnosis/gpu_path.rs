//! What `doctor` checks of the way from an adapter to each accelerator's memory.

use std::path::Path;

use crate::{
    counters::{
        accelerators::{self, Distance, Found},
        catalogue::Severity::*,
        sysfs::{self, PortId},
    },
    timeline::finding::{Finding, Subject},
    vendor::Vendor,
};

/// The first Linux whose RDMA stack takes a dma-buf.
const FIRST_WITH_DMABUF: [u32; 2] = [5, 12];

fn driver_of(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Cuda => "nvidia",
        Vendor::Rocm => "amdgpu",
        Vendor::Neuron => "neuron-driver",
        Vendor::Habana => "habanalabs",
    }
}

fn has_peer_memory(vendor: Vendor, root: &Path) -> bool {
    let clients = sysfs::list(root.join("kernel/mm/memory_peers"));
    let has_client = |prefix: &str| clients.iter().any(|client| client.starts_with(prefix));
    match vendor {
        Vendor::Cuda => {
            has_client("nv")
                || ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"]
                    .iter()
                    .any(|name| root.join("module").join(name).exists())
        }
        Vendor::Rocm => has_client("amd"),
        // EFA's driver calls Neuron's itself.
        Vendor::Neuron => root.join("module/efa").exists(),
        Vendor::Habana => false,
    }
}

fn has_dmabuf(vendor: Vendor, root: &Path, kernel: &str) -> bool {
    let release: Vec<u32> = kernel.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let is_proprietary = vendor == Vendor::Cuda
        && sysfs::read(root.join("module/nvidia/taint")).is_some_and(|taint| taint.contains('P'));
    release[..] >= FIRST_WITH_DMABUF[..] && !is_proprietary
}

fn software(subject: &Subject, vendor: Vendor, found: &[&Found], root: &Path, kernel: &str) -> Finding {
    let (driver, (files, package)) = (driver_of(vendor), vendor.library());
    if let Some(lacking) = found.iter().find(|found| found.driver.as_deref() != Some(driver)) {
        let facts = format!("{} has {}", lacking.address, lacking.driver.as_deref().unwrap_or("none"));
        return subject.finds(
            "gpu-no-driver",
            Warn,
            format!("A {vendor} device is not driven by {driver}."),
            facts,
            format!("Install {package}, and load its module."),
        );
    }
    if !vendor.is_installed() {
        let next_step = format!("Install {package}, or add its folder to LD_LIBRARY_PATH; in a container, pass it in.");
        return subject.finds(
            "gpu-no-library",
            Warn,
            format!("{vendor} memory cannot be allocated."),
            format!("{} cannot be loaded", files[0]),
            next_step,
        );
    }
    let (peer, dmabuf) = (has_peer_memory(vendor, root), has_dmabuf(vendor, root, kernel));
    let facts = format!(
        "{} device(s); peer memory {}; Linux {kernel}",
        found.len(),
        if peer { "is there" } else { "is not there" }
    );
    let option = format!("--use-{}-dmabuf", vendor.to_string().to_lowercase());
    match (peer, dmabuf) {
        (false, false) => {
            let next_step = "Load the vendor's peer memory module, such as nvidia_peermem. dma-buf takes Linux 5.12, and NVIDIA's open driver.";
            subject.finds("gpu-no-path", Warn, format!("No adapter can reach {vendor} memory."), facts, next_step)
        }
        (false, true) => {
            let next_step = if vendor == Vendor::Habana { String::new() } else { format!("Add {option} to a test.") };
            subject.finds(
                "gpu-path",
                Info,
                format!("Adapters should reach {vendor} memory, as a dma-buf only."),
                facts,
                next_step,
            )
        }
        (true, _) => {
            let ways = if dmabuf { "through peer memory or as a dma-buf" } else { "through peer memory only" };
            subject.finds("gpu-path", Info, format!("Adapters should reach {vendor} memory, {ways}."), facts, "")
        }
    }
}

fn nearest(subject: &Subject, found: &Found, ports: &[PortId], root: &Path) -> Option<Finding> {
    let measure = |port: &PortId| {
        Some((accelerators::distance(&found.folder, &port.device_folder(root).join("device"))?, port.device.clone()))
    };
    let (distance, adapter) = ports.iter().filter_map(measure).min()?;
    let (severity, next_step) = match distance {
        Distance::Switch => (Info, ""),
        Distance::HostBridge | Distance::Node => (
            Note,
            "Their traffic crosses the CPU, which slows reads of its memory most. Prefer an adapter on its switch.",
        ),
        Distance::Sockets => (Warn, "Expect a fraction of the rate. Choose a device and an adapter on one node."),
    };
    let message = format!("The nearest adapter to the {} device {} is {adapter}.", found.vendor, found.address);
    Some(subject.finds("gpu-distance", severity, message, format!("they are {distance}"), next_step))
}

/// Nothing on a host that has no accelerator. `kernel` is its release.
pub fn check(subject: &Subject, ports: &[PortId], root: &Path, kernel: &str) -> Vec<Finding> {
    let all = accelerators::list(root);
    let of_vendor = |vendor: Vendor| {
        let found: Vec<&Found> = all.iter().filter(|found| found.vendor == vendor).collect();
        (!found.is_empty()).then(|| software(subject, vendor, &found, root, kernel))
    };
    Vendor::ALL
        .into_iter()
        .filter_map(of_vendor)
        .chain(all.iter().filter_map(|found| nearest(subject, found, ports, root)))
        .collect()
}
