//! Initializing CUDA beside Vulkan, and not after it.
//!
//! The driver calls `cuInit` as it opens a device with `VK_NVX_binary_import`, which takes twice as long as creating the
//! instance. Only the instance can say whether a device will need it, so the cache remembers whether one last did.

use std::ffi::{c_int, c_uint};

use libloading::Library;
use tefra_plan::Native;

use crate::disk::Disk;
use crate::exit;
use crate::options::Options;

fn key() -> u128 {
    Disk::key("a device was opened for PTX")
}

fn was_needed(disk: &Disk) -> bool {
    disk.load(key()).is_some_and(|flag| flag == [1])
}

/// Notes what a device was opened with.
pub fn remember(disk: &Disk, native: Native) {
    let is_needed = native == Native::Hopper;
    if native != Native::TurnedOff && was_needed(disk) != is_needed {
        disk.store(key(), &[is_needed.into()]);
    }
}

/// Calls `cuInit` on another thread, if it is likely to be needed. Its failure is for the driver's own call to report.
pub fn begin(options: &Options) {
    if options.no_native || options.no_tensor_cores || !was_needed(&Disk::new(options.cache.clone())) {
        return;
    }
    exit::go_first_on_leaving();
    std::thread::spawn(|| {
        let _running = exit::hold();
        // SAFETY: the driver loads this library and makes this call itself, and the library is never unloaded.
        unsafe {
            let cuda = Box::leak(Box::new(Library::new("libcuda.so.1").ok()?));
            Some(cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").ok()?(0))
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_device_to_be_opened_counts_unless_ptx_was_turned_off() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(Some(folder.path().into()));
        let after = [Native::TurnedOff, Native::Hopper, Native::TurnedOff, Native::OtherGpu].map(|native| {
            remember(&disk, native);
            was_needed(&disk)
        });
        assert_eq!(after, [false, true, true, false]);
    }
}
