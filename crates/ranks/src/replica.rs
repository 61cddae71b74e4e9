//! One rank's copy of a model.

use std::fmt::{self, Write};

use tefra_nn::nn::{Module, Param, StateDict};
use tefra_nn::optim::Optimizer;
use tefra_runtime::Result;
use tefra_tensor::internal::{
    SiteGuard, backward_with_grad_hook, current_site, enter_label, export, gradient_map, leaf_id,
};
use tefra_tensor::{DType, Gradients, RandomState, Tensor};
use xxhash_rust::xxh3::Xxh3;

use crate::World;
use crate::reducer::{Reducer, no_items};

/// Gives a model the gradients of the whole batch, of which this rank has seen its share. [`World::replicate`] makes one.
///
/// Every rank gets the same bits, so whatever an optimizer does with them, clipping included, keeps the weights the same.
pub struct Replica {
    world: World,
    params: Vec<(String, Param)>,
    dtype: DType,
    bucket_bytes: usize,
    /// The gradients that have been accumulated, summed over their items, and the number of those.
    accumulated: (Gradients, usize),
}

impl World {
    /// Makes this rank's model a copy of rank 0's, buffers included, and gives this thread its
    /// [own random sequence](World::own_random), so that dropout differs from rank to rank.
    ///
    /// It fails, on all ranks, if their models differ in a name, a shape or a dtype.
    #[track_caller]
    pub fn replicate(&self, model: &dyn Module) -> Result<Replica> {
        let params = model.named_parameters();
        if self.ranks() > 1 {
            let _site = SiteGuard::here();
            self.broadcast_model(model, &params)?;
            self.own_random(RandomState::current()).restore();
        }
        let (dtype, bucket_bytes) = (DType::F32, Replica::DEFAULT_BUCKET_BYTES);
        Ok(Replica { world: self.clone(), params, dtype, bucket_bytes, accumulated: Default::default() })
    }

    fn broadcast_model(&self, model: &dyn Module, params: &[(String, Param)]) -> Result<()> {
        let buffers = model.named_buffers();
        let of_params = params.iter().map(|(path, param)| (path, param.dtype(), param.shape(), param.device()));
        let of_buffers = buffers.iter().map(|(path, buffer)| (path, buffer.dtype(), buffer.shape(), buffer.device()));
        let cells: Vec<_> = of_params.chain(of_buffers).collect();

        let mut purpose = String::from("comparing their models");
        cells.iter().for_each(|(path, dtype, shape, _)| _ = write!(purpose, "\n`{path}` as {dtype}{shape:?}"));
        let report = cells.first().map(|(.., device)| device.report());
        let devices = self.handshake(&purpose, report.map_or_else(Vec::new, |report| report.name.into()))?;
        if let Some(other) = devices.iter().position(|device| *device != devices[0]).filter(|_| self.is_first()) {
            let [ours, theirs] = [0, other].map(|rank| String::from_utf8_lossy(&devices[rank]));
            tracing::warn!(
                "rank 0 is on {ours} and rank {other} on {theirs}; they may round differently, and drift apart"
            );
        }

        let (own, mut first) = (self.is_first().then(|| model.state_dict()), StateDict::new());
        for (path, dtype, shape, device) in cells {
            let make = || own.as_ref().and_then(|own| own.get(path)).expect("the state has every cell").clone();
            first.insert(path, self.broadcast_with(&format!("`{path}`"), dtype, &shape, device, make)?);
        }
        if self.is_first() { Ok(()) } else { self.or_fail(model.load_state_dict(&first)) }
    }
}

impl Replica {
    /// The size from which a bucket is sent, unless [`Replica::bucket_bytes`] says otherwise.
    pub const DEFAULT_BUCKET_BYTES: usize = tefra_runtime::machine::BUCKET_BYTES;

    /// Sends a bucket once it has this many bytes. Smaller ones start sooner, and cost more flushes and messages. A
    /// gradient is never split.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Sends gradients as `bf16`, which halves the traffic, or as `f32`, the default. They are added in `f32` either way.
    ///
    /// # Panics
    /// For any other dtype.
    #[track_caller]
    #[must_use]
    pub fn reduce_as(self, dtype: DType) -> Self {
        assert!(matches!(dtype, DType::F32 | DType::BF16), "reduce_as: expected f32 or bf16, but got {dtype}");
        Self { dtype, ..self }
    }

    /// Stands in for `loss.backward()`, where `loss` is the mean over this rank's `items`. It returns the gradients of the
    /// mean over the items of all ranks, for the model's parameters alone. A parameter has one if it does on any rank.
    ///
    /// With several ranks it waits for the pass and for the others; a rank with no item must call it too.
    #[track_caller]
    pub fn backward(&mut self, loss: &Tensor, items: usize) -> Result<Gradients> {
        if self.is_local(items) { Ok(self.params_only(loss.backward())) } else { self.reduce(loss, None, items) }
    }

