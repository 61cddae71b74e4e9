//! A replay that is compared with the recording, or with the CPU back end.

use tefra_graph::Op;
use tefra_runtime::{Device, DeviceReport, Result, Value};

use super::mismatch::{Checked, Mismatch, MismatchKind};
use super::op_runner::OpRunner;
use super::player::Player;
use super::tolerance::OpCheck;
use super::{fused, stored};
use crate::Trace;
use crate::host_tensor::HostTensor;
use crate::read::RecordedFlush;

/// The first output whose checksum is not the recording's.
fn compare_checksums(flush: &RecordedFlush<'_>, outputs: &[Value]) -> Result<Option<Mismatch>> {
    for ((&node, value), recorded) in flush.outputs.iter().zip(outputs).zip(flush.digests().unwrap_or_default()) {
        let digest = HostTensor::read(value)?.digest();
        if digest.checksum != recorded.checksum {
            let error = digest.difference(recorded, flush.graph[node].count());
            return Ok(Some(Mismatch { error, ..Mismatch::new(flush, node, MismatchKind::Checksum) }));
        }
    }
    Ok(None)
}

/// Runs a flush on a device one operation at a time, comparing each with the CPU back end, and then fused, which must
/// give the same bits.
fn check_operations(
    flush: &RecordedFlush<'_>,
    device: Device,
    cpu: Device,
    inputs: &[HostTensor],
) -> Result<Option<Mismatch>> {
    let (mut runner, mut reference) = (OpRunner::new(device), OpRunner::new(cpu));
    let values = HostTensor::upload_all(inputs, device, flush.site)?;
    let mut mismatch = None;
    // Each of the device's values is paired with a copy on the CPU.
    let stepped = runner.run_unfused(flush, &values, |id, operands: &[(Value, Value)], value| {
        let (node, copies) = (&flush.graph[id], operands.iter().map(|(_, copy)| copy.clone()).collect::<Vec<_>>());
        if let Op::Input(number) = node.op {
            return inputs[number as usize].upload(cpu, flush.site);
        }
        if node.op.is_view() {
            return reference.run(&flush.graph, id, copies, node.dtype);
        }
        let got = HostTensor::read(value)?;
        // GLSL has no reference on the CPU.
        if mismatch.is_none() && !matches!(node.op, Op::Custom(_)) {
            mismatch = OpCheck { flush, node: id, operands: &copies, reference: &mut reference }.compare(&got)?;
        }
        got.upload(cpu, flush.site)
    });
    // An error after a mismatch may be its consequence.
    if mismatch.is_some() {
        return Ok(mismatch);
    }
    let unfused = stepped?;
    // Which changes of state a fault stops depends on the order of the kernels.
    if runner.has_fault()? {
        return Ok(None);
    }
    let (results, record) = fused::run_whole(flush, device, inputs, &flush.outputs)?;
    for (result, (value, _)) in results.iter().zip(&unfused) {
        if !result.same_bits(&HostTensor::read(value)?) {
            return fused::locate(flush, device, inputs, &results, &record.explanation);
        }
    }
    Ok(None)
}

/// The device under test, and the reference.
struct Devices {
    device: Device,
    cpu: Device,
    /// Of each of the two.
    reports: [DeviceReport; 2],
}

impl Devices {
    /// Whether a flush was recorded on such a device as one of the two, with its driver and by this release, and so must
    /// give the same bits there.
    fn recorded_on(&self, flush: &RecordedFlush<'_>, device: Device) -> bool {
        let report = &self.reports[usize::from(device != self.device)];
        flush.same_release && *flush.device.name == *report.name && *flush.device.driver == *report.driver
    }

    /// The device that carries a flush's state from step to step: the one under test if it must give the recorded bits.
    fn state_device(&self, flush: &RecordedFlush<'_>) -> Device {
        if self.recorded_on(flush, self.device) { self.device } else { self.cpu }
    }
}

impl Trace {
    /// Replays on a device, and stops at the first operation that diverges.
    pub fn check(&self, device: Device) -> Result<Checked> {
        self.require_values("a check")?;
        let cpu = Device::open(Some("cpu"))?;
        let devices = &Devices { device, cpu, reports: [device.report(), cpu.report()] };
        let mut checked = Checked { device: device.to_string(), ..Checked::default() };
        let mut player = Player::new(self)?;
        while let Some(flush) = player.next_flush()? {
            checked.mismatch = self.check_flush(&flush, devices, &mut player, &mut checked)?;
            if checked.mismatch.is_some() {
                return Ok(checked);
            }
            checked.flushes += 1;
            checked.steps += u64::from(flush.ends_step);
        }
        if checked.flushes == 0 {
            return Err(self.error("it holds no flush, so there is nothing to check"));
        }
        if checked.unchecked == checked.flushes {
            let why =
                "it holds no results to hold the CPU back end against; check it on a Vulkan device, or just replay it";
            return Err(self.error(why));
        }
        Ok(Checked { passed: true, ..checked })
    }

    fn check_flush(
        &self,
        flush: &RecordedFlush<'_>,
        devices: &Devices,
        player: &mut Player<'_>,
        checked: &mut Checked,
    ) -> Result<Option<Mismatch>> {
        let (device, cpu, state_device) = (devices.device, devices.cpu, devices.state_device(flush));
        let is_exact = devices.recorded_on(flush, device) && flush.digests().is_some();
        let inputs = player.take_inputs(flush, state_device)?;
        let copies = (!is_exact && device != cpu).then(|| HostTensor::read_all(&inputs)).transpose()?;
        let Some(outputs) = player.launch(flush, state_device, &inputs)? else {
            checked.unchecked += 1;
            return Ok(None);
        };
        drop(inputs);

        let mut is_compared = false;
        match compare_checksums(flush, &outputs)? {
            Some(mismatch) if devices.recorded_on(flush, state_device) => {
                let inputs = self.inputs_of(checked.flushes, devices)?;
                return Ok(Some(check_operations(flush, state_device, cpu, &inputs)?.unwrap_or(mismatch)));
            }
            None if flush.digests().is_some() && state_device == device => {
                checked.identical += 1;
                return Ok(None);
            }
            _ => {}
        }
        if let Some(inputs) = copies {
            if let Some(mismatch) = check_operations(flush, device, cpu, &inputs)? {
                return Ok(Some(mismatch));
            }
            checked.compared_with_cpu += 1;
            is_compared = true;
        }
        // Where the CPU back end has just given the recorded bits, stored values have nothing to add.
        if let Some(stored) = flush.stored().filter(|_| !devices.recorded_on(flush, cpu)) {
            if let Some(mismatch) = stored::compare(flush, device, stored, &mut player.tensors)? {
                return Ok(Some(mismatch));
            }
            checked.compared_with_stored += 1;
            is_compared = true;
        }
        checked.unchecked += u64::from(!is_compared);
        Ok(None)
    }

    /// Replays once more up to a flush, for the inputs that it has overwritten.
    fn inputs_of(&self, earlier_flushes: u64, devices: &Devices) -> Result<Vec<HostTensor>> {
        let mut player = Player::new(self)?;
        for passed in 0.. {
            let Some(flush) = player.next_flush()? else { break };
            let inputs = player.take_inputs(&flush, devices.state_device(&flush))?;
            if passed == earlier_flushes {
                return HostTensor::read_all(&inputs);
            }
            player.launch(&flush, devices.state_device(&flush), &inputs)?;
        }
        Err(self.error("it has changed since it was opened"))
    }
}
