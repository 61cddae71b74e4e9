//! Exporting. Sizes are plain numbers in a script, so it is captured at several. Each capture is translated into a `draft`, and
//! the drafts are merged into one graph, in which a number that differs between them is a `formula` of the inputs' sizes.
//! The file is then opened and compared with the script at yet other sizes.

mod composites;
mod draft;
mod formula;
mod merge;
mod primitives;
mod probes;
mod write;

use std::collections::HashMap;
use std::path::Path;

use tefra::nn::{Forward, Module};
use tefra::{DType, Error, Result, Tensor, autocast, no_grad};
use tefra_tensor::internal::{capture, identity};

use self::draft::Draft;
use self::probes::{Example, Probes};
use crate::error::{catching, invalid, within};
use crate::import::OnnxModel;
use crate::signature::Signature;

/// Writes a module that maps one tensor to one tensor as an ONNX file, whose `input` and `output` take any batch along axis 0.
/// See [`Export`] for the rest.
pub fn export(model: &(impl Module + Forward + ?Sized), example: &Tensor, path: impl AsRef<Path>) -> Result<Signature> {
    Export::new().input("input", example).save(model, |inputs| vec![model.forward(&inputs[0])], path)
}

/// The inputs and outputs of a model that is to be written as an ONNX file.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_onnx::Export;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("bag.onnx");
/// let device = Device::cpu()?;
/// let (model, ids) = (nn::Embedding::new(100, 8, &device), Tensor::randint(0, 100, [2, 12], &device));
/// let export = Export::new().input_with("ids", &ids, [(0, "batch"), (1, "sequence")]).outputs(["mean"]);
/// let signature = export.save(&model, |inputs| vec![model.forward(&inputs[0]).mean(1)], &path)?;
/// assert_eq!(signature.outputs[0].to_string(), "mean: f32[batch, 8]");
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Export {
    examples: Vec<Example>,
    output_names: Vec<String>,
}

impl Export {
    /// With no inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input, with an example of it. Its axis 0 is the batch, and its other sizes are fixed.
    pub fn input(self, name: &str, example: &Tensor) -> Self {
        self.input_with(name, example, (example.rank() > 0).then_some((0, "batch")))
    }

    /// Adds an input of which these axes are dynamic. Axes that have the same name, in any input, have the same size.
    pub fn input_with<'a>(
        mut self,
        name: &str,
        example: &Tensor,
        axes: impl IntoIterator<Item = (usize, &'a str)>,
    ) -> Self {
        let axes = axes.into_iter().map(|(axis, name)| (axis, name.into())).collect();
        self.examples.push(Example { name: name.into(), tensor: example.detach(), axes });
        self
    }

    /// Names the outputs. Otherwise they are `output`, `output_1` and so on.
    pub fn outputs(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { output_names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Writes what `forward` computes from the inputs, in their order. It is called several times, in eval mode and without
    /// autocast. The model gives the weights and the nodes their names.
    ///
    /// Nothing is written unless the file gives what `forward` does, at the examples' sizes and at others. Weights of over
    /// 2 GB go into a second file, whose name is the path's with `.data` added.
    pub fn save(
        &self,
        model: &(impl Module + ?Sized),
        forward: impl Fn(&[Tensor]) -> Vec<Tensor>,
        path: impl AsRef<Path>,
    ) -> Result<Signature> {
        let was_training = model.is_training();
        model.eval();
        let saved = no_grad(|| autocast(DType::F32, || self.save_checked(model, &forward, path.as_ref())));
        model.set_training(was_training);
        saved.map_err(|error| within("the model cannot be exported", error))
    }

    fn save_checked(&self, model: &(impl Module + ?Sized), forward: &Function<'_>, path: &Path) -> Result<Signature> {
        let probes = Probes::new(&self.examples)?;
        let (weights, device) = (named_weights(model)?, self.examples[0].tensor.device());
        let mut drafts = Vec::new();
        for sizes in probes.to_capture() {
            let inputs = probes.inputs(&sizes)?;
            let captured = catching(|| Ok(capture(&inputs, device, || forward(&inputs))));
            drafts.push(Draft::of(&captured.map_err(|error| within(format_args!("it fails {sizes}"), error))?)?);
        }
        let names = weights.iter().rev().map(|(name, tensor)| (identity(tensor), &name[..]));
        let graph = merge::merge(&drafts, &self.examples, &self.output_names, HashMap::from_iter(names))?;
        let staged = write::stage(graph, path)?;
        let exported = OnnxModel::open(staged.model(), &device)?;
        for (sizes, is_required) in probes.to_check() {
            let inputs = probes.inputs(&sizes)?;
            match catching(|| Ok(forward(&inputs))) {
                Ok(expected) => compare(&exported, &inputs, &expected).map_err(|error| within(&sizes, error))?,
                Err(error) if is_required => return Err(within(format_args!("it fails {sizes}"), error)),
                Err(_) => {}
            }
        }
        staged.publish().map(|()| exported.signature().clone())
    }
}

type Function<'a> = dyn Fn(&[Tensor]) -> Vec<Tensor> + 'a;

/// An optimizer may hold parameters as slices of one tensor, which would be captured as such. Moving each, to where it is,
/// gives it a tensor of its own.
fn named_weights(model: &(impl Module + ?Sized)) -> Result<Vec<(String, Tensor)>> {
    for (_, param) in model.named_parameters() {
        param.move_to(&param.device())?;
    }
    Ok(model.state_dict().into_iter().collect())
}

fn compare(exported: &OnnxModel, inputs: &[Tensor], expected: &[Tensor]) -> Result<()> {
    const ADVICE: &str =
        "the script may branch on a size, or compute with one on the host; fix that axis, or use tensors";
    let Signature { inputs: names, outputs: infos } = exported.signature();
    let failed =
        |error: Error| invalid(format_args!("the file would fail where the model does not ({error}): {ADVICE}"));
    let outputs = exported.run(names.iter().map(|info| &info.name[..]).zip(inputs)).map_err(failed)?;
    for (info, want) in infos.iter().zip(expected) {
        let (name, got) = (&info.name, &outputs[&info.name]);
        ensure!(
            got.shape() == want.shape(),
            "the file's {name} would be {got:?}, but the model's is {want:?}: {ADVICE}"
        );
        let [got, want] = [got, want].map(|tensor| tensor.to_dtype(DType::F32).to_vec::<f32>());
        let (got, want) = (got?, want?);
        let largest = want.iter().filter(|x| x.is_finite()).fold(0.0, |largest, x| x.abs().max(largest));
        let allowed = largest * if info.dtype == DType::F32 { 1e-3 } else { 0.03 * f32::from(info.dtype.is_float()) };
        let agree =
            |&(got, want): &(&f32, &f32)| got == want || got.is_nan() && want.is_nan() || (got - want).abs() <= allowed;
        if let Some((got, want)) = got.iter().zip(&want).find(|pair| !agree(pair)) {
            return Err(invalid(format_args!(
                "the file's {name} would have {got} where the model's has {want}: {ADVICE}"
            )));
        }
    }
    Ok(())
}
