//! Posts receives to a QP or to a shared receive queue.

use std::{io, ptr, sync::Arc};

use rdma_sys::*;

use super::{
    Owned, Plain, destructor,
    domain::{Domain, Region},
    qp::Qp,
    status,
};

#[derive(Clone)]
pub struct SharedQueue(pub(super) Arc<Owned<ibv_srq>>);

impl SharedQueue {
    pub fn new(domain: &Domain, depth: u32) -> io::Result<Self> {
        let pd = domain.lockless.as_ref().unwrap_or(&domain.pd);
        let attr = ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        // SAFETY: the domain is live.
        let srq = unsafe { ibv_create_srq(pd.raw(), &mut ibv_srq_init_attr { attr, ..Plain::zeroed() }) };
        Owned::new(srq, destructor!(ibv_destroy_srq), vec![pd.clone()]).map(Self)
    }
}

pub enum Queue {
    Own(Qp),
    Shared(SharedQueue),
}

/// A place in a region for one message.
#[derive(Clone, Copy)]
pub struct Buffer(ibv_sge);

impl Buffer {
    pub fn new(region: &Region, address: u64, length: u32) -> Self {
        Self(ibv_sge { addr: address, length, lkey: region.lkey })
    }
}

/// Room for one list of receives.
pub struct List(Vec<ibv_recv_wr>);

// SAFETY: the pointers are set afresh for each post, and unused between posts.
unsafe impl Send for List {}

impl List {
    pub fn new(len: usize) -> Self {
        Self(vec![ibv_recv_wr::zeroed(); len])
    }

    /// Posts the buffers with these numbers in one call. Each completion carries its buffer's number.
    #[inline(always)]
    pub fn post(&mut self, queue: &Queue, buffers: &mut [Buffer], numbers: &[u32]) -> io::Result<()> {
        assert!(numbers.len() <= self.0.len() && numbers.iter().all(|&number| (number as usize) < buffers.len()));
        let (requests, buffers) = (self.0.as_mut_ptr(), buffers.as_mut_ptr());
        let mut next = ptr::null_mut();
        // SAFETY: both kinds of index were checked above, and the queue is live.
        status(unsafe {
            for (entry, &number) in numbers.iter().enumerate().rev() {
                let sg_list = &raw mut (*buffers.add(number as usize)).0;
                *requests.add(entry) =
                    ibv_recv_wr { wr_id: number.into(), next, sg_list, num_sge: (*sg_list).length.min(1) as i32 };
                next = requests.add(entry);
            }
            match queue {
                Queue::Own(qp) => ibv_post_recv(qp.qp.raw(), next, &mut ptr::null_mut()),
                Queue::Shared(shared) => ibv_post_srq_recv(shared.0.raw(), next, &mut ptr::null_mut()),
            }
        })
    }
}
