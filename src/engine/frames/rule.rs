//! Which frames a receiver takes. Flow rules and socket filters are both made from this.

use std::net::IpAddr;

use super::Mac;

#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub is_tcp: bool,
    pub source: u16,
    pub destination: u16,
}

impl Ports {
    pub fn plus(self, source: u16, destination: u16) -> Self {
        Self {
            source: self.source.wrapping_add(source),
            destination: self.destination.wrapping_add(destination),
            ..self
        }
    }
}

/// What is left out matches anything.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub destination: Mac,
    pub ethertype: Option<u16>,
    pub is_ipv6: bool,
    /// The source and the destination.
    pub addresses: Option<[IpAddr; 2]>,
    pub type_of_service: Option<u8>,
    pub flow_label: Option<u32>,
    /// Those of the first flow.
    pub ports: Option<Ports>,
}

impl Rule {
    pub fn has_ip(&self) -> bool {
        self.addresses.is_some() || self.ports.is_some()
    }
}
