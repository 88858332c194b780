//! Keeps the receive queues stocked.

use std::io;

use super::ffi::{
    completion::Completion,
    domain::Area,
    qp::Qp,
    receiver::{Buffer, List, Queue},
};
use crate::engine::{
    frames,
    plan::Verb,
    transport::{Arrival, POLL_BATCH},
    worker::Assignment,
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
    /// `depth` buffers for each queue, all posted. `areas` and `qps` go by lane.
    pub fn new(job: &Assignment, areas: &[[Area; 2]], queues: Vec<Queue>, qps: &[&Qp], depth: u32) -> io::Result<Self> {
        let (plan, layout) = (&job.plan, &job.layout);
        let header = layout.headroom.min(ROUTING_HEADER);
        // perftest's UD client introduces itself with four bytes, whatever the size.
        let payload = if header > 0 { plan.size.max(4) } else { plan.size };
        let length = match plan.test.verb() {
            // A frame that does not fit would break the QP, and anyone may send one.
            _ if plan.test.is_raw() => frames::LARGEST,
            Verb::Send => payload + header as u32,
            _ => 0,
        };
        let (walk, list_len) = (layout.walk(plan.size), plan.recv_post_list.min(depth) as usize);
        let mut lanes: Vec<(u32, usize)> = qps.iter().map(|qp| qp.number()).zip(0..).collect();
        lanes.retain(|_| plan.shares_receives());
        lanes.sort_unstable();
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
                let payload = walk.offset_of(slot) + layout.headroom;
                this.buffers.push(Buffer::new(&areas[lane][1], payload - header, length));
                this.places.push((index as u32, layout.target(lane).start + payload));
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
        (completion.len > self.header).then_some(Arrival { lane, offset, len: completion.len })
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
