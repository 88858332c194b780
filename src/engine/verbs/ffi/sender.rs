//! Posts one QP's requests: prebuilt ones through `ibv_post_send`, or through `ibv_wr_*` where the QP has it.

use std::{ffi::c_int, io, ptr};

use rdma_sys::*;

use super::{
    Plain,
    domain::{Address, Area},
    mlx5::{self, mlx5dv_qp_ex},
    qp::Qp,
    status,
};
use crate::engine::layout::Walk;

const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Write,
    WriteWithImmediate,
    Read,
    Send,
    SendWithImmediate,
    FetchAndAdd,
    CompareAndSwap,
}

impl Operation {
    fn opcode(self) -> ibv_wr_opcode::Type {
        match self {
            Self::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            Self::WriteWithImmediate => ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
            Self::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            Self::Send => ibv_wr_opcode::IBV_WR_SEND,
            Self::SendWithImmediate => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
            Self::FetchAndAdd => ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
            Self::CompareAndSwap => ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
        }
    }

    /// `verbs.h` gives each of these operations the bit with its opcode's number.
    pub(super) fn capability(self) -> ibv_qp_create_send_ops_flags {
        ibv_qp_create_send_ops_flags(1 << self.opcode())
    }

    fn names_remote_memory(self) -> bool {
        !matches!(self, Self::Send | Self::SendWithImmediate)
    }
}

/// Where one QP's requests go.
#[derive(Clone)]
pub struct Target {
    pub address: u64,
    pub rkey: u32,
    pub way: Way,
}

/// What a request must say of its receiver.
#[derive(Clone)]
pub enum Way {
    Connected,
    Datagrams {
        address: Address,
        qpn: u32,
        qkey: u32,
    },
    XrcQueue(u32),
    /// Requests take turns over the streams, which are a power of two.
    DcTarget {
        address: Address,
        number: u32,
        streams: Option<u16>,
    },
}

/// What each request of a run looks like.
#[derive(Clone, Copy)]
pub struct Shape {
    pub operation: Operation,
    pub size: u32,
    pub inline: bool,
    pub walk: Walk,
    pub list: usize,
    /// A classic list keeps its addresses, as in perftest, unless every message needs its own.
    pub lists_walk: bool,
}

/// A QP beside its provider's `ibv_post_send`, which would take three dependent loads to look up.
#[derive(Clone, Copy)]
struct Doorbell {
    qp: *mut ibv_qp,
    post: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
}

extern "C" fn cannot_post(_: *mut ibv_qp, _: *mut ibv_send_wr, _: *mut *mut ibv_send_wr) -> c_int {
    libc::EOPNOTSUPP
}

pub struct Sender {
    pub qp: Qp,
    doorbell: Doorbell,
    extended: *mut ibv_qp_ex,
    vendor: *mut mlx5dv_qp_ex,
    stream: u16,
    source: Area,
    target: Target,
    shape: Shape,
    flags: u32,
    offset: usize,
    /// A chain of `shape.list` requests, each with its piece. Neither vector ever grows.
    requests: Vec<ibv_send_wr>,
    pieces: Vec<ibv_sge>,
    /// The length of a list that can be posted as it stands; zero where there is none.
    whole_list: u32,
    /// How much of the current list is ready, and which of its requests are signalled.
    filled: usize,
    signalled: Vec<usize>,
}

// SAFETY: the pointers lead into this sender's own vectors and into the objects that it holds.
unsafe impl Send for Sender {}

fn request(operation: Operation, target: &Target, offset: u64, piece: *mut ibv_sge, send_flags: u32) -> ibv_send_wr {
    let mut request =
        ibv_send_wr { opcode: operation.opcode(), sg_list: piece, num_sge: 1, send_flags, ..Plain::zeroed() };
    let (remote_addr, rkey) = (target.address.wrapping_add(offset), target.rkey);
    if let Way::XrcQueue(remote_srqn) = target.way {
        request.qp_type.xrc = xrc_t { remote_srqn };
    }
    match (&target.way, operation) {
        (Way::Datagrams { address, qpn, qkey }, _) => {
            request.wr.ud = ud_t { ah: address.0.raw(), remote_qpn: *qpn, remote_qkey: *qkey }
        }
        (_, Operation::FetchAndAdd | Operation::CompareAndSwap) => {
            let compare_add = (operation == Operation::FetchAndAdd).into();
            request.wr.atomic = atomic_t { remote_addr, compare_add, swap: 0, rkey };
        }
        _ => request.wr.rdma = rdma_t { remote_addr, rkey },
    }
    request
}

