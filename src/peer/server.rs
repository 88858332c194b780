//! `serve`: stays up, and runs whatever plan each client sends, within its budget.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use rustix::net::sockopt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    agreement::Expectation,
    budget::{Budget, MOST_CLIENTS, Permission},
    control::Control,
    data::Switchboard,
    fleet::Hands,
    greeting::{self, Greeting},
    peer_lost,
    token::{Token, introduce},
    visit::Visit,
    wire::Message,
};
use crate::{
    engine::{
        placement::Placement,
        plan::{Carrier, Side},
    },
    failure::{Cause, Failure, Result},
    timeline::event::{Event, Feed, NoticeKind},
};

pub(super) const HANDSHAKE: Duration = Duration::from_secs(5);
const MOST_HANDSHAKES: usize = 2048;

#[derive(Clone, Default)]
pub struct ServerConfig {
    pub placement: Placement,
    pub permissions: Vec<Permission>,
    pub token: Option<Token>,
    /// A one-shot server's own options.
    pub expected: Option<Expectation>,
    /// The family of its GID, where the client leaves that open.
    pub ipv6: Option<bool>,
    /// Acts for a fleet's coordinator, if there is a token too.
    pub hands: Option<Arc<dyn Hands>>,
}

pub struct Server {
    listener: TcpListener,
    shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub config: ServerConfig,
    pub budget: Budget,
    pub switchboard: Switchboard,
    clients: Semaphore,
    visitors: AtomicU64,
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.bind(address)?;
    socket.listen(4096)
}

impl Server {
    /// Without an address it listens on all, of both families where the host has both.
    pub fn bind(address: Option<IpAddr>, port: u16, config: ServerConfig) -> Result<Self> {
        let everywhere =
            if TcpSocket::new_v6().is_ok() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let listener =
            listen(SocketAddr::new(address.unwrap_or(everywhere), port)).map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Failure::new(
                    Cause::NoContact,
                    format!("port {port} is already in use"),
                    format!("`ss -ltnp sport = :{port}` shows by whom. Choose another with -p, at both ends."),
                ),
                _ => Failure::new(
                    Cause::NoContact,
                    format!("cannot listen on port {port}: {error}"),
                    "Choose a port above 1023 with -p.",
                ),
            })?;
        let (budget, clients) = (Budget::new(config.permissions.clone()), Semaphore::new(MOST_CLIENTS));
        let (switchboard, visitors) = Default::default();
        Ok(Self { listener, shared: Arc::new(Shared { config, budget, switchboard, clients, visitors }) })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub(super) async fn accept(&self) -> (TcpStream, SocketAddr) {
        loop {
            match self.listener.accept().await {
                Ok(accepted) => return accepted,
                // Out of descriptors, most likely; some will be free soon.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Serves one client, whose greeting has been read. The port stays open only for the TCP transport's connections.
    pub(super) async fn serve_only(
        self,
        mut socket: TcpStream,
        transport: Carrier,
        feed: Feed,
        linger: Duration,
    ) -> Result<()> {
        let (shared, mut tasks) = (self.shared.clone(), tokio::task::JoinSet::new());
        if transport == Carrier::Tcp {
            tasks.spawn(self.put_data_through());
        } else {
            drop(self);
        }
        let [address, reached] =
            [socket.peer_addr(), socket.local_addr()].map(|found| found.map(|address| address.ip().to_canonical()));
        socket.write_all(&greeting::CONTROL).await.map_err(peer_lost)?;
        let mut visit = Visit::new(&shared, Control::new(socket, Some), feed, address.map_err(peer_lost)?);
        let served = async {
            timeout(HANDSHAKE, introduce(&mut visit.control, Side::Server, None))
                .await
                .map_err(|_| Control::out_of_turn())??;
            visit.serve(reached.map_err(peer_lost)?).await
        };
        let served = served.await;
        match &served {
            Ok(()) => tokio::time::sleep(linger).await,
            Err(failure) => visit.control.send(Message::Failed { failure: failure.clone() }),
        }
        visit.release().await;
        visit.control.close().await;
        served
    }

    async fn put_data_through(self) {
        loop {
            let ((mut socket, _), mut first) = (self.accept().await, Greeting::default());
            let put_through = async {
                socket.read_exact(&mut first).await?;
                if first == greeting::DATA { self.shared.switchboard.put_through(socket).await } else { Ok(()) }
            };
            let _ = timeout(HANDSHAKE, put_through).await;
        }
    }

    /// Serves until it is dropped, which also ends its clients' tests.
    pub async fn serve(self, feed: Feed) {
        let (handshakes, mut visits) = (Arc::new(Semaphore::new(MOST_HANDSHAKES)), tokio::task::JoinSet::new());
        loop {
            let (socket, address) = self.accept().await;
            while visits.try_join_next().is_some() {}
            if let Ok(place) = handshakes.clone().try_acquire_owned() {
                visits.spawn(answer(self.shared.clone(), socket, address.ip().to_canonical(), place, feed.clone()));
            }
        }
    }
}

async fn answer(shared: Arc<Shared>, mut socket: TcpStream, address: IpAddr, place: OwnedSemaphorePermit, feed: Feed) {
    let mut first = Greeting::default();
    let (Ok(Ok(_)), Ok(reached)) = (timeout(HANDSHAKE, socket.read_exact(&mut first)).await, socket.local_addr())
    else {
        return;
    };
    if first == greeting::DATA {
        let _ = timeout(HANDSHAKE, shared.switchboard.put_through(socket)).await;
        return;
    }
    if first != greeting::CONTROL {
        if greeting::perftest_version(&first).is_some() {
            let advice = "it never says which test it wants. Run `rdmascope ib_write_bw` or the matching name here, or `rdmascope run` there";
            feed.notice(NoticeKind::Note, format!("Turned away a perftest client at {address}: {advice}."));
        }
        return;
    }
    let _ = socket.write_all(&greeting::CONTROL).await;
    let mut control = Control::new(socket, Some);
    let Ok(introduced) = timeout(HANDSHAKE, introduce(&mut control, Side::Server, shared.config.token.as_ref())).await
    else {
        return;
    };
    drop(place);
    let seat = introduced.and_then(|()| {
        let busy = || {
            Failure::setup(format!("the server already has {MOST_CLIENTS} clients"), "Try again when one has finished.")
        };
        shared.clients.try_acquire().map_err(|_| busy())
    });
    let feed = feed.for_client(shared.visitors.fetch_add(1, Ordering::Relaxed) + 1);
    feed.notice(NoticeKind::ClientCame, format!("{address} connected"));
    let mut visit = Visit::new(&shared, control, feed.clone(), address);
    let served = match &seat {
        Ok(_) => visit.serve(reached.ip().to_canonical()).await,
        Err(refusal) => Err(refusal.clone()),
    };
    visit.release().await;
    if let Err(failure) = served {
        visit.control.send(Message::Failed { failure: failure.clone() });
        feed.send(Event::Failed(failure));
    }
    drop(seat);
    visit.control.close().await;
    feed.notice(NoticeKind::ClientLeft, format!("{address} left"));
    feed.send(Event::Finished);
}
