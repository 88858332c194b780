//! `-W` and `--cpu_util`: what the host counted between two rows.

use std::path::PathBuf;

use crate::{
    app::request::Request,
    counters::{cpu::host_ticks, sysfs::read_counter},
    engine::endpoint::Site,
    failure::{Failure, Result},
    report::classic::Extras,
    text::Text,
    timeline::{event::Event, segment::End},
};

pub struct Gauges {
    sysfs: PathBuf,
    folder: PathBuf,
    /// Each with its value at the previous row.
    counters: Vec<(String, Option<u64>)>,
    ticks: Option<(u64, u64)>,
}

impl Gauges {
    /// A counter that the port lacks is refused before a one-shot server is used up.
    pub fn new(names: Vec<String>, with_cpu: bool, request: &Request) -> Result<Self> {
        let Request { plan, placement, target, .. } = request;
        let counters = names.into_iter().map(|name| (name, None)).collect();
        let mut gauges =
            Self { sysfs: placement.sysfs.clone(), folder: PathBuf::new(), counters, ticks: with_cpu.then(host_ticks) };
        if gauges.counters.is_empty() {
            return Ok(gauges);
        }
        let end = End {
            endpoints: Site::choose(plan.transport, placement, &target.wishes(plan))?.endpoints,
            ..End::default()
        };
        gauges.turn_to(&end);
        match gauges.counters.iter().find(|(_, value)| value.is_none() && !end.ports().is_empty()) {
            Some((name, _)) => Err(Failure::setup(
                format!("Unable to access performance counters: {} has no {name}", gauges.folder.display()),
                "Name files in that folder, such as counters/port_xmit_data,hw_counters/out_of_buffer.",
            )),
            None => Ok(gauges),
        }
    }

    fn turn_to(&mut self, end: &End) {
        self.folder = end.ports().first().map(|port| port.folder(&self.sysfs)).unwrap_or_default();
        self.take();
    }

    pub fn follow(&mut self, event: &Event) {
        match event {
            Event::Met(meeting) => self.turn_to(&meeting.here),
            Event::Began(_) => self.ticks = self.ticks.map(|_| host_ticks()),
            _ => {}
        }
    }

    pub fn take(&mut self) -> Extras {
        let rise = |(name, previous): &mut (String, Option<u64>)| {
            let now = read_counter(&self.folder.join(&*name));
            (
                Text::from(&**name),
                now.zip(std::mem::replace(previous, now)).and_then(|(now, before)| now.checked_sub(before)),
            )
        };
        let counters = self.counters.iter_mut().map(rise).collect();
        let cpu_percent = self.ticks.as_mut().map(|ticks| {
            let before = std::mem::replace(ticks, host_ticks());
            100.0 * ticks.0.saturating_sub(before.0) as f64 / ticks.1.saturating_sub(before.1).max(1) as f64
        });
        Extras { counters, cpu_percent }
    }
}
