//! Refuses what a device says that it cannot do, before anything is made on it.

use super::port::Port;
use crate::{
    engine::{
        ability::Ability,
        placement::{LinkLayer, Placement},
        plan::{Connection, Plan, Verb},
        rules::exclude,
    },
    failure::{Failure, Result},
};

impl Port {
    pub fn check_abilities(&self, plan: &Plan, placement: &Placement) -> Result<()> {
        let place = self.survey.place();
        let direct =
            placement.accelerator.as_ref().filter(|wanted| wanted.data_direct).map(|_| (Ability::Mlx5, "data direct"));
        if let Some((ability, feature)) =
            plan.needs().chain(direct).find(|(ability, _)| !self.survey.abilities().contains(ability))
        {
            let hint = match ability {
                Ability::RawEthernet if self.survey.attributes.link_layer != LinkLayer::Ethernet => {
                    "Choose an Ethernet port."
                }
                Ability::RawEthernet => "`-d packet:IFACE` sends the same frames through the kernel.",
                Ability::Mlx5 | Ability::NullRegion => "Only mlx5 adapters have it, and it takes libmlx5.",
                Ability::Srd => "Only EFA has it, and it takes libefa.",
                _ => "Run the test without it, or choose another device with -d.",
            };
            return Err(Failure::setup(format!("{place} lacks {feature}"), hint));
        }
        let needs_credits = self.survey.device.is_iwarp && plan.has_arrivals() && !plan.test.is_latency();
        let on_iwarp = [(needs_credits, "a test that takes credits on iWARP")];
        exclude((placement.accelerator.is_some(), "device memory"), &on_iwarp, "the CPU must read them")
    }

    pub(super) fn check_limits(&self, plan: &Plan, placement: &Placement) -> Result<()> {
        let place = self.survey.place();
        let (limits, port_largest) = (self.survey.device.limits, self.survey.attributes.largest_message);
        let is_srd_transfer = plan.connection == Connection::Srd && plan.test.verb() != Verb::Send;
        let receive_depth = if plan.has_arrivals() { plan.rx_depth } else { 0 };
        // Credits take a spare slot in the send queue, and up to a list of spare receives.
        let deepest = limits.queue_depth.min(limits.cq_entries);
        let bounds = [
            ("-s", plan.size, limits.largest_srd_transfer.filter(|_| is_srd_transfer).unwrap_or(port_largest)),
            ("-q", plan.qps, limits.qps),
            ("-t", plan.tx_depth, deepest.saturating_sub(1)),
            ("-r", receive_depth, deepest.saturating_sub(plan.recv_post_list - 1)),
            (
                "-o",
                plan.outstanding_reads.filter(|_| !placement.settles_for_less).unwrap_or(0).into(),
                limits.reads.into(),
            ),
            ("-X", placement.completion_vector, limits.completion_vectors.saturating_sub(1)),
        ];
        match bounds.into_iter().find(|(_, value, most)| value > most) {
            Some((option, value, most)) => Err(Failure::setup(
                format!("{option} {value} is more than {place} allows"),
                format!("Give at most {most}."),
            )),
            None => Ok(()),
        }
    }
}
