//! Chooses the device, port and GID that lead to the peer.

use std::{
    net::{IpAddr, Ipv6Addr},
    path::Path,
};

use super::ffi::device::{self, Device, Gid, PortAttributes, PortState};
use crate::{
    engine::{
        ability::Ability,
        endpoint::{Endpoint, interface_of},
        placement::{LinkLayer, Placement},
    },
    failure::{Cause, Failure, Result},
    text::Text,
};

/// A port as libibverbs describes it.
#[derive(Clone)]
pub struct PortSurvey {
    pub(super) device: Device,
    pub number: u8,
    pub attributes: PortAttributes,
    pub gids: Vec<Gid>,
}

/// A port that a test will use.
#[derive(Clone)]
pub struct Port {
    pub(super) survey: PortSurvey,
    pub(super) gid: Gid,
    pub endpoint: Endpoint,
}

#[derive(Clone, Debug, Default)]
pub struct Wishes {
    /// Addresses of this host from which the peer can be reached, best first.
    pub addresses: Vec<IpAddr>,
    pub ipv6: Option<bool>,
    pub both_ports: bool,
    pub needs_gid: bool,
}

impl PortSurvey {
    pub fn device_name(&self) -> &Text {
        &self.device.name
    }

    pub fn place(&self) -> String {
        format!("{}/{}", self.device.name, self.number)
    }

    /// The GID that a test would use, if it had no address to go by.
    pub fn usual_gid(&self) -> Option<Gid> {
        best_gid(&self.gids, &Wishes::default())
    }

    pub fn abilities(&self) -> Vec<Ability> {
        let is_ethernet = self.attributes.link_layer == LinkLayer::Ethernet;
        let suits = |ability: &Ability| is_ethernet || ![Ability::RawEthernet, Ability::PacketPacing].contains(ability);
        self.device.abilities.iter().copied().filter(suits).collect()
    }

    fn is_active(&self) -> bool {
        self.attributes.state == PortState::Active
    }

    /// RoCE has the address as a GID; InfiniBand and iWARP have it on an interface of the same adapter.
    fn holds(&self, address: IpAddr, sysfs: &Path) -> bool {
        let interfaces = sysfs.join("class/infiniband").join(&*self.device.name).join("device/net");
        let is_roce = self.attributes.link_layer == LinkLayer::Ethernet && !self.device.is_iwarp;
        match is_roce {
            true => self.gids.iter().any(|gid| gid.address.to_canonical() == address.to_canonical()),
            false => interfaces.exists() && interface_of(address).is_some_and(|name| interfaces.join(&*name).exists()),
        }
    }

    fn inactive(&self) -> Failure {
        match self.attributes.state {
            PortState::Unconfigured => Failure::setup(
                format!("port {} has a link, but no subnet manager has configured it", self.place()),
                "Start opensm on one host of the fabric, or the switch's subnet manager.",
            ),
            _ => Failure::setup(
                format!("port {} is down", self.place()),
                "Check the cable and the far port; on Ethernet, bring the interface up. `rdmascope devices` lists every port.",
            ),
        }
    }

    fn into_port(self, placement: &Placement, wishes: &Wishes) -> Result<Port> {
        let place = self.place();
        let link_layer = placement.link_layer.unwrap_or(self.attributes.link_layer);
        let gid = match placement.gid_index {
            Some(index) => self.gids.iter().copied().find(|gid| gid.index == index),
            None => best_gid(&self.gids, wishes),
        };
        let gid = gid.ok_or_else(|| {
            let usable: Vec<String> =
                self.gids.iter().map(|gid| format!("{} ({})", gid.index, gid.address.to_canonical())).collect();
            match placement.gid_index.filter(|_| !usable.is_empty()) {
                Some(index) => Failure::setup(
                    format!("GID index {index} of {place} is empty"),
                    format!("Leave out -x, or give one of: {}.", usable.join(", ")),
                ),
                None => Failure::setup(
                    format!("{place} has no usable GID"),
                    "On RoCE, give its network interface an IP address; in a container, use the host's network.",
                ),
            }
        })?;
        let is_routed = link_layer != LinkLayer::InfiniBand
            || self.attributes.requires_grh
            || placement.gid_index.is_some()
            || wishes.needs_gid;
        let is_roce = link_layer == LinkLayer::Ethernet && !self.device.is_iwarp;
        let endpoint = Endpoint {
            device: self.device.name.clone(),
            port: Some(self.number),
            kind: match link_layer {
                _ if self.device.is_iwarp => "iWARP",
                LinkLayer::Ethernet if gid.is_roce_v2 => "RoCE v2",
                LinkLayer::Ethernet => "RoCE v1",
                LinkLayer::InfiniBand => "InfiniBand",
                LinkLayer::Unspecified => "RDMA",
            }
            .into(),
            mtu: Some(self.attributes.mtu),
            largest_message: Some(self.attributes.largest_message),
            largest_srd_transfer: self.device.limits.largest_srd_transfer,
            gid_index: is_routed.then_some(gid.index),
            gid: is_routed.then_some(gid.address),
            address: match is_roce {
                true => Some(gid.address.to_canonical()),
                false => wishes.addresses.iter().copied().find(|address| self.holds(*address, &placement.sysfs)),
            },
            interface: None,
        };
        Ok(Port { survey: self, gid, endpoint })
    }
}

