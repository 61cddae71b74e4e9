//! Devices that fail, threads that panic, files that are damaged, and runs that go on and on.

mod devices;
mod doctor;
mod endurance;
mod failed_checks;
mod files;
mod panics;
mod sizes;

/// Whether tests run at their full size.
fn is_long() -> bool {
    std::env::var_os("TEFRA_LONG").is_some_and(|long| long == "1")
}

/// Whether the test should be brief, because a software driver takes a hundred times as long over it.
fn must_be_brief() -> bool {
    !is_long() && tefra_tests::device().report().device_type == tefra::device::DeviceType::Software
}

/// A size in bytes from `/proc/self/status`, such as `VmRSS`; `None` on a system without that file.
fn host_bytes(field: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap())
}
