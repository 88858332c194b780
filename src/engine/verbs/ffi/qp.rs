//! Making a QP and bringing it into service.

use std::{io, net::Ipv6Addr, ptr, sync::Arc};

use rdma_sys::*;

use super::{
    Owned, Parent, Plain,
    completion::CompletionQueue,
    destructor,
    domain::{Domain, Region, Rights, Route},
    extended::verb,
    receiver::SharedQueue,
    sender::Operation,
    status,
};
use crate::engine::plan::{Connection, Path};

type Mask = ibv_qp_attr_mask;

const MIN_RNR_TIMER: u8 = 12;
const RETRY_FOR_EVER: u8 = 7;

pub struct Blueprint<'a> {
    pub domain: &'a Domain,
    pub region: &'a Region,
    pub connection: Connection,
    pub send_cq: &'a CompletionQueue,
    pub receive_cq: &'a CompletionQueue,
    pub shared: Option<&'a SharedQueue>,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub inline: u32,
    /// The operation to post through `ibv_wr_*`, if the device can.
    pub extended: Option<Operation>,
}

/// The far end of a connected QP.
pub struct Remote {
    pub route: Route,
    pub qpn: u32,
    pub psn: u32,
    pub mtu: u32,
    /// How many reads it may have outstanding here, and we there.
    pub its_reads: u8,
    pub our_reads: u8,
}

#[derive(Clone)]
pub struct Qp {
    pub(super) qp: Arc<Owned<ibv_qp>>,
    pub(super) region: Region,
    pub number: u32,
    pub is_extended: bool,
    connection: Connection,
}

/// Keeps a QP in a multicast group, which it must leave before it can be destroyed.
pub struct Attachment {
    qp: Qp,
    group: ibv_gid,
    lid: u16,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the QP is live.
        unsafe { ibv_detach_mcast(self.qp.qp.raw(), &self.group, self.lid) };
    }
}

impl Qp {
    pub fn new(wanted: &Blueprint<'_>) -> io::Result<Self> {
        let pd = wanted.domain.lockless.as_ref().unwrap_or(&wanted.domain.pd);
        let receive_depth = if wanted.shared.is_some() { 0 } else { wanted.receive_depth };
        let mut classic = ibv_qp_init_attr_ex {
            send_cq: wanted.send_cq.cq.raw(),
            recv_cq: wanted.receive_cq.cq.raw(),
            srq: wanted.shared.map_or(ptr::null_mut(), |shared| shared.0.raw()),
            cap: ibv_qp_cap {
                max_send_wr: wanted.send_depth,
                max_recv_wr: receive_depth,
                max_send_sge: 1,
                max_recv_sge: receive_depth.min(1),
                max_inline_data: wanted.inline,
            },
            qp_type: match wanted.connection {
                Connection::Rc => ibv_qp_type::IBV_QPT_RC,
                Connection::Uc => ibv_qp_type::IBV_QPT_UC,
                Connection::Ud => ibv_qp_type::IBV_QPT_UD,
            },
            ..Plain::zeroed()
        };
        let mut parents: Vec<Parent> =
            vec![pd.clone(), wanted.send_cq.cq.clone(), wanted.receive_cq.cq.clone(), wanted.region.mr.clone()];
        parents.extend(wanted.shared.map(|shared| shared.0.clone() as Parent));
        let context = wanted.domain.device.context.raw();
        // SAFETY: the QP holds every object named here, and the extended attributes begin with the classic ones.
        unsafe {
            let extended = wanted.extended.zip(verb!(context, create_qp_ex)).map(|(operation, create)| {
                let mask =
                    ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD | ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
                let send_ops_flags = operation.capability().0.into();
                create(context, &mut ibv_qp_init_attr_ex { comp_mask: mask.0, pd: pd.raw(), send_ops_flags, ..classic })
            });
            let extended = extended.filter(|qp| !qp.is_null());
            let qp = extended.unwrap_or_else(|| ibv_create_qp(pd.raw(), (&raw mut classic).cast()));
            let qp = Owned::new(qp, destructor!(ibv_destroy_qp), parents)?;
            let is_extended = extended.is_some() && !ibv_qp_to_qp_ex(qp.raw()).is_null();
            Ok(Self {
                number: (*qp.raw()).qp_num,
                qp,
                region: wanted.region.clone(),
                is_extended,
                connection: wanted.connection,
            })
        }
    }

