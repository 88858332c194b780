//! A rule as a socket filter, so that the kernel queues only the test's frames. It sees them without a VLAN tag.

use std::net::IpAddr;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_SUB, sock_filter};

use crate::engine::frames::Rule;

const IP: u32 = 14;

/// The 16 bits at `offset`, masked, are among the `count` numbers from `first`.
struct Check {
    offset: u32,
    mask: u16,
    first: u16,
    count: u32,
}

fn bits(offset: u32, mask: u16, first: u16) -> Check {
    Check { offset, mask, first, count: 1 }
}

fn bytes(offset: u32, bytes: &[u8]) -> Vec<Check> {
    let words = bytes.as_chunks().0.iter().zip((offset..).step_by(2));
    words.map(|(word, offset)| bits(offset, 0xffff, u16::from_be_bytes(*word))).collect()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

fn checks(rule: &Rule, flows: u32) -> Vec<Check> {
    let mut checks = bytes(0, &rule.destination);
    let of_ip = rule.has_ip().then_some(if rule.is_ipv6 { 0x86dd } else { 0x0800 });
    checks.extend(rule.ethertype.or(of_ip).map(|kind| bits(12, 0xffff, kind)));
    let (addresses_at, ports_at) = if rule.is_ipv6 { (IP + 8, IP + 40) } else { (IP + 12, IP + 20) };
    checks
        .extend(rule.addresses.into_iter().flat_map(|addresses| bytes(addresses_at, &addresses.map(octets).concat())));
    let shift = if rule.is_ipv6 { 4 } else { 0 };
    checks.extend(rule.type_of_service.map(|class| bits(IP, 0xff << shift, u16::from(class) << shift)));
    let label = |label: u32| [bits(IP, 0xf, (label >> 16) as u16), bits(IP + 2, 0xffff, label as u16)];
    checks.extend(rule.flow_label.into_iter().flat_map(label));
    if let Some(ports) = rule.ports {
        let protocol = if ports.is_tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP } as u16;
        checks.push(if rule.is_ipv6 { bits(IP + 6, 0xff00, protocol << 8) } else { bits(IP + 8, 0xff, protocol) });
        let port = |(offset, first): (u32, u16)| Check { offset, mask: 0xffff, first, count: flows };
        checks.extend([(ports_at, ports.source), (ports_at + 2, ports.destination)].map(port));
    }
    checks
}

pub fn program(rule: &Rule, flows: u32) -> Vec<sock_filter> {
    let step = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let steps = checks(rule, flows).into_iter().flat_map(|check| {
        [
            step(BPF_LD | BPF_H | BPF_ABS, check.offset),
            step(BPF_ALU | BPF_AND | BPF_K, check.mask.into()),
            step(BPF_ALU | BPF_SUB | BPF_K, check.first.into()),
            // A frame that passes jumps over the next step, which drops it.
            sock_filter { jf: 1, ..step(BPF_JMP | BPF_JGE | BPF_K, check.count) },
            step(BPF_RET | BPF_K, 0),
        ]
    });
    steps.chain([step(BPF_RET | BPF_K, u32::MAX)]).collect()
}
