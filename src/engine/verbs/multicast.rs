//! Membership of a multicast group. RoCE needs none; InfiniBand asks the subnet administrator.

use std::{io, net::Ipv6Addr};

use super::{
    ffi::mad::{self, MAD_BYTES, SUBNET_ADMINISTRATION},
    port::Port,
    qps::QKEY,
};
use crate::{
    engine::{placement::LinkLayer, plan::Path},
    failure::{Failure, Result},
};

/// The QP number that addresses a whole group.
pub const EVERY_QP: u32 = 0xff_ffff;
const SET: u8 = 0x02;
const DELETE: u8 = 0x15;
const MEMBER_RECORD: u16 = 0x38;
/// Where the record starts, after the common and the administration headers.
const RECORD: usize = 56;

pub struct Membership {
    pub lid: u16,
    /// The request that joined, and the port that it was sent from.
    joined: Option<([u8; MAD_BYTES], Port)>,
}

/// A full member's MCMemberRecord, with the fields that it takes to create the group.
fn join_request(group: Ipv6Addr, member: Ipv6Addr, pkey: u16, path: &Path) -> [u8; MAD_BYTES] {
    // MGID, port GID, Q_Key, traffic class, P_Key, service level, flow label and join state.
    let components: u64 = [0, 1, 2, 6, 7, 12, 13, 16].iter().map(|bit| 1 << bit).sum();
    let routing = u32::from(path.service_level) << 28 | path.flow_label << 8;
    let fields: [(usize, &[u8]); 11] = [
        (0, &[1, SUBNET_ADMINISTRATION.0, SUBNET_ADMINISTRATION.1, SET]),
        (12, &std::process::id().to_be_bytes()),
        (16, &MEMBER_RECORD.to_be_bytes()),
        (48, &components.to_be_bytes()),
        (RECORD, &group.octets()),
        (RECORD + 16, &member.octets()),
        (RECORD + 32, &QKEY.to_be_bytes()),
        (RECORD + 39, &[path.traffic_class]),
        (RECORD + 40, &pkey.to_be_bytes()),
        (RECORD + 44, &routing.to_be_bytes()),
        (RECORD + 48, &[1]),
    ];
    let mut request = [0; MAD_BYTES];
    for (offset, bytes) in fields {
        request[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
    request
}

fn ask(port: &Port, request: &[u8; MAD_BYTES]) -> io::Result<[u8; MAD_BYTES]> {
    let answer = mad::ask(&port.endpoint.device, port.survey.number, port.survey.attributes.manager_lid, request)?;
    match u16::from_be_bytes([answer[4], answer[5]]) {
        0 => Ok(answer),
        status => Err(io::Error::other(format!("the subnet administrator refused, with status {status:#06x}"))),
    }
}

impl Membership {
    pub fn join(port: &Port, group: Ipv6Addr, pkey: u16, path: &Path) -> Result<Self> {
        if port.survey.attributes.link_layer != LinkLayer::InfiniBand {
            return Ok(Self { lid: 0, joined: None });
        }
        let request = join_request(group, port.gid.address, pkey, path);
        let answer = ask(port, &request).map_err(|error| {
            let hint = "Joining needs access to /dev/infiniband/umad*, and a subnet manager that allows the group.";
            Failure::setup(format!("cannot join {group} on {}: {error}", port.survey.place()), hint)
        })?;
        Ok(Self {
            lid: u16::from_be_bytes([answer[RECORD + 36], answer[RECORD + 37]]),
            joined: Some((request, port.clone())),
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some((mut request, port)) = self.joined.take() {
            request[3] = DELETE;
            // Another test on this port may have left the group already.
            let _ = ask(&port, &request);
        }
    }
}
