//! The channel to a stock server. We speak, and it answers with a message of the same kind.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{
    engine::{placement::Placement, plan::Path, verbs::ControlQp},
    failure::{Cause, Failure, Result},
    peer::session::blocking,
};

/// A stock server sleeps, calibrates its clock and registers memory between two exchanges.
const PATIENCE: Duration = Duration::from_secs(20);

pub enum Line {
    Tcp(TcpStream),
    RdmaCm(Box<ControlQp>),
}

pub fn broken(error: io::Error) -> Failure {
    let what = match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
            "it closed the connection".into()
        }
        io::ErrorKind::TimedOut => format!("it did not answer within {} s", PATIENCE.as_secs()),
        _ => error.to_string(),
    };
    let hint =
        "Read its own output. A perftest server must run the same test, with the same -s -n -D -a -b -c -q -x -R.";
    Failure::new(Cause::PeerLost, format!("lost the peer: {what}"), hint)
}

impl Line {
    /// Also settles the device, where none was named: the one that rdma_cm found.
    pub async fn over_rdma_cm(
        source: Option<IpAddr>,
        server: SocketAddr,
        path: Path,
        placement: &mut Placement,
    ) -> Result<Self> {
        let qp = blocking(move || ControlQp::connect(source, server, &path).map(Box::new)).await?;
        if placement.devices.is_empty() {
            (placement.devices, placement.port) = (vec![qp.device.clone()], placement.port.or(Some(qp.port)));
        }
        Ok(Self::RdmaCm(qp))
    }

    /// The server's address and ours.
    pub fn addresses(&self) -> Option<(SocketAddr, Option<IpAddr>)> {
        let Self::Tcp(socket) = self else { return None };
        Some((socket.peer_addr().ok()?, socket.local_addr().ok().map(|address| address.ip())))
    }

    pub async fn exchange<const N: usize>(&mut self, message: &[u8; N]) -> Result<[u8; N]> {
        let answer = self.exchange_within(message, PATIENCE).await?;
        answer.first_chunk().copied().ok_or_else(|| broken(io::Error::other("its answer was cut short")))
    }

    pub async fn exchange_bytes(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        self.exchange_within(message, PATIENCE).await
    }

    pub async fn exchange_within(&mut self, message: &[u8], patience: Duration) -> Result<Vec<u8>> {
        let exchange = async {
            match self {
                Self::Tcp(socket) => {
                    let mut answer = vec![0; message.len()];
                    socket.write_all(message).await?;
                    socket.read_exact(&mut answer).await?;
                    Ok(answer)
                }
                Self::RdmaCm(qp) => {
                    qp.ask(message)?;
                    loop {
                        match qp.answer()? {
                            Some(answer) => return Ok(answer),
                            None => sleep(Duration::from_millis(1)).await,
                        }
                    }
                }
            }
        };
        timeout(patience, exchange).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(broken)
    }

    /// Returns once the server has gone. Call it only while no answer is due.
    pub async fn closed(&mut self) {
        match self {
            Self::Tcp(socket) => while socket.read(&mut [0; 64]).await.is_ok_and(|bytes| bytes > 0) {},
            Self::RdmaCm(qp) => {
                while !qp.peer_has_left() {
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }
}
