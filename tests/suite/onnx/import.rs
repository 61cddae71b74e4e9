//! Files that others wrote, as modules.

use std::path::Path;

use tefra::device::DeviceType;
use tefra::nn::{LayerMut, Quantization, Quantize};
use tefra::prelude::*;
use tefra::profile;
use tefra_onnx::{Export, OnnxModel, read_tensor};
use tefra_tests::{alone, cpu, device, floats, onnx_cases, shared_data};

use super::encoding::{self, field, int, list, node, number};
use super::{assert_refused, python};

/// A model with its test's inputs.
fn open(name: &str) -> (OnnxModel, Vec<Tensor>) {
    let folder = Path::new("peers/onnx").join(name);
    let model = OnnxModel::open(folder.join("model.onnx"), &device()).unwrap();
    let read = |number| read_tensor(folder.join(format!("test_data_set_0/input_{number}.pb")), &device()).unwrap();
    let inputs = (0..model.signature().inputs.len()).map(read).collect();
    (model, inputs)
}

fn output(model: &OnnxModel, inputs: &[Tensor]) -> Tensor {
    model.run(["input", "mask"].into_iter().zip(inputs)).unwrap()["output"].clone()
}

#[test]
fn networks_and_control_flow_give_the_outputs_of_onnx_runtime() {
    let outcome = onnx_cases::run(Path::new("peers/onnx"), &device()).unwrap();
    assert_eq!(outcome.passed, 14, "{outcome:#?}");
}

#[test]
fn onnxs_node_tests_pass_or_are_refused_by_name() {
    // A software driver takes many minutes to compile their kernels.
    let Some(script) = shared_data("onnx_cases.py").filter(|_| device().report().device_type != DeviceType::Software)
    else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    if python(&[script.as_ref(), folder.path().as_ref()]).is_some() {
        let outcome = onnx_cases::run(folder.path(), &device()).unwrap();
        assert!(
            outcome.wrong.is_empty() && outcome.passed >= 1790,
            "{} passed, and {:#?}",
            outcome.passed,
            outcome.wrong
        );
    }
}

#[test]
fn attention_that_was_taken_apart_is_one_kernel_under_its_nodes_name() {
    alone(&[], || {
        for (name, node) in [("bert-script", "attention/self/MatMul"), ("llama", "node_"), ("vit", "node_")] {
            let (model, inputs) = open(name);
            let (_, report) = profile::run(&device(), || floats(&no_grad(|| output(&model, &inputs)))).unwrap();
            let kernels = Vec::from_iter(report.by_kernel.iter().map(|row| &row.name));
            assert!(kernels.iter().any(|kernel| kernel.starts_with("attention")), "{name}: {kernels:?}");
            assert!(report.by_module.iter().any(|row| row.name.contains(node)), "{name}: {report}");
            assert!(
                report.by_source.iter().all(|row| row.name.contains("import.rs") || row.name == "(copies)"),
                "{name}: {report}"
            );
        }
    });
}

#[test]
fn arithmetic_on_sizes_reads_nothing_so_an_imported_model_is_exported_again() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["bert-script", "llama"] {
        let ((model, inputs), axes) = (open(name), [(0, "batch"), (1, "sequence")]);
        let export = Export::new().input_with("input", &inputs[0], axes).input_with("mask", &inputs[1], axes);
        let saved = export.save(&model, |inputs| vec![output(&model, inputs)], folder.path().join(name));
        assert_eq!(saved.unwrap().outputs[0].to_string(), "output: f32[batch, 4]");
    }
}

#[test]
fn an_imported_network_is_fine_tuned() {
    for name in ["mobilenet", "vit", "bert-script"] {
        let (mut model, inputs) = open(name);
        let (labels, before) = (Tensor::new([2_i64, 0, 1], &device()), model.state_dict());
        let (mut optimizer, mut losses) = (optim::Adam::new(0.02), Vec::new());
        for _ in 0..30 {
            let loss = output(&model, &inputs).cross_entropy(&labels);
            optimizer.step(&mut model, loss.backward()).unwrap();
            losses.extend(floats(&loss));
        }
        assert!(losses[29] < losses[0] / 2.0, "{name}: {losses:?}");
        let changed = model
            .named_parameters()
            .into_iter()
            .filter(|(path, param)| floats(&param.value()) != floats(before.get(path).unwrap()));
        assert!(changed.count() + 1 >= model.named_parameters().len(), "{name}");
    }
}

#[test]
fn matmuls_by_weights_are_linear_layers_that_take_adapters_and_quantization() {
    let (mut model, inputs) = open("bert-script");
    let (before, mut adapted) = (output(&model, &inputs), model.duplicate());
    nn::Lora::new(2).targets(["query", "value"]).apply(&mut adapted).unwrap();
    assert_eq!(adapted.named_parameters().iter().filter(|(_, param)| param.is_trainable()).count(), 4);
    let layers = model.named_layers_mut();
    assert_eq!((layers.len(), &layers[0].0[..]), (6, "model.encoder.layer.0.attention.self.query"));
    for (_, layer) in layers {
        let LayerMut::Linear(layer) = layer else { panic!("only linear layers are found") };
        layer.quantize(&Quantization::new()).unwrap();
    }
    let error = floats(&(output(&model, &inputs) - before).abs().amax(..))[0];
    assert!(error > 0.0 && error < 0.1, "{error}");
}

#[test]
fn a_wrong_input_is_named() {
    let (model, inputs) = open("bert-script");
    let (ids, mask) = (("input", &inputs[0]), ("mask", &inputs[1]));
    assert_refused(model.run([ids]), &["\"mask\" is missing", "mask: i64[batch, sequence]"]);
    assert_refused(model.run([ids, mask, ("types", &inputs[1])]), &["no input \"types\""]);
    assert_refused(
        model.run([ids, ("mask", &inputs[1].to_dtype(DType::F32))]),
        &["mask: i64[batch, sequence]", "f32[3, 7]"],
    );
    let long = inputs[1].repeat([1, 2]);
    assert_refused(model.run([("input", &long), ("mask", &long)]), &["the node \"/model/"]);
}

#[test]
fn the_angle_of_a_silent_spectrum_is_zero() {
    let (model, inputs) = open("spectra");
    assert_eq!(floats(&model.run([("x", &inputs[0].zeros_like())]).unwrap()["angles"]), [0.0; 16]);
}

#[test]
fn resized_bytes_saturate_where_a_cubic_overshoots() {
    let cubic = field(5, [field(1, "mode"), field(4, "cubic"), number(20, 3)].concat());
    let nodes = [node("Cast", &["x"], "bytes", &int("to", 2)), node("Resize", &["bytes", "", "scales"], "y", &cubic)];
    let model = encoding::open(tempfile::tempdir().unwrap().path(), &nodes, &list("scales", &[2.0]), &[]).unwrap();
    let resized = model.forward(&Tensor::new([0.0, 0.0, 255.0, 255.0], &cpu()));
    assert_eq!(resized.to_vec::<u8>().unwrap(), [0, 0, 0, 58, 197, 255, 255, 255]);
}
