//! A device's asynchronous events, in words.

use super::port::Port;
use crate::{
    failure::{Cause, Failure},
    text::Text,
};

const MOST_AT_ONCE: usize = 256;

/// By the numbers of `enum ibv_event_type`. Those left out are routine.
fn describe(kind: u32) -> Option<&'static str> {
    Some(match kind {
        0 => "a completion queue overran",
        1 => "a QP failed",
        2 => "a QP got an invalid request",
        3 => "a QP refused an access",
        6 => "a QP moved to its other path",
        7 => "a QP could not move to its other path",
        8 => "the device failed",
        9 => "a port became active",
        10 => "a port went down",
        11 => "the LID changed",
        12 => "the partition table changed",
        13 => "another subnet manager took over",
        14 => "a shared receive queue failed",
        17 => "the subnet manager asked for clients to register again",
        18 => "the GID table changed",
        _ => return None,
    })
}

impl Port {
    /// Some drivers raise no event for this, and wait until every program has closed the device.
    pub fn removal(&self) -> Option<Failure> {
        let device = &self.survey.device;
        let hint = "Its driver was unloaded or the adapter was reset: read the kernel log.";
        device
            .is_being_removed()
            .then(|| Failure::new(Cause::Traffic, format!("{} has been removed", device.name), hint))
    }

    /// What has happened since the previous call.
    pub fn alerts(&self) -> Vec<Text> {
        let device = &self.survey.device;
        let mut kinds: Vec<u32> = std::iter::from_fn(|| device.next_event()).take(MOST_AT_ONCE).collect();
        kinds.dedup();
        kinds.into_iter().filter_map(describe).map(|what| format!("{}: {what}", device.name).into()).collect()
    }
}
