//! rdma-sys asks for bindgen 0.59, which fails with libclang 16 and later. This crate takes its place.

pub use current::*;
