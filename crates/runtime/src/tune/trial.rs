//! One trial: a GEMM under each candidate tile, on synthetic operands. No tensor of the script's is touched.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tefra_decisions::{Decision, LogEntry, Topic};
use tefra_graph::{Binary, DType, DispatchIds, Reduction, Site, Slot};
use tefra_plan::{
    Access, BufferId, Gemm, GpuLimits, KernelKind, Kind, Launch, MmaKind, Offset, Place, Plan, Reg, RowReduction,
    SizeMode, Step, Tile, Ty,
};
use tefra_profiler::ProfilerEvent;

use super::store::Outcome;
use crate::value::Storage;
use crate::{Device, Error, ErrorKind, Result};

/// The planned tile, and this many more.
const MAX_ALTERNATIVES: usize = 5;

/// Each runs this often, in turn with the others, and its least time counts. The first round is never the last: in it a
/// GPU may be waking, and a driver may still be compiling.
const ROUNDS: usize = 5;

/// An alternative must take at most this share of the planned tile's time, so that noise seldom picks the winner.
const MARGIN: f64 = 0.97;

/// The buffers after the two operands.
const RESULT: u32 = 2;
const DIGESTS: u32 = 3;

/// Keys of random numbers for each operand and for digests, and then the bits of one half.
const SCALARS: [u64; 4] = [1, 2, 3, 0.5_f32.to_bits() as u64];

/// A GEMM without its epilogue and its addresses: all that a choice of tile is taken to depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GemmProblem {
    gemm: Gemm,
    axes: Vec<usize>,
    /// As [`Step::parts`].
    parts: usize,
    /// The planned one is first.
    pub tiles: Vec<Tile>,
}

/// An operand in a buffer of its own, aligned no better than it was.
fn moved(access: &Access, buffer: u32) -> Access {
    let misalignment = [(8, 0), (4, 4)].into_iter().find(|&(run, _)| access.offset.is_multiple_of(run));
    let fixed = access.extent().0.unsigned_abs().next_multiple_of(8) as isize + misalignment.map_or(1, |(_, by)| by);
    Access { buffer: BufferId(buffer), offset: Offset { fixed, ..Offset::default() }, ..access.clone() }
}

fn position(axes: &[usize]) -> (Ty, Kind) {
    (Ty::I32, Kind::Position(Offset::default(), Access::contiguous(0, DType::I32, axes).axes))
}

/// Fills an operand's buffer with numbers around zero.
fn fill(operand: &Access) -> Step {
    let (count, BufferId(buffer)) = ([(operand.offset.fixed + operand.extent().1 + 1) as usize], operand.buffer);
    let centered =
        [Kind::Random(Slot(buffer), Reg(0)), Kind::Scalar(Slot(3)), Kind::Binary(Binary::Sub, Reg(1), Reg(2))];
    let narrowed = (operand.dtype != DType::F32).then_some(Kind::Narrow(operand.dtype, Reg(3)));
    let expr = [position(&count)].into_iter().chain(centered.into_iter().chain(narrowed).map(|kind| (Ty::F32, kind)));
    Step::new(KernelKind::Elementwise, &count, expr, Access::contiguous(buffer, operand.dtype, &count))
}

/// The step of a trial's plan in which a candidate multiplies.
pub fn gemm_step(candidate: usize) -> usize {
    2 + 3 * candidate + 1
}

impl GemmProblem {
    /// That of a step, if it is a GEMM of floats with a choice of tiles.
    pub fn of(step: &Step, gpu: &GpuLimits) -> Option<Self> {
        let KernelKind::Gemm(gemm @ Gemm { a, b, tile: Some(planned), .. }) = &step.kind else { return None };
        let alternatives = tefra_schedule::tile_candidates(gpu, step).into_iter().filter(|tile| tile != planned);
        let tiles: Vec<_> = [*planned].into_iter().chain(alternatives.take(MAX_ALTERNATIVES)).collect();
        let gemm = Gemm { a: moved(a, 0), b: moved(b, 1), ..gemm.clone() };
        (tiles.len() > 1 && a.dtype.is_float() && b.dtype.is_float()).then(|| Self {
            gemm,
            axes: step.axes.clone(),
            parts: step.parts,
            tiles,
        })
    }

