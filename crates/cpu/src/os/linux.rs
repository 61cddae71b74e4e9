//! The system calls that bind memory to a NUMA node, and threads to processors.

use std::io::{Error, Result};
use std::os::unix::thread::JoinHandleExt;
use std::ptr::NonNull;
use std::thread::JoinHandle;

/// Zeroed pages that can only come from this node.
pub fn map(bytes: usize, node: u32) -> Result<NonNull<u8>> {
    const MPOL_BIND: libc::c_ulong = 2;
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask: Vec<libc::c_ulong> = vec![0; node as usize / BITS + 2];
    mask[node as usize / BITS] = 1 << (node as usize % BITS);
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping touches no memory that exists.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0) };
    let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED).ok_or_else(Error::last_os_error)?;
    // SAFETY: the range is that mapping, and the mask has as many bits as is said.
    let refused = unsafe {
        libc::syscall(libc::SYS_mbind, start.as_ptr(), bytes, MPOL_BIND, mask.as_ptr(), mask.len() * BITS, 0_usize)
    };
    if refused != 0 {
        let error = Error::last_os_error();
        // SAFETY: nothing else knows of the mapping.
        unsafe { unmap(start, bytes) };
        return Err(error);
    }
    Ok(start)
}

/// # Safety
/// The range must come from [`map`], and be used no more.
pub unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(start.as_ptr().cast(), bytes) };
}

/// The processors on which the calling thread may run.
pub fn affinity() -> Result<Vec<usize>> {
    // SAFETY: all zeros is the empty set, the call is told its size, and each index is below its number of bits.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        match libc::sched_getaffinity(0, size_of_val(&set), &mut set) {
            0 => Ok((0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()),
            _ => Err(Error::last_os_error()),
        }
    }
}

/// Confines a thread, or else the calling one, to processors that [`affinity`] has named.
pub fn confine(thread: Option<&JoinHandle<()>>, processors: &[usize]) -> Result<()> {
    // SAFETY: as in `affinity`; and a thread whose handle is held has not been joined.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        processors.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        let thread = thread.map_or(libc::pthread_self(), |handle| handle.as_pthread_t() as libc::pthread_t);
        match libc::pthread_setaffinity_np(thread, size_of_val(&set), &set) {
            0 => Ok(()),
            code => Err(Error::from_raw_os_error(code)),
        }
    }
}
