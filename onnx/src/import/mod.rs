//! Opening a file: `compile`, then `fuse`, then `weights`. The `interpreter` runs the `program` that they leave.

mod compile;
mod fuse;
mod interpreter;
mod program;
mod weights;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tefra::nn::{Forward, Module};
use tefra::{Device, Result, Tensor};
use tefra_tensor::internal::{SiteGuard, current_site};

use self::compile::{Compiled, compile};
use self::interpreter::Interpreter;
use self::program::Graph;
use self::weights::Weights;
use crate::array::{DataFiles, read_message};
use crate::error::{invalid, within};
use crate::proto::ModelProto;
use crate::signature::{Signature, ValueInfo};

const DEFAULT_LOOP_STEPS: usize = 1_000_000;

/// An ONNX file as a module, which calls ordinary tensor operations.
///
/// Its initializers are its parameters, under their names in the file. A matmul by one is a
/// [`Linear`](tefra::nn::Linear) layer, which can be quantized or given an adapter.
///
/// ```no_run
/// use tefra::prelude::*;
/// use tefra_onnx::OnnxModel;
///
/// let device = Device::best()?;
/// let model = OnnxModel::open("encoder.onnx", &device)?;
/// let ids = Tensor::new([[101_i64, 7592, 102]], &device);
/// let outputs = no_grad(|| model.run([("input_ids", &ids), ("attention_mask", &ids.ones_like())]))?;
/// println!("{}", outputs["last_hidden_state"]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Module)]
pub struct OnnxModel {
    #[module(flatten)]
    weights: Weights,
    #[module(skip)]
    program: Arc<Program>,
    #[module(skip)]
    loop_steps: usize,
}

struct Program {
    graph: Graph,
    signature: Signature,
    slot_count: usize,
    /// Where a model that has no inputs computes.
    device: Device,
}

impl OnnxModel {
    /// Reads a file, and any external data beside it, onto a device. If it needs operators, attributes or data types that
    /// are not supported, the error lists them all.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let (_site, path) = (SiteGuard::here(), path.as_ref());
        let bytes = read_message(path)?;
        let build = || {
            let Compiled { mut graph, signature, constants, slot_count } =
                compile(&ModelProto::parse(bytes)?, DataFiles::beside(path))?;
            graph.rewrite(&mut |graph| fuse::fuse(graph, &constants));
            let weights = Weights::new(&mut graph, &constants, device)?;
            let program = Arc::new(Program { graph, signature, slot_count, device: *device });
            Ok(Self { weights, program, loop_steps: DEFAULT_LOOP_STEPS })
        };
        build().map_err(|error| within(path.display(), error))
    }

    /// Sets how many nodes the loops of one run may run in all. It is a million at first.
    #[must_use]
    pub fn with_loop_limit(self, steps: usize) -> Self {
        Self { loop_steps: steps, ..self }
    }

    /// Its inputs and outputs.
    pub fn signature(&self) -> &Signature {
        &self.program.signature
    }

    /// Computes all outputs from all inputs, each by its name. An error names the input or the node at fault.
    /// An index that is out of range is an error of the read that follows, as in any script.
    #[track_caller]
    pub fn run<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<BTreeMap<String, Tensor>> {
        let (caller, Program { graph, signature, slot_count, device }) = (current_site(), &*self.program);
        let (_site, mut given) = (SiteGuard::at(caller), BTreeMap::from_iter(inputs));
        let listed = || Vec::from_iter(signature.inputs.iter().map(ValueInfo::to_string)).join("; ");
        let device = given.values().next().map_or(*device, |tensor| tensor.device());
        let mut admit = |info: &ValueInfo| match given.remove(&info.name[..]) {
            Some(tensor) => Ok(info.admit(tensor)?.into()),
            None => Err(invalid(format_args!("the input {:?} is missing; the model takes {}", info.name, listed()))),
        };
        let inputs = signature.inputs.iter().map(&mut admit).collect::<Result<_>>()?;
        if let Some(name) = given.keys().next() {
            return Err(invalid(format_args!("the model has no input {name:?}; it takes {}", listed())));
        }
        let mut interpreter = Interpreter::new(*slot_count, &self.weights.layers, device, caller, self.loop_steps);
        self.weights.values().for_each(|(slot, value)| interpreter.slots[slot] = Some(value.into()));
        let outputs = interpreter.run(graph, inputs)?;
        let named = signature.outputs.iter().zip(outputs);
        named.map(|(info, entry)| Ok((info.name.clone(), entry.value()?.tensor(&device)))).collect()
    }
}

impl Forward for OnnxModel {
    /// The first output of a model that has one input. It panics where [`OnnxModel::run`] would fail.
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let Signature { inputs, outputs } = self.signature();
        match self.run([(inputs.first().map_or("input", |info| &info.name), input)]) {
            Ok(results) => results[&outputs[0].name].clone(),
            Err(error) => panic!("OnnxModel: {error}"),
        }
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxModel").field("signature", self.signature()).finish_non_exhaustive()
    }
}
