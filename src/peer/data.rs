//! The TCP transport's data connections. They come to the server's one port, and name their test by a cookie.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    time::timeout,
};

use super::{greeting, peer_lost, wire::Nonce};
use crate::{
    engine::{
        keys::random_bytes,
        plan::{Carrier, Plan},
        tcp::sockets_per_lane,
    },
    failure::{Failure, Result},
};

const PATIENCE: Duration = Duration::from_secs(5);

pub async fn dial(source: Option<IpAddr>, server: SocketAddr) -> io::Result<TcpStream> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(source) = source {
        socket.bind((source, 0).into())?;
    }
    timeout(PATIENCE, socket.connect(server)).await?
}

fn count(plan: &Plan) -> usize {
    if plan.transport == Carrier::Tcp { plan.qps as usize * sockets_per_lane(plan) } else { 0 }
}

pub async fn open(
    plan: &Plan,
    source: Option<IpAddr>,
    server: SocketAddr,
    cookie: Nonce,
) -> Result<Vec<std::net::TcpStream>> {
    let mut sockets = Vec::new();
    for index in 0..count(plan) as u32 {
        let opened = async {
            let mut socket = dial(source, server).await?;
            socket.write_all(&[&greeting::DATA[..], &cookie, &index.to_be_bytes()].concat()).await?;
            socket.into_std()
        };
        sockets.push(opened.await.map_err(|error| {
            Failure::setup(
                format!("cannot open data connection {index} to {server}: {error}"),
                "Lower -q, or raise `ulimit -n`.",
            )
        })?);
    }
    Ok(sockets)
}

type Tests = HashMap<Nonce, mpsc::Sender<(usize, TcpStream)>>;

/// The tests that are waiting for their connections.
#[derive(Clone, Default)]
pub struct Switchboard(Arc<Mutex<Tests>>);

pub struct Expected {
    pub cookie: Nonce,
    count: usize,
    arrivals: mpsc::Receiver<(usize, TcpStream)>,
    switchboard: Switchboard,
}

impl Switchboard {
    fn tests(&self) -> MutexGuard<'_, Tests> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn expect(&self, plan: &Plan) -> Expected {
        let (cookie, (sender, arrivals)) = (random_bytes(), mpsc::channel(count(plan).max(1)));
        self.tests().insert(cookie, sender);
        Expected { cookie, count: count(plan), arrivals, switchboard: self.clone() }
    }

    /// Takes a connection that began with the data greeting. One with an unknown cookie is closed.
    pub async fn put_through(&self, mut socket: TcpStream) -> io::Result<()> {
        let mut cookie = Nonce::default();
        socket.read_exact(&mut cookie).await?;
        let index = socket.read_u32().await? as usize;
        let _ = self.tests().get(&cookie).map(|test| test.try_send((index, socket)));
        Ok(())
    }
}

impl Expected {
    pub async fn gather(mut self) -> Result<Vec<std::net::TcpStream>> {
        let mut sockets = Vec::new();
        while sockets.len() < self.count {
            let arrival = timeout(PATIENCE, self.arrivals.recv()).await.ok().flatten();
            sockets.push(arrival.ok_or_else(|| peer_lost("its data connections did not come"))?);
        }
        sockets.sort_by_key(|(index, _)| *index);
        sockets.into_iter().map(|(_, socket)| socket.into_std().map_err(peer_lost)).collect()
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        self.switchboard.tests().remove(&self.cookie);
    }
}
