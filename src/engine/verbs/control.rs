//! perftest's control channel under `-R` and `-z`: one RC QP from rdma_cm, on which each message is one send.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    connect::rdma_cm_failed,
    ffi::{
        cm,
        completion::CompletionQueue,
        device::Device,
        domain::{Domain, Rights},
        qp::{Blueprint, Qp},
        receiver::{Buffer, List, Queue},
        sender::{Operation, Sender, Shape, Target},
    },
};
use crate::{
    engine::{
        layout::{CYCLE, Walk},
        memory::{Backing, Memory},
        plan::{Connection, Path},
    },
    failure::Result,
    text::Text,
};

/// Messages are sent from the first half of the memory, and received into the second.
const HALF: usize = CYCLE / 2;
const SEND: u64 = 1;

pub struct ControlQp {
    id: cm::Id,
    sender: Sender,
    queue: Queue,
    buffer: Buffer,
    cq: CompletionQueue,
    memory: Arc<Memory>,
    pub device: Text,
    pub port: u8,
}

impl ControlQp {
    pub fn connect(source: Option<IpAddr>, server: SocketAddr, path: &Path) -> Result<Self> {
        let memory = Arc::new(Memory::new(CYCLE, &Backing::Ordinary, None)?);
        let connect = || {
            let mut id = cm::Id::resolve(None, source, server, false, path)?;
            let (name, port) = id.port().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let domain = Domain::new(&Device::open(&name).ok_or(io::ErrorKind::NotFound)??)?;
            let region = domain.register(&memory, 0..CYCLE, Rights::default(), false)?;
            let cq = CompletionQueue::new(&domain, 16, None, 0, true)?;
            let qp = Qp::new(&Blueprint {
                domain: &domain,
                region: &region,
                connection: Connection::Rc,
                send_cq: &cq,
                receive_cq: &cq,
                shared: None,
                send_depth: 8,
                receive_depth: 1,
                inline: 0,
                extended: None,
            })?;
            qp.initialise(port, 0, Rights::default(), 0)?;
            id.connect(&qp, 0, path)?;
            let shape = Shape {
                operation: Operation::Send,
                size: 0,
                inline: false,
                walk: Walk { stride: 0, slots: 1 },
                list: 1,
                lists_walk: false,
            };
            let sender =
                Sender::new(qp.clone(), memory.address(0), Target { address: 0, rkey: 0, datagrams: None }, shape);
            let buffer = Buffer::new(&region, memory.address(HALF), HALF as u32);
            Ok(Self { id, sender, queue: Queue::Own(qp), buffer, cq, memory: memory.clone(), device: name, port })
        };
        connect().map_err(|error| rdma_cm_failed(server, error))
    }

    /// Sends a message, having made room for its answer.
    pub fn ask(&mut self, message: &[u8]) -> io::Result<()> {
        List::new(1).post(&self.queue, &mut [self.buffer], &[0])?;
        self.memory.write(0, message);
        self.sender.send(message.len() as u32, None, SEND)
    }

    /// The answer, once it has come.
    pub fn answer(&mut self) -> io::Result<Option<Vec<u8>>> {
        let has_left = self.id.peer_has_left();
        let mut len = None;
        let polled = self.cq.poll::<true>(|completion| len = len.or((completion.id != SEND).then_some(completion.len)));
        match len {
            Some(len) => {
                let mut answer = vec![0; HALF.min(len as usize)];
                self.memory.read(HALF, &mut answer);
                Ok(Some(answer))
            }
            None if has_left || polled.is_err() => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Ok(None),
        }
    }

    pub fn peer_has_left(&mut self) -> bool {
        self.id.peer_has_left()
    }
}
