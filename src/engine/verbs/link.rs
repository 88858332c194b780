//! One engine's QPs before they are connected: made, stocked with receives, and described to the peer.

use std::{any::Any, io, net::SocketAddr, sync::Arc};

use super::{
    buffers::Buffers,
    channel::Queues,
    credits::Credits,
    diagnosis::failed_to_make,
    ffi::{
        blueprint::{Blueprint, Extras},
        cm,
        completion::{CompletionQueue, Events},
        domain::{Domain, Rights},
        qp::{Kind, Qp},
        receiver::{Queue, SharedQueue, WorkQueue},
        sender::Operation,
    },
    multicast::{EVERY_QP, Membership},
    port::Port,
    receives::Receives,
};
use crate::{
    engine::{
        ability::Ability,
        keys::{Keys, LaneKey, random_u32},
        memory::Memory,
        plan::{AtomicKind, Connection, Plan, Side, Verb},
        worker::{Assignment, BufferFacts, Features},
    },
    failure::{Failure, Result},
};

pub const QKEY: u32 = 0x1111_1111;

pub struct Link {
    pub(super) ties: Vec<Box<dyn Any>>,
    pub(super) listener: Option<cm::Id>,
    /// In the order of the keys.
    pub(super) qps: Vec<Qp>,
    pub(super) spread: Vec<WorkQueue>,
    pub(super) buffers: Buffers,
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

/// perftest's inline defaults, where the CPU can copy the payload.
fn usual_inline(job: &Assignment) -> u32 {
    let (plan, offloads) = (&job.plan, job.plan.offloads);
    match (plan.test.verb(), plan.connection) {
        _ if !plan.test.is_ping_pong() || !plan.test.is_one_at_a_time() => 0,
        _ if job.placement.accelerator.is_some() || offloads.null_region || offloads.cipher.is_some() => 0,
        (Verb::Write, Connection::Srd) => 0,
        (_, Connection::Dc) => 150,
        (Verb::Write, _) => 220,
        (_, Connection::Ud) => 188,
        _ => 236,
    }
}

/// The QPs of each lane at this side.
fn kinds(plan: &Plan, side: Side) -> Vec<Kind> {
    let halves = match plan.connection {
        Connection::Rc => return vec![Kind::Rc],
        Connection::Uc => return vec![Kind::Uc],
        Connection::Ud => return vec![Kind::Ud],
        Connection::Srd => return vec![Kind::Srd],
        Connection::Raw => return vec![Kind::Raw],
        Connection::Xrc => [Kind::XrcSender, Kind::XrcReceiver],
        Connection::Dc => [Kind::DcInitiator, Kind::DcTarget],
    };
    halves.into_iter().filter(|kind| plan.doubles_qps() || kind.sends() == plan.posts(side)).collect()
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
    let refusal = match blueprint.make() {
        Err(refusal) if blueprint.inline > 0 => refusal,
        made => return made,
    };
    let sizes: Vec<u32> = (0..blueprint.inline).collect();
    let granted = sizes.partition_point(|&inline| Blueprint { inline, ..*blueprint }.make().is_ok());
    blueprint.inline = granted.checked_sub(1).ok_or(refusal)? as u32;
    blueprint.make()
}

/// The hint for a QP that the device would not make.
fn qp_hint(plan: &Plan) -> &'static str {
    match plan.connection {
        Connection::Raw => "A raw packet QP takes CAP_NET_RAW: run as root, or `setcap cap_net_raw+ep` this program.",
        _ if plan.offloads.out_of_order => "--use-ooo takes rdma-core 54, and an adapter that can place out of order.",
        _ if plan.offloads.streams.is_some() => "The adapter may have fewer DCI streams, or none.",
        _ => "The device may lack this transport (-c); or lower -q, -t or -r.",
    }
}

