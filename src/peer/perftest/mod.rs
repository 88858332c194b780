//! The client's side of perftest's script. It has no framing: both sides must take the same steps.

mod line;
mod records;
mod script;

use std::{io, net::SocketAddr};

pub use self::line::Line;
use self::{
    line::broken,
    records::{Format, Record},
};
use super::{
    greeting::{Greeting, perftest_version},
    session::Target,
};
use crate::{
    engine::{
        crew::{Crew, Terms},
        endpoint::Site,
        keys::Keys,
        layout::LINE,
        plan::{Carrier, Connection, Direction, Plan, Side, Verb},
        rules::exclude,
        worker::Greeting as Introduction,
    },
    failure::{Failure, Result},
};

/// This release starts a negotiation whatever its peer's version, so it cannot talk to any older one.
const ALWAYS_NEGOTIATES: u32 = 628;
const LONGER_BINARY_KEYS: u32 = 629;

pub struct Stock {
    line: Line,
    server: SocketAddr,
    format: Format,
    reports_gbits: bool,
    pub terms: Terms,
    /// Our first QP's record, which serves as a barrier. It must stay true: each one overwrites the last.
    barrier: Vec<u8>,
    /// What is still to be said after the last run.
    farewell: script::Farewell,
}

impl Plan {
    /// A stock server that takes part in the traffic follows its own count or timer.
    pub fn keeps_perftest_busy(&self) -> bool {
        self.has_arrivals() || self.posts(Side::Server)
    }
}

impl Stock {
    /// Refuses what only one of ours could do.
    pub fn admit(greeting: &Greeting, target: &Target, plan: &Plan) -> Result<()> {
        match perftest_version(greeting) {
            None => {
                return Err(Failure::setup(
                    "what listens on that port is neither rdmascope nor perftest",
                    "Check the host and -p.",
                ));
            }
            Some(ALWAYS_NEGOTIATES) => {
                return Err(Failure::setup(
                    "the server is perftest 6.28, which talks only to its own release",
                    "Run `rdmascope serve` there.",
                ));
            }
            Some(_) => {}
        }
        let only_ours = [
            (plan.transport == Carrier::Tcp, "-d tcp"),
            (plan.verify, "--verify"),
            (target.token.is_some(), "--token-file"),
            (!target.peer_devices.is_empty(), "--peer-device"),
            (plan.direction == Direction::In && plan.test.is_latency() && plan.test.fetches(), "--reversed latency"),
        ];
        Self::refuse(&only_ours)
    }

    pub fn refuse(choices: &[(bool, &str)]) -> Result<()> {
        exclude((true, "a perftest server"), choices, "it needs one of ours at the other end")
            .map_err(|refusal| Failure::setup(refusal.message, "Run `rdmascope serve` there, or leave it out."))
    }

    /// The rest of the preamble: buffer cycle, cache line and MTU.
    pub async fn open(
        mut line: Line,
        greeting: &Greeting,
        server: SocketAddr,
        target: &Target,
        plan: &Plan,
        site: &Site,
    ) -> Result<Self> {
        let page = rustix::param::page_size() as u32;
        let cycle = u32::from_be_bytes(line.exchange(&page.to_be_bytes()).await?).clamp(page, 1 << 21);
        line.exchange(&(LINE as u32).to_be_bytes()).await?;
        let ours = site.endpoints.iter().filter_map(|endpoint| endpoint.mtu).chain(plan.mtu).min().unwrap_or(4096);
        let mtu = match line.exchange(&[b'0' + ours.ilog2() as u8 - 7, 0]).await? {
            [code @ b'1'..=b'5', _] => ours.min(128 << (code - b'0')),
            _ => ours,
        };
        let gid_index = site.endpoints.first().and_then(|endpoint| endpoint.gid_index);
        let format = match line {
            Line::RdmaCm(_) => Format::Binary {
                gid_offset: if perftest_version(greeting) >= Some(LONGER_BINARY_KEYS) { 40 } else { 32 },
                gid_index: gid_index.map_or(-1, i32::from),
            },
            Line::Tcp(_) if plan.rdma_cm => {
                return Err(Failure::setup(
                    "the perftest server was started without -R",
                    "Give -R at both ends or at neither.",
                ));
            }
            Line::Tcp(_) if gid_index.is_some() => Format::TextWithGid,
            Line::Tcp(_) => Format::ShortText,
        };
        let (terms, reports_gbits) = (Terms { mtu, cycle: cycle as usize }, target.reports_gbits);
        Ok(Self {
            line,
            server,
            format,
            reports_gbits,
            terms,
            barrier: Vec::new(),
            farewell: script::Farewell::default(),
        })
    }

    async fn barrier(&mut self) -> Result<()> {
        self.line.exchange_bytes(&self.barrier).await.map(drop)
    }

    /// One exchange for each QP.
    async fn trade_keys(&mut self, ours: &[Keys]) -> Result<Vec<Keys>> {
        let mut theirs = Vec::new();
        for keys in ours {
            let mut peer = Keys { is_routed: keys.is_routed, ..Keys::blank(0) };
            for lane in &keys.lanes {
                let answer = self.line.exchange_bytes(&Record::of(keys, lane).encode(self.format)).await?;
                let garbled = || {
                    broken(io::Error::other(
                        "its keys are not in the expected form; on InfiniBand, give -x at both ends or at neither",
                    ))
                };
                let record = Record::decode(&answer, self.format).ok_or_else(garbled)?;
                (peer.lid, peer.gid, peer.reads) = (record.lid, record.gid, record.reads);
                peer.lanes.push(record.lane);
            }
            theirs.push(peer);
        }
        Ok(theirs)
    }

    pub async fn prepare(&mut self, plan: &Plan, crew: &mut Crew) -> Result<()> {
        let ours = crew.keys.clone();
        if plan.rdma_cm {
            let blank = Keys::blank(1);
            self.barrier = Record::of(&blank, &blank.lanes[0]).encode(self.format);
            self.barrier().await?;
            let listener = |keys: &Keys| Keys { listener: Some(self.server), ..Keys::blank(keys.lanes.len()) };
            let unknown: Vec<Keys> = ours.iter().map(listener).collect();
            crew.connect(&unknown).await?;
            if plan.connection == Connection::Ud {
                // A UD send needs no key, and the server may be waiting for a first one.
                crew.aim(&unknown, Vec::new()).await?;
                if plan.posts(Side::Server) {
                    crew.greet(vec![Introduction::IntroduceQps; ours.len()]).await?;
                }
            }
            self.barrier().await?;
        }
        self.barrier = Record::of(&ours[0], &ours[0].lanes[0]).encode(self.format);
        let is_send = plan.test.verb() == Verb::Send;
        if plan.test.is_latency() && !is_send {
            self.barrier().await?;
        }
        let theirs = self.trade_keys(&ours).await?;
        if !plan.rdma_cm {
            crew.connect(&theirs).await?;
        }
        if !(plan.rdma_cm && plan.connection == Connection::Ud) {
            crew.aim(&theirs, Vec::new()).await?;
        }
        if is_send {
            self.barrier().await?;
        }
        self.trade_keys(&ours).await?;
        if is_send { Ok(()) } else { self.barrier().await }
    }
}
