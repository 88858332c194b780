//! One engine's QPs before they are connected: made, stocked with receives, and described to the peer.

use std::{any::Any, io, net::SocketAddr, sync::Arc};

use super::{
    channel::Queues,
    credits::Credits,
    diagnosis::failed_to_make,
    ffi::{
        cm,
        completion::{CompletionQueue, Events},
        domain::{Domain, Region, Rights},
        qp::{Blueprint, Qp},
        receiver::SharedQueue,
        sender::Operation,
    },
    multicast::{EVERY_QP, Membership},
    port::Port,
    receives::Receives,
};
use crate::{
    engine::{
        keys::{Keys, LaneKey, random_u32},
        memory::Memory,
        plan::{AtomicKind, Connection, Plan, Side, Verb},
        worker::{Assignment, Features},
    },
    failure::{Failure, Result},
};

pub const QKEY: u32 = 0x1111_1111;

pub struct Link {
    pub(super) ties: Vec<Box<dyn Any>>,
    pub(super) listener: Option<cm::Id>,
    pub(super) qps: Vec<Qp>,
    pub(super) receives: Option<Receives>,
    pub(super) send_queues: Queues,
    pub(super) receive_queues: Queues,
    pub(super) events: Option<Events>,
    pub(super) domain: Domain,
    pub(super) memory: Arc<Memory>,
    pub(super) port: Port,
    pub(super) pkey: u16,
    pub(super) inline_limit: u32,
    /// How far a sender may run ahead, where credits are in use.
    pub(super) credit_window: Option<u32>,
    pub keys: Keys,
}

pub fn operation(plan: &Plan) -> Operation {
    match (plan.test.verb(), plan.with_immediate(), plan.atomic) {
        (Verb::Write, false, _) => Operation::Write,
        (Verb::Write, true, _) => Operation::WriteWithImmediate,
        (Verb::Send, false, _) => Operation::Send,
        (Verb::Send, true, _) => Operation::SendWithImmediate,
        (Verb::Read, ..) => Operation::Read,
        (Verb::Atomic, _, AtomicKind::FetchAndAdd) => Operation::FetchAndAdd,
        (Verb::Atomic, _, AtomicKind::CmpAndSwap) => Operation::CompareAndSwap,
    }
}

/// perftest's inline defaults.
fn usual_inline(plan: &Plan) -> u32 {
    match (plan.test.is_ping_pong(), plan.test.verb(), plan.connection) {
        (false, ..) => 0,
        (_, Verb::Write, _) => 220,
        (_, _, Connection::Ud) => 188,
        _ => 236,
    }
}

/// Refuses what the device says that it cannot do.
fn check_device(job: &Assignment, port: &Port) -> Result<()> {
    let (plan, device, place) = (&job.plan, &port.survey.device, port.survey.place());
    let limits = device.limits;
    let receive_depth = if plan.has_arrivals() { plan.rx_depth } else { 0 };
    // Credits take a spare slot in the send queue, and up to a list of spare receives.
    let deepest = limits.queue_depth.min(limits.cq_entries);
    let bounds = [
        ("-s", plan.size, port.survey.attributes.largest_message),
        ("-q", plan.qps, limits.qps),
        ("-t", plan.tx_depth, deepest.saturating_sub(1)),
        ("-r", receive_depth, deepest.saturating_sub(plan.recv_post_list - 1)),
        (
            "-o",
            plan.outstanding_reads.filter(|_| !job.placement.settles_for_less).unwrap_or(0).into(),
            limits.reads.into(),
        ),
        ("-X", job.placement.completion_vector, limits.completion_vectors.saturating_sub(1)),
    ];
    if let Some((option, value, most)) = bounds.into_iter().find(|(_, value, most)| value > most) {
        return Err(Failure::setup(
            format!("{option} {value} is more than {place} allows"),
            format!("Give at most {most}."),
        ));
    }
    if plan.test.verb() == Verb::Atomic && !limits.atomics {
        return Err(Failure::setup(format!("{place} has no atomic operations"), "Run a write, read or send test."));
    }
    Ok(())
}

fn credit_window(job: &Assignment, port: &Port) -> Result<Option<u32>> {
    let plan = &job.plan;
    let must_not_overrun = port.survey.device.is_iwarp || (plan.verify && plan.test.verb() == Verb::Write);
    if !must_not_overrun || !plan.has_arrivals() || plan.test.is_latency() || !plan.is_reliable() {
        return Ok(None);
    }
    // A shared queue is divided evenly, and what waits for a whole list is not in it.
    let window =
        if plan.srq { (plan.rx_depth + 1 - plan.recv_post_list) / job.layout.lanes as u32 } else { plan.rx_depth };
    if plan.post_list > Credits::longest_list(window) {
        let message = format!(
            "-l {} cannot be combined with -r {}: the list would wait for credits",
            plan.post_list, plan.rx_depth
        );
        return Err(Failure::usage(message, "Raise -r, or lower -l or -q."));
    }
    Ok(Some(window))
}

