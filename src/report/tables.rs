//! A recording for other tools: CSV, and HdrHistogram's interval log.

use std::{
    io::{self, Write},
    time::{Duration, SystemTime},
};

use hdrhistogram::{
    Histogram,
    serialization::{V2DeflateSerializer, interval_log::IntervalLogWriterBuilder},
};
use serde_json::Value;

use super::{Format, Reporter, json};
use crate::{
    counters::catalogue,
    recording::Recording,
    timeline::{event::Event, periods::Periods},
    units,
};

/// Each column's name, and its place in a JSON line.
const COLUMNS: [(&str, &str); 21] = [
    ("time", "/time"),
    ("type", "/type"),
    ("host", "/host"),
    ("segment", "/segment"),
    ("elapsed_s", "/elapsed_s"),
    ("seconds", "/seconds"),
    ("messages", "/messages"),
    ("bytes", "/bytes"),
    ("gbps", "/gbps"),
    ("mpps", "/mpps"),
    ("min_ns", "/latency_ns/min"),
    ("p50_ns", "/latency_ns/p50"),
    ("p99_ns", "/latency_ns/p99"),
    ("max_ns", "/latency_ns/max"),
    ("end", "/end"),
    ("device", "/device"),
    ("port", "/port"),
    ("state", "/state"),
    ("tx_gbps", "/tx_gbps"),
    ("rx_gbps", "/rx_gbps"),
    ("errors", "/errors"),
];

const FLEET_COLUMNS: [(&str, &str); 12] = [
    ("time", "/time"),
    ("type", "/type"),
    ("rail", "/rail"),
    ("round", "/round"),
    ("from", "/from"),
    ("to", "/to"),
    ("gbps", "/gbps"),
    ("mpps", "/mpps"),
    ("p50_ns", "/latency_ns/p50"),
    ("p99_ns", "/latency_ns/p99"),
    ("max_ns", "/latency_ns/max"),
    ("error", "/error"),
];

fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        // A spreadsheet would run it as a formula.
        Some(Value::String(text)) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}

/// `name +3; name +1`, for a port line's counters of trouble.
fn errors(line: &Value) -> Option<String> {
    let counters = line
        .get("counters")?
        .as_object()?
        .iter()
        .filter_map(|(name, counter)| Some((name, counter["delta"].as_u64().filter(|delta| *delta > 0)?)));
    let errors = counters
        .filter(|(name, _)| catalogue::lookup(None, name).is_trouble())
        .map(|(name, delta)| format!("{} +{delta}", catalogue::short(name)));
    Some(errors.collect::<Vec<String>>().join("; "))
}

pub fn csv(recording: &mut Recording, is_fleet: bool, interval: Duration, out: impl Write) -> io::Result<()> {
    let columns: &[(&str, &str)] = if is_fleet { &FLEET_COLUMNS } else { &COLUMNS };
    let (mut table, mut reporter, host) =
        (csv::Writer::from_writer(out), Reporter::new(Format::Json, interval), recording.host.clone());
    table.write_record(columns.iter().map(|(name, _)| name))?;
    recording.read_all(|entry| {
        for (own_host, object) in reporter
            .say(entry)
            .objects
            .into_iter()
            .filter(|(_, (kind, _))| ["interval", "port", "pair", "retest"].contains(kind))
        {
            let mut line = json::line(object, entry.time, own_host.as_ref().unwrap_or(&host), 0);
            line["errors"] = errors(&line).into();
            table.write_record(columns.iter().map(|(_, place)| cell(line.pointer(place))))?;
        }
        io::Result::Ok(())
    })?;
    table.flush()
}

/// Values are nanoseconds, and each line's maximum is in milliseconds, as HdrHistogram's own tools expect.
pub fn hlog(recording: &mut Recording, interval: Duration, mut out: impl Write) -> io::Result<()> {
    let first = recording.next();
    let (start, origin) = first.map_or((SystemTime::UNIX_EPOCH, Duration::ZERO), |entry| (entry.time, entry.at));
    let (mut serializer, mut builder, mut periods) =
        (V2DeflateSerializer::new(), IntervalLogWriterBuilder::new(), None);
    builder
        .add_comment("[Histogram log format version 1.3]")
        .with_start_time(start)
        .with_base_time(start)
        .with_max_value_divisor(1e6);
    let mut log = builder.begin_log_with(&mut out, &mut serializer)?;
    let written = recording.read_all(|entry| {
        let full = match &entry.event {
            Event::Began(segment) => periods.replace(Periods::new(segment.clone())).and(None),
            Event::Reading(reading) => {
                periods.as_mut().and_then(|periods| periods.add(reading, units::nanos(interval)))
            }
            Event::Ended(_) => periods.as_mut().and_then(Periods::rest),
            _ => None,
        };
        let Some(full) = full.filter(|full| full.latency.count() > 0) else { return Ok(()) };
        let mut histogram: Histogram<u64> = Histogram::new(2).map_err(io::Error::other)?;
        full.latency
            .buckets()
            .iter()
            .try_for_each(|(nanos, count)| histogram.record_n(*nanos, *count))
            .map_err(io::Error::other)?;
        let length = Duration::from_nanos(full.figures.nanos);
        log.write_histogram(&histogram, entry.at.saturating_sub(origin).saturating_sub(length), length, None)
            .map_err(io::Error::other)
    });
    written.map(drop)
}
