//! The makers of accelerators: the engine uses their memory, and the counters find their devices.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Rocm,
    Neuron,
    Habana,
}

impl Vendor {
    pub const ALL: [Self; 4] = [Self::Cuda, Self::Rocm, Self::Neuron, Self::Habana];
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["CUDA", "ROCm", "Neuron", "Habana"][*self as usize])
    }
}
