//! A connection that speaks our protocol: length-prefixed JSON, with a heartbeat in each direction.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::{
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinHandle,
    time::timeout,
};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::{peer_lost, wire::Message};
use crate::failure::{Failure, Result};

const HEARTBEAT: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(5);
/// Room for the keys of the most QPs that a plan may have.
const LARGEST_FRAME: usize = 8 << 20;
const MOST_UNSENT: usize = 1024;

pub struct Control {
    outbox: Outbox,
    inbox: mpsc::Receiver<Result<Message>>,
    reader: JoinHandle<()>,
    writer: JoinHandle<()>,
}

/// Sends from any thread, without waiting.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<Option<Message>>);

impl Outbox {
    /// For what only adds resolution: it leaves room for the messages that a run depends on.
    pub fn offer(&self, message: Message) {
        if self.0.capacity() > MOST_UNSENT / 2 {
            let _ = self.0.try_send(Some(message));
        }
    }
}

fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(LARGEST_FRAME).new_codec()
}

async fn read(socket: OwnedReadHalf, inbox: mpsc::Sender<Result<Message>>, aside: impl Fn(Message) -> Option<Message>) {
    let mut frames = FramedRead::new(socket, codec());
    let failure = loop {
        let frame = match timeout(SILENCE, frames.next()).await {
            Ok(Some(Ok(frame))) => frame,
            Ok(Some(Err(error))) => break peer_lost(error),
            Ok(None) => break peer_lost("it closed the connection"),
            Err(_) => break peer_lost(format!("no heartbeat for {} s", SILENCE.as_secs())),
        };
        match serde_json::from_slice(&frame).map(&aside) {
            Ok(None | Some(Message::Heartbeat | Message::Unknown)) => {}
            Ok(Some(message)) => {
                if inbox.send(Ok(message)).await.is_err() {
                    return;
                }
            }
            Err(error) => {
                break Failure::setup(
                    format!("a control message was not understood: {error}"),
                    "Update the older of the two ends.",
                );
            }
        }
    };
    let _ = inbox.send(Err(failure)).await;
}

async fn write(socket: OwnedWriteHalf, mut outbox: mpsc::Receiver<Option<Message>>) {
    let mut frames = FramedWrite::new(socket, codec());
    while let Some(Some(message)) = timeout(HEARTBEAT, outbox.recv()).await.unwrap_or(Some(Some(Message::Heartbeat))) {
        let Ok(frame) = serde_json::to_vec(&message) else { return };
        if !matches!(timeout(SILENCE, frames.send(Bytes::from(frame))).await, Ok(Ok(()))) {
            return;
        }
    }
}

impl Control {
    /// `aside` sees each message first, and keeps those that belong to no exchange.
    pub fn new(socket: TcpStream, aside: impl Fn(Message) -> Option<Message> + Send + Sync + 'static) -> Self {
        let _ = socket.set_nodelay(true);
        let (incoming, outgoing) = socket.into_split();
        let ((received, inbox), (outbox, unsent)) = (mpsc::channel(4), mpsc::channel(MOST_UNSENT));
        Self {
            outbox: Outbox(outbox),
            inbox,
            reader: tokio::spawn(read(incoming, received, aside)),
            writer: tokio::spawn(write(outgoing, unsent)),
        }
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// A broken connection shows at the next `receive`.
    pub fn send(&self, message: Message) {
        let _ = self.outbox.0.try_send(Some(message));
    }

    /// The next message, a failure of the peer's included. Safe to cancel.
    pub async fn next(&mut self) -> Result<Message> {
        self.inbox.recv().await.unwrap_or_else(|| Err(peer_lost("the connection has ended")))
    }

    /// The next message of an exchange.
    pub async fn receive(&mut self) -> Result<Message> {
        loop {
            match self.next().await? {
                Message::Failed { failure } => return Err(Self::from_peer(failure)),
                // Sent as the previous run was ending anyway.
                Message::Finish | Message::Abort => {}
                message => return Ok(message),
            }
        }
    }

    pub fn from_peer(failure: Failure) -> Failure {
        Failure { message: format!("at the other end: {}", failure.message).into(), ..failure }
    }

    pub fn out_of_turn() -> Failure {
        peer_lost("it sent a message out of turn")
    }

    /// Sends what is queued, then waits a moment for the peer to close, so that no reset overtakes our last words.
    pub async fn close(mut self) {
        let _ = self.outbox.0.try_send(None);
        let parting = async {
            let _ = (&mut self.writer).await;
            while self.next().await.is_ok() {}
        };
        let _ = timeout(Duration::from_secs(1), parting).await;
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.reader.abort();
        self.writer.abort();
    }
}
