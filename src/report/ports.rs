//! Counters as text: the table of `watch`, and those that `-W` chose.

use crate::{
    counters::{
        catalogue,
        port::{PortReading, Status},
    },
    units::{self, or_dash},
};

fn columns([time, port, state, sent, received, rest]: [&str; 6]) -> String {
    format!("{time:>10}  {port:<15} {state:<7} {sent:>11} {received:>11}  {rest}").trim_end().to_owned() + "\n"
}

pub fn heading() -> String {
    columns(["time", "port", "state", "sent", "received", "counters"])
}

/// `name +3`, for each counter of the reading that passes.
fn changes(reading: &PortReading, passes: impl Fn(&str) -> bool) -> Vec<String> {
    let counters = reading.counters.iter().filter(|(name, _)| passes(name));
    let change = counters.map(|(name, counter)| {
        let what = match (counter.status, counter.delta, counter.value) {
            (Status::Ok, Some(delta), _) => format!("+{delta}"),
            (Status::Pegged, ..) => "pegged".to_owned(),
            (Status::Stale, ..) => "stale".to_owned(),
            (_, _, Some(value)) => format!("={value}"),
            _ => "unavailable".to_owned(),
        };
        format!("{} {what}", catalogue::short(name))
    });
    change.collect()
}

/// With no choice, the counters are those that rose and bear on trouble.
pub fn row(seconds: f64, reading: &PortReading, is_chosen: Option<&dyn Fn(&str) -> bool>) -> String {
    let show = if reading.traffic().is_some() { units::bit_rate } else { units::message_rate };
    let (sent, received) = reading.traffic().or_else(|| reading.packets()).unzip();
    let matters = |name: &str| {
        reading.counters[name].rise().is_some() && reading.meaning(name).severity > catalogue::Severity::Info
    };
    let rest = if reading.counters.is_empty() {
        "none in sysfs".to_owned()
    } else {
        changes(reading, is_chosen.unwrap_or(&matters)).join(", ")
    };
    let state = if reading.is_stale() { "stale" } else { reading.state.as_deref().unwrap_or("-") };
    columns([
        &format!("{seconds:.1} s"),
        &reading.id.to_string(),
        state,
        &or_dash(sent, show),
        &or_dash(received, show),
        &rest,
    ])
}

pub fn chosen(place: &str, reading: &PortReading, is_chosen: impl Fn(&str) -> bool) -> String {
    let changes = changes(reading, is_chosen);
    if changes.is_empty() { String::new() } else { format!("{:>10} {}: {}\n", place, reading.id, changes.join(", ")) }
}

pub fn owners(reading: &PortReading) -> String {
    let owners = reading
        .owners
        .iter()
        .flatten()
        .filter_map(|owner| Some(format!("{} ({}) {}", owner.name, owner.pid?, owner.qps)));
    let owners: Vec<String> = owners.take(8).collect();
    format!(
        "{:>10}  {:<15} QPs of: {}\n",
        "",
        reading.id,
        if owners.is_empty() { "no process".to_owned() } else { owners.join(", ") }
    )
}
