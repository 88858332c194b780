//! One direction of a socket: a stream of equal messages, moved straight between the kernel and the test's memory.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    ops::Range,
    os::fd::AsFd,
};

use crate::engine::{layout::Walk, memory::Memory};

/// A read asks for about this many bytes, where messages are smaller.
const READ_BYTES: usize = 1 << 20;

/// Turns "would block" into zero bytes, and a closed socket into an error.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

/// A position in a stream of payloads that step through one area of memory.
#[derive(Clone, Copy)]
pub struct Payloads {
    area: usize,
    walk: Walk,
    pub size: usize,
    per_read: usize,
    offset: usize,
    /// Bytes of the current message that have already moved.
    partial: usize,
}

impl Payloads {
    pub fn new(area: usize, walk: Walk, size: usize) -> Self {
        Self { area, walk, size, per_read: READ_BYTES.div_ceil(size), offset: 0, partial: 0 }
    }

    /// Where the current message starts; the next one becomes current.
    pub fn step(&mut self) -> usize {
        let start = self.area + self.offset;
        (self.offset, self.partial) = (self.walk.after(self.offset), 0);
        start
    }

    fn pieces(mut self, messages: usize) -> impl Iterator<Item = Range<usize>> {
        (0..messages).map(move |_| {
            let partial = self.partial;
            let start = self.step();
            start + partial..start + self.size
        })
    }

    fn advance(&mut self, mut bytes: usize, mut finished: impl FnMut(usize)) {
        while bytes >= self.size - self.partial {
            bytes -= self.size - self.partial;
            finished(self.step());
        }
        self.partial += bytes;
    }

    /// One system call for up to `list` of the `pending` messages. Returns whether the socket took anything.
    pub fn send(&mut self, memory: &Memory, socket: &TcpStream, pending: &mut usize, list: usize) -> io::Result<bool> {
        let bytes = moved(memory.send(socket.as_fd(), self.pieces(list.min(*pending)), *pending > list))?;
        self.advance(bytes, |_| *pending -= 1);
        Ok(bytes > 0)
    }

    /// One system call for at most `most` messages; `finished` gets the offset of each whole one.
    pub fn receive(
        &mut self,
        memory: &Memory,
        socket: &TcpStream,
        most: usize,
        finished: impl FnMut(usize),
    ) -> io::Result<bool> {
        let bytes = moved(memory.receive(socket.as_fd(), self.pieces(most.min(self.per_read))))?;
        self.advance(bytes, finished);
        Ok(bytes > 0)
    }
}

/// A request to read and an acknowledgement are each one byte with no content.
static TOKENS: [u8; 4096] = [0; 4096];

pub fn send_tokens(socket: &TcpStream, pending: &mut usize, list: usize) -> io::Result<bool> {
    let sent = send_bytes(socket, &TOKENS[..list.min(*pending).min(TOKENS.len())])?;
    *pending -= sent;
    Ok(sent > 0)
}

pub fn receive_tokens(mut socket: &TcpStream, most: usize) -> io::Result<usize> {
    moved(socket.read(&mut [0; 512][..most.min(512)]))
}

pub fn send_bytes(mut socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    moved(socket.write(bytes))
}
