//! The control connection: our own protocol and its server, and perftest's script for a stock peer.

mod agreement;
mod budget;
mod client;
mod control;
mod data;
mod fleet;
mod greeting;
mod limits;
mod perftest;
mod reception;
mod scope;
mod server;
mod session;
mod token;
mod traffic;
mod visit;
mod wire;

pub use self::{
    agreement::Expectation,
    budget::Permission,
    fleet::{Adapter, Agent, Gate, Hands, Order, Word},
    limits::Limits,
    perftest::{Manner, Stock},
    reception::{Caller, await_caller},
    scope::Scope,
    server::{Server, ServerConfig},
    session::{Session, Target},
    token::Token,
    traffic::{Halt, Run},
};

use crate::failure::{Cause, Failure};

pub const DEFAULT_PORT: u16 = 18515;

fn peer_lost(what: impl std::fmt::Display) -> Failure {
    Failure::new(
        Cause::PeerLost,
        format!("lost the peer: {what}"),
        "See whether it still runs, and read its own output.",
    )
}
