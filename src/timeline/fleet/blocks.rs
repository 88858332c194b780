//! A rail's pairs in square blocks, for a map with fewer places than hosts. A block is as bad as its worst pair, so that
//! one bad path stays visible.

use std::ops::Range;

use super::{Board, Cell, Host, Pair};

#[derive(Clone, Copy)]
pub struct Worst {
    pub pair: Pair,
    pub cell: Cell,
    pub standing: f32,
}

impl Board {
    pub fn worst_of(&self, rail: usize, senders: Range<usize>, receivers: Range<usize>) -> Option<Worst> {
        let (verdict, rail) = (self.verdict(rail)?, &self.rails[rail]);
        let mut worst: Option<Worst> = None;
        for from in senders.start..senders.end.min(self.hosts()) {
            for (to, cell) in receivers.clone().zip(rail.row(from as Host).skip(receivers.start)) {
                if let Some(standing) =
                    verdict.standing(cell).filter(|standing| worst.is_none_or(|worst| *standing < worst.standing))
                {
                    worst = Some(Worst { pair: Pair { from: from as Host, to: to as Host }, cell, standing });
                }
            }
        }
        worst
    }
}