fn best_gid(gids: &[Gid], wishes: &Wishes) -> Option<Gid> {
    let is_ipv6 = |address: Ipv6Addr| address.to_ipv4_mapped().is_none();
    gids.iter().copied().min_by_key(|gid| {
        let route = wishes.addresses.iter().position(|address| address.to_canonical() == gid.address.to_canonical());
        (
            wishes.ipv6.is_some_and(|wanted| wanted != is_ipv6(gid.address)),
            route.unwrap_or(usize::MAX),
            is_ipv6(gid.address),
            gid.address.is_unicast_link_local(),
            !gid.is_roce_v2,
        )
    })
}

/// Every port of one device.
pub fn survey(name: &str) -> Result<Vec<PortSurvey>> {
    let Some(opened) = Device::open(name) else {
        let names: Vec<String> = device::names().iter().map(Text::to_string).collect();
        let hint = match names.is_empty() {
            true => NO_DEVICE_HINT.to_owned(),
            false => format!("This host has {}. `-d tcp` measures kernel TCP instead.", names.join(", ")),
        };
        return Err(Failure::new(Cause::NoDevice, format!("there is no RDMA device named {name}"), hint));
    };
    let unusable = |error: std::io::Error| {
        Failure::setup(
            format!("cannot open {name}: {error}"),
            "See that you may read and write /dev/infiniband/uverbs*.",
        )
    };
    let device = opened.map_err(unusable)?;
    let port = |number: u8| {
        let attributes = device.port(number).map_err(unusable)?;
        Ok(PortSurvey { gids: device.gids(number, attributes.gid_slots), device: device.clone(), number, attributes })
    };
    (1..=device.limits.ports).map(port).collect()
}

const NO_DEVICE_HINT: &str =
    "Load the adapter's driver and ib_uverbs, and install ibverbs-providers. `-d tcp` measures kernel TCP instead.";

/// The active port that holds the best address, or else the first.
fn pick(
    candidates: Vec<PortSurvey>,
    port: Option<u8>,
    placement: &Placement,
    wishes: &Wishes,
    notes: &mut Vec<Text>,
) -> Result<PortSurvey> {
    let Some(device) = candidates.first().map(|first| first.device.clone()) else {
        return Err(Failure::new(Cause::NoDevice, "no RDMA device was found", NO_DEVICE_HINT));
    };
    let candidates: Vec<PortSurvey> =
        candidates.into_iter().filter(|found| port.is_none_or(|port| found.number == port)).collect();
    let first = candidates.first().ok_or_else(|| {
        let hint = format!("Its ports are numbered from 1 to {}.", device.limits.ports);
        Failure::setup(format!("{} has no port {}", device.name, port.unwrap_or(0)), hint)
    })?;
    let mut active = candidates.iter().filter(|candidate| candidate.is_active());
    let holder =
        wishes.addresses.iter().find_map(|address| active.clone().find(|port| port.holds(*address, &placement.sysfs)));
    let chosen = holder.or_else(|| active.next()).ok_or_else(|| first.inactive())?;
    if holder.is_none() && !first.is_active() {
        notes.push(format!("{} is not active, so the test uses {}.", first.place(), chosen.place()).into());
    }
    Ok(chosen.clone())
}

/// One port for each device that was named (two with `both_ports`), or the best of all.
pub fn choose_ports(placement: &Placement, wishes: &Wishes, notes: &mut Vec<Text>) -> Result<Vec<Port>> {
    let mut groups: Vec<Vec<PortSurvey>> = placement.devices.iter().map(|name| survey(name)).collect::<Result<_>>()?;
    if groups.is_empty() {
        let (opened, failed): (Vec<_>, Vec<_>) =
            device::names().iter().map(|name| survey(name)).partition(Result::is_ok);
        let usable = if opened.is_empty() { failed } else { opened };
        groups.push(usable.into_iter().collect::<Result<Vec<_>>>()?.concat());
    }
    let mut ports = Vec::new();
    for group in groups {
        let chosen = pick(group.clone(), placement.port, placement, wishes, notes)?;
        if !wishes.both_ports {
            ports.push(chosen.into_port(placement, wishes)?);
            continue;
        }
        let siblings: Vec<PortSurvey> =
            group.into_iter().filter(|port| port.device.name == chosen.device.name).collect();
        for number in [1, 2] {
            ports.push(pick(siblings.clone(), Some(number), placement, wishes, notes)?.into_port(placement, wishes)?);
        }
    }
    Ok(ports)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Vec<Gid> {
        let rows = [
            (1, "fe80::1", true),
            (2, "::ffff:10.0.0.1", false),
            (3, "::ffff:10.0.0.1", true),
            (5, "::ffff:10.9.0.1", true),
            (7, "2001:db8::1", true),
        ];
        rows.map(|(index, address, is_roce_v2)| Gid { index, address: address.parse().unwrap(), is_roce_v2 }).into()
    }

    #[test]
    fn the_gid_follows_the_route_then_the_family_then_roce_v2() {
        let index = |wishes| best_gid(&table(), &wishes).unwrap().index;
        assert_eq!(index(Wishes::default()), 3);
        assert_eq!(index(Wishes { addresses: vec!["10.9.0.1".parse().unwrap()], ..Wishes::default() }), 5);
        assert_eq!(index(Wishes { addresses: vec!["2001:db8::1".parse().unwrap()], ..Wishes::default() }), 7);
        assert_eq!(
            index(Wishes { addresses: vec!["10.9.0.1".parse().unwrap()], ipv6: Some(true), ..Wishes::default() }),
            7
        );
    }
}
