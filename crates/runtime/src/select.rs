//! Finding devices, choosing among them, and opening each once.

use parking_lot::Mutex;
use tefra_decisions::{Decision, Topic};
use tefra_plan::{DeviceReport, DeviceType, Unavailable, settings};

use crate::backends::{all_reports, cpu_report, vulkan_reports, vulkan_unavailable};
use crate::{Device, Error, ErrorKind, Rank, Result};

static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// Whether [`Device::open`] has opened any.
pub fn is_any_device_open() -> bool {
    !OPEN.lock().is_empty()
}

fn unavailable(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

fn describe(report: &DeviceReport) -> String {
    format!("{} ({}, {})", report.selector(), report.name, report.device_type)
}

/// Usable devices, best first: by type, then by their own memory, then by index. A GPU that is slower than the CPU
/// comes just after that.
fn ranked(mut reports: Vec<DeviceReport>) -> Vec<DeviceReport> {
    reports.retain(|report| report.unusable.is_none());
    let kind = |report: &DeviceReport| match report.slower_than_cpu {
        true => (DeviceType::Cpu, true),
        false => (report.device_type, false),
    };
    reports.sort_by_key(|report| (kind(report), std::cmp::Reverse(report.local_memory_bytes())));
    reports
}

/// Why the first of the ranked devices is first.
fn reason(ranked: &[DeviceReport], all: &[DeviceReport], unavailable: Option<Unavailable>) -> String {
    let first = ranked[0].device_type;
    let peers = ranked.iter().filter(|report| report.device_type == first).count();
    let refused = unavailable.or_else(|| all.iter().find_map(|report| report.unusable.clone()));
    match (first, refused) {
        (DeviceType::Cpu, _) if ranked.get(1).is_some_and(|next| next.slower_than_cpu) => {
            format!("{} is too small to be faster than the CPU back end", describe(&ranked[1]))
        }
        (DeviceType::Cpu, Some(why)) => format!("no GPU can be used: {why}"),
        (DeviceType::Cpu, None) => "there is no GPU, and the CPU back end is faster than software Vulkan".into(),
        _ if peers > 1 => format!("no other {first} of the {peers} has more memory"),
        (DeviceType::Discrete, _) => "it is the only usable discrete GPU".into(),
        _ => format!("it is the only usable {first}, and there is no better kind"),
    }
}

/// The device for a process, given the usable ones that would do, best first, and the reason for the first. The ranks of
/// one machine take those of the first's type in turn.
fn round_robin(mut ranked: Vec<DeviceReport>, because: String, local_rank: Option<usize>) -> (DeviceReport, String) {
    let kind = ranked[0].device_type;
    let peers = ranked.iter().take_while(|report| report.device_type == kind).count();
    match local_rank.filter(|_| peers > 1) {
        None => (ranked.swap_remove(0), because),
        Some(local) => {
            let because = format!("this is local rank {local}, and the ranks take the {peers} of its type in turn");
            (ranked.swap_remove(local % peers), because)
        }
    }
}

fn local_rank() -> Option<usize> {
    Rank::current().map(|rank| rank.local_rank)
}

/// The best device and the reason, without opening it.
fn best() -> (DeviceReport, String) {
    let all = all_reports();
    let ranked = ranked(all.clone());
    let because = reason(&ranked, &all, vulkan_unavailable());
    round_robin(ranked, because, local_rank())
}

/// The device that a selector names, with the reason. Without one, `TEFRA_DEVICE` decides, or else the best is taken.
pub fn choose(selector: Option<&str>) -> Result<(DeviceReport, String)> {
    let variable = settings::text("TEFRA_DEVICE");
    let (text, origin) = match (selector, &variable) {
        (Some(text), _) => (text, "was asked for"),
        (None, Some(text)) => (text.as_str(), "is set in TEFRA_DEVICE"),
        (None, None) => return Ok(best()),
    };
    let first = |wanted: &dyn Fn(&DeviceReport) -> bool, missing: String| {
        let usable = ranked(vulkan_reports());
        let names: Vec<_> = usable.iter().map(describe).collect();
        let suitable = Some(usable.into_iter().filter(wanted).collect::<Vec<_>>()).filter(|all| !all.is_empty());
        let chosen = suitable.map(|suitable| round_robin(suitable, format!("`{text}` {origin}"), local_rank()));
        chosen.ok_or_else(|| match vulkan_unavailable() {
            Some(why) => unavailable(format_args!("`{text}` {origin}, but {why}")),
            None => unavailable(format_args!("`{text}` {origin}, but {missing}; usable are cpu, {}", names.join(", "))),
        })
    };
    let of_type = |kind: DeviceType| first(&|report| report.device_type == kind, format!("there is no usable {kind}"));
    Ok(match text.trim().to_lowercase().as_str() {
        "auto" => best(),
        "cpu" => (cpu_report(), format!("`{text}` {origin}")),
        "dry" => (DeviceReport::dry(), format!("`{text}` {origin}")),
        "vulkan" => first(&|_| true, String::new())?,
        "discrete" => of_type(DeviceType::Discrete)?,
        "integrated" => of_type(DeviceType::Integrated)?,
        "virtual" => of_type(DeviceType::Virtual)?,
        "software" => of_type(DeviceType::Software)?,
        other => {
            let expected = "auto, cpu, vulkan, vulkan:N, discrete, integrated, virtual, software or dry";
            let invalid =
                || Error::new(ErrorKind::Invalid, format_args!("the device `{text}` {origin}; expected {expected}"));
            let index: usize =
                other.strip_prefix("vulkan:").and_then(|index| index.parse().ok()).ok_or_else(invalid)?;
            let why = vulkan_reports().into_iter().nth(index).and_then(|report| report.unusable);
            let missing = why.map_or("no Vulkan device has that index".into(), |why| why.to_string());
            first(&|report| report.index == Some(index), missing)?
        }
    })
}

impl Device {
    /// Opens the device that [`choose`] gives, or returns it if it is open.
    pub fn open(selector: Option<&str>) -> Result<Self> {
        Self::open_with(selector, Self::from_report)
    }

    /// As [`Self::open`], with another way to open a device that is not open yet.
    pub fn open_with(selector: Option<&str>, open_new: impl FnOnce(&DeviceReport) -> Result<Self>) -> Result<Self> {
        crate::log::read_variables()?;
        let (report, because) = choose(selector)?;
        let mut open = OPEN.lock();
        let device = match open.iter().find(|device| device.to_string() == report.selector()) {
            Some(&device) => device,
            None => {
                let device = open_new(&report)?;
                open.push(device);
                tracing::info!("opened {}, because {because}", describe(&report));
                device
            }
        };
        // Asking for the CPU by name must not load a Vulkan driver.
        let named_cpu = report.index.is_none() && because.starts_with('`');
        let others = if named_cpu { Vec::new() } else { ranked(all_reports()) };
        let others: Vec<_> = others.iter().filter(|other| other.index != report.index).map(describe).collect();
        let instead_of = if others.is_empty() { "any other device".into() } else { others.join(" or ") };
        device.decisions().publish_choice_of_device(Decision::new(
            Topic::Device,
            describe(&report),
            instead_of,
            because,
        ));
        Ok(device)
    }
}

#[cfg(test)]
mod tests {
    use DeviceType::*;
    use tefra_plan::Heap;

    use super::*;

    fn report(device_type: DeviceType, gib: u64) -> DeviceReport {
        let mut report = DeviceReport::new(format!("{device_type} {gib}"), device_type, String::new());
        report.heaps.push(Heap::new(gib << 30, true));
        report
    }

    #[test]
    fn devices_rank_by_type_and_then_by_memory() {
        let all = vec![
            report(Software, 64),
            report(Cpu, 64),
            report(Integrated, 32),
            report(Discrete, 8),
            report(Discrete, 24),
        ];
        let order = ranked(all.clone());
        let names: Vec<_> = order.iter().map(|report| report.name.as_str()).collect();
        assert_eq!(
            names,
            ["discrete GPU 24", "discrete GPU 8", "integrated GPU 32", "CPU back end 64", "software Vulkan 64"]
        );
        assert_eq!(reason(&order, &all, None), "no other discrete GPU of the 2 has more memory");
    }

    #[test]
    fn a_gpu_that_only_drives_a_display_comes_after_the_cpu() {
        let mut small = report(Integrated, 32);
        small.slower_than_cpu = true;
        let all = vec![report(Software, 64), small, report(Cpu, 16)];
        let order = ranked(all.clone());
        assert_eq!(Vec::from_iter(order.iter().map(|report| report.device_type)), [Cpu, Integrated, Software]);
        assert!(reason(&order, &all, None).contains("integrated GPU) is too small"));
    }

    #[test]
    fn the_ranks_of_a_machine_take_the_gpus_of_the_best_type_in_turn() {
        let order = ranked(vec![report(Cpu, 64), report(Discrete, 8), report(Integrated, 32), report(Discrete, 24)]);
        let name = |local_rank| round_robin(order.clone(), String::new(), local_rank).0.name;
        let [large, small] = ["discrete GPU 24", "discrete GPU 8"];
        assert_eq!([None, Some(0), Some(1), Some(2), Some(3)].map(name), [large, large, small, large, small]);
    }

    #[test]
    fn a_gpu_that_is_passed_over_is_named_in_the_reason() {
        let mut old = report(Discrete, 2);
        old.unusable = Some(Unavailable::MissingFeature { device: "Old".into(), feature: "scalarBlockLayout".into() });
        let all = vec![report(Cpu, 8), old, report(Software, 8)];
        let order = ranked(all.clone());
        assert_eq!(order[0].device_type, Cpu);
        assert!(reason(&order, &all, None).contains("Old lacks the Vulkan feature scalarBlockLayout"));
    }
}