    pub fn rkey(&self) -> u32 {
        self.region.rkey
    }

    pub(super) fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> io::Result<()> {
        // SAFETY: the QP is live.
        status(unsafe { ibv_modify_qp(self.qp.raw(), &mut attributes, mask.0 as i32) })
    }

    /// After this, receives can be posted.
    pub fn initialise(&self, port_num: u8, pkey_index: u16, rights: Rights, qkey: u32) -> io::Result<()> {
        let (qp_state, qp_access_flags) = (ibv_qp_state::IBV_QPS_INIT, rights.flags());
        let own = if self.connection == Connection::Ud { Mask::IBV_QP_QKEY } else { Mask::IBV_QP_ACCESS_FLAGS };
        let attributes = ibv_qp_attr { qp_state, port_num, pkey_index, qp_access_flags, qkey, ..Plain::zeroed() };
        self.modify(attributes, Mask::IBV_QP_STATE | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | own)
    }

    /// Makes the QP ready to receive and then to send. A UD QP takes nothing from `remote`.
    pub fn connect(&self, remote: &Remote, own_psn: u32, path: &Path) -> io::Result<()> {
        let attributes = |qp_state: ibv_qp_state::Type| ibv_qp_attr {
            qp_state,
            ah_attr: remote.route.0,
            path_mtu: remote.mtu.ilog2() - 7,
            dest_qp_num: remote.qpn,
            rq_psn: remote.psn,
            max_dest_rd_atomic: remote.its_reads,
            min_rnr_timer: MIN_RNR_TIMER,
            sq_psn: own_psn,
            timeout: path.timeout,
            retry_cnt: path.retry_count,
            rnr_retry: RETRY_FOR_EVER,
            max_rd_atomic: remote.our_reads,
            ..Plain::zeroed()
        };
        let (mut receiving, mut sending) = (Mask::IBV_QP_STATE, Mask::IBV_QP_STATE | Mask::IBV_QP_SQ_PSN);
        if self.connection != Connection::Ud {
            receiving |= Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        }
        if self.connection == Connection::Rc {
            receiving |= Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
            sending |=
                Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        }
        self.modify(attributes(ibv_qp_state::IBV_QPS_RTR), receiving)?;
        self.modify(attributes(ibv_qp_state::IBV_QPS_RTS), sending)
    }

    /// The same, with the attributes that rdma_cm worked out for each state.
    pub(super) fn follow(&self, id: *mut rdma_cm_id, path: &Path) -> io::Result<()> {
        for qp_state in [ibv_qp_state::IBV_QPS_INIT, ibv_qp_state::IBV_QPS_RTR, ibv_qp_state::IBV_QPS_RTS] {
            let (mut attributes, mut mask) = (ibv_qp_attr { qp_state, ..Plain::zeroed() }, 0);
            // SAFETY: only `cm` calls this, with a live identifier.
            status(unsafe { rdma_init_qp_attr(id, &mut attributes, &mut mask) })?;
            (attributes.min_rnr_timer, attributes.timeout) = (MIN_RNR_TIMER, path.timeout);
            self.modify(attributes, ibv_qp_attr_mask(mask as u32))?;
        }
        Ok(())
    }

    pub fn attach(&self, group: Ipv6Addr, lid: u16) -> io::Result<Attachment> {
        let group = ibv_gid { raw: group.octets() };
        // SAFETY: the QP is live.
        status(unsafe { ibv_attach_mcast(self.qp.raw(), &group, lid) })?;
        Ok(Attachment { qp: self.clone(), group, lid })
    }
}