/// Makes the first QP, with as much of the wanted inline size as the device grants.
fn probe_inline(blueprint: &mut Blueprint<'_>) -> io::Result<Qp> {
    let refusal = match Qp::new(blueprint) {
        Err(refusal) if blueprint.inline > 0 => refusal,
        made => return made,
    };
    let sizes: Vec<u32> = (0..blueprint.inline).collect();
    let granted = sizes.partition_point(|&inline| Qp::new(&Blueprint { inline, ..*blueprint }).is_ok());
    blueprint.inline = granted.checked_sub(1).ok_or(refusal)? as u32;
    Qp::new(blueprint)
}

impl Link {
    pub fn open(job: &Assignment, port: &Port, memory: Arc<Memory>) -> Result<Self> {
        check_device(job, port)?;
        let (plan, layout, side, device, place) =
            (&job.plan, &job.layout, job.side, &port.survey.device, port.survey.place());
        let failed =
            |what: &'static str, hint: &'static str| |error: io::Error| failed_to_make(what, error, &place, hint);
        let pkey =
            device.pkey(port.survey.number, plan.path.pkey_index).or((plan.path.pkey_index == 0).then_some(0xffff));
        let pkey = pkey.ok_or_else(|| {
            let message = format!("{place} has no partition at --pkey-index {}", plan.path.pkey_index);
            Failure::setup(message, "The port's pkeys folder in /sys/class/infiniband lists them.")
        })?;
        let credit_window = credit_window(job, port)?;
        let domain = Domain::new(device).map_err(failed("allocate a protection domain", "Read the kernel log."))?;

        let (verb, is_target) = (plan.test.verb(), plan.posts(side.other()));
        let rights = Rights {
            // iWARP places a read's answer as a remote write.
            write: (is_target && verb == Verb::Write)
                || credit_window.is_some()
                || (device.is_iwarp && verb == Verb::Read),
            read: is_target && verb == Verb::Read,
            atomic: is_target && verb == Verb::Atomic,
        };
        let relaxed = plan.relaxes_ordering();
        let span = if plan.mr_per_qp { layout.lane_len() } else { layout.len() };
        let register = |start: usize| domain.register(&memory, start..start + span, rights, relaxed);
        let regions: io::Result<Vec<Region>> = (0..layout.len()).step_by(span).map(register).collect();
        let regions = regions
            .map_err(failed("register memory", "Lower -s or -q; --mmap memory must be one that can be pinned."))?;

        // Each send queue has a slot to spare for a credit or a greeting, and an unreliable target can take a greeting.
        let send_depth = 1 + if plan.posts(side) { plan.tx_depth } else { 0 };
        let receive_depth = match is_target {
            true if plan.has_arrivals() && credit_window.is_some() && !plan.srq => {
                plan.rx_depth + plan.recv_post_list - 1
            }
            true if plan.has_arrivals() => plan.rx_depth,
            true if !plan.is_reliable() => 4,
            _ => 0,
        };
        let events = plan.events.then(|| Events::new(&domain)).transpose();
        let events = events.map_err(failed("create an event channel", "Leave out -e."))?;
        let queues = |depth: u32, lanes: usize, for_receives: bool| {
            let lanes_each = (device.limits.cq_entries / depth).max(1) as usize;
            let create = |first: usize| {
                let entries = depth * lanes_each.min(lanes - first) as u32;
                CompletionQueue::new(&domain, entries, events.as_ref(), job.placement.completion_vector, for_receives)
                    .map(|queue| queue.with_batch(job.placement.poll_batch))
            };
            let all: io::Result<Vec<CompletionQueue>> = (0..lanes).step_by(lanes_each).map(create).collect();
            all.map(|all| (Queues::new(all), lanes_each))
                .map_err(failed("create a completion queue", "Lower -q, -t or -r."))
        };
        let (send_queues, lanes_per_send_queue) = queues(send_depth, layout.lanes, false)?;
        let receive_queue_count = if receive_depth == 0 {
            0
        } else if plan.srq {
            1
        } else {
            layout.lanes
        };
        let (receive_queues, lanes_per_receive_queue) = queues(receive_depth.max(1), receive_queue_count, true)?;
        let shared = (plan.srq && receive_depth > 0).then(|| SharedQueue::new(&domain, receive_depth)).transpose();
        let shared = shared.map_err(failed("create a shared receive queue", "Lower -r, or leave out --use-srq."))?;

        let mut inline = if plan.posts(side) { plan.inline.unwrap_or(usual_inline(plan)) } else { 0 };
        let mut qps: Vec<(Qp, Region)> = Vec::new();
        for lane in 0..layout.lanes {
            let (region, send_cq) = (&regions[lane % regions.len()], &send_queues.all[lane / lanes_per_send_queue]);
            let receive_cq = receive_queues.all.get(if plan.srq { 0 } else { lane / lanes_per_receive_queue });
            let mut blueprint = Blueprint {
                domain: &domain,
                region,
                connection: plan.connection,
                send_cq,
                receive_cq: receive_cq.unwrap_or(send_cq),
                shared: shared.as_ref(),
                send_depth,
                receive_depth,
                inline,
                extended: (!plan.old_post_send && plan.posts(side)).then(|| operation(plan)),
            };
            let qp = if lane == 0 { probe_inline(&mut blueprint) } else { Qp::new(&blueprint) };
            let qp =
                qp.map_err(failed("create a QP", "The device may lack this transport (-c); or lower -q, -t or -r."))?;
            if blueprint.inline < inline && plan.inline.is_some() && !job.placement.settles_for_less {
                return Err(Failure::setup(
                    format!("-I {inline} is more than {place} allows"),
                    format!("Give at most {}.", blueprint.inline),
                ));
            }
            inline = blueprint.inline;
            let qkey = if plan.rdma_cm { cm::QKEY } else { QKEY };
            qp.initialise(port.survey.number, plan.path.pkey_index, rights, qkey)
                .map_err(failed("initialise a QP", "Check -i."))?;
            qps.push((qp, region.clone()));
        }
        let receives =
            (receive_depth > 0).then(|| Receives::new(plan, layout, &memory, &qps, shared, receive_depth)).transpose();
        let receives = receives.map_err(failed("post receives", "Lower -r."))?;

        let key = |(lane, (qp, _)): (usize, &(Qp, Region))| LaneKey {
            qpn: qp.number,
            psn: random_u32() >> 8,
            rkey: qp.rkey(),
            address: memory.address(layout.target(lane).start),
            credit_address: credit_window.map(|_| memory.address(layout.credit_in(lane))),
        };
        let keys = Keys {
            lid: port.survey.attributes.lid,
            gid: port.gid.address,
            is_routed: port.endpoint.gid.is_some(),
            reads: if plan.test.fetches() {
                plan.outstanding_reads.unwrap_or(u8::MAX).min(device.limits.reads)
            } else {
                1
            },
            listener: None,
            lanes: qps.iter().enumerate().map(key).collect(),
        };
        let qps = qps.into_iter().map(|(qp, _)| qp).collect();
        let (ties, port, inline_limit) = (Vec::new(), port.clone(), inline);
        let mut link = Self {
            ties,
            listener: None,
            qps,
            receives,
            send_queues,
            receive_queues,
            events,
            domain,
            memory,
            port,
            pkey,
            inline_limit,
            credit_window,
            keys,
        };
        link.become_reachable(job)?;
        Ok(link)
    }

