//! Stands between those who make events and those who show them, and adds the diagnosis.

use std::collections::HashMap;

use crate::{
    diagnosis::Analyst,
    timeline::event::{self, Entries, Entry, Event, Feed},
};

#[derive(Default)]
pub struct Hub {
    /// By client; a run of our own is number zero.
    analysts: HashMap<u64, Analyst>,
}

impl Hub {
    /// The entry, and what follows from it.
    pub fn take(&mut self, entry: Entry) -> Vec<Entry> {
        let mut events = self.analysts.entry(entry.client).or_default().take(&entry);
        // A result or a failure is the last word.
        let is_last = matches!(entry.event, Event::Ended(_) | Event::Failed(_) | Event::Finished);
        events.insert(if is_last { events.len() } else { 0 }, entry.event.clone());
        if let Event::Finished = entry.event {
            self.analysts.remove(&entry.client);
        }
        events.into_iter().map(|event| Entry { event, ..entry }).collect()
    }
}

/// What is sent to the feed comes out of the entries.
pub fn start() -> (Feed, Entries) {
    let (feed, mut raw) = event::feed();
    let (onward, entries) = feed.sibling();
    tokio::spawn(async move {
        let mut hub = Hub::default();
        while let Some(entry) = raw.next().await {
            hub.take(entry).into_iter().for_each(|entry| onward.forward(entry));
        }
    });
    (feed, entries)
}
