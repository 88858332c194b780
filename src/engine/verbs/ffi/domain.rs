//! A protection domain, and the regions and address handles in it.

use std::{io, net::Ipv6Addr, ops::Range, sync::Arc};

use rdma_sys::*;

use super::{Owned, Parent, Plain, destructor, device::Device, extended::verb};
use crate::engine::{memory::Memory, plan::Path};

/// An optional flag, which a kernel or device without it leaves aside.
pub(super) const RELAXED_ORDERING: u32 = 1 << 20;

#[derive(Clone)]
pub struct Domain {
    pub device: Device,
    pub(super) pd: Arc<Owned<ibv_pd>>,
    /// The same domain, bound to one thread, so that the provider takes no locks.
    pub(super) lockless: Option<Arc<Owned<ibv_pd>>>,
}

/// What the peer may do to our memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rights {
    pub write: bool,
    pub read: bool,
    pub atomic: bool,
}

impl Rights {
    pub(super) fn flags(self) -> u32 {
        let flag = |granted: bool, flag: ibv_access_flags| if granted { flag.0 } else { 0 };
        flag(self.write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
            | flag(self.read, ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            | flag(self.atomic, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC)
    }
}

#[derive(Clone)]
pub struct Region {
    pub(super) mr: Arc<Owned<ibv_mr>>,
    pub(super) lkey: u32,
    pub rkey: u32,
}

/// The way to one peer.
#[derive(Clone, Copy)]
pub struct Route(pub(super) ibv_ah_attr);

impl Route {
    /// `gids` is our GID's index and the peer's GID, where packets carry a routing header.
    pub fn new(port: u8, lid: u16, gids: Option<(u8, Ipv6Addr)>, path: &Path) -> Self {
        let mut route = ibv_ah_attr { dlid: lid, sl: path.service_level, port_num: port, ..Plain::zeroed() };
        if let Some((sgid_index, peer)) = gids {
            let Path { flow_label, hop_limit, traffic_class, .. } = *path;
            route.is_global = 1;
            route.grh = ibv_global_route {
                dgid: ibv_gid { raw: peer.octets() },
                flow_label,
                sgid_index,
                hop_limit,
                traffic_class,
            };
        }
        Self(route)
    }
}

/// Where a UD QP sends.
#[derive(Clone)]
pub struct Datagrams {
    pub(super) handle: Arc<Owned<ibv_ah>>,
    pub(super) qpn: u32,
    pub(super) qkey: u32,
}

impl Datagrams {
    /// Another QP on the same host.
    pub fn to_qp(&self, qpn: u32) -> Self {
        Self { qpn, ..self.clone() }
    }
}

/// # Safety
/// `td` is a live thread domain that nothing uses.
unsafe fn free_thread_domain(td: *mut ibv_td) {
    // SAFETY: the domain's context outlives it.
    unsafe { verb!((*td).context, dealloc_td).map(|free| free(td)) };
}

impl Domain {
    pub fn new(device: &Device) -> io::Result<Self> {
        let (context, parent) = (device.context.raw(), device.context.clone() as Parent);
        // SAFETY: the context is open.
        let pd = Owned::new(unsafe { ibv_alloc_pd(context) }, destructor!(ibv_dealloc_pd), vec![parent.clone()])?;
        // SAFETY: the context is open, and the parent domain holds both of the objects that it names.
        let lockless = || unsafe {
            let td = verb!(context, alloc_td)?(context, &mut ibv_td_init_attr { comp_mask: 0 });
            let td = Owned::new(td, free_thread_domain, vec![parent]).ok()?;
            let mut parts = ibv_parent_domain_init_attr { pd: pd.raw(), td: td.raw(), ..Plain::zeroed() };
            let joined = verb!(context, alloc_parent_domain)?(context, &mut parts);
            Owned::new(joined, destructor!(ibv_dealloc_pd), vec![td, pd.clone()]).ok()
        };
        Ok(Self { device: device.clone(), lockless: lockless(), pd })
    }

    pub fn is_lockless(&self) -> bool {
        self.lockless.is_some()
    }

    pub fn register(
        &self,
        memory: &Arc<Memory>,
        range: Range<usize>,
        rights: Rights,
        relaxed: bool,
    ) -> io::Result<Region> {
        let access =
            ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | rights.flags() | if relaxed { RELAXED_ORDERING } else { 0 };
        let (len, start) = (range.len(), memory.pointer(range));
        // SAFETY: the range is inside `memory`, which the region holds.
        unsafe {
            let mr = ibv_reg_mr_iova2(self.pd.raw(), start.cast(), len, start as u64, access);
            let mr = Owned::new(mr, destructor!(ibv_dereg_mr), vec![self.pd.clone(), memory.clone()])?;
            Ok(Region { lkey: (*mr.raw()).lkey, rkey: (*mr.raw()).rkey, mr })
        }
    }

    pub fn datagrams(&self, mut route: Route, qkey: u32) -> io::Result<Datagrams> {
        // SAFETY: the domain is live.
        let handle = unsafe { ibv_create_ah(self.pd.raw(), &mut route.0) };
        Ok(Datagrams { handle: Owned::new(handle, destructor!(ibv_destroy_ah), vec![self.pd.clone()])?, qpn: 0, qkey })
    }
}
