//! What the ports at both ends allow a plan to ask for.

use crate::{
    engine::{
        endpoint::Endpoint,
        frames,
        plan::{Carrier, Connection, Path, Plan, Verb},
        rules::require,
    },
    failure::{Failure, Result},
};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub mtu: u32,
    largest_message: u32,
    largest_srd_transfer: Option<u32>,
    is_routed: bool,
    is_lenient: bool,
}

impl Limits {
    /// `agreed_mtu` is all that a stock peer tells of its port. `is_lenient` takes -m as a ceiling, and the fields of
    /// the routing header as wishes for where there is one.
    pub fn of<'a>(
        ports: impl Iterator<Item = &'a Endpoint> + Clone,
        agreed_mtu: Option<u32>,
        is_lenient: bool,
    ) -> Self {
        Self {
            mtu: ports.clone().filter_map(|port| port.mtu).chain(agreed_mtu).min().unwrap_or(4096).clamp(256, 4096),
            largest_message: ports.clone().filter_map(|port| port.largest_message).min().unwrap_or(u32::MAX),
            largest_srd_transfer: ports.clone().filter_map(|port| port.largest_srd_transfer).min(),
            is_routed: ports.into_iter().any(|port| port.gid.is_some()),
            is_lenient,
        }
    }

    pub fn largest_message(&self, plan: &Plan) -> u32 {
        match plan.connection {
            Connection::Ud => self.largest_message.min(self.mtu).min(plan.mtu.unwrap_or(u32::MAX)),
            Connection::Srd if plan.test.verb() != Verb::Send => self.largest_srd_transfer.unwrap_or(u32::MAX),
            Connection::Raw => plan.mtu.unwrap_or(frames::LARGEST),
            _ => self.largest_message,
        }
    }

    pub fn check(&self, plan: &Plan) -> Result<()> {
        plan.check()?;
        if plan.test.is_raw() {
            return Ok(());
        }
        if let Some(asked) = plan.mtu.filter(|asked| *asked > self.mtu && !self.is_lenient) {
            let hint = "Leave out -m; on RoCE, 4096 needs an interface MTU of 4200 at both ends.";
            return Err(Failure::setup(format!("-m {asked} is above the active MTU, {}", self.mtu), hint));
        }
        let largest = self.largest_message(plan);
        if plan.size > largest {
            let why = if plan.connection == Connection::Ud { "a UD message is one packet" } else { "the port's limit" };
            return Err(Failure::setup(
                format!("-s {} is above {largest} bytes: {why}", plan.size),
                format!("Give at most -s {largest}."),
            ));
        }
        let (path, usual) = (plan.path, Path::default());
        let in_header = [
            (path.traffic_class > 0, "--tclass"),
            (path.flow_label > 0, "--flow-label"),
            (path.hop_limit != usual.hop_limit, "-L"),
        ];
        require(
            (self.is_routed || self.is_lenient || plan.transport == Carrier::Tcp, "-x (a routing header)"),
            &in_header,
        )
    }
}
