//! Writing a pretrained model as an ONNX file.

use std::path::Path;

use tefra::{Result, Tensor};
use tefra_onnx::{Export, Signature};

use crate::Pretrained;
use crate::families::Inputs;

/// The inputs that have a sequence along axis 1, as `transformers` names them and as a [`Model`](crate::Model) does.
const SEQUENCES: [(&str, &str); 4] = [
    ("input_ids", ""),
    ("attention_mask", "mask"),
    ("token_type_ids", "token_types"),
    ("decoder_input_ids", "decoder_ids"),
];

impl Pretrained {
    /// Writes the network as an ONNX file that takes any batch, and texts of any length. Inputs and outputs have the names
    /// that `transformers` gives them. Tokenizing and preprocessing are not part of it.
    pub fn export_onnx(&self, path: impl AsRef<Path>) -> Result<Signature> {
        let (network, examples) = (self.network(), self.task.example_inputs(self.network())?);
        let own_name = |name: &str| SEQUENCES.iter().find(|row| row.0 == name).map(|row| row.1);
        let export = examples.iter().fold(Export::new(), |export, (name, example)| {
            export.input_with(name, example, [(0, "batch")].into_iter().chain(own_name(name).map(|_| (1, "sequence"))))
        });
        let forward = |tensors: &[Tensor]| {
            let named = examples
                .iter()
                .zip(tensors)
                .skip(1)
                .map(|((name, _), tensor)| (own_name(name).unwrap_or(name), tensor));
            self.task.named_outputs(
                network,
                named.fold(Inputs::new(&tensors[0]), |inputs, (name, tensor)| inputs.with(name, tensor)),
            )
        };
        let names = network.infer(|| forward(&Vec::from_iter(examples.iter().map(|example| example.1.clone()))));
        let outputs = |inputs: &[Tensor]| forward(inputs).into_iter().map(|(_, output)| output).collect();
        export.outputs(names.into_iter().map(|(name, _)| name)).save(self, outputs, path)
    }
}
