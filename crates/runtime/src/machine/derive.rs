//! Machines that are derived from a device's report. They have capacities and routes, but no rates.

use tefra_machine::{Bytes, Cost, Machine, MachineBuilder, Scope};
use tefra_plan::{DeviceReport, DeviceType};

use crate::backends;

const HOST: &str = Machine::HOST_MEMORY;

/// A driver may report an unknown figure as zero.
fn known(figure: Option<u64>) -> Option<u64> {
    figure.filter(|&figure| figure > 0)
}

fn host(report: &DeviceReport, name: &str) -> Machine {
    let mut machine = MachineBuilder::default();
    machine.space(HOST).capacity = known(report.local_memory_bytes()).map(Bytes);
    for (node, bytes) in backends::numa_nodes() {
        let name = format!("NODE{node}");
        let space = machine.space(&name);
        (space.capacity, space.node) = (known(bytes).map(Bytes), Some(node));
        machine.link(HOST, &name, Cost::Containment);
        machine.link(&name, HOST, Cost::Shared);
    }
    machine.build(name, Some("Host")).expect("the nodes have distinct numbers")
}

fn gpu(report: &DeviceReport, name: &str) -> Machine {
    let mut machine = MachineBuilder::default();
    // A driver may spill beyond its heap into the host's memory, so only the driver can refuse an allocation.
    let vram = machine.space("VRAM");
    (vram.capacity, vram.overcommit) = (known(report.local_memory_bytes()).map(Bytes), true);
    let shared = machine.space("SMEM");
    (shared.within, shared.scope) = (Some("VRAM".into()), Scope::Sm);
    shared.capacity = known(report.max_shared_bytes.map(|bytes| bytes as u64)).map(Bytes);
    shared.replicas = known(report.compute_units.map(|count| count as u64));
    machine.link(HOST, "VRAM", Cost::Containment);
    machine.link("VRAM", HOST, Cost::Containment);
    machine.build(name, Some("Device")).expect("a device has more memory than a workgroup")
}

pub fn from_report(report: &DeviceReport) -> Machine {
    let name = format!("the report of {}", report.selector());
    match report.device_type {
        DeviceType::Dry => {
            let mut machine = MachineBuilder::default();
            machine.space(HOST);
            machine.build(&name, None).expect("one space with no limit is valid")
        }
        DeviceType::Cpu => host(report, &name),
        _ => gpu(report, &name),
    }
}

/// This computer as a host: `CPU_DRAM`, and `NODE0`, `NODE1` and so on for its NUMA nodes.
pub fn this_host() -> Machine {
    host(&backends::cpu_report(), "this computer")
}