    /// Listens for rdma_cm, or joins the group, and puts that address in the keys.
    fn become_reachable(&mut self, job: &Assignment) -> Result<()> {
        let (plan, place) = (&job.plan, self.port.survey.place());
        if plan.rdma_cm && job.side == Side::Server {
            let any_port = || self.port.endpoint.rdma_cm_address().map(|address| SocketAddr::new(address, 0));
            let address = job.placement.rdma_cm_listener.map_or_else(any_port, Ok)?;
            let (listener, port) = cm::Id::listen(address, plan.connection == Connection::Ud).map_err(|error| {
                Failure::setup(
                    format!("rdma_cm cannot listen on {address}: {error}"),
                    "Load rdma_ucm, or leave out -R.",
                )
            })?;
            (self.listener, self.keys.listener) = (Some(listener), Some(SocketAddr::new(address.ip(), port)));
        }
        if let Some(group) = plan.multicast.filter(|_| plan.posts(job.side.other())) {
            // Whoever sends first has a group of its own, or it would hear itself.
            let group = (group.to_bits() ^ u128::from(plan.initiates(job.side))).into();
            let membership = Membership::join(&self.port, group, self.pkey, &plan.path)?;
            let attachment = self.qps[0].attach(group, membership.lid).map_err(|error| {
                Failure::setup(
                    format!("cannot attach a QP to {group} on {place}: {error}"),
                    "Choose another group with -M.",
                )
            })?;
            (self.keys.lid, self.keys.gid, self.keys.lanes[0].qpn) = (membership.lid, group, EVERY_QP);
            self.ties.extend([Box::new(attachment) as Box<dyn Any>, Box::new(membership)]);
        }
        Ok(())
    }

    pub fn features(&self) -> Features {
        Features {
            inline_limit: self.inline_limit,
            extended_posts: self.qps[0].is_extended,
            extended_polls: self.send_queues.all[0].is_extended,
            thread_domain: self.domain.is_lockless(),
        }
    }
}
