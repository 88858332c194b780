//! Raw Ethernet: the part of a plan that describes the frames, and the rules about it.

mod framed;
mod rule;
mod station;

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub(super) use self::{
    framed::Framed,
    rule::{Ports, Rule},
    station::Station,
};
use super::{
    plan::{Carrier, Connection, Direction, Plan, Test},
    rules::{exclude, require, within},
};
use crate::failure::{Failure, Result};

pub type Mac = [u8; 6];

/// As in perftest, a size includes the frame's checksum, which the adapter adds.
pub const CHECKSUM: u32 = 4;
pub const SMALLEST: u32 = 64;
pub const USUAL_LARGEST: u32 = 1518;
pub const LARGEST: u32 = 9600;
/// The `priority` that stands for each of the eight in turn.
pub const EVERY_PRIORITY: u8 = 8;
/// Each different frame is built beforehand, so there is a limit to them.
const LONGEST_PERIOD: u32 = 1 << 16;

/// Each pair is the client's and then the server's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Frames {
    /// There is no control connection: the other end is started by itself, or is no program at all.
    pub is_alone: bool,
    /// Nothing stands for the interface's own.
    pub macs: [Option<Mac>; 2],
    pub addresses: Option<[IpAddr; 2]>,
    pub ports: Option<[u16; 2]>,
    pub is_tcp: bool,
    pub ethertype: Option<u16>,
    /// Frames carry a VLAN tag with this priority.
    pub priority: Option<u8>,
    /// Each flow adds one to both ports.
    pub flows: u32,
    pub flow_burst: u32,
    pub reply_every: u32,
    pub multicast: bool,
    pub promiscuous: bool,
    pub sniffs: bool,
    pub rss: bool,
    pub forwards: bool,
}

impl Default for Frames {
    fn default() -> Self {
        Self {
            is_alone: false,
            macs: [None; 2],
            addresses: None,
            ports: None,
            is_tcp: false,
            ethertype: None,
            priority: None,
            flows: 1,
            flow_burst: 1,
            reply_every: 1,
            multicast: false,
            promiscuous: false,
            sniffs: false,
            rss: false,
            forwards: false,
        }
    }
}

impl Frames {
    /// After this many frames, a sender's headers repeat.
    pub fn period(&self) -> u32 {
        let priorities = if self.priority == Some(EVERY_PRIORITY) { 8 } else { 1 };
        self.flows.saturating_mul(self.flow_burst).saturating_mul(priorities)
    }

    pub fn is_ipv6(&self) -> bool {
        self.addresses.is_some_and(|[client, _]| client.is_ipv6())
    }

    fn headers_len(&self) -> u32 {
        let network = self.addresses.map_or(0, |_| if self.is_ipv6() { 40 } else { 20 });
        14 + self.priority.map_or(0, |_| 4) + network + self.ports.map_or(0, |_| if self.is_tcp { 20 } else { 8 })
    }

    pub fn smallest(&self) -> u32 {
        SMALLEST.max(self.headers_len() + CHECKSUM)
    }
}

impl Plan {
    /// The bytes of one message that lie in memory.
    pub fn posted_size(&self) -> u32 {
        self.size.saturating_sub(self.frames.map_or(0, |_| CHECKSUM))
    }

    /// The frames of one burst of raw-burst-lat: a whole number of replies' worth.
    pub fn burst_frames(&self) -> u32 {
        let every = self.frames.map_or(1, |frames| frames.reply_every.max(1));
        self.burst.unwrap_or((self.tx_depth / every).max(1) * every)
    }

    pub(super) fn check_frames(&self) -> Result<()> {
        let name = self.test.to_string();
        let (raw, is_packet) = ((self.test.is_raw(), &*name), self.transport == Carrier::Packet);
        require((raw.0, "a raw Ethernet test"), &[(is_packet, "-d packet:")])?;
        exclude(raw, &[(self.transport == Carrier::Tcp, "-d tcp")], "-d packet:IFACE sends frames on any interface")?;
        let frames = match (self.frames, self.connection == Connection::Raw) {
            (Some(frames), true) if raw.0 => frames,
            (None, false) if !raw.0 => return Ok(()),
            _ => return Err(Failure::usage(format!("-c {} does not suit {name}", self.connection), "Leave out -c.")),
        };
        let path = self.path;
        let of_rdma = [
            (self.rdma_cm, "-R"),
            (self.multicast.is_some(), "-g"),
            (self.immediate, "an immediate"),
            (self.srq, "--use-srq"),
            (self.verify, "--verify"),
            (path.pkey_index > 0, "--pkey-index"),
            (path.traffic_class > 0, "--tclass"),
        ];
        exclude(raw, &of_rdma, "raw Ethernet has no such thing")?;
        let of_qps = [
            (self.test == Test::RawFsRate, &*name),
            (self.inline.is_some_and(|size| size > 0), "-I"),
            (self.recv_post_list > 1, "--recv-post-list"),
            (self.mr_per_qp, "--mr-per-qp"),
            (path.service_level > 0, "-S"),
        ];
        exclude((is_packet, "-d packet:"), &of_qps, "it takes a raw packet QP")?;
        self.check_headers(&frames)?;
        self.check_modes(&frames)
    }

