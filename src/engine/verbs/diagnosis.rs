//! Turns error numbers and completion statuses into a cause and a next step.

use std::io;

use rustix::process::{Resource, getrlimit};

use super::ffi::completion::PollError;
use crate::{
    failure::{Cause, Failure},
    units,
};

/// The status of work that was only swept up after another failure.
pub const FLUSHED: u32 = 5;

#[cold]
pub fn failed_completion(error: PollError, place: &str) -> Failure {
    let PollError::Failed { status, vendor_code } = error else {
        return Failure::new(
            Cause::Traffic,
            format!("cannot poll a completion queue on {place}"),
            "Read the kernel log (dmesg).",
        );
    };
    let (what, hint) = match status {
        1 => ("a message did not fit its receive buffer", "Give both ends the same -s."),
        2 => ("the request does not suit the QP", "Try -I 0 or --use-old-post-send, and read the kernel log."),
        4 | 8 => ("local memory refused the access", "If the buffer is --mmap memory, the device may not reach it."),
        FLUSHED => {
            ("the QP was already in the error state", "The peer or the link failed first: look at the other end.")
        }
        7 => {
            ("the peer's reply made no sense", "Look for a second program on these QP numbers, or update the firmware.")
        }
        9 => ("the peer rejected the request", "Give both ends the same test, -s, -m and -o."),
        10 => (
            "the peer refused access to its memory",
            "Give both ends the same test and -s, and see that the peer still runs.",
        ),
        11 | 16 => ("the operation failed at the peer", "Read the peer's own error."),
        12 => (
            "nothing came back, and the retries ran out",
            "If this was at once: a firewall drops UDP 4791, the GIDs cannot reach each other (-x), or a hop has a \
             smaller MTU (-m 1024). If later: the link dropped or the peer exited.",
        ),
        13 => ("the peer had no receive posted", "Raise -r at the receiver."),
        _ => ("the device reported a fault", "Read the kernel log (dmesg)."),
    };
    let message = format!("a request failed on {place}: {what} (status {status}, vendor code {vendor_code:#x})");
    Failure::new(if status == 12 { Cause::NoResponse } else { Cause::Traffic }, message, hint)
}

#[cold]
pub fn failed_post(error: io::Error, place: &str) -> Failure {
    Failure::new(
        Cause::Traffic,
        format!("cannot post to a QP on {place}: {error}"),
        "Try --use-old-post-send, and read the kernel log.",
    )
}

/// For any object that pins memory: a region, or the rings of a queue.
pub fn failed_to_make(what: &str, error: io::Error, place: &str, hint: &str) -> Failure {
    let message = format!("cannot {what} on {place}: {error}");
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => Failure::setup(
            format!("{message}; the memory lock limit is {}", units::size(limit)),
            "Raise it (`ulimit -l unlimited`, memlock in /etc/security/limits.conf, or LimitMEMLOCK in a unit), or lower -s or -q.",
        ),
        _ => Failure::setup(message, hint),
    }
}