impl Link {
    pub fn open(job: &Assignment, port: &Port, memory: Arc<Memory>) -> Result<Self> {
        port.check_abilities(&job.plan, &job.placement)?;
        port.check_limits(&job.plan, &job.placement)?;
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
        let own_device =
            if plan.offloads.cipher.is_some() { device.with_firmware_access() } else { Ok(device.clone()) };
        let domain = own_device
            .and_then(|device| Domain::new(&device))
            .map_err(failed("allocate a protection domain", "Read the kernel log."))?;

        let (verb, is_target) = (plan.test.verb(), plan.posts(side.other()));
        let rights = Rights {
            // iWARP places a read's answer as a remote write.
            write: (is_target && verb == Verb::Write)
                || credit_window.is_some()
                || (device.is_iwarp && verb == Verb::Read),
            read: is_target && verb == Verb::Read,
            atomic: is_target && verb == Verb::Atomic,
        };
        let buffers = Buffers::new(job, &domain, &memory, rights, &place)?;
        let kinds = kinds(plan, side);

        // Each send queue has a slot to spare for a credit or a greeting, and an unreliable target can take a greeting.
        let send_depth = 1 + if plan.posts(side) { plan.tx_depth } else { 0 };
        let receive_depth = match is_target {
            true if plan.has_arrivals() && credit_window.is_some() && !plan.srq => {
                plan.rx_depth + plan.recv_post_list - 1
            }
            true if plan.has_arrivals() => plan.rx_depth,
            true if !plan.is_reliable() => 4,
            // XRC and DC need their shared queue even where nothing is received.
            _ => kinds.iter().any(|kind| !kind.sends()).into(),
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
        } else if plan.shares_receives() {
            1
        } else {
            layout.lanes
        };
        let (receive_queues, lanes_per_receive_queue) = queues(receive_depth.max(1), receive_queue_count, true)?;
        let shared = (plan.shares_receives() && receive_depth > 0).then(|| match plan.connection {
            Connection::Xrc => SharedQueue::for_xrc(&domain, receive_depth, &receive_queues.all[0]),
            _ => SharedQueue::new(&domain, receive_depth),
        });
        let shared =
            shared.transpose().map_err(failed("create a shared receive queue", "Lower -r, or leave out --use-srq."))?;
        let receive_cq =
            |lane: usize| receive_queues.all.get(if shared.is_some() { 0 } else { lane / lanes_per_receive_queue });
        let spreads = plan.frames.is_some_and(|frames| frames.rss) && plan.initiates(side.other());
        let work_queue = |lane: usize| {
            Some(WorkQueue::new(&domain, receive_depth, receive_cq(lane).filter(|_| spreads)?, &buffers.lanes[lane][1]))
        };
        let spread: io::Result<Vec<WorkQueue>> = (0..layout.lanes).filter_map(work_queue).collect();
        let spread = spread.map_err(failed("create a queue for RSS", "Lower -q or -r, or leave out -G."))?;

        let extras = Extras {
            never_copies: buffers.is_beyond_the_cpu() && device.abilities.contains(&Ability::Mlx5),
            out_of_order: plan.offloads.out_of_order,
            configures_keys: plan.offloads.cipher.is_some(),
            streams: plan.offloads.streams.map(|streams| streams.made),
        };
        let is_extended =
            (plan.posts(side) && !plan.old_post_send) || extras.configures_keys || plan.connection == Connection::Dc;
        let mut inline = if plan.posts(side) { plan.inline.unwrap_or(usual_inline(job)) } else { 0 };
        let mut qps: Vec<Qp> = Vec::new();
        for (kind, lane) in kinds.iter().flat_map(|kind| (0..layout.lanes).map(|lane| (*kind, lane))) {
            let send_cq = &send_queues.all[lane / lanes_per_send_queue];
            let mut blueprint = Blueprint {
                domain: &domain,
                areas: &buffers.lanes[lane],
                kind,
                send_cq,
                receive_cq: receive_cq(lane).unwrap_or(send_cq),
                shared: shared.as_ref(),
                send_depth,
                receive_depth: if spreads { 0 } else { receive_depth },
                inline,
                extended: is_extended.then(|| operation(plan)),
                extras,
            };
            let qp = if qps.is_empty() { probe_inline(&mut blueprint) } else { blueprint.make() };
            let qp = qp.map_err(|error| match error.raw_os_error() {
                Some(libc::EPERM) if kind == Kind::Raw => {
                    Failure::setup(format!("cannot create a QP on {place}: {error}"), qp_hint(plan))
                }
                _ => failed("create a QP", qp_hint(plan))(error),
            })?;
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
            if kind == Kind::DcTarget {
                port.open_dc_target(&qp, job).map_err(failed("open a DC target", "Check -x and -m."))?;
            }
            qps.push(qp);
        }

        let receivers: Vec<&Qp> = qps.iter().filter(|qp| qp.kind.receives()).collect();
        let queues: Vec<Queue> = match &shared {
            Some(shared) => vec![Queue::Shared(shared.clone())],
            None if spreads => spread.iter().cloned().map(Queue::Spread).collect(),
            None => receivers.iter().map(|qp| Queue::Own((*qp).clone())).collect(),
        };
        let is_stocked = is_target && (plan.has_arrivals() || !plan.is_reliable());
        let receives =
            is_stocked.then(|| Receives::new(job, &buffers.lanes, queues, &receivers, receive_depth)).transpose();
        let receives = receives.map_err(failed("post receives", "Lower -r."))?;

        let key = |(qp, lane): (&Qp, usize)| LaneKey {
            qpn: qp.number(),
            psn: random_u32() >> 8,
            rkey: buffers.lanes[lane][1].rkey,
            address: buffers.lanes[lane][1].address,
            credit_address: credit_window.map(|_| memory.address(layout.credit_in(lane))),
            srqn: shared.as_ref().and_then(SharedQueue::xrc_number),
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
            mac: plan.frames.and_then(|_| port.mac(&job.placement.sysfs)),
            lanes: qps.iter().zip((0..layout.lanes).cycle()).map(key).collect(),
        };
        let (ties, port, inline_limit) = (Vec::new(), port.clone(), inline);
        let mut link = Self {
            ties,
            listener: None,
            qps,
            spread,
            buffers,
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

    pub fn buffer_facts(&self) -> Option<BufferFacts> {
        self.buffers.facts()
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
