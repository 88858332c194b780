//! The ports and devices that an end's sampler looks at. It may outlive a connection, and then holds no device open.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::session::Session;
use crate::{
    counters::{sampler::Survey, sysfs::PortId},
    engine::endpoint::Site,
    timeline::segment::End,
};

#[derive(Clone, Default)]
pub struct Scope(Arc<Mutex<(Vec<PortId>, Site)>>);

impl Scope {
    pub(super) fn of(end: &End, site: &Site) -> Self {
        Self(Arc::new(Mutex::new((end.ports(), site.clone()))))
    }

    fn lock(&self) -> MutexGuard<'_, (Vec<PortId>, Site)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn turn_to(&self, session: &Session) {
        *self.lock() = (session.here.ports(), session.site.clone());
    }

    /// A driver cannot remove a device that is open.
    pub fn let_go(&self) {
        self.lock().1 = Site::default();
    }

    pub fn survey(&self, sysfs: &Path) -> Survey {
        let (for_ports, for_alerts) = (self.clone(), self.clone());
        Survey {
            alerts: Box::new(move || for_alerts.lock().1.alerts()),
            ..Survey::of(sysfs, move || for_ports.lock().0.clone())
        }
    }
}
