//! One end of a test, as it is shown to the user and described to the peer.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
};

use serde::{Deserialize, Serialize};

use super::{
    packet,
    placement::Placement,
    plan::{Carrier, Plan},
    verbs::{self, Wishes},
};
use crate::{
    failure::{Failure, Result},
    text::Text,
};

/// What `-d` has before the name of an interface.
pub const PACKET_PREFIX: &str = "packet:";

/// Whether this value of `-d` names an RDMA device.
pub fn is_rdma(device: &str) -> bool {
    device != "tcp" && !device.starts_with(PACKET_PREFIX)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    pub device: Text,
    pub port: Option<u8>,
    /// `InfiniBand`, `RoCE v2`, `TCP` and so on.
    pub kind: Text,
    pub mtu: Option<u32>,
    pub largest_message: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub largest_srd_transfer: Option<u32>,
    pub gid_index: Option<u8>,
    pub gid: Option<Ipv6Addr>,
    pub address: Option<IpAddr>,
    /// The network interface that carries a test over TCP or AF_PACKET.
    pub interface: Option<Text>,
}

impl Endpoint {
    pub fn rdma_cm_address(&self) -> Result<IpAddr> {
        self.address.ok_or_else(|| {
            let hint = "Give as HOST the address of that port's own interface (IPoIB or iWARP), or leave out -R.";
            Failure::setup(format!("rdma_cm needs an IP address on {self}, and the one that was reached is not"), hint)
        })
    }

    /// `rxe0/1 (RoCE v2, GID 1 192.0.2.1, MTU 4096)`.
    pub fn details(&self) -> String {
        let gid = self.gid_index.zip(self.gid).map(|(index, gid)| format!("GID {index} {}", gid.to_canonical()));
        let address = gid.or(self.address.map(|address| address.to_string()));
        let facts = [Some(self.kind.to_string()), address, self.mtu.map(|mtu| format!("MTU {mtu}"))];
        format!("{self} ({})", facts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, &self.interface) {
            (Some(port), _) => write!(f, "{}/{port}", self.device),
            (None, Some(interface)) => write!(f, "{}:{interface}", self.device),
            (None, None) => write!(f, "{}", self.device),
        }
    }
}

/// The ports of this host that a test uses. They stay open from one segment to the next.
#[derive(Clone, Default)]
pub struct Site {
    /// Empty for TCP.
    pub(super) ports: Vec<verbs::Port>,
    pub endpoints: Vec<Endpoint>,
    /// Choices that the user should hear about.
    pub notes: Vec<Text>,
}

impl Site {
    pub fn choose(carrier: Carrier, placement: &Placement, wishes: &Wishes) -> Result<Self> {
        let mut site = Self::default();
        if carrier == Carrier::Tcp {
            let address = wishes.addresses.first().copied();
            let interface = address.and_then(interface_of);
            site.endpoints.push(Endpoint {
                device: "tcp".into(),
                kind: "TCP".into(),
                address,
                interface,
                ..Endpoint::default()
            });
        } else if carrier == Carrier::Packet {
            let named = placement.devices.iter().find_map(|name| name.strip_prefix(PACKET_PREFIX)).map(Text::from);
            let interface = named.or_else(|| interface_of(*wishes.addresses.first()?));
            let interface =
                interface.ok_or_else(|| Failure::setup("no interface was named", "Name one as packet:IFACE."))?;
            packet::mac_of(&interface)?;
            let (device, kind) = ("packet".into(), "AF_PACKET".into());
            site.endpoints.push(Endpoint { device, kind, interface: Some(interface), ..Endpoint::default() });
        } else {
            site.ports = verbs::choose_ports(placement, wishes, &mut site.notes)?;
            site.endpoints = site.ports.iter().map(|port| port.endpoint.clone()).collect();
        }
        Ok(site)
    }

    /// Names a feature that the plan needs and a port lacks.
    pub fn check(&self, plan: &Plan, placement: &Placement) -> Result<()> {
        self.ports.iter().try_for_each(|port| port.check_abilities(plan, placement))
    }

    /// The devices' asynchronous events since the previous call.
    pub fn alerts(&self) -> Vec<Text> {
        self.ports.iter().flat_map(verbs::Port::alerts).collect()
    }
}

/// The interface of this host that has the address.
pub fn interface_of(address: IpAddr) -> Option<Text> {
    let address = if address.to_canonical().is_loopback() && address.to_canonical().is_ipv4() {
        Ipv4Addr::LOCALHOST.into()
    } else {
        address.to_canonical()
    };
    let networks = sysinfo::Networks::new_with_refreshed_list().ok()?;
    let holder =
        networks.iter().find(|(_, interface)| interface.ip_networks().iter().any(|network| network.addr == address));
    holder.map(|(name, _)| name.to_string_lossy().as_ref().into())
}

/// The address that this host would send from. Connecting a UDP socket sends nothing.
pub fn source_toward(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
