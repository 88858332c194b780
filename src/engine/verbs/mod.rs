//! The verbs transport: InfiniBand, RoCE and iWARP through libibverbs.

mod alerts;
mod buffers;
mod channel;
mod connect;
mod control;
mod credits;
mod diagnosis;
mod ffi;
mod limits;
mod link;
mod multicast;
mod port;
mod qps;
mod queueing;
mod receives;
mod steering;

pub use self::{
    channel::Channel,
    control::{ControlListener, ControlQp},
    ffi::device::{Gid, PortState, names as device_names},
    link::Link,
    port::{Port, PortSurvey, Wishes, choose_ports, survey},
};