impl Sender {
    /// `source` is one of the QP's areas, with room for the shape's walk.
    pub fn new(qp: Qp, source: Area, target: Target, shape: Shape) -> Self {
        let flags = if shape.inline { INLINE } else { 0 };
        let offsets = (0..shape.list).map(|entry| shape.walk.offset_of(entry) as u64);
        let piece = |offset: u64| ibv_sge { addr: source.address + offset, length: shape.size, lkey: source.lkey };
        let mut pieces: Vec<ibv_sge> = offsets.clone().map(piece).collect();
        let first_piece = pieces.as_mut_ptr();
        let build = |(entry, offset): (usize, u64)| {
            request(shape.operation, &target, offset, first_piece.wrapping_add(entry), flags)
        };
        let mut requests: Vec<ibv_send_wr> = offsets.enumerate().map(build).collect();
        let first = requests.as_mut_ptr();
        for entry in 1..shape.list {
            // SAFETY: both entries are inside the vector.
            unsafe { (*first.add(entry - 1)).next = first.add(entry) };
        }
        // SAFETY: the QP is live.
        let extended = if qp.is_extended { unsafe { ibv_qp_to_qp_ex(qp.qp.raw()) } } else { ptr::null_mut() };
        let is_dc = matches!(target.way, Way::DcTarget { .. }) && qp.is_extended;
        // SAFETY: libmlx5 made this QP.
        let vendor =
            is_dc.then(|| unsafe { mlx5::mlx5dv_qp_ex_from_ibv_qp_ex(extended) }.ok()).flatten().unwrap_or_default();
        let signalled = Vec::with_capacity(shape.list);
        let whole_list = if qp.is_extended || shape.lists_walk || shape.list == 1 { 0 } else { shape.list as u32 };
        // SAFETY: the QP and its context are live.
        let post = unsafe { (*(*qp.qp.raw()).context).ops.post_send }.unwrap_or(cannot_post);
        Self {
            doorbell: Doorbell { qp: qp.qp.raw(), post },
            qp,
            extended,
            vendor,
            stream: 0,
            source,
            target,
            shape,
            flags,
            offset: 0,
            requests,
            pieces,
            whole_list,
            filled: 0,
            signalled,
        }
    }

    pub fn reshaped(&self, shape: Shape) -> Self {
        Self::new(self.qp.clone(), self.source.clone(), self.target.clone(), shape)
    }

    /// Posts `messages`. With an `id`, the last one is signalled.
    #[inline(always)]
    pub fn post(&mut self, messages: u32, id: Option<u64>) -> io::Result<()> {
        let Some(id) = id else { return self.post_alike(messages, 0, 0) };
        self.post_alike(messages - 1, 0, 0)?;
        self.post_alike(1, id, SIGNALLED)
    }

