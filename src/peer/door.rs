//! What a server does with one new connection.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};

use super::{
    budget::HANDSHAKE,
    framing,
    greeting::{self, Greeting},
    server::Shared,
    visit::Visit,
    wire::Message,
};
use crate::{
    failure::Failure,
    timeline::event::{Event, Feed, NoticeKind},
};

/// Tells a caller from outside `--allow` why. Nothing that it sends is parsed.
pub async fn turn_away(mut socket: TcpStream, address: IpAddr, _place: OwnedSemaphorePermit, feed: Feed) {
    let failure = Failure::setup(
        format!("the server does not take clients from {address}"),
        "Add its network to the server's --allow, or connect from another address with --bind-source-ip.",
    );
    let tell = async {
        let mut first = Greeting::default();
        socket.read_exact(&mut first).await?;
        if first == greeting::CONTROL {
            feed.notice(NoticeKind::Note, format!("Turned away {address}, which --allow leaves out."));
            socket.write_all(&[&first[..], &framing::encode(&Message::Failed { failure })?].concat()).await?;
            // Closing over unread bytes would reset the connection before it has read why.
            tokio::io::copy(&mut (&mut socket).take(4096), &mut tokio::io::sink()).await?;
        }
        std::io::Result::Ok(())
    };
    let _ = timeout(Duration::from_secs(1), tell).await;
}

pub async fn answer(
    shared: Arc<Shared>,
    mut socket: TcpStream,
    address: IpAddr,
    place: OwnedSemaphorePermit,
    feed: Feed,
) {
    let mut first = Greeting::default();
    let (Ok(Ok(_)), Ok(reached)) = (timeout(HANDSHAKE, socket.read_exact(&mut first)).await, socket.local_addr())
    else {
        return;
    };
    match first {
        greeting::DATA => drop(timeout(HANDSHAKE, shared.switchboard.put_through(socket)).await),
        greeting::CONTROL => {
            let _ = socket.write_all(&greeting::CONTROL).await;
            let feed = feed.for_client(shared.visitors.fetch_add(1, Ordering::Relaxed) + 1);
            let visit = Visit::new(&shared, socket, feed.clone(), address, Some(place));
            // Boxed, so that a connection that says nothing costs next to nothing.
            Box::pin(host(visit, address, reached.ip().to_canonical(), feed)).await;
        }
        _ if greeting::perftest_version(&first).is_some() => {
            let advice = "it never says which test it wants. Run `rdmascope ib_write_bw` or the matching name here, \
                          or `rdmascope run` there";
            feed.notice(NoticeKind::Note, format!("Turned away a perftest client at {address}: {advice}."));
        }
        _ => {}
    }
}

async fn host(mut visit: Visit<'_>, address: IpAddr, reached: IpAddr, feed: Feed) {
    feed.notice(NoticeKind::ClientCame, format!("{address} connected"));
    let served = visit.serve(reached).await;
    visit.release().await;
    if let Err(failure) = served {
        visit.control.send(Message::Failed { failure: failure.clone() });
        feed.send(Event::Failed(failure));
    }
    visit.leave().await;
    feed.notice(NoticeKind::ClientLeft, format!("{address} left"));
    feed.send(Event::Finished);
}
