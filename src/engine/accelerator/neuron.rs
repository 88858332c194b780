//! The memory of AWS Trainium and Inferentia, as a tensor of the Neuron runtime.

use std::{
    ffi::c_char,
    io,
    os::fd::{FromRawFd, OwnedFd},
    sync::OnceLock,
};

use super::{Allocation, succeeded};
use crate::engine::foreign::{c_declarations, c_functions};

c_declarations! {
    const NRT_FRAMEWORK_TYPE_NO_FW: i32 = 1;
    const NRT_TENSOR_PLACEMENT_DEVICE: i32 = 0;
}

c_functions! {
    fn nrt_init(framework: i32, framework_version: *const c_char, layer_version: *const c_char) -> i32;
    fn nrt_tensor_allocate(placement: i32, core: i32, len: usize, name: *const c_char, tensor: *mut usize) -> i32;
    fn nrt_tensor_get_va(tensor: usize) -> usize;
    fn nrt_tensor_write(tensor: usize, from: *const u8, offset: usize, len: usize) -> i32;
    fn nrt_tensor_free(tensor: *mut usize) -> ();
    fn nrt_get_dmabuf_fd(address: u64, len: u64, descriptor: *mut i32) -> i32;
}

struct Buffer {
    tensor: usize,
    address: u64,
}

fn check(call: &str, status: io::Result<i32>) -> io::Result<()> {
    succeeded(call, status, |_| None)
}

pub fn allocate(core: i32, len: usize) -> io::Result<Box<dyn Allocation>> {
    /// The runtime can be started once in a process.
    static STARTED: OnceLock<Result<(), String>> = OnceLock::new();
    // SAFETY: both strings are static.
    let start = || check("nrt_init", unsafe { nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, c"".as_ptr(), c"".as_ptr()) });
    STARTED.get_or_init(|| start().map_err(|error| error.to_string())).clone().map_err(io::Error::other)?;
    let mut tensor = 0;
    // SAFETY: the name is static, and the tensor is asked for its address only once it exists.
    unsafe {
        check(
            "nrt_tensor_allocate",
            nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, core, len, c"rdmascope".as_ptr(), &mut tensor),
        )?;
        let mut buffer = Buffer { tensor, address: 0 };
        buffer.address = nrt_tensor_get_va(tensor)? as u64;
        if buffer.address == 0 {
            Err(io::Error::other("nrt_tensor_get_va gave no address"))
        } else {
            Ok(Box::new(buffer))
        }
    }
}

impl Allocation for Buffer {
    fn address(&self) -> u64 {
        self.address
    }

    fn export(&self, len: usize) -> io::Result<(OwnedFd, u64)> {
        let mut descriptor = -1;
        // SAFETY: the range is this allocation, and the descriptor that comes back is ours to close.
        unsafe {
            check("nrt_get_dmabuf_fd", nrt_get_dmabuf_fd(self.address, len as u64, &mut descriptor))?;
            Ok((OwnedFd::from_raw_fd(descriptor), 0))
        }
    }

    unsafe fn upload(&self, bytes: *const u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller vouches for both ranges.
        check("nrt_tensor_write", unsafe { nrt_tensor_write(self.tensor, bytes, 0, len) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the regions on it are gone.
        let _ = unsafe { nrt_tensor_free(&mut self.tensor) };
    }
}