    /// One signalled request, with nothing between the reading of `now` and the provider's own work.
    #[inline(always)]
    pub fn post_timed(&mut self, id: u64, now: impl FnOnce() -> u64) -> io::Result<u64> {
        if !self.extended.is_null() || self.shape.walk.slots > 1 {
            let posted = now();
            return self.post_alike(1, id, SIGNALLED).map(|()| posted);
        }
        let (Doorbell { qp, post }, request, mut refused) =
            (self.doorbell, self.requests.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the QP is live, and the request was built for the only slot.
        unsafe {
            ((*request).wr_id, (*request).send_flags) = (id, self.flags | SIGNALLED);
            let posted = now();
            status(post(qp, request, &mut refused)).map(|()| posted)
        }
    }

    /// Does `times` over what `post` does with an `id`.
    #[inline(always)]
    pub fn post_groups(&mut self, messages: u32, id: u64, times: u32) -> io::Result<()> {
        if messages == self.whole_list && self.filled == 0 {
            return self.post_whole_lists(id, times);
        }
        if messages == 1 && self.shape.list == 1 {
            return self.post_alike(times, id, SIGNALLED);
        }
        for _ in 0..times {
            self.post(messages, Some(id))?;
        }
        Ok(())
    }

    /// The usual list: prebuilt, with its last request signalled.
    #[inline(always)]
    fn post_whole_lists(&mut self, id: u64, times: u32) -> io::Result<()> {
        let (first, Doorbell { qp, post }) = (self.requests.as_mut_ptr(), self.doorbell);
        let (mut refused, mut code) = (ptr::null_mut(), 0);
        // SAFETY: the QP is live, and the chain has `shape.list` requests.
        unsafe {
            let last = first.add(self.shape.list - 1);
            ((*last).wr_id, (*last).send_flags) = (id, self.flags | SIGNALLED);
            for _ in 0..times {
                code = post(qp, first, &mut refused);
                if code != 0 {
                    break;
                }
            }
            ((*last).wr_id, (*last).send_flags) = (0, self.flags);
        }
        status(code)
    }

    #[inline(always)]
    fn post_alike(&mut self, messages: u32, id: u64, signal: u32) -> io::Result<()> {
        match messages {
            0 => Ok(()),
            _ if !self.extended.is_null() => self.post_extended(messages, id, signal),
            _ if self.shape.list > 1 => self.post_listed(messages as usize, id, signal),
            _ if self.shape.operation.names_remote_memory() => self.post_singly::<true>(messages, id, signal),
            _ => self.post_singly::<false>(messages, id, signal),
        }
    }

    /// Not inlined, so that its few values have the registers to themselves.
    #[inline(never)]
    fn post_singly<const REMOTE: bool>(&mut self, messages: u32, id: u64, signal: u32) -> io::Result<()> {
        let (Doorbell { qp, post }, request, piece) =
            (self.doorbell, self.requests.as_mut_ptr(), self.pieces.as_mut_ptr());
        let (stride, first) = (self.shape.walk.stride as u64, self.source.address);
        let (end, to_remote) = (first + stride * self.shape.walk.slots as u64, self.target.address.wrapping_sub(first));
        let (mut address, mut bytes_left) = (first + self.offset as u64, u64::from(messages) * stride);
        let mut refused = ptr::null_mut();
        // SAFETY: the request and its piece exist, and atomics keep their address where reads and writes do.
        unsafe {
            ((*request).wr_id, (*request).send_flags) = (id, self.flags | signal);
            while bytes_left > 0 {
                let stop = end.min(address + bytes_left);
                bytes_left -= stop - address;
                while address != stop {
                    (*piece).addr = address;
                    if REMOTE {
                        (*request).wr.rdma.remote_addr = address.wrapping_add(to_remote);
                    }
                    status(post(qp, request, &mut refused))?;
                    address += stride;
                }
                if address == end {
                    address = first;
                }
            }
        }
        self.offset = (address - first) as usize;
        Ok(())
    }

    #[inline(always)]
    fn post_listed(&mut self, mut messages: usize, id: u64, signal: u32) -> io::Result<()> {
        while messages > 0 {
            let taken = messages.min(self.shape.list - self.filled);
            if self.shape.lists_walk {
                self.readdress(taken);
            }
            if signal != 0 {
                // SAFETY: `filled` is below the length of the list.
                let request = unsafe { &mut *self.requests.as_mut_ptr().add(self.filled) };
                (request.wr_id, request.send_flags) = (id, self.flags | signal);
                self.signalled.push(self.filled);
            }
            (self.filled, messages) = (self.filled + taken, messages - taken);
            if self.filled == self.shape.list {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn readdress(&mut self, entries: usize) {
        for entry in self.filled..self.filled + entries {
            // SAFETY: the caller keeps `entry` below the length of the list.
            unsafe {
                (*self.pieces.as_mut_ptr().add(entry)).addr = self.source.address + self.offset as u64;
                if self.shape.operation.names_remote_memory() {
                    (*self.requests.as_mut_ptr().add(entry)).wr.rdma.remote_addr =
                        self.target.address.wrapping_add(self.offset as u64);
                }
            }
            self.offset = self.shape.walk.after(self.offset);
        }
    }

    /// Rings the doorbell for the part of a list that is ready.
    #[inline(always)]
    pub fn flush(&mut self) -> io::Result<()> {
        if self.filled == 0 {
            return Ok(());
        }
        let (filled, first) = (std::mem::take(&mut self.filled), self.requests.as_mut_ptr());
        // SAFETY: an extended batch is open while `filled` is above zero; a classic one lies inside the vector.
        unsafe {
            if !self.extended.is_null() {
                return status(ibv_wr_complete(self.extended));
            }
            let last = first.add(filled - 1);
            let rest = std::mem::replace(&mut (*last).next, ptr::null_mut());
            let posted = ibv_post_send(self.qp.qp.raw(), first, &mut ptr::null_mut());
            (*last).next = rest;
            while let Some(entry) = self.signalled.pop() {
                ((*first.add(entry)).wr_id, (*first.add(entry)).send_flags) = (0, self.flags);
            }
            status(posted)
        }
    }

    fn post_extended(&mut self, messages: u32, id: u64, signal: u32) -> io::Result<()> {
        let (qp, rkey) = (self.extended, self.target.rkey);
        // SAFETY: the QP was made for this operation, and `build` calls it inside an open batch.
        unsafe {
            match self.shape.operation {
                Operation::Write => self.build(messages, id, signal, |to| ibv_wr_rdma_write(qp, rkey, to)),
                Operation::WriteWithImmediate => {
                    self.build(messages, id, signal, |to| ibv_wr_rdma_write_imm(qp, rkey, to, 0))
                }
                Operation::Read => self.build(messages, id, signal, |to| ibv_wr_rdma_read(qp, rkey, to)),
                Operation::Send => self.build(messages, id, signal, |_| ibv_wr_send(qp)),
                Operation::SendWithImmediate => self.build(messages, id, signal, |_| ibv_wr_send_imm(qp, 0)),
                Operation::FetchAndAdd => {
                    self.build(messages, id, signal, |to| ibv_wr_atomic_fetch_add(qp, rkey, to, 1))
                }
                Operation::CompareAndSwap => {
                    self.build(messages, id, signal, |to| ibv_wr_atomic_cmp_swp(qp, rkey, to, 0, 0))
                }
            }
        }
    }

    #[inline(always)]
    fn build(&mut self, messages: u32, id: u64, signal: u32, operation: impl Fn(u64)) -> io::Result<()> {
        let (qp, Shape { size, inline, walk, list, .. }) = (self.extended, self.shape);
        for _ in 0..messages {
            let source = self.source.address + self.offset as u64;
            // SAFETY: the calls come in the order of ibv_wr_post(3), and the source lies in the QP's region.
            unsafe {
                if self.filled == 0 {
                    ibv_wr_start(qp);
                }
                ((*qp).wr_id, (*qp).wr_flags) = (id, self.flags | signal);
                operation(self.target.address.wrapping_add(self.offset as u64));
                if !matches!(self.target.way, Way::Connected) {
                    self.name_receiver();
                }
                match inline {
                    true => ibv_wr_set_inline_data(qp, source as *mut _, size as usize),
                    false => ibv_wr_set_sge(qp, self.source.lkey, source, size),
                }
            }
            self.offset = walk.after(self.offset);
            self.filled += 1;
            if self.filled == list {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// A request is being built.
    #[inline(always)]
    unsafe fn name_receiver(&mut self) {
        // SAFETY: the QP is of the kind that the way is for. A request with no receiver fails when it is completed.
        unsafe {
            match &self.target.way {
                Way::Datagrams { address, qpn, qkey } => {
                    ibv_wr_set_ud_addr(self.extended, address.0.raw(), *qpn, *qkey)
                }
                Way::XrcQueue(number) => ibv_wr_set_xrc_srqn(self.extended, *number),
                Way::DcTarget { address, number, streams } if !self.vendor.is_null() => {
                    let (vendor, handle) = (self.vendor, address.0.raw());
                    match streams {
                        Some(streams) => (*vendor)
                            .wr_set_dc_addr_stream
                            .map(|set| set(vendor, handle, *number, mlx5::DC_KEY, self.stream & (streams - 1))),
                        None => (*vendor).wr_set_dc_addr.map(|set| set(vendor, handle, *number, mlx5::DC_KEY)),
                    };
                    self.stream = self.stream.wrapping_add(1);
                }
                _ => {}
            }
        }
    }

    /// Posts one signalled request that is no part of the test. Call it between lists.
    fn post_aside(&mut self, mut request: ibv_send_wr, id: u64) -> io::Result<()> {
        request.wr_id = id;
        // SAFETY: the QP is live, and the callers keep the request's piece alive.
        status(unsafe { ibv_post_send(self.qp.qp.raw(), &mut request, &mut ptr::null_mut()) })
    }

    pub fn write_word(&mut self, from: u64, to: u64, id: u64) -> io::Result<()> {
        let mut piece = ibv_sge { addr: from, length: 4, lkey: self.source.lkey };
        let target = Target { address: to, rkey: self.target.rkey, way: Way::Connected };
        self.post_aside(request(Operation::Write, &target, 0, &mut piece, SIGNALLED), id)
    }

    /// Sends the first `length` bytes of the source, with an immediate if one is given.
    pub fn send(&mut self, length: u32, immediate: Option<u32>, id: u64) -> io::Result<()> {
        let mut piece = ibv_sge { addr: self.source.address, length, lkey: self.source.lkey };
        let operation = if immediate.is_some() { Operation::SendWithImmediate } else { Operation::Send };
        let mut request = request(operation, &self.target, 0, &mut piece, SIGNALLED);
        request.num_sge = length.min(1) as i32;
        request.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
        self.post_aside(request, id)
    }
}
