//! What only some adapters can do, and which of it a plan needs.

use serde::Serialize;

use super::{
    offloads::Limiter,
    plan::{Connection, Plan, Verb},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ability {
    Atomics,
    Xrc,
    Srd,
    SrdRead,
    SrdWrite,
    RawEthernet,
    OnDemandPaging,
    NullRegion,
    PacketPacing,
    /// libmlx5 drives it. Whether this model has a feature of that library shows only when it is tried.
    Mlx5,
}

/// An ability, and the feature that rests on it.
pub type Need = (Ability, &'static str);

impl Plan {
    pub fn needs(&self) -> impl Iterator<Item = Need> {
        let (verb, offloads, is_srd) = (self.test.verb(), self.offloads, self.connection == Connection::Srd);
        let all = [
            (self.connection == Connection::Xrc, Ability::Xrc, "XRC"),
            (self.connection == Connection::Dc, Ability::Mlx5, "DC"),
            (is_srd, Ability::Srd, "SRD"),
            (is_srd && verb == Verb::Read, Ability::SrdRead, "reads on SRD"),
            (is_srd && verb == Verb::Write, Ability::SrdWrite, "writes on SRD"),
            (self.test.is_raw(), Ability::RawEthernet, "raw packet QPs"),
            (verb == Verb::Atomic, Ability::Atomics, "atomic operations"),
            (offloads.on_demand, Ability::OnDemandPaging, "on-demand paging (--odp)"),
            (offloads.null_region, Ability::NullRegion, "null regions (--use-null-mr)"),
            (offloads.out_of_order, Ability::Mlx5, "out-of-order placement (--use-ooo)"),
            (offloads.cipher.is_some(), Ability::Mlx5, "AES-XTS"),
            (offloads.limiter == Limiter::PacketPacing, Ability::PacketPacing, "packet pacing"),
        ];
        all.into_iter().filter_map(|(is_needed, ability, feature)| is_needed.then_some((ability, feature)))
    }
}
