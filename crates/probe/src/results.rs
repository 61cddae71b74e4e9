//! Collecting measurements into a machine.

use tefra_machine::{Bandwidth, Bytes, Compute, MachineBuilder, Picoseconds, Quantity};

const COMPUTE_BLOCK: &str = "Cores";

/// To three digits, which is more than a measurement repeats to. The result is at least 1.
fn rounded(figure: f64) -> u64 {
    let step = 10_u64.pow((figure.max(1.0).log10() as u32).saturating_sub(2).min(16));
    ((figure / step as f64).round() as u64).max(1).saturating_mul(step)
}

/// The machine so far. Each figure is recorded with the method that measured it.
#[derive(Default)]
pub struct Results {
    pub machine: MachineBuilder,
}

impl Results {
    fn compute(&mut self, field: &str, value: Quantity, method: &str) -> &mut Compute {
        self.machine.measured(&format!("{COMPUTE_BLOCK}.{field}"), value, method);
        self.machine.compute.get_or_insert_with(|| Compute::named(COMPUTE_BLOCK))
    }

    /// Records the evidence for a bandwidth, and returns the bytes per second to declare.
    pub fn bandwidth(&mut self, figure: &str, per_second: f64, method: &str) -> Bytes {
        let rate = Bytes(rounded(per_second));
        self.machine.measured(figure, Quantity::Bandwidth(Bandwidth::PerSecond(rate)), method);
        rate
    }

    pub fn rate(&mut self, field: &str, flops_per_second: f64, method: &str) {
        let rate = rounded(flops_per_second);
        self.compute(field, Quantity::Rate(rate), method).rates.insert(field.into(), rate);
    }

    /// A difference of times that noise has made negative becomes the least time that a file can hold.
    pub fn latency(&mut self, field: &str, seconds: f64, method: &str) {
        let time = Picoseconds(rounded(seconds * 1e12));
        self.compute(field, Quantity::Time(time), method).latencies.insert(field.into(), time);
    }

    /// Keeps the fastest trial of each of the host's latencies, since other work can only slow a trial down.
    pub fn host_latencies(&mut self, trials: [[f64; 3]; 3]) {
        let fields = [
            ("submission", "the host's time to flush one tiny dispatch"),
            ("launch", "the host's time for each further one"),
            ("record", "recording and flushing chains with and without a gradient, for each operation"),
        ];
        for (index, (field, method)) in fields.into_iter().enumerate() {
            let least = trials.iter().map(|trial| trial[index]).fold(f64::INFINITY, f64::min);
            self.latency(field, least, &format!("{method}; the least of three"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_trial_of_the_host_does_not_reach_the_file() {
        let mut results = Results::default();
        results.host_latencies([[16e-6, 2e-6, 500e-9], [8e-6, 3e-6, 400e-9], [9e-6, 1e-6, 250e-9]]);
        let latencies = results.machine.compute.unwrap().latencies;
        assert_eq!(["submission", "launch", "record"].map(|field| latencies[field].0), [8_000_000, 1_000_000, 250_000]);
    }
}