    /// As [`Replica::backward`], for [`Optimizer::scaled_backward`]. An overflow on one rank reaches all, so all skip the
    /// step and keep the same scale.
    #[track_caller]
    pub fn scaled_backward(&mut self, optimizer: &dyn Optimizer, loss: &Tensor, items: usize) -> Result<Gradients> {
        if self.is_local(items) {
            return Ok(self.params_only(optimizer.scaled_backward(loss)));
        }
        if optimizer.loss_scale().is_none() {
            // This starts the scale. Nothing holds the result, so nothing runs.
            drop(optimizer.scaled_backward(&loss.detach().with_grad()));
        }
        let scale = optimizer.loss_scale().expect("a scaled pass has started it").scale().to_device(&loss.device());
        self.reduce(&(loss.to_dtype(DType::F32) * &scale), Some(scale), items)
    }

    /// Keeps the gradients of a micro-batch, those of a mean over `items`, and sends nothing. The next
    /// [`Replica::backward`] counts them in. Ranks need not have the same number of micro-batches.
    #[track_caller]
    pub fn accumulate(&mut self, mut gradients: Gradients, items: usize) {
        if items > 0 {
            for gradient in gradient_map(&mut gradients).values_mut() {
                *gradient = gradient.detach().to_dtype(DType::F32) * items as f64;
            }
            self.accumulated.0.accumulate(gradients);
            self.accumulated.1 += items;
        }
    }

    /// Forgets the micro-batches that have been accumulated, to start a step again after an error.
    pub fn discard_accumulated(&mut self) {
        self.accumulated = Default::default();
    }

    /// Whether the parameters have the same bits on all ranks, as they do unless a script has changed some on one rank,
    /// or the ranks have devices of different kinds. It reads them all.
    #[track_caller]
    pub fn are_identical(&self) -> Result<bool> {
        let mut hasher = Xxh3::new();
        for (_, param) in self.params.iter().filter(|_| self.world.ranks() > 1) {
            let mut bytes = vec![0; param.numel() * param.dtype().size()];
            self.world.or_fail(export(&param.value(), &mut bytes))?;
            hasher.update(&bytes);
        }
        let digests = self.world.handshake("comparing their weights", hasher.digest128().to_le_bytes().into())?;
        Ok(digests.iter().all(|digest| *digest == digests[0]))
    }

    /// Whether the loss is the whole step's, so that its gradients need no weighting, and keep their bits.
    fn is_local(&self, items: usize) -> bool {
        self.world.ranks() == 1 && self.accumulated.1 == 0 && items > 0
    }

    /// Drops the gradients of other leaves, which are not all-reduced, so that a script behaves the same on one rank.
    fn params_only(&self, mut all: Gradients) -> Gradients {
        let mut own = Gradients::default();
        let ids = self.params.iter().filter_map(|(_, param)| leaf_id(&param.value()));
        gradient_map(&mut own).extend(ids.filter_map(|id| gradient_map(&mut all).remove_entry(&id)));
        own
    }

    #[track_caller]
    fn reduce(&mut self, loss: &Tensor, scale: Option<Tensor>, items: usize) -> Result<Gradients> {
        let _scope = enter_label("ranks");
        let (mut accumulated, earlier_items) = std::mem::take(&mut self.accumulated);
        let (accumulated, all_items, site) = (gradient_map(&mut accumulated), items + earlier_items, current_site());
        let weight = scale.map(|scale| scale.reciprocal() * items as f64);
        let mut pass = |mark_ready: &mut dyn FnMut(u64, Tensor)| {
            let _site = SiteGuard::at(site);
            if items > 0 {
                backward_with_grad_hook(loss, |id, gradient| {
                    let _site = SiteGuard::at(site);
                    let sum = match &weight {
                        Some(weight) => gradient.to_dtype(DType::F32) * weight.to_device(&gradient.device()),
                        None => gradient.to_dtype(DType::F32) * items as f64,
                    };
                    drop(gradient);
                    mark_ready(id, accumulated.remove(&id).into_iter().fold(sum, |sum, earlier| earlier + sum));
                });
            }
            std::mem::take(accumulated).into_iter().for_each(|(id, sum)| mark_ready(id, sum));
        };
        if self.world.ranks() > 1 {
            let mut reducer = Reducer::begin(&self.world, &self.params, self.dtype, self.bucket_bytes, all_items);
            pass(&mut |id, sum| reducer.mark_ready(id, sum));
            return reducer.finish();
        }
        let mut means = Gradients::default();
        pass(&mut |id, sum| drop(gradient_map(&mut means).insert(id, sum / all_items as f64)));
        if all_items == 0 { Err(no_items()) } else { Ok(self.params_only(means)) }
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { world, dtype, bucket_bytes, .. } = self;
        write!(f, "Replica({world:?}, buckets of {bucket_bytes} bytes of {dtype})")
    }
}
