//! AMD's memory, through HIP. The export as a dma-buf is HSA's, which HIP loads.

use std::{
    ffi::{CStr, c_char},
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use super::{Allocation, no_such_device, succeeded, text_in};
use crate::engine::foreign::c_functions;

c_functions! {
    fn hipGetErrorName(error: i32) -> *const c_char;
    fn hipGetDeviceCount(count: *mut i32) -> i32;
    fn hipSetDevice(index: i32) -> i32;
    fn hipDeviceGetName(name: *mut u8, len: i32, device: i32) -> i32;
    fn hipDeviceSynchronize() -> i32;
    fn hipMalloc(address: *mut usize, len: usize) -> i32;
    fn hipFree(address: usize) -> i32;
    fn hipMemcpyHtoD(to: usize, from: *const u8, len: usize) -> i32;
    fn hsa_amd_portable_export_dmabuf(address: usize, len: usize, descriptor: *mut i32, offset: *mut u64) -> i32;
}

struct Buffer {
    device: i32,
    address: usize,
}

fn check(call: &str, status: io::Result<i32>) -> io::Result<()> {
    // SAFETY: HIP gives a static string for any number.
    succeeded(call, status, |code| unsafe {
        Some(CStr::from_ptr(hipGetErrorName(code).ok()?).to_string_lossy().into_owned())
    })
}

pub fn allocate(device: i32, len: usize) -> io::Result<Box<dyn Allocation>> {
    let (mut count, mut address) = (0, 0);
    // SAFETY: each pointer leads to a number.
    unsafe {
        check("hipGetDeviceCount", hipGetDeviceCount(&mut count))?;
        if device >= count {
            return Err(no_such_device(count));
        }
        check("hipSetDevice", hipSetDevice(device))?;
        check("hipMalloc", hipMalloc(&mut address, len))?;
    }
    Ok(Box::new(Buffer { device, address }))
}

impl Allocation for Buffer {
    fn address(&self) -> u64 {
        self.address as u64
    }

    fn model(&self) -> Option<String> {
        let mut name = [0; 128];
        // SAFETY: HIP writes no more than the length that it is given.
        check("hipDeviceGetName", unsafe { hipDeviceGetName(name.as_mut_ptr(), name.len() as i32, self.device) })
            .ok()?;
        text_in(&name)
    }

    fn export(&self, len: usize) -> io::Result<(OwnedFd, u64)> {
        let (mut descriptor, mut offset) = (-1, 0);
        // SAFETY: the range is this allocation, and the descriptor that comes back is ours to close.
        unsafe {
            let status = hsa_amd_portable_export_dmabuf(self.address, len, &mut descriptor, &mut offset);
            succeeded("hsa_amd_portable_export_dmabuf", status, |_| None)
                .map(|()| (OwnedFd::from_raw_fd(descriptor), offset))
        }
    }

    unsafe fn upload(&self, bytes: *const u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            check("hipSetDevice", hipSetDevice(self.device))?;
            check("hipMemcpyHtoD", hipMemcpyHtoD(self.address, bytes, len))?;
            check("hipDeviceSynchronize", hipDeviceSynchronize())
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the regions on it are gone.
        let _ = unsafe { hipFree(self.address) };
    }
}
