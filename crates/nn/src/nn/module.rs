//! What every model and layer can do.

use std::path::Path;

use rustc_hash::FxHashSet;
use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{DType, Device, Result, Tensor};

use super::cell::TensorSpec;
use super::visitor::{Leaf, walk};
use super::{Buffer, LayerMut, Mismatch, Param, StateDict, Visitor, state, summary};

/// A tree of parameters and buffers, each with a path such as `blocks.3.attn.weight`. Derive it.
///
/// Cells are shared, so the methods that change them take `&self`. Each acts once on a tied cell, under its first path.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a module",
    label = "mark a setting with `#[module(skip)]`, or wrap a tensor in `nn::Param` or `nn::Buffer`",
    note = "a type of your own that holds parameters needs `#[derive(Module)]`"
)]
pub trait Module {
    /// Shows the visitor each field that is a module, always in the same order.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Each parameter, frozen ones too, with its path, in the order of declaration.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        distinct(self, |leaf| if let Leaf::Param(param) = leaf { Some(param.tied()) } else { None })
    }

    /// Each buffer with its path, in the order of declaration.
    fn named_buffers(&self) -> Vec<(String, Buffer)> {
        distinct(self, |leaf| if let Leaf::Buffer(buffer) = leaf { Some(buffer.tied()) } else { None })
    }

    /// Each linear layer, 2-D convolution and embedding with its path, in the order of declaration: to adapt, quantize
    /// or replace it. Those behind a shared reference are left out, and a hand-written module has none unless it
    /// implements this with [`LayerMut::under`].
    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        Vec::new()
    }

    /// The number of elements in all parameters, frozen ones too.
    fn parameter_count(&self) -> usize {
        self.named_parameters().iter().map(|(_, param)| param.logical_sizes().iter().product::<usize>()).sum()
    }

    /// A table of the parameters and buffers, with totals, to print. It runs no initializer.
    fn summary(&self) -> String {
        summary::table(self)
    }

    /// Turns on dropout and the updates of running statistics. Modules start so.
    fn train(&self) {
        self.set_training(true);
    }

    /// Turns off dropout, and normalizes by running statistics. It does not turn off gradients: `no_grad` does.
    fn eval(&self) {
        self.set_training(false);
    }

    /// Whether any layer that has a mode is in training mode.
    fn is_training(&self) -> bool {
        let mut training = false;
        walk(self, |_, leaf| training |= matches!(leaf, Leaf::Mode(mode) if mode.is_training()));
        training
    }

    /// [`Module::train`] or [`Module::eval`].
    fn set_training(&self, training: bool) {
        walk(self, |_, leaf| {
            if let Leaf::Mode(mode) = leaf {
                mode.set(training);
            }
        });
    }

    /// Stops gradients for these parameters, and so their updates. Gradients still flow through to earlier layers.
    fn freeze(&self) {
        walk(self, |_, leaf| leaf.cell().into_iter().for_each(|cell| cell.set_frozen(true)));
    }

    /// Undoes [`Module::freeze`].
    fn unfreeze(&self) {
        walk(self, |_, leaf| leaf.cell().into_iter().for_each(|cell| cell.set_frozen(false)));
    }

    /// Moves every parameter and buffer to a device, or on an error none. An optimizer's state follows at its next step.
    #[track_caller]
    fn move_to(&self, device: &Device) -> Result<()> {
        convert(self, |spec| TensorSpec { device: *device, ..spec })
    }

    /// Converts every float parameter and buffer to a float dtype, or on an error none.
    #[track_caller]
    fn cast_to(&self, dtype: DType) -> Result<()> {
        assert!(dtype.is_float(), "cast_to: expected a float dtype, but got {dtype}");
        convert(self, |spec| if spec.dtype.is_float() { TensorSpec { dtype, ..spec } } else { spec })
    }

    /// Tells reports the paths of this module's layers. An optimizer's first step, saving and loading do it too, so
    /// only a script with none of those needs to call it, once, on its whole model.
    fn register_paths(&self) {
        walk(self, |path, leaf| tefra_graph::name_cell(leaf.scope_id(), &path.to_string()));
    }

    /// The present values of the parameters and buffers, by path.
    ///
    /// # Panics
    /// If two cells have one path, as `rename` and `flatten` can bring about.
    #[track_caller]
    fn state_dict(&self) -> StateDict {
        let _site = SiteGuard::here();
        self.register_paths();
        state::cells(self).into_iter().map(|named| (named.paths[0].clone(), named.cell.value().detach())).collect()
    }

    /// Takes every value from `state`, converting devices and float dtypes to the module's. Unless the names and shapes
    /// match exactly, it changes nothing, and the error lists every difference.
    #[track_caller]
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        state::load(self, state, true).map(drop)
    }

    /// Takes the values whose names and shapes match, and returns the differences: for a new head, or adapters.
    #[track_caller]
    fn load_matching(&self, state: &StateDict) -> Result<Mismatch> {
        state::load(self, state, false)
    }

    /// Writes [`Module::state_dict`] as a safetensors file; see [`StateDict::save`].
    #[track_caller]
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.state_dict().save(path)
    }

    /// Reads a file of [`StateDict::load`] into the module, as [`Module::load_state_dict`] does.
    #[track_caller]
    fn load(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let state = StateDict::load(&path, &state::home_of(self)?)?;
        self.load_state_dict(&state).map_err(|error| state::naming(path.as_ref(), &error))
    }
}

/// A module that maps one tensor to one tensor, and so can stand in a [`Sequential`](super::Sequential).
#[diagnostic::on_unimplemented(
    note = "write `forward` in `impl Forward for {Self}`; to add a closure to a `Sequential`, call `then_fn`"
)]
pub trait Forward {
    // `#[track_caller]` here would reach users' implementations, and hide their lines from reports.
    /// Applies the module.
    fn forward(&self, input: &Tensor) -> Tensor;
}

fn distinct<T>(module: &(impl Module + ?Sized), pick: impl Fn(Leaf<'_>) -> Option<T>) -> Vec<(String, T)> {
    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    walk(module, |path, leaf| {
        if leaf.cell().is_some_and(|cell| seen.insert(cell.id)) {
            found.extend(pick(leaf).map(|picked| (path.to_string(), picked)));
        }
    });
    found
}

#[track_caller]
fn convert(module: &(impl Module + ?Sized), change: impl Fn(TensorSpec) -> TensorSpec) -> Result<()> {
    let _site = SiteGuard::here();
    let cells = distinct(module, |leaf| leaf.cell().cloned());
    let contents: Vec<_> = cells.iter().map(|(_, cell)| cell.converted(change(cell.spec()))).collect::<Result<_>>()?;
    cells.iter().zip(contents).for_each(|((_, cell), content)| cell.store(content));
    Ok(())
}
