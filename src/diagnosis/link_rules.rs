//! What one port shows by itself. These rules need no test.

use super::{
    ceiling::link_bits_per_second,
    evidence::{Evidence, Port, listed},
};
use crate::{
    counters::{
        catalogue::{self, Severity::*, Signal},
        port::Status,
    },
    timeline::finding::Finding,
    units,
};

pub fn apply(evidence: &Evidence) -> Vec<Finding> {
    let at_port = |port: &Port| {
        let rules = [
            link_down(port, evidence.has_met),
            no_manager(port),
            degraded(port),
            physical(port),
            narrow_slot(port),
            slow_host(port),
            other_errors(port),
            pegged(port),
            stale(port),
        ];
        rules.into_iter().flatten()
    };
    evidence.ports().flat_map(at_port).collect()
}

fn link_down(port: &Port, is_in_use: bool) -> Option<Finding> {
    let (subject, counted) = (&port.subject, listed(port.showing(&[Signal::LinkDown])));
    if port.is_in("gone") {
        let next_step = "Read the kernel log for a driver reload, a firmware reset or a PCIe error.";
        return Some(subject.finds(
            "link-down",
            Crit,
            format!("{subject} has gone."),
            "its sysfs folder vanished",
            next_step,
        ));
    }
    if !port.is_in("down") {
        let next_step = "Match the time with the switch's log. If it repeats, replace the cable.";
        return Some(subject.finds(
            "link-down",
            Crit,
            format!("The link of {subject} dropped and came back."),
            counted?,
            next_step,
        ));
    }
    let physical = port.reading.adapter.physical_state.as_deref();
    let (what, next_step) = match physical {
        Some("switched off") => ("is switched off", "Bring its interface up with `ip link set`."),
        Some("Disabled") => {
            ("is disabled, or has no carrier", "Enable the port, and match speed and FEC with the far port.")
        }
        _ => ("is down: no signal comes from the far port", "Check the cable and the far port."),
    };
    let facts: Vec<String> =
        [Some("state down".to_owned()), physical.map(String::from), counted].into_iter().flatten().collect();
    // Many hosts have a port that was never cabled.
    let severity = if is_in_use || port.was_active { Crit } else { Note };
    Some(subject.finds("link-down", severity, format!("{subject} {what}."), facts.join(", "), next_step))
}

fn no_manager(port: &Port) -> Option<Finding> {
    let message = || format!("{} has a link, but no subnet manager has configured it.", port.subject);
    let next_step = "Start opensm on one host of the fabric, or the switch's subnet manager.";
    (port.is_in("init") || port.is_in("armed"))
        .then(|| port.subject.finds("no-subnet-manager", Crit, message(), "the port is up and not active", next_step))
}

fn degraded(port: &Port) -> Option<Finding> {
    let (rate, best, signalling) =
        (port.reading.rate_gbps?, port.best_rate_gbps?, port.reading.adapter.signalling.as_deref());
    let evidence = match signalling {
        _ if rate < best => format!("{rate} Gb/s, after {best} Gb/s earlier"),
        Some(signalling) if signalling.starts_with("1X") => format!("{rate} Gb/s on one lane ({signalling})"),
        _ => return None,
    };
    let next_step = "Likely a bad lane, a wrong cable or a slower switch port: reseat or swap the cable, and check the port's settings.";
    let message = format!("The link of {} runs below its usual rate.", port.subject);
    Some(port.subject.finds("link-degraded", if rate < best { Warn } else { Note }, message, evidence, next_step))
}

fn physical(port: &Port) -> Option<Finding> {
    let (subject, evidence) = (&port.subject, listed(port.showing(&[Signal::Physical, Signal::Upstream]))?);
    let severity = port.showing(&[Signal::Physical]).map(|rise| rise.meaning.severity).max();
    let (message, next_step) = match severity {
        Some(_) => (
            format!("The link into {subject} damages packets: likely a bad cable or optic."),
            "Reseat and clean it, check the module's heat, then swap one part at a time.",
        ),
        None => (
            format!("Packets reach {subject} already damaged: the bad link is further away."),
            "Search the fabric with `ibqueryerrors`.",
        ),
    };
    Some(subject.finds("physical-errors", severity.unwrap_or(Warn), message, evidence, next_step))
}

fn narrow_slot(port: &Port) -> Option<Finding> {
    let (adapter, link) = (&port.reading.adapter, link_bits_per_second(port)?);
    let pcie = adapter.pcie.filter(|pcie| pcie.payload_bits_per_second() < link * 0.95)?;
    let card = adapter.pcie_most.filter(|most| most.payload_bits_per_second() > pcie.payload_bits_per_second());
    let message = format!(
        "PCIe holds {} to about {}, below its {} link.",
        port.subject,
        units::bit_rate(pcie.payload_bits_per_second()),
        units::bit_rate(link)
    );
    Some(match card {
        Some(most) => port.subject.finds(
            "pcie-limit",
            Warn,
            message,
            format!("the slot runs at {pcie}; the card can do {most}"),
            "Move the card to a faster slot, or check the lane split in the BIOS.",
        ),
        None => port.subject.finds(
            "pcie-limit",
            Note,
            message,
            format!("the slot runs at {pcie}"),
            "Only a card with a faster PCIe link can fill this port.",
        ),
    })
}

fn slow_host(port: &Port) -> Option<Finding> {
    listed(port.showing(&[Signal::PauseOut, Signal::PcieStall]))?;
    let evidence = listed(port.showing(&[Signal::PauseOut, Signal::PcieStall, Signal::BufferDrop]))?;
    let next_step = "Check its PCIe link, NUMA placement and IOMMU mode; for GPU memory, ACS and the topology.";
    Some(port.subject.finds(
        "slow-host",
        Warn,
        format!("{} cannot move data as fast as the link does.", port.subject),
        evidence,
        next_step,
    ))
}

/// Trouble that no other rule speaks of, in the catalogue's words.
fn other_errors(port: &Port) -> Option<Finding> {
    let rises = || {
        port.rises
            .iter()
            .filter(|rise| rise.meaning.is_trouble() && matches!(rise.meaning.signal, None | Some(Signal::Oversize)))
    };
    let worst = rises().max_by_key(|rise| rise.meaning.severity)?.meaning;
    Some(port.subject.finds(
        "error-counter",
        worst.severity,
        format!("At {}: {}", port.subject, worst.text),
        listed(rises())?,
        worst.next_step,
    ))
}

fn pegged(port: &Port) -> Option<Finding> {
    let names: Vec<&str> = port
        .reading
        .counters
        .iter()
        .filter(|(_, counter)| counter.status == Status::Pegged)
        .map(|(name, _)| catalogue::short(name))
        .collect();
    let message =
        || format!("Counters of {} are stuck at their limit, so new events do not show in them.", port.subject);
    (!names.is_empty()).then(|| {
        port.subject.finds(
            "pegged-counter",
            Note,
            message(),
            names.join(", "),
            "Clear them, for every reader, with `perfquery -R` as root.",
        )
    })
}

fn stale(port: &Port) -> Option<Finding> {
    let message = || format!("{} does not answer for its counters.", port.subject);
    let next_step = "The firmware may be busy or hung: read the kernel log.";
    (port.reading.is_stale() || port.is_in("stale"))
        .then(|| port.subject.finds("stale-counters", Note, message(), "a read has not returned", next_step))
}
