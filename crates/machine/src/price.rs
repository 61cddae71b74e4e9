//! The cost model of one kernel: a start-up latency plus a roofline.

use crate::units::duration;
use crate::{Bandwidth, Bound, Machine, Managed, Picoseconds, Scope, Space};

/// Which rate a kernel's operations have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Kernel {
    Gemm,
    Convolution,
    Attention,
    Other,
}

/// What one kernel must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Work {
    pub kernel: Kernel,
    /// The dtype of a GEMM's operands.
    pub dtype: &'static str,
    pub flops: u64,
    /// The operations of a GEMM's epilogue, which `flops` does not include.
    pub epilogue: u64,
    pub bytes: u64,
}

/// The time of one kernel, without that of the barrier before it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Price {
    /// The start-up latency of a GEMM, a convolution or an attention.
    pub start: Picoseconds,
    /// The greater of its arithmetic and its memory, or their sum for a GEMM that is not pipelined.
    pub time: Picoseconds,
    /// Which of the two is greater.
    pub bound: Bound,
    /// The names of the figures in it.
    pub figures: Vec<String>,
    /// The figures that the file lacks, and what was assumed instead.
    pub gaps: Vec<String>,
}

fn time(amount: u64, per_second: u64) -> Picoseconds {
    Picoseconds(duration(amount, per_second).try_into().unwrap_or(u64::MAX))
}

fn bytes_per_second(space: &Space) -> Option<u64> {
    match space.bandwidth? {
        Bandwidth::PerSecond(bytes) => Some(bytes.0),
        Bandwidth::PerCycle(bytes) => Some(bytes.0.saturating_mul(space.clock?)),
    }
}

impl Machine {
    /// One of the latencies of `Compute`, with the figure's name. Those of the host, `record` and `launch`, come from
    /// the host's file if it has them.
    #[doc(hidden)]
    pub fn latency(&self, field: &str) -> Option<(Picoseconds, String)> {
        let host = self.blocks.host_compute.iter().filter(|_| ["record", "launch"].contains(&field));
        let mut blocks = host.chain(self.compute());
        blocks.find_map(|compute| Some((*compute.latencies.get(field)?, format!("{}.{field}", compute.name))))
    }

    /// Whether it describes a GPU that runs the PTX kernels. No SPIR-V kernel reaches this rate, and the other chips
    /// that claim it have more multiprocessors.
    #[doc(hidden)]
    pub fn is_hopper(&self) -> bool {
        let rate = self.compute().and_then(|compute| compute.rates.get("bf16"));
        rate > Some(&400_000_000_000_000) && self.multiprocessors().is_some_and(|count| count <= 144)
    }

    /// The fastest of the main space and the caches within it that hold all of a kernel's bytes.
    fn fastest_space_for(&self, bytes: u64) -> Option<(&Space, u64)> {
        let holds = |space: &&Space| {
            space.managed == Some(Managed::Cached)
                && space.scope == Scope::Device
                && space.capacity.is_some_and(|capacity| bytes <= capacity.0)
                && self.is_local(space)
        };
        let spaces = self.spaces().iter().filter(holds).chain([self.main()]);
        spaces.filter_map(|space| Some((space, bytes_per_second(space)?))).max_by_key(|(_, rate)| *rate)
    }

    #[doc(hidden)]
    pub fn price(&self, work: Work) -> Price {
        let (mut figures, mut gaps) = (Vec::new(), Vec::new());
        let memory = self.fastest_space_for(work.bytes).map(|(space, rate)| {
            figures.push(format!("{}.bandwidth", space.name));
            time(work.bytes, rate)
        });
        if memory.is_none() {
            gaps.push(format!("{} has no bandwidth, so memory counts nothing", self.main().name));
        }

        let own = |kind: &str| if work.dtype == "f32" { kind.into() } else { format!("{}_{kind}", work.dtype) };
        let fields: &[&str] = match work.kernel {
            Kernel::Convolution => &[&own("convolution"), work.dtype, "f32"],
            Kernel::Attention => &[&own("attention"), work.dtype, "f32"],
            Kernel::Gemm => &[work.dtype, "f32"],
            Kernel::Other => &["elementwise", "f32"],
        };
        let rate = self.compute().and_then(|compute| {
            fields.iter().find_map(|&field| Some((&compute.name, field, *compute.rates.get(field)?)))
        });
        let arithmetic = rate.map(|(block, field, rate)| {
            figures.push(format!("{block}.{field}"));
            time(work.flops, rate)
        });
        gaps.extend(match rate {
            _ if self.compute().is_none() => Some("there is no Compute block, so predictions count memory only".into()),
            None => Some("Compute has no rate for f32, so its arithmetic counts nothing".into()),
            Some((_, "f32", _)) if work.kernel != Kernel::Other && work.dtype != "f32" => {
                Some(format!("Compute has no rate for {}, so that of f32 stands in", work.dtype))
            }
            Some(_) => None,
        });

        let start = self.latency("product").filter(|_| work.kernel != Kernel::Other).map(|(start, name)| {
            figures.push(name);
            start
        });
        let [start, mut arithmetic, memory] = [start, arithmetic, memory].map(Option::unwrap_or_default);
        // A PTX kernel overlaps its loads, multiplications and stores. The workgroups of a SPIR-V GEMM load their first
        // operands before they multiply, and store their results afterwards.
        let overlaps = work.kernel == Kernel::Other || self.is_hopper() && ["bf16", "f16"].contains(&work.dtype);
        let both = |a: Picoseconds, b: Picoseconds| if overlaps { a.max(b) } else { a + b };
        if work.epilogue > 0 {
            let rest = self.price(Work { kernel: Kernel::Other, flops: work.epilogue, epilogue: 0, bytes: 0, ..work });
            arithmetic = both(arithmetic, rest.time);
            figures.extend(rest.figures.into_iter().filter(|figure| !figure.ends_with(".bandwidth")));
        }
        let bound = if arithmetic > memory { Bound::Arithmetic } else { Bound::Bandwidth };
        Price { start, time: both(arithmetic, memory), bound, figures, gaps }
    }
}
