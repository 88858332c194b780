//! NVIDIA's memory, through the driver API.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    io,
    os::fd::{FromRawFd, OwnedFd},
    ptr,
};

use super::{Accelerator, Allocation, Choice, CudaMemory, no_such_device, succeeded, text_in};
use crate::engine::{
    foreign::{c_declarations, c_functions},
    memory::{Backing, Memory},
};

c_declarations! {
    const CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: i32 = 88;
    const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: i32 = 116;
    const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: i32 = 124;
    const CU_MEM_ATTACH_GLOBAL: u32 = 1;
    const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: u32 = 1;
    const CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE: u64 = 1;
}

c_functions! {
    fn cuInit(flags: u32) -> i32;
    fn cuGetErrorName(error: i32, name: *mut *const c_char) -> i32;
    fn cuDeviceGetCount(count: *mut i32) -> i32;
    fn cuDeviceGet(device: *mut i32, index: i32) -> i32;
    fn cuDeviceGetByPCIBusId(device: *mut i32, address: *const c_char) -> i32;
    fn cuDeviceGetName(name: *mut u8, len: i32, device: i32) -> i32;
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) -> i32;
    fn cuDevicePrimaryCtxRetain(context: *mut *mut c_void, device: i32) -> i32;
    fn cuCtxSetCurrent(context: *mut c_void) -> i32;
    fn cuCtxSynchronize() -> i32;
    fn cuMemAlloc_v2(address: *mut u64, len: usize) -> i32;
    fn cuMemAllocManaged(address: *mut u64, len: usize, flags: u32) -> i32;
    fn cuMemFree_v2(address: u64) -> i32;
    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> i32;
    fn cuMemGetHandleForAddressRange(handle: *mut i32, address: u64, len: usize, kind: u32, flags: u64) -> i32;
}

struct Buffer {
    device: i32,
    /// The device's primary context. It is kept for the life of the process, since making it takes long.
    context: usize,
    address: u64,
    heap: Option<Memory>,
    pcie_mapping: bool,
}

fn check(call: &str, status: io::Result<i32>) -> io::Result<()> {
    succeeded(call, status, |code| {
        let mut name = ptr::null();
        // SAFETY: the driver gives a static string, or leaves the pointer null.
        unsafe {
            cuGetErrorName(code, &mut name).ok().filter(|_| !name.is_null())?;
            Some(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    })
}

fn find(wanted: &Accelerator) -> io::Result<i32> {
    let (mut device, mut count) = (0, 0);
    // SAFETY: each pointer leads to a number or a C string that outlives the call.
    unsafe {
        check("cuInit", cuInit(0))?;
        check("cuDeviceGetCount", cuDeviceGetCount(&mut count))?;
        match &wanted.choice {
            Choice::BusId(address) => {
                check("cuDeviceGetByPCIBusId", cuDeviceGetByPCIBusId(&mut device, CString::new(&**address)?.as_ptr()))?
            }
            Choice::Index(_) if wanted.index() >= count => return Err(no_such_device(count)),
            Choice::Index(_) => check("cuDeviceGet", cuDeviceGet(&mut device, wanted.index()))?,
        }
    }
    Ok(device)
}

fn check_path(wanted: &Accelerator, device: i32) -> io::Result<()> {
    let (attribute, lack) = match wanted.memory {
        CudaMemory::Managed => return Ok(()),
        CudaMemory::Heap => (CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, "it cannot use the process's heap"),
        CudaMemory::Device if wanted.dmabuf => {
            (CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, "it or its driver has no dma-buf")
        }
        CudaMemory::Device => (CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, "it has no GPUDirect RDMA"),
    };
    let mut value = 0;
    // SAFETY: the pointer leads to a number.
    let status = unsafe { cuDeviceGetAttribute(&mut value, attribute, device) }?;
    // A driver too old to know the attribute shows what it lacks at the next step.
    if status == 0 && value == 0 { Err(io::Error::other(lack)) } else { Ok(()) }
}

pub fn allocate(wanted: &Accelerator, len: usize) -> io::Result<Box<dyn Allocation>> {
    let (device, mut context, mut address, mut heap) = (find(wanted)?, ptr::null_mut(), 0, None);
    check_path(wanted, device)?;
    // SAFETY: each pointer leads to a number, and the context is current before memory is asked for.
    unsafe {
        check("cuDevicePrimaryCtxRetain", cuDevicePrimaryCtxRetain(&mut context, device))?;
        check("cuCtxSetCurrent", cuCtxSetCurrent(context))?;
        match wanted.memory {
            CudaMemory::Device => check("cuMemAlloc", cuMemAlloc_v2(&mut address, len))?,
            CudaMemory::Managed => {
                check("cuMemAllocManaged", cuMemAllocManaged(&mut address, len, CU_MEM_ATTACH_GLOBAL))?
            }
            CudaMemory::Heap => {
                let memory = Memory::new(len, &Backing::Ordinary, None).map_err(|_| io::ErrorKind::OutOfMemory)?;
                address = heap.insert(memory).address(0);
            }
        }
    }
    Ok(Box::new(Buffer { device, context: context as usize, address, heap, pcie_mapping: wanted.pcie_mapping }))
}

impl Buffer {
    fn enter(&self) -> io::Result<()> {
        // SAFETY: the context is never released.
        check("cuCtxSetCurrent", unsafe { cuCtxSetCurrent(self.context as *mut c_void) })
    }
}

impl Allocation for Buffer {
    fn address(&self) -> u64 {
        self.address
    }

    fn model(&self) -> Option<String> {
        let mut name = [0; 128];
        // SAFETY: the driver writes no more than the length that it is given.
        check("cuDeviceGetName", unsafe { cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, self.device) }).ok()?;
        text_in(&name)
    }

    fn export(&self, len: usize) -> io::Result<(OwnedFd, u64)> {
        let (mut descriptor, flags) =
            (-1, if self.pcie_mapping { CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE } else { 0 });
        self.enter()?;
        // SAFETY: the range is this allocation, and the descriptor that comes back is ours to close.
        unsafe {
            let status = cuMemGetHandleForAddressRange(
                &mut descriptor,
                self.address,
                len,
                CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                flags,
            );
            check("cuMemGetHandleForAddressRange", status).map(|()| (OwnedFd::from_raw_fd(descriptor), 0))
        }
    }

    unsafe fn upload(&self, bytes: *const u8, len: usize) -> io::Result<()> {
        self.enter()?;
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            if let Some(heap) = &self.heap {
                heap.pointer(0..len).copy_from_nonoverlapping(bytes, len);
                return Ok(());
            }
            check("cuMemcpyHtoD", cuMemcpyHtoD_v2(self.address, bytes, len))?;
            // The copy may return before its last bytes have landed.
            check("cuCtxSynchronize", cuCtxSynchronize())
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.heap.is_none() && self.enter().is_ok() {
            // SAFETY: this is the only owner, and the regions on it are gone.
            let _ = unsafe { cuMemFree_v2(self.address) };
        }
    }
}
