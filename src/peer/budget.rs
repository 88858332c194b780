//! What a server lets strangers have: limits over all its clients together, and features that need its consent.

use std::sync::Arc;

use clap::ValueEnum;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    engine::plan::{Plan, Side},
    failure::{Failure, Result},
};

pub const MOST_CLIENTS: usize = 64;
const MOST_ENGINES: usize = 256;
const MOST_QPS: usize = 65536;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Permission {
    Multicast,
    Hugepages,
    /// A service level other than 0.
    Sl,
    /// A partition other than the first.
    Pkey,
    /// Raw Ethernet: a client chooses the frames that this host sends, and those that it takes from the kernel.
    Raw,
}

pub struct Budget {
    engines: Arc<Semaphore>,
    qps: Arc<Semaphore>,
    mebibytes: Arc<Semaphore>,
    permissions: Vec<Permission>,
}

/// Half of the host's memory, so that both ends of a test fit on one host.
fn memory_for_tests() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit) / 2
}

impl Budget {
    pub fn new(permissions: Vec<Permission>) -> Self {
        let [engines, qps, mebibytes] =
            [MOST_ENGINES, MOST_QPS, (memory_for_tests() >> 20) as usize].map(|most| Arc::new(Semaphore::new(most)));
        Self { engines, qps, mebibytes, permissions }
    }

    /// For the user's own end of a test.
    pub fn trusting() -> Self {
        Self::new(Permission::value_variants().to_vec())
    }

    /// The share is given back when it is dropped.
    pub fn grant(&self, plan: &Plan, side: Side) -> Result<Vec<OwnedSemaphorePermit>> {
        plan.check()?;
        let asked = [
            (plan.multicast.is_some(), Permission::Multicast, "multicast"),
            (plan.test.is_raw(), Permission::Raw, "raw"),
            (plan.hugepages, Permission::Hugepages, "hugepages"),
            (plan.path.service_level > 0, Permission::Sl, "sl"),
            (plan.path.pkey_index > 0, Permission::Pkey, "pkey"),
        ];
        if let Some((_, _, name)) =
            asked.iter().find(|(asked, permission, _)| *asked && !self.permissions.contains(permission))
        {
            return Err(Failure::setup(
                format!("the server does not permit `{name}`"),
                format!("Start it with `rdmascope serve --permit {name}`."),
            ));
        }
        let needs = [
            (&self.engines, u64::from(plan.threads), "engines", "--threads"),
            (&self.qps, plan.qp_count().into(), "QPs", "-q"),
            (&self.mebibytes, plan.footprint(side).div_ceil(1 << 20), "MiB of memory", "-s, -q or -t"),
        ];
        let take = |(pool, amount, what, option): (&Arc<Semaphore>, u64, &str, &str)| {
            let share = u32::try_from(amount).ok().and_then(|amount| pool.clone().try_acquire_many_owned(amount).ok());
            share.ok_or_else(|| {
                let message =
                    format!("the test needs {amount} {what}, and the limit leaves {}", pool.available_permits());
                Failure::setup(message, format!("Lower {option}, or wait for other tests to end."))
            })
        };
        needs.into_iter().map(take).collect()
    }
}
