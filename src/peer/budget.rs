//! What a server lets strangers have: limits over all its clients together, and features that need its consent.

use std::{sync::Arc, time::Duration};

use clap::ValueEnum;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::framing::{LARGEST_FRAME, Standing};
use crate::{
    engine::{
        plan::{Plan, Side},
        rules::SIZES,
    },
    failure::{Failure, Result},
    units,
};

const MOST_CLIENTS: usize = 64;
const MOST_ENGINES: usize = 256;
const MOST_QPS: usize = 65536;
/// For each step up to the client's first request.
pub const HANDSHAKE: Duration = Duration::from_secs(5);
/// A client registers its own memory before it sends its plan.
pub const FIRST_PLAN: Duration = Duration::from_secs(120);
/// Connections that have no test yet.
pub const MOST_WAITING: usize = 2048;
/// Each search for ports opens devices, on a thread of its own.
const MOST_SEARCHES: usize = 8;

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
    seats: Arc<Semaphore>,
    /// For the counters of clients that have no seat yet, such as `doctor` at first.
    early_samplers: Arc<Semaphore>,
    waiting_bytes: Arc<Semaphore>,
    pub searches: Arc<Semaphore>,
    engines: Arc<Semaphore>,
    qps: Arc<Semaphore>,
    mebibytes: Arc<Semaphore>,
    permissions: Vec<Permission>,
}

pub fn host_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

pub fn limits_in_words(memory: u64) -> String {
    let [memory, message] = [memory, u64::from(*SIZES.end()) + 1].map(units::size);
    format!(
        "{MOST_CLIENTS} clients, {MOST_ENGINES} threads, {MOST_QPS} QPs and {memory} of memory in all; messages below \
         {message}; {} s for each step of a handshake",
        HANDSHAKE.as_secs()
    )
}

impl Budget {
    pub fn new(permissions: Vec<Permission>, memory: Option<u64>) -> Self {
        let pool = |most: usize| Arc::new(Semaphore::new(most));
        Self {
            seats: pool(MOST_CLIENTS),
            early_samplers: pool(MOST_CLIENTS / 4),
            waiting_bytes: pool(2 * LARGEST_FRAME),
            searches: pool(MOST_SEARCHES),
            engines: pool(MOST_ENGINES),
            qps: pool(MOST_QPS),
            // Half, so that both ends of a test fit on one host.
            mebibytes: pool((memory.unwrap_or(host_memory() / 2) >> 20) as usize),
            permissions,
        }
    }

    /// For the user's own end of a test.
    pub fn trusting() -> Self {
        Self::new(Permission::value_variants().to_vec(), None)
    }

    /// A client takes one only with its first plan, so that those who ask for nothing keep nobody out.
    pub fn seat(&self) -> Result<OwnedSemaphorePermit> {
        self.seats.clone().try_acquire_owned().map_err(|_| {
            Failure::setup(format!("the server already has {MOST_CLIENTS} clients"), "Try again when one has finished.")
        })
    }

    pub fn early_sampler(&self) -> Option<OwnedSemaphorePermit> {
        self.early_samplers.clone().try_acquire_owned().ok()
    }

    pub fn waiting(&self) -> Standing {
        Standing::Waiting(self.waiting_bytes.clone())
    }

    pub fn permit(&self, permission: Permission) -> Result<()> {
        let name = permission.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        match self.permissions.contains(&permission) {
            true => Ok(()),
            false => Err(Failure::setup(
                format!("the server does not permit `{name}`"),
                format!("Start it with `rdmascope serve --permit {name}`."),
            )),
        }
    }

    /// The share is given back when it is dropped.
    pub fn grant(&self, plan: &Plan, side: Side) -> Result<Vec<OwnedSemaphorePermit>> {
        plan.check()?;
        let asked = [
            (plan.multicast.is_some(), Permission::Multicast),
            (plan.test.is_raw(), Permission::Raw),
            (plan.hugepages, Permission::Hugepages),
            (plan.path.service_level > 0, Permission::Sl),
            (plan.path.pkey_index > 0, Permission::Pkey),
        ];
        asked.into_iter().filter(|(is_asked, _)| *is_asked).try_for_each(|(_, permission)| self.permit(permission))?;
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