    fn check_headers(&self, frames: &Frames) -> Result<()> {
        let largest = self.mtu.unwrap_or(LARGEST);
        within("-m", largest, frames.smallest()..=LARGEST)?;
        if self.test != Test::RawFsRate {
            within("-s", self.size, frames.smallest()..=largest)?;
        }
        within("--vlan-pcp", frames.priority.unwrap_or(0).into(), 0..=EVERY_PRIORITY.into())?;
        within("--flows × --flows-burst (× 8 with --vlan-pcp 8)", frames.period(), 1..=LONGEST_PERIOD)?;
        let ports = (frames.ports.is_some(), "-k and -K");
        let in_ip = [
            ports,
            (frames.multicast, "--raw-mcast"),
            (frames.rss, "-G"),
            (self.path.type_of_service.is_some(), "-T"),
            (self.path.hop_limit != Self::new(self.test).path.hop_limit, "-L"),
        ];
        require((frames.addresses.is_some(), "-j and -J"), &in_ip)?;
        require(ports, &[(frames.is_tcp, "--tcp"), (frames.flows > 1, "--flows")])?;
        require((frames.flows > 1, "--flows"), &[(frames.flow_burst > 1, "--flows-burst")])?;
        require((frames.is_ipv6(), "IPv6 addresses"), &[(self.path.flow_label > 0, "--flow-label")])?;
        let [client, server] = frames.addresses.map_or([None; 2], |addresses| addresses.map(Some));
        let differ = client.map(|address| address.is_ipv6()) != server.map(|address| address.is_ipv6());
        exclude((differ, "this -j"), &[(true, "this -J")], "one is IPv4 and the other IPv6")?;
        let is_group = server.is_some_and(|address| address.is_multicast());
        require((is_group, "a multicast address in -J"), &[(frames.multicast, "--raw-mcast")])?;
        let highest = frames.ports.into_iter().flatten().max().unwrap_or(0);
        within("--flows", frames.flows, 1..=(1 << 16) - u32::from(highest))
    }

    fn check_modes(&self, frames: &Frames) -> Result<()> {
        let name = self.test.to_string();
        let (forwards, rss, group) = ((frames.forwards, "-v"), (frames.rss, "-G"), (frames.multicast, "--raw-mcast"));
        let listens = [(frames.promiscuous, "--promiscuous"), (frames.sniffs, "--sniffer")];
        let (both_ways, reversed) =
            ((self.direction == Direction::Both, "-b"), (self.direction == Direction::In, "--reversed"));
        exclude((self.test != Test::RawBw, &name), &[forwards, rss, group, listens[1]], "it belongs to raw-bw")?;
        exclude((true, &name), &[reversed], "the client sends; swap the two ends instead")?;
        exclude(both_ways, &[forwards, group, listens[1]], "only the client sends frames of its own")?;
        exclude(forwards, &[group, listens[1]], "it would forward its own frames")?;
        let loses_tag = (self.transport == Carrier::Packet && frames.priority.is_some(), "--vlan-en on -d packet:");
        exclude(forwards, &[loses_tag], "the kernel takes the tag off")?;
        exclude(rss, &[group, (self.threads > 1, "--threads")], "it spreads flows over the queues of one engine")?;
        exclude(rss, &[(!self.qps.is_power_of_two(), "this -q")], "its table has a power of two of queues")?;
        let of_traffic = [
            listens[0],
            (frames.flows > 1, "--flows"),
            (frames.priority.is_some(), "--vlan-en"),
            (self.rate.is_some(), "--rate-limit"),
            (self.length.nanos().is_some(), "-D"),
            (self.endures, "--run-infinitely"),
            (self.events, "-e"),
        ];
        exclude((self.test == Test::RawFsRate, &name), &of_traffic, "it makes -n rules, and sends nothing")?;

        require((self.test == Test::RawBurstLat, "raw-burst-lat"), &[(frames.reply_every != 1, "--reply-every")])?;
        if self.test == Test::RawBurstLat {
            within("--reply-every", frames.reply_every, 1..=self.tx_depth)?;
            let (burst, uneven) = (self.burst_frames(), !self.burst_frames().is_multiple_of(frames.reply_every));
            within("--burst-size", burst, 1..=self.tx_depth)?;
            exclude((uneven, "this --burst-size"), &[(true, "this --reply-every")], "a burst must end with a reply")?;
            within("-r", self.rx_depth, burst..=*super::rules::DEPTHS.end())?;
        }
        Ok(())
    }
}