    fn multiply(&self, tile: Tile) -> Step {
        let kind = KernelKind::Gemm(Gemm { tile: Some(tile), ..self.gemm.clone() });
        let dtype = self.result_dtype();
        let rounded = (dtype != DType::F32).then_some(Kind::Narrow(dtype, Reg(0)));
        let expr = [Kind::KernelOutput].into_iter().chain(rounded).map(|kind| (Ty::F32, kind));
        Step { parts: self.parts, ..Step::new(kind, &self.axes, expr, Access::contiguous(RESULT, dtype, &self.axes)) }
    }

    /// A PTX kernel stages `f32` accumulators differently from rounded ones, and must be timed as it will run.
    fn result_dtype(&self) -> DType {
        let Gemm { a, k, chunk, .. } = &self.gemm;
        if self.tiles[0].mma == MmaKind::Wgmma && chunk >= k { a.dtype } else { DType::F32 }
    }

    pub fn label(&self) -> String {
        let Gemm { batch, k, .. } = self.gemm;
        let batch = if batch > 1 { format!("{batch}x") } else { String::new() };
        format!("{} {batch}{}x{}x{k}", self.multiply(self.tiles[0]).kernel_name(), self.axes[1], self.axes[2])
    }

    /// Fills both operands. Then for each tile it poisons the result buffer, multiplies, and sums a hash of each row's
    /// bits, so that little has to be read back.
    pub fn plan(&self) -> Plan {
        let ([rows, length], label) = ([self.axes[0] * self.axes[1], self.axes[2]], self.label());
        let beside: Arc<str> = format!("tuning {label}: operands and checks").into();
        let bits = if self.result_dtype() == DType::F32 { DType::I32 } else { DType::U16 };
        let mut steps = vec![(fill(&self.gemm.a), beside.clone()), (fill(&self.gemm.b), beside.clone())];
        for (number, &tile) in self.tiles.iter().enumerate() {
            let all = [rows * length];
            let result = Access::contiguous(RESULT, DType::I32, &all);
            let poison = Step::new(KernelKind::Elementwise, &all, [position(&all)], result);
            let hashed = [
                Kind::Load(Access::contiguous(RESULT, bits, &[rows, length])),
                position(&[rows, length]).1,
                Kind::Binary(Binary::Add, Reg(0), Reg(1)),
                Kind::Random(Slot(2), Reg(2)),
                Kind::Reduce(Reduction::Sum, Reg(3)),
            ];
            let mut to = Access::contiguous(DIGESTS, DType::I32, &[rows, 1]);
            to.offset.fixed = (number * rows) as isize;
            let partials = if length > 32 { 32 } else { 4 };
            let kind = KernelKind::Reduce(RowReduction { partials, chunk: length, across: false });
            let digest = Step::new(kind, &[rows, length], hashed.map(|kind| (Ty::I32, kind)), to);
            let timed = (self.multiply(tile), format!("tuning {label}: {tile}").into());
            steps.extend([(poison, beside.clone()), timed, (digest, beside.clone())]);
        }
        let alone = |((step, label), level)| (Step { level, ..step }, label);
        let (steps, labels) = steps.into_iter().zip(0..).map(alone).unzip();
        let each = (0..self.tiles.len()).map(|candidate| gemm_step(candidate) - 1..gemm_step(candidate) + 2);
        let buffers = (0..=DIGESTS as usize).map(|binding| Place { binding, offset: 0 }).collect();
        Plan { steps, labels, batches: std::iter::once(0..2).chain(each).collect(), buffers }
    }

    fn announce(&self, device: Device, site: Site, ids: DispatchIds) {
        for (step, id) in ids.iter().enumerate() {
            let mut decision = match (0..self.tiles.len()).find(|&candidate| gemm_step(candidate) == step) {
                Some(candidate) => {
                    let chosen = format!("time {} in {}", self.label(), self.tiles[candidate]);
                    Decision::new(Topic::Kernel, chosen, "trusting the cost model", "the GEMM keeps recurring")
                }
                None => {
                    let chosen = format!("make up operands for {}, and compare its results", self.label());
                    let because = "only a tile that gives the planned one's bits may win";
                    Decision::new(Topic::Kernel, chosen, "timing the script's own tensors", because)
                }
            };
            (decision.dispatch, decision.source) = (Some(id), Some(site));
            device.decisions().publish(LogEntry::Single(decision));
        }
    }

