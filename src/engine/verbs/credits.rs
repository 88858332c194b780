//! Flow control, where a sender must never run ahead of its receiver: iWARP, and checked writes.
//!
//! The receiver writes its running count of arrivals into a word in the sender's memory.

use std::{io, sync::atomic::Ordering};

use super::ffi::sender::Sender;
use crate::engine::{
    layout::Layout,
    memory::Memory,
    transport::{POLL_BATCH, Ticket},
};

#[derive(Clone, Copy, Default)]
struct Account {
    sent: u32,
    received: u32,
    reported: u32,
    /// One report at a time, so that one spare slot in the send queue is enough.
    is_reporting: bool,
    peer_word: u64,
}

pub struct Credits {
    layout: Layout,
    window: u32,
    step: u32,
    accounts: Vec<Account>,
    /// Lanes that may owe a report.
    touched: Vec<usize>,
}

impl Credits {
    /// The longest list that can never be left waiting for a credit that is not yet due.
    pub fn longest_list(window: u32) -> u32 {
        window - window / 3
    }

    pub fn new(layout: Layout, window: u32, peer_words: impl Iterator<Item = u64>) -> Self {
        let accounts = peer_words.map(|peer_word| Account { peer_word, ..Account::default() }).collect();
        Self { layout, window, step: (window / 3).max(1), accounts, touched: Vec::with_capacity(4 * POLL_BATCH) }
    }

    /// perftest starts the count again with each message size.
    pub fn restart(&mut self, memory: &Memory) {
        for (lane, account) in self.accounts.iter_mut().enumerate() {
            (account.sent, account.received, account.reported) = (0, 0, 0);
            memory.word(self.layout.credit_in(lane)).store(0, Ordering::Release);
        }
    }

    #[inline(always)]
    pub fn available(&self, lane: usize, memory: &Memory) -> u32 {
        let credited = memory.word(self.layout.credit_in(lane)).load(Ordering::Acquire);
        self.window.saturating_sub(self.accounts[lane].sent.wrapping_sub(credited))
    }

    #[inline(always)]
    pub fn spend(&mut self, lane: usize, messages: u32) {
        self.accounts[lane].sent = self.accounts[lane].sent.wrapping_add(messages);
    }

    #[inline(always)]
    pub fn arrived(&mut self, lane: usize) {
        self.accounts[lane].received = self.accounts[lane].received.wrapping_add(1);
        self.touched.push(lane);
    }

    pub fn report_completed(&mut self, lane: usize) {
        self.accounts[lane].is_reporting = false;
        self.touched.push(lane);
    }

    pub fn report(&mut self, memory: &Memory, senders: &mut [Sender]) -> io::Result<()> {
        while let Some(lane) = self.touched.pop() {
            let account = &mut self.accounts[lane];
            if !account.is_reporting && account.received.wrapping_sub(account.reported) >= self.step {
                (account.reported, account.is_reporting) = (account.received, true);
                let word = self.layout.credit_out(lane);
                memory.word(word).store(account.received, Ordering::Release);
                let ticket = Ticket { lane: lane as u16, messages: 0, stamp: 0 };
                senders[lane].write_word(memory.address(word), account.peer_word, ticket.into())?;
            }
        }
        Ok(())
    }
}
