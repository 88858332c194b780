//! Samples on threads of their own, since a sysfs read can block on an adapter's firmware.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    cpu::{CpuReader, CpuReading},
    port::{PortReader, PortReading},
    sysfs::PortId,
};

pub const PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observation {
    Port(PortReading),
    Cpu(CpuReading),
}

/// Samples until it is dropped.
pub struct Sampler {
    _stops: Vec<mpsc::Sender<()>>,
}

/// Calls what `start` returns once in each period, until the sender is dropped.
fn repeat<Step: FnMut()>(start: impl FnOnce() -> Step + Send + 'static) -> mpsc::Sender<()> {
    let (stop, stopped) = mpsc::channel();
    // Without the thread there are no readings, which shows as a gap.
    let _ = thread::Builder::new().name("sampler".into()).spawn(move || {
        let mut step = start();
        while stopped.recv_timeout(PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
            step();
        }
    });
    stop
}

impl Sampler {
    pub fn start(sysfs: &Path, ports: Vec<PortId>, observe: impl Fn(Observation) + Send + Sync + 'static) -> Self {
        let observe = Arc::new(observe);
        let watch_port = |id: PortId| {
            let (mut reader, observe) = (PortReader::new(sysfs, id), observe.clone());
            repeat(move || {
                observe(Observation::Port(reader.read(Instant::now())));
                move || observe(Observation::Port(reader.read(Instant::now())))
            })
        };
        let mut stops: Vec<mpsc::Sender<()>> = ports.into_iter().map(watch_port).collect();
        let sysfs = sysfs.to_owned();
        stops.push(repeat(move || {
            let mut reader = CpuReader::new(sysfs);
            move || reader.read().into_iter().for_each(|reading| observe(Observation::Cpu(reading)))
        }));
        Self { _stops: stops }
    }
}