    /// Finds, by running [`Self::plan`], the fastest tile that gives the planned one's bits. Once the time is up it
    /// starts no round after the second.
    pub fn benchmark(&self, plan: &Plan, device: Device, site: Site, time: Duration) -> Result<Outcome> {
        let (started, backend) = (Instant::now(), &device.0.backend);
        let rows = self.axes[0] * self.axes[1];
        let mut digests = vec![0; self.tiles.len() * rows * size_of::<i32>()];
        let filled = |step: &Step| step.axes[0] * step.stores[0].to.dtype.size();
        let allocate = |bytes| Storage::new(device, bytes, || backend.allocate(bytes));
        let sizes = plan.steps[..3].iter().map(filled).chain([digests.len()]);
        let storages = sizes.map(allocate).collect::<Result<Vec<_>>>()?;
        let bindings: Vec<_> = storages.iter().map(|storage| &*storage.buffer).collect();
        let (program, faults) = (&backend.prepare(plan, SizeMode::Specialized)?, backend.fault_cell()?);

        let (sender, profiles) = mpsc::channel();
        let _timing = device.profiler().subscribe(move |event| {
            if let ProfilerEvent::Submission(profile) = event {
                drop(sender.send(profile.clone()));
            }
        });
        let mut least = vec![Some(Duration::MAX); self.tiles.len()];
        for round in 0..ROUNDS {
            let (ids, scalars) = (DispatchIds::reserve(plan.steps.len()), &SCALARS);
            self.announce(device, site, ids);
            backend.launch(&Launch {
                plan,
                program,
                bindings: &bindings,
                scalars,
                faults: &*faults,
                serial: 0,
                ids,
            })?;
            device.0.counters.dispatches.add(plan.steps.len());
            backend.synchronize()?;
            backend.download(bindings[DIGESTS as usize], 0, &mut digests)?;
            let intervals: Vec<_> = profiles.try_iter().flat_map(|profile| profile.parts().to_vec()).collect();
            for (candidate, digest) in digests.chunks(rows * size_of::<i32>()).enumerate() {
                let parts = intervals.iter().filter(|part| part.dispatch == Some(ids.get(gemm_step(candidate))));
                let time: Duration = parts.map(|part| part.duration).sum();
                if time.is_zero() {
                    return Err(Error::new(ErrorKind::Unsupported, "the device's timestamps do not advance"));
                }
                least[candidate] =
                    least[candidate].filter(|_| digests.starts_with(digest)).map(|least| least.min(time));
            }
            if round > 0 && started.elapsed() >= time {
                break;
            }
        }
        let outcome = pick_winner(&least, |candidate| backend.spills(program, gemm_step(candidate)) > 0);
        tracing::debug!("tuned {} at {site}: {least:?} for {}", self.label(), super::list(self.tiles.iter().copied()));
        Ok(outcome)
    }
}

/// Picks the winner, given each tile's least time, which is `None` if its bits differed from the first's. A tile that
/// `spills` is dropped unless all do, since it would spill more beside an epilogue, which a trial lacks.
pub fn pick_winner(least: &[Option<Duration>], spills: impl Fn(usize) -> bool) -> Outcome {
    let (sound, refused): (Vec<_>, _) = (0..least.len()).partition(|&at| least[at].is_some());
    let mut spilling = Vec::from_iter(sound.iter().copied().filter(|&at| spills(at)));
    if spilling == sound {
        spilling.clear();
    }
    let score = |at: usize| Some((least[at]?.as_secs_f64() * if at == 0 { MARGIN } else { 1.0 }, at));
    let best =
        sound.into_iter().filter(|at| !spilling.contains(at)).filter_map(score).min_by(|a, b| a.0.total_cmp(&b.0));
    Outcome::Won { winner: best.map_or(0, |(_, at)| at), refused, spilling }
}
