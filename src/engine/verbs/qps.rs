//! Makes the QPs that a plan asks of one engine.

use std::io;

use super::{
    buffers::Buffers,
    diagnosis::failed_to_make,
    ffi::{
        blueprint::{Blueprint, Extras},
        cm,
        domain::{Domain, Rights},
        qp::{Kind, Qp},
        sender::Operation,
    },
    port::Port,
    queueing::{Queueing, kinds},
};
use crate::{
    engine::{
        ability::Ability,
        plan::{AtomicKind, Connection, Plan, Verb},
        worker::Assignment,
    },
    failure::{Failure, Result},
};

pub const QKEY: u32 = 0x1111_1111;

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

/// Returns them initialised, with the inline size that the device granted.
pub fn make(
    job: &Assignment,
    port: &Port,
    domain: &Domain,
    buffers: &Buffers,
    queueing: &Queueing,
    rights: Rights,
) -> Result<(Vec<Qp>, u32)> {
    let (plan, side, place) = (&job.plan, job.side, port.survey.place());
    let failed = |what: &'static str, hint: &'static str| |error: io::Error| failed_to_make(what, error, &place, hint);
    let extras = Extras {
        never_copies: buffers.is_beyond_the_cpu() && port.survey.device.abilities.contains(&Ability::Mlx5),
        out_of_order: plan.offloads.out_of_order,
        configures_keys: plan.offloads.cipher.is_some(),
        streams: plan.offloads.streams.map(|streams| streams.made),
    };
    let is_extended =
        (plan.posts(side) && !plan.old_post_send) || extras.configures_keys || plan.connection == Connection::Dc;
    let mut inline = if plan.posts(side) { plan.inline.unwrap_or(usual_inline(job)) } else { 0 };
    let mut qps: Vec<Qp> = Vec::new();
    for (kind, lane) in kinds(plan, side).iter().flat_map(|kind| (0..job.layout.lanes).map(|lane| (*kind, lane))) {
        let send_cq = queueing.send_cq(lane);
        let mut blueprint = Blueprint {
            domain,
            areas: &buffers.lanes[lane],
            kind,
            send_cq,
            receive_cq: queueing.receive_cq(lane).unwrap_or(send_cq),
            shared: queueing.shared.as_ref(),
            send_depth: queueing.send_depth,
            receive_depth: if queueing.spread.is_empty() { queueing.receive_depth } else { 0 },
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
    Ok((qps, inline))
}
