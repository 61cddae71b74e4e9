//! What stays the same among the plans of one graph whose shapes vary, so that they can share their kernels.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_graph::{NodeId, SlidingWindow};
use tefra_plan::{Capabilities, ConvShape, KernelKind, SizeMode, Step, Tile};

use crate::{Schedule, ScheduleError, TunedTile, tiling};

/// A tile that another shape uses is taken if it is expected to be no slower than this: in kernels that a step must
/// otherwise wait for, and in specialized ones.
const TOLERANCES: [f64; 2] = [2.0, 1.1];

/// The sizes and the tiles that have been seen at each node.
#[derive(Default)]
pub struct ShapeHistory {
    /// Those that every plan had.
    sizes: FxHashMap<NodeId, Arc<[usize]>>,
    /// Those of general kernels, and of specialized ones.
    tiles: FxHashMap<NodeId, [Vec<Tile>; 2]>,
}

/// The numbers that a step's kernel may have compiled in.
fn gather_sizes(step: &Step, sizes: &mut BTreeSet<usize>) {
    let strides = step.reads().chain(step.stores.iter().map(|store| &store.to)).flat_map(|access| &access.axes);
    sizes.extend(strides.flat_map(|strides| strides.dims()).flat_map(|dim| [dim.size, dim.stride.unsigned_abs()]));
    sizes.extend(step.axes.iter().chain(&[0, 1]));
    match &step.kind {
        KernelKind::Gemm(gemm) => {
            sizes.extend([gemm.batch, gemm.k, gemm.chunk]);
            sizes.extend(gemm.conv.iter().flat_map(conv_sizes));
        }
        KernelKind::Depthwise(conv) => sizes.extend(conv_sizes(&conv.shape)),
        KernelKind::MaxPool(pool) | KernelKind::MaxPoolGrad(pool) => {
            sizes.extend(window_sizes(pool.sliding).chain(pool.input).chain(pool.output));
        }
        KernelKind::Reduce(rows) => sizes.extend([rows.chunk]),
        KernelKind::Attention(attention) => sizes.extend([attention.sizes.heads, attention.sizes.group]),
        _ => {}
    }
}

fn conv_sizes(shape: &ConvShape) -> impl Iterator<Item = usize> + use<> {
    window_sizes(shape.conv.sliding).chain(shape.input).chain(shape.output)
}

fn window_sizes(window: SlidingWindow) -> impl Iterator<Item = usize> {
    [window.kernel, window.stride, window.padding, window.dilation].into_iter().flatten().map(|size| size as usize)
}

impl ShapeHistory {
    /// Takes note of a plan's sizes.
    pub fn observe(&mut self, schedule: &Schedule) {
        let mut now = FxHashMap::<NodeId, BTreeSet<usize>>::default();
        for (step, info) in schedule.plan.steps.iter().zip(&schedule.explanation.steps) {
            step.body().iter().for_each(|step| gather_sizes(step, now.entry(info.main).or_default()));
        }
        // A node that led no kernel before has only the sizes that are stable elsewhere.
        let (is_first, elsewhere) =
            (self.sizes.is_empty(), BTreeSet::from_iter(self.sizes.values().flat_map(|sizes| sizes.iter().copied())));
        for (node, now) in now {
            let stays = |size: &usize| {
                self.sizes.get(&node).map_or(is_first || elsewhere.contains(size), |sizes| sizes.contains(size))
            };
            let stable = now.into_iter().filter(stays).collect();
            self.sizes.insert(node, stable);
        }
    }

    /// Marks the sizes of a plan that have stayed the same, and gives its GEMMs tiles that are in use in such kernels,
    /// where those will do.
    pub fn share_kernels(
        &mut self,
        schedule: &mut Schedule,
        capabilities: &Capabilities,
        sizes: SizeMode,
    ) -> Result<(), ScheduleError> {
        let (mut shared, kind) = (Vec::new(), usize::from(sizes == SizeMode::Specialized));
        for (number, (step, info)) in schedule.plan.steps.iter_mut().zip(&schedule.explanation.steps).enumerate() {
            step.set_stable_sizes(self.sizes.get(&info.main));
            let costs = capabilities.gpu.as_ref().map_or(Vec::new(), |gpu| tiling::alternatives(gpu, step));
            let KernelKind::Gemm(gemm) = &step.kind else { continue };
            let Some(&(planned, cost)) = costs.iter().find(|(tile, _)| Some(*tile) == gemm.tile) else { continue };
            let in_use = &mut self.tiles.entry(info.main).or_default()[kind];
            match costs.iter().find(|(tile, other)| in_use.contains(tile) && *other <= TOLERANCES[kind] * cost) {
                Some(&(tile, _)) if !in_use.contains(&planned) => {
                    let because = "other shapes of this step have a kernel with it already".into();
                    shared.push((number, TunedTile { tile, instead_of: planned.to_string(), because }));
                }
                Some(_) => {}
                None => in_use.push(planned),
            }
        }
        schedule.retile(capabilities, &shared)
    }
}
