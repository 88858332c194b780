//! One request to InfiniBand's subnet administrator, through libibumad.

use std::{
    ffi::{CString, c_char, c_int, c_long, c_void},
    io, ptr,
};

use super::status;

pub const MAD_BYTES: usize = 256;
pub const SUBNET_ADMINISTRATION: (u8, u8) = (3, 2);
const WELL_KNOWN_QKEY: c_int = 0x8001_0000_u32 as c_int;
const TIMEOUT_MILLIS: c_int = 500;
const RETRIES: c_int = 3;

#[link(name = "ibumad")]
unsafe extern "C" {
    fn umad_open_port(device: *const c_char, port: c_int) -> c_int;
    fn umad_close_port(port: c_int) -> c_int;
    fn umad_register(port: c_int, class: c_int, version: c_int, rmpp: u8, methods: *mut c_long) -> c_int;
    fn umad_size() -> usize;
    fn umad_get_mad(umad: *mut c_void) -> *mut c_void;
    fn umad_set_addr(umad: *mut c_void, lid: c_int, qp: c_int, sl: c_int, qkey: c_int) -> c_int;
    fn umad_send(port: c_int, agent: c_int, umad: *mut c_void, len: c_int, timeout: c_int, retries: c_int) -> c_int;
    fn umad_recv(port: c_int, umad: *mut c_void, len: *mut c_int, timeout: c_int) -> c_int;
    fn umad_status(umad: *mut c_void) -> c_int;
}

/// libibumad returns a handle, or a negated error number.
fn handle(code: c_int) -> io::Result<c_int> {
    if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(code) }
}

pub fn ask(device: &str, port: u8, manager_lid: u16, request: &[u8; MAD_BYTES]) -> io::Result<[u8; MAD_BYTES]> {
    let device = CString::new(device)?;
    // SAFETY: the buffer is aligned and holds the library's header and one datagram; the port is closed after use.
    unsafe {
        let port = handle(umad_open_port(device.as_ptr(), port.into()))?;
        let mut buffer = vec![0u64; (umad_size() + MAD_BYTES).div_ceil(8)];
        let umad: *mut c_void = buffer.as_mut_ptr().cast();
        let exchange = || {
            let (class, version) = SUBNET_ADMINISTRATION;
            let agent = handle(umad_register(port, class.into(), version.into(), 0, ptr::null_mut()))?;
            let (mad, mut len) = (umad_get_mad(umad).cast::<[u8; MAD_BYTES]>(), MAD_BYTES as c_int);
            mad.write(*request);
            umad_set_addr(umad, manager_lid.into(), 1, 0, WELL_KNOWN_QKEY);
            handle(umad_send(port, agent, umad, len, TIMEOUT_MILLIS, RETRIES))?;
            handle(umad_recv(port, umad, &mut len, TIMEOUT_MILLIS * (RETRIES + 2)))?;
            status(umad_status(umad))?;
            Ok(mad.read())
        };
        let answer = exchange();
        umad_close_port(port);
        answer
    }
}
