//! The output of `doctor`.

use std::{sync::Arc, time::SystemTime};

use super::{Format, json, plain};
use crate::{
    counters::{catalogue::Severity, port::PortReading},
    failure::Failure,
    timeline::{finding::Finding, segment::End},
    units,
};

#[derive(Default)]
pub struct Examined {
    pub end: End,
    pub ports: Vec<Arc<PortReading>>,
}

pub struct Checkup {
    pub ends: [Examined; 2],
    pub findings: Vec<Finding>,
    /// Why the path could not be tried.
    pub failure: Option<Failure>,
}

fn joined(facts: Vec<(&str, String)>) -> String {
    facts.iter().map(|(name, value)| format!("{name} {value}")).collect::<Vec<String>>().join(", ")
}

impl Checkup {
    fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn is_critical(&self) -> bool {
        self.count(Severity::Crit) > 0
    }

    pub fn text(&self, format: Format) -> String {
        if format == Format::Json {
            let line = |finding: &Finding| {
                format!("{}\n", json::line(json::finding(finding), SystemTime::now(), &finding.subject.host, 0))
            };
            return self.findings.iter().map(line).collect();
        }
        let mut text = String::new();
        for Examined { end, ports } in &self.ends {
            text.extend(end.facts.iter().map(|facts| format!("{}: {}\n", end.host, joined(facts.facts()))));
            for port in ports {
                let rate = port
                    .rate_gbps
                    .map_or(String::new(), |rate| format!(" at {}", units::round(&units::bit_rate(rate * 1e9))));
                text += &format!(
                    "  {}: {}{rate}, {}\n",
                    port.id,
                    port.state.as_deref().unwrap_or("unknown"),
                    joined(port.adapter.facts())
                );
            }
        }
        text.push('\n');
        text.extend(self.findings.iter().map(plain::finding));
        text + &match [Severity::Crit, Severity::Warn].map(|severity| self.count(severity)) {
            [0, 0] if self.failure.is_some() => String::new(),
            [0, 0] => "Nothing is wrong.\n".to_owned(),
            [critical, warnings] => format!("{critical} critical, {warnings} to look into.\n"),
        }
    }
}
