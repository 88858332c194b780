//! JSON Lines. The names are a public interface, described in docs/output.md: add to them, never change them.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    counters::port::{Counter, PortReading},
    engine::{distribution::Distribution, loops::PeerKind},
    failure::Failure,
    text::Text,
    timeline::{
        endurance::{Endurance, Outage, Second},
        event::Whose,
        finding::{Ceiling, Finding},
        measurement::{Figures, Measurement},
        periods::Interval,
        segment::Segment,
    },
    units,
};

pub const SCHEMA: u32 = 1;

/// A line's type, and its own fields.
pub type Object = (&'static str, Value);

pub fn joined(objects: impl IntoIterator<Item = Value>) -> Value {
    let members =
        objects.into_iter().filter_map(|object| if let Value::Object(members) = object { Some(members) } else { None });
    Value::Object(members.flatten().collect::<Map<String, Value>>())
}

pub fn line((kind, fields): Object, time: SystemTime, host: &str, client: u64) -> Value {
    let head = json!({ "type": kind, "time": units::stamp(time), "host": host });
    joined([head, if client > 0 { json!({ "client": client }) } else { Value::Null }, fields])
}

fn giga(bits_per_second: Option<f64>) -> Option<f64> {
    bits_per_second.map(|bits| bits / 1e9)
}

pub fn figures(figures: &Figures) -> Value {
    json!({
        "messages": figures.messages,
        "bytes": u64::try_from(figures.bytes()).ok(),
        "seconds": figures.seconds(),
        "gbps": giga(figures.bits_per_second()),
        "mpps": figures.per_second().map(|messages| messages / 1e6),
    })
}

fn identity(segment: &Segment) -> Value {
    let mut devices: Vec<&str> = segment.here.endpoints.iter().map(|endpoint| &*endpoint.device).collect();
    devices.dedup();
    let mut fields =
        json!({ "test": segment.plan.test, "device": devices.join(","), "transport": segment.plan.transport });
    for (name, buffer) in [("buffer", segment.here.buffer()), ("peer_buffer", segment.peer.buffer())] {
        buffer.into_iter().for_each(|buffer| fields[name] = json!(buffer.place));
    }
    fields
}

pub fn start(segment: &Segment) -> Object {
    let program = if segment.peer_kind == PeerKind::Ours { "rdmascope" } else { "perftest" };
    let ends = json!({ "plan": segment.plan, "here": segment.here, "peer": segment.peer, "peer_program": program });
    ("start", joined([json!({ "schema": SCHEMA }), identity(segment), ends]))
}

pub fn interval(interval: &Interval) -> Object {
    let head = json!({ "segment": interval.segment.index, "elapsed_s": interval.elapsed_ns as f64 / 1e9 });
    ("interval", joined([head, figures(&interval.figures), json!({ "latency_ns": interval.latency.summary() })]))
}

pub fn result(measurement: &Measurement, ceiling: Option<&Ceiling>, shows_peak: bool) -> Object {
    let (segment, plan) = (&measurement.segment, &measurement.segment.plan);
    let head = json!({ "segment": segment.index, "direction": plan.direction });
    let shape = json!({ "size": plan.size, "qps": plan.qps, "tx_depth": plan.tx_depth, "post_list": plan.post_list });
    let extremes = measurement.peak_and_worst().filter(|_| shows_peak);
    let (peak, worst) = (extremes.map(|(peak, _)| peak), extremes.map(|(_, worst)| worst));
    let rest = json!({
        "sent": measurement.sent(),
        "received": measurement.received(),
        "lost": measurement.lost(),
        "latency_ns": measurement.latency.summary(),
        "latency_kind": plan.test.latency_kind(),
        "latency_samples": measurement.latency.count(),
        "peak_gbps": giga(peak.map(|peak| measurement.bits(peak.per_second))),
        "peak_at_s": peak.map(|peak| peak.elapsed_ns as f64 / 1e9),
        "worst_gbps": giga(worst.map(|worst| measurement.bits(worst.per_second))),
        "worst_at_s": worst.map(|worst| worst.elapsed_ns as f64 / 1e9),
        "target_gbps": giga(measurement.target_per_second().map(|messages| measurement.bits(messages))),
        "ceiling_gbps": giga(ceiling.map(|ceiling| ceiling.bits_per_second)),
        "cpu_ns_per_message": measurement.cpu_nanos_per_message(),
        "atomic_sum": measurement.atomic_sum,
        "verified": plan.verify && measurement.is_complete,
        "complete": measurement.is_complete,
    });
    let probe = measurement.probe.as_ref().map_or(Value::Null, |probe| {
        json!({ "probe_latency_ns": probe.summary(), "idle_latency_ns": measurement.idle_probe.as_ref().and_then(Distribution::summary) })
    });
    ("result", joined([head, identity(segment), shape, figures(&measurement.total), rest, probe]))
}

pub fn parts(measurement: &Measurement) -> impl Iterator<Item = Object> {
    measurement.parts().into_iter().map(|part| {
        let head = json!({
            "segment": measurement.segment.index,
            "part": part.kind.name(),
            "direction": part.direction,
            "index": part.index,
            "device": part.port.as_ref().map(|port| &port.device),
            "port": part.port.as_ref().and_then(|port| port.port),
        });
        ("part", joined([head, figures(&part.figures)]))
    })
}

pub fn port(whose: Whose, reading: &PortReading, is_chosen: impl Fn(&str) -> bool) -> Object {
    let traffic = reading.traffic();
    let counter = |(name, counter): (&Text, &Counter)| {
        (name.to_string(), json!({ "value": counter.value, "delta": counter.delta, "status": counter.status }))
    };
    let fields = json!({
        "end": whose,
        "device": reading.id.device,
        "port": reading.id.port,
        "state": reading.state,
        "rate_gbps": reading.rate_gbps,
        "tx_gbps": giga(traffic.map(|(sent, _)| sent)),
        "rx_gbps": giga(traffic.map(|(_, received)| received)),
        "qp_owners": reading.owners,
        "counters": reading.counters.iter().filter(|(name, _)| is_chosen(name)).map(counter).collect::<Map<String, Value>>(),
    });
    ("port", fields)
}

pub fn finding(finding: &Finding) -> Object {
    let port = finding.subject.port.as_ref();
    let fields = json!({
        "id": finding.id,
        "severity": finding.severity,
        "end": finding.subject.whose,
        "device": port.map(|port| &port.device),
        "port": port.and_then(|port| port.port),
        "message": finding.message,
        "evidence": finding.evidence,
        "next_step": finding.next_step,
    });
    ("finding", fields)
}

pub fn event(elapsed: Duration, kind: impl Serialize, message: &str) -> Object {
    ("event", json!({ "elapsed_s": elapsed.as_secs_f64(), "kind": kind, "message": message }))
}

pub fn outage(elapsed: Duration, outage: &Outage, began: SystemTime) -> Object {
    let (kind, head) =
        event(elapsed, if outage.length.is_some() { "outage-ended" } else { "outage-began" }, &outage.describe());
    (
        kind,
        joined([
            head,
            json!({ "began": units::stamp(began), "duration_s": outage.length.map(|length| length.as_secs_f64()), "cause": outage.cause }),
        ]),
    )
}

pub fn summary(run: &Endurance) -> Object {
    let second = |second: &Second| json!({ "time": units::stamp(second.ended), "gbps": second.bits_per_second / 1e9 });
    let fields = json!({
        "seconds": run.length().map(|length| length.as_secs_f64()),
        "messages": run.messages,
        "bytes": u64::try_from(run.bytes).ok(),
        "gbps": giga(run.bits_per_second()),
        "latency_ns": run.latency.summary(),
        "availability": run.availability(),
        "outages": run.outages,
        "downtime_s": run.downtime().as_secs_f64(),
        "longest_outage_s": run.longest_outage().as_secs_f64(),
        "worst_intervals": run.worst.iter().map(second).collect::<Vec<Value>>(),
    });
    ("summary", fields)
}

pub fn error(failure: &Failure) -> Object {
    ("error", json!({ "message": failure.message, "hint": failure.hint }))
}
