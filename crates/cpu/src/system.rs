//! What the machine has, and how much of it to use.

use tefra_plan::{BackendError, DeviceReport, DeviceType, Feature, Heap, Int8Path, settings};

use crate::isa::Isa;
use crate::kernels::int8;

const MAX_THREADS: usize = 1024;

/// What the CPU back end runs on. It starts no thread.
pub fn report() -> DeviceReport {
    describe(Isa::best(), thread_count().ok())
}

pub fn describe(isa: Isa, threads: Option<usize>) -> DeviceReport {
    let name = processor_name().unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH));
    let mut report = DeviceReport::new(name, DeviceType::Cpu, isa.name().into());
    let vectors = Isa::extensions().into_iter().map(|(name, isa)| Feature::new(name, false, isa.is_some()));
    let dots = int8::instruction_sets::<true>().filter(|set| set.path == Int8Path::Dot);
    report.features = vectors.chain(dots.map(|set| Feature::new(set.name, false, set.present))).collect();
    report.compute_units = threads;
    report.heaps = memory_bytes().map(|bytes| Heap::new(bytes, true)).into_iter().collect();
    report.timestamps = true;
    report
}

/// `TEFRA_THREADS`, or else the number of processors that this process may use.
pub fn thread_count() -> Result<usize, BackendError> {
    match settings::text("TEFRA_THREADS") {
        Some(text) => parse_thread_count(&text),
        None => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
    }
}

fn parse_thread_count(text: &str) -> Result<usize, BackendError> {
    text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)).ok_or_else(|| {
        BackendError::Unsupported(format!(
            "TEFRA_THREADS is `{text}`; expected a whole number from 1 to {MAX_THREADS}, or unset it to use every core"
        ))
    })
}

#[cfg(target_arch = "x86_64")]
fn processor_name() -> Option<String> {
    Some(raw_cpuid::CpuId::new().get_processor_brand_string()?.as_str().trim().to_owned())
}

#[cfg(not(target_arch = "x86_64"))]
fn processor_name() -> Option<String> {
    let text = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// The physical memory, or the container's limit if that is less. `None` where the system does not say.
pub fn memory_bytes() -> Option<u64> {
    let limit = |path| std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"].map(limit);
    limits.into_iter().chain([physical_bytes()]).flatten().min()
}

#[cfg(unix)]
fn physical_bytes() -> Option<u64> {
    // SAFETY: `sysconf` only answers a question, and takes any name.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    ask(libc::_SC_PHYS_PAGES)?.checked_mul(ask(libc::_SC_PAGESIZE)?)
}

#[cfg(not(unix))]
fn physical_bytes() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_thread_count_is_an_error_that_quotes_it() {
        assert_eq!(parse_thread_count("3"), Ok(3));
        for bad in ["0", "-1", "two", "1.5", "1025"] {
            assert!(parse_thread_count(bad).unwrap_err().to_string().contains(&format!("TEFRA_THREADS is `{bad}`")));
        }
    }
}
