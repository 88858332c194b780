//! Keeps the receive queues stocked.

use std::io;

use super::ffi::{
    completion::Completion,
    domain::Region,
    qp::Qp,
    receiver::{Buffer, List, Queue, SharedQueue},
};
use crate::engine::{
    layout::Layout,
    memory::Memory,
    plan::{Plan, Verb},
    transport::{Arrival, POLL_BATCH},
};

/// What a UD receive holds before the payload.
const ROUTING_HEADER: usize = 40;

pub struct Receives {
    /// Each queue, with the numbers of its buffers that are not posted.
    queues: Vec<(Queue, Vec<u32>)>,
    buffers: Vec<Buffer>,
    /// For each buffer, its queue and where its payload lands.
    places: Vec<(u32, usize)>,
    /// With a shared queue, only the QP number tells the lane. Sorted.
    lanes: Vec<(u32, usize)>,
    /// The queues with a whole list to post.
    due: Vec<u32>,
    list: List,
    list_len: usize,
    header: u32,
}

impl Receives {
    /// `depth` buffers for each QP, or for the shared queue, all posted.
    pub fn new(
        plan: &Plan,
        layout: &Layout,
        memory: &Memory,
        qps: &[(Qp, Region)],
        shared: Option<SharedQueue>,
        depth: u32,
    ) -> io::Result<Self> {
        let header = layout.headroom.min(ROUTING_HEADER);
        // perftest's UD client introduces itself with four bytes, whatever the size.
        let payload = if header > 0 { plan.size.max(4) } else { plan.size };
        let length = if plan.test.verb() == Verb::Send { payload } else { 0 } + header as u32;
        let (walk, list_len) = (layout.walk(plan.size), plan.recv_post_list.min(depth) as usize);
        let mut lanes: Vec<(u32, usize)> = qps.iter().enumerate().map(|(lane, (qp, _))| (qp.number, lane)).collect();
        lanes.retain(|_| shared.is_some());
        lanes.sort_unstable();
        let queues: Vec<Queue> = match shared {
            Some(shared) => vec![Queue::Shared(shared)],
            None => qps.iter().map(|(qp, _)| Queue::Own(qp.clone())).collect(),
        };
        let mut this = Self {
            queues: Vec::new(),
            buffers: Vec::new(),
            places: Vec::new(),
            lanes,
            due: Vec::with_capacity(POLL_BATCH.max(queues.len())),
            list: List::new(list_len),
            list_len,
            header: header as u32,
        };
        for (index, queue) in queues.into_iter().enumerate() {
            let first = this.buffers.len() as u32;
            for slot in 0..depth as usize {
                let lane = if this.lanes.is_empty() { index } else { slot % qps.len() };
                let payload = layout.target(lane).start + walk.offset_of(slot) + layout.headroom;
                this.buffers.push(Buffer::new(&qps[lane].1, memory.address(payload - header), length));
                this.places.push((index as u32, payload));
            }
            let numbers: Vec<u32> = (first..first + depth).collect();
            for list in numbers.chunks(list_len) {
                this.list.post(&queue, &mut this.buffers, list)?;
            }
            this.queues.push((queue, Vec::with_capacity(depth as usize)));
        }
        Ok(this)
    }

    /// Marks the buffer for posting again. A message with no payload is no part of the test, and gives nothing.
    #[inline(always)]
    pub fn take(&mut self, completion: Completion) -> Option<Arrival> {
        let (queue, offset) = self.places[completion.id as usize];
        let spare = &mut self.queues[queue as usize].1;
        spare.push(completion.id as u32);
        if spare.len() == self.list_len {
            self.due.push(queue);
        }
        let lane = match self.lanes.binary_search_by_key(&completion.qpn, |(qpn, _)| *qpn) {
            Ok(found) => self.lanes[found].1,
            Err(_) => queue as usize,
        };
        (completion.len > self.header).then_some(Arrival { lane, offset })
    }

    #[inline(always)]
    pub fn replenish(&mut self) -> io::Result<()> {
        while let Some(index) = self.due.pop() {
            let (queue, spare) = &mut self.queues[index as usize];
            while let Some(rest) = spare.len().checked_sub(self.list_len) {
                self.list.post(queue, &mut self.buffers, &spare[rest..])?;
                spare.truncate(rest);
            }
        }
        Ok(())
    }
}
