//! The variables by which a shared server hands out GPUs. Vulkan itself ignores them, so they are read as each vendor's
//! own runtime reads them.

use crate::architecture::{AMD, INTEL, NVIDIA};

/// What the variables can say of a device.
#[derive(Clone, Debug, Default)]
pub struct Address {
    pub vendor: u32,
    /// Its domain, bus, device and function.
    pub pci: Option<[u32; 4]>,
    /// As its vendor's tools print it, after `GPU-`.
    pub uuid: Option<String>,
    pub compute_units: usize,
}

impl Address {
    /// NVIDIA's tools print the UUID that Vulkan gives. AMD's print a serial number that only the kernel knows.
    pub fn new(vendor: u32, pci: Option<[u32; 4]>, uuid: [u8; 16], compute_units: usize) -> Self {
        let uuid = match (vendor, pci) {
            (AMD, Some([domain, bus, device, function])) => {
                let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function}/unique_id");
                std::fs::read_to_string(path).ok().map(|serial| serial.trim().into())
            }
            _ => Some(format!("{:032x}", u128::from_be_bytes(uuid))),
        };
        Self { vendor, pci, uuid, compute_units }
    }

    /// Whether an entry such as `GPU-8932f937` is the start of its UUID.
    fn has_uuid(&self, entry: &str) -> bool {
        let start = entry.strip_prefix("GPU-").or(entry.strip_prefix("MIG-")).filter(|start| !start.is_empty());
        start
            .zip(self.uuid.as_ref())
            .is_some_and(|(start, uuid)| uuid.starts_with(&start.replace('-', "").to_lowercase()))
    }
}

/// For each device, the setting that hides it, as `NAME=value`. `variable` reads the environment.
pub fn hidden_by(devices: &[Address], variable: impl Fn(&str) -> Option<String>) -> Vec<Option<String>> {
    let mut hidden = vec![None; devices.len()];
    // HIP numbers what ROCr leaves, and takes CUDA's variable for want of its own.
    let hip = if variable("HIP_VISIBLE_DEVICES").is_some() { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" };
    let filters =
        [(NVIDIA, "CUDA_VISIBLE_DEVICES"), (AMD, "ROCR_VISIBLE_DEVICES"), (AMD, hip), (INTEL, "ZE_AFFINITY_MASK")];
    for (vendor, name) in filters {
        // Level Zero takes an empty mask for none, where the others hide every device.
        let Some(list) = variable(name).filter(|list| vendor != INTEL || !list.is_empty()) else { continue };
        let is_candidate = |&at: &usize| devices[at].vendor == vendor && hidden[at].is_none();
        let mut candidates = Vec::from_iter((0..devices.len()).filter(is_candidate));
        // CUDA puts the fastest first unless told otherwise. All else is numbered along the bus.
        let is_by_speed = vendor == NVIDIA && variable("CUDA_DEVICE_ORDER").as_deref() != Some("PCI_BUS_ID");
        let speed = |device: &Address| std::cmp::Reverse(if is_by_speed { device.compute_units } else { 0 });
        candidates.sort_by_key(|&at| (speed(&devices[at]), devices[at].pci));
        // Two drivers of one GPU list it twice.
        let gpus =
            Vec::from_iter(candidates.chunk_by(|&a, &b| devices[a].pci.is_some() && devices[a].pci == devices[b].pci));
        // Level Zero's `0.1` is a tile of GPU 0.
        let named = |entry: &str| match entry.split('.').next()?.parse::<usize>() {
            Ok(number) => gpus.get(number),
            Err(_) => gpus.iter().find(|gpu| gpu.iter().any(|&at| devices[at].has_uuid(entry))),
        };
        // An entry that names nothing, such as -1, ends the list.
        let visible = Vec::from_iter(list.split(',').map(str::trim).map_while(named).copied().flatten());
        for &at in candidates.iter().filter(|at| !visible.contains(at)) {
            hidden[at] = Some(format!("{name}={list}"));
        }
    }
    hidden
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(vendor: u32, bus: u32, compute_units: usize) -> Address {
        Address { vendor, pci: Some([0, bus, 0, 0]), uuid: Some(format!("{bus:02x}32f937d72c")), compute_units }
    }

    /// The indices of the devices that these settings leave.
    fn visible(devices: &[Address], settings: &str) -> Vec<usize> {
        let variable = |name: &str| {
            settings.split(' ').find_map(|setting| setting.strip_prefix(&format!("{name}="))).map(Into::into)
        };
        hidden_by(devices, variable).iter().enumerate().filter_map(|(at, why)| why.is_none().then_some(at)).collect()
    }

    #[test]
    fn cuda_numbers_the_fastest_first_then_along_the_bus_and_stops_at_an_entry_that_names_nothing() {
        let devices = [gpu(NVIDIA, 9, 132), gpu(NVIDIA, 1, 46), gpu(NVIDIA, 5, 132), gpu(INTEL, 0, 0)];
        for (settings, wanted) in [
            ("", &[0, 1, 2, 3][..]),
            ("CUDA_VISIBLE_DEVICES=0", &[2, 3]),
            ("CUDA_VISIBLE_DEVICES=2,1", &[0, 1, 3]),
            ("CUDA_VISIBLE_DEVICES=0 CUDA_DEVICE_ORDER=PCI_BUS_ID", &[1, 3]),
            ("CUDA_VISIBLE_DEVICES=1,-1,0", &[0, 3]),
            ("CUDA_VISIBLE_DEVICES=GPU-0532F937-d7", &[2, 3]),
            ("CUDA_VISIBLE_DEVICES=", &[3]),
            ("CUDA_VISIBLE_DEVICES=NoDevFiles", &[3]),
            ("ROCR_VISIBLE_DEVICES= ZE_AFFINITY_MASK=", &[0, 1, 2, 3]),
            ("ZE_AFFINITY_MASK=0.1", &[0, 1, 2, 3]),
            ("ZE_AFFINITY_MASK=1", &[0, 1, 2]),
        ] {
            assert_eq!(visible(&devices, settings), wanted, "{settings}");
        }
    }

    #[test]
    fn hip_numbers_what_rocr_leaves_and_a_gpu_with_two_drivers_counts_once() {
        let devices = [gpu(AMD, 3, 96), gpu(AMD, 7, 96), gpu(AMD, 8, 96), gpu(AMD, 3, 96)];
        for (settings, wanted) in [
            ("ROCR_VISIBLE_DEVICES=0", &[0, 3][..]),
            ("ROCR_VISIBLE_DEVICES=1,2 HIP_VISIBLE_DEVICES=1", &[2]),
            ("CUDA_VISIBLE_DEVICES=1", &[1]),
            ("CUDA_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=2", &[2]),
            ("ROCR_VISIBLE_DEVICES=GPU-0832f937d72c", &[2]),
        ] {
            assert_eq!(visible(&devices, settings), wanted, "{settings}");
        }
    }
}
