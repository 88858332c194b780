//! A result's shares: by direction, port, engine and QP. A kind with only one member is left out.

use std::collections::BTreeMap;

use super::measurement::{Figures, Measurement};
use crate::{counters::sysfs::PortId, engine::plan::Direction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartKind {
    Direction,
    Port,
    Engine,
    Qp,
}

impl PartKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direction => "direction",
            Self::Port => "port",
            Self::Engine => "engine",
            Self::Qp => "qp",
        }
    }
}

pub struct Part {
    pub kind: PartKind,
    pub direction: Direction,
    pub index: Option<usize>,
    pub port: Option<PortId>,
    pub figures: Figures,
}

impl Part {
    pub fn label(&self, with_direction: bool) -> String {
        let way = if self.direction == Direction::In { "in" } else { "out" };
        let name = match (self.kind, &self.port) {
            (PartKind::Port, Some(port)) => port.to_string(),
            (PartKind::Engine, _) => format!("engine {}", self.index.unwrap_or(0)),
            (PartKind::Qp, _) => format!("QP {}", self.index.unwrap_or(0)),
            _ => return way.to_owned(),
        };
        if with_direction { format!("{name} {way}") } else { name }
    }
}

impl Measurement {
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        for stream in &self.streams {
            let mut add = |kind: PartKind, members: Vec<(Option<PortId>, Figures)>| {
                let is_numbered = matches!(kind, PartKind::Engine | PartKind::Qp);
                if members.len() > 1 || (kind == PartKind::Direction && self.streams.len() > 1) {
                    let part = |(index, (port, figures))| Part {
                        kind,
                        direction: stream.direction,
                        index: is_numbered.then_some(index),
                        port,
                        figures,
                    };
                    parts.extend(members.into_iter().enumerate().map(part));
                }
            };
            let port_of = |engine: usize| {
                self.segment
                    .here
                    .engines
                    .get(engine)
                    .map(|facts| PortId { device: facts.device.clone(), port: facts.port })
            };
            let (mut ports, mut engines, mut qps) =
                (BTreeMap::<Option<PortId>, Figures>::new(), Vec::new(), Vec::new());
            for (engine, (figures, lanes)) in stream.engines.iter().enumerate() {
                let total = ports.entry(port_of(engine)).or_default();
                *total = total.beside(*figures);
                engines.push((port_of(engine), *figures));
                qps.extend(lanes.iter().map(|&messages| (port_of(engine), Figures { messages, ..*figures })));
            }
            add(PartKind::Direction, vec![(None, stream.total)]);
            add(PartKind::Port, ports.into_iter().collect());
            add(PartKind::Engine, engines);
            add(PartKind::Qp, qps);
        }
        parts.sort_by_key(|part| part.kind);
        parts
    }
}
