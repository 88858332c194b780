//! The client's side of our own protocol.

use std::net::{IpAddr, SocketAddr};

use super::{
    control::Control,
    data,
    traffic::{self, Run},
    wire::{Message, Wanted},
};
use crate::{
    engine::{
        crew::Crew,
        keys::Keys,
        plan::{Length, Plan},
        worker::Greeting,
    },
    failure::{Failure, Result},
    text::Text,
    timeline::{measurement::Measurement, segment::End},
};

pub struct Client {
    pub control: Control,
    pub source: Option<IpAddr>,
    pub server: SocketAddr,
}

impl Client {
    /// The server's ports, and what it wants said about its choice.
    pub async fn locate(&mut self, wanted: Wanted) -> Result<(End, Vec<Text>)> {
        self.control.send(Message::Locate { wanted });
        let Message::Located { end, notes } = self.control.receive().await? else { return Err(Control::out_of_turn()) };
        Ok((end, notes))
    }

    /// Connects the crew to engines that the server makes for this plan, and returns its end and its keys.
    pub async fn prepare(&mut self, plan: &Plan, mtu: u32, here: &End, crew: &mut Crew) -> Result<(End, Vec<Keys>)> {
        self.control.send(Message::Prepare {
            plan: Box::new(plan.clone()),
            mtu,
            end: here.clone(),
            keys: crew.keys.clone(),
        });
        let Message::Prepared { end, keys, cookie } = self.control.receive().await? else {
            return Err(Control::out_of_turn());
        };
        crew.connect(&keys).await?;
        crew.aim(&keys, data::open(plan, self.source, self.server, cookie).await?).await?;
        self.control.send(Message::Ready);
        if plan.needs_echo() {
            let words = crew.greet(vec![Greeting::Await; keys.len()]).await?;
            self.control.send(Message::Echo { words });
        }
        let Message::Ready = self.control.receive().await? else { return Err(Control::out_of_turn()) };
        Ok((end, keys))
    }

    pub async fn run(&mut self, crew: &mut Crew, run: Run, length: Length) -> Result<(Measurement, Option<Failure>)> {
        self.control.send(Message::Start { length, warm_up: run.feed.is_none() });
        let Message::Started = self.control.receive().await? else { return Err(Control::out_of_turn()) };
        crew.start(run.order(length));
        Ok(traffic::follow(&mut self.control, crew, run).await)
    }
}
