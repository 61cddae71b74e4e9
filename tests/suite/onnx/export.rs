//! Exports, each run at other sizes than its example's: by Tefra, and by ONNX Runtime where that is installed.

use std::path::Path;

use tefra::kernel::{Glsl, Kernel};
use tefra::prelude::*;
use tefra_models::{Cnn, Inputs, Pretrained, ResNet, ResNetConfig};
use tefra_onnx::{Export, OnnxModel, Signature, export};
use tefra_tests::{cpu, floats};

use super::{assert_refused, python};

const SEQUENCE: [(usize, &str); 2] = [(0, "batch"), (1, "sequence")];

/// Requires that the file which `write` makes gives these outputs, and has nodes whose type and name start so.
#[track_caller]
fn check(
    write: impl FnOnce(&Path) -> tefra::Result<Signature>,
    inputs: &[&Tensor],
    outputs: &[Tensor],
    nodes: &[&str],
) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let signature = write(&path).unwrap();
    let inputs = Vec::from_iter(signature.inputs.iter().map(|info| &info.name[..]).zip(inputs.iter().copied()));
    let outputs = Vec::from_iter(signature.outputs.iter().map(|info| &info.name[..]).zip(outputs));
    let got = OnnxModel::open(&path, &cpu()).unwrap().run(inputs.clone()).unwrap();
    for &(name, want) in &outputs {
        let [error, largest] =
            [&got[name] - want, want.clone()].map(|x| floats(&x.to_dtype(DType::F32).abs().amax(..))[0]);
        assert!(got[name].shape() == want.shape() && error <= 1e-4 * largest, "{name}: {error} beside {largest}");
    }
    inputs
        .iter()
        .chain(&outputs)
        .for_each(|(name, tensor)| tensor.save_npy(folder.path().join(format!("{name}.npy"))).unwrap());
    if let Some(listed) = python(&["peers/onnx_exports.py".as_ref(), folder.path().as_ref()]) {
        assert!(
            nodes.iter().all(|node| listed.lines().any(|line| line.starts_with(node))),
            "expected {nodes:?} in:\n{listed}"
        );
    }
}

fn randn(shape: impl tefra::Sizes) -> Tensor {
    Tensor::randn(shape, &cpu())
}

#[test]
fn a_cnn_and_a_resnet_keep_their_layers_and_their_mode() {
    let (cnn, digits) = (Cnn::new([1, 28, 28], 10, &cpu()), randn([5, 1, 28, 28]));
    let nodes = ["Conv conv1/Conv", "Relu", "MaxPool", "Gemm out/Gemm"];
    check(|path| export(&cnn, &randn([1, 1, 28, 28]), path), &[&digits], &[cnn.forward(&digits)], &nodes);

    let (resnet, images) = (ResNet::new(&ResNetConfig::resnet18(10), &cpu()), randn([3, 3, 40, 56]));
    floats(&resnet.forward(&images));
    resnet.eval();
    let want = resnet.forward(&images);
    resnet.train();
    let any_size =
        Export::new().input_with("images", &randn([2, 3, 96, 96]), [(0, "batch"), (2, "height"), (3, "width")]);
    let write = |path: &Path| any_size.save(&resnet, |inputs| vec![resnet.forward(&inputs[0])], path);
    check(write, &[&images], &[want], &["BatchNormalization", "Conv"]);
    assert!(resnet.is_training());
}

#[test]
fn recurrent_layers_take_any_length_and_padding() {
    let model =
        (nn::Lstm::new(3, 4, &cpu()).layers(2).bidirectional().batch_first(), nn::Gru::new(8, 5, &cpu()).batch_first());
    let forward = |inputs: &[Tensor]| {
        let lengths = inputs[1].clamp_max(inputs[0].size(1));
        let (states, (hidden, cell)) = model.0.forward_padded(&inputs[0], &lengths, None);
        vec![model.1.forward(&states), hidden, cell]
    };
    let export =
        Export::new().input_with("x", &randn([2, 9, 3]), SEQUENCE).input("lengths", &Tensor::new([9_i64, 4], &cpu()));
    let inputs = [randn([3, 20, 3]), Tensor::new([20_i64, 0, 7], &cpu())];
    check(|path| export.save(&model, forward, path), &inputs.each_ref(), &forward(&inputs), &["LSTM", "GRU"]);
}

#[test]
fn a_fine_tuned_bert_and_language_models_keep_their_attention_and_norms() {
    let ids = Tensor::randint(0, 40, [3, 11], &cpu());
    let mask = Tensor::arange(11, &cpu()).lt(Tensor::new([[11_i64], [4], [9]], &cpu())).to_dtype(DType::I64);
    let (mut bert, types) = (Pretrained::open("peers/checkpoints/bert", &cpu()).unwrap(), &ids % 2);
    let logits = |bert: &Pretrained| bert.forward_with(Inputs::new(&ids).mask(&mask).with("token_types", &types));
    let mut optimizer = optim::Adam::new(1e-2);
    for _ in 0..4 {
        let loss = logits(&bert).cross_entropy(&Tensor::new([0_i64, 1, 2], &cpu()));
        optimizer.step(&mut bert, loss.backward()).unwrap();
    }
    let nodes = ["Attention encoder.layer.0", "LayerNormalization", "Gelu", "Gemm classifier/Gemm"];
    check(|path| bert.export_onnx(path), &[&ids, &mask, &types], &[bert.infer(|| logits(&bert))], &nodes);

    let padded_on_the_left = mask.flip(1);
    for family in ["llama", "gemma3"] {
        let model = Pretrained::open(Path::new("peers/checkpoints").join(family), &cpu()).unwrap();
        let want = model.infer(|| model.forward_with(Inputs::new(&ids).mask(&padded_on_the_left)));
        let nodes = ["Attention layers.0.self_attn/Attention", "RMSNormalization norm/"];
        check(|path| model.export_onnx(path), &[&ids, &padded_on_the_left], &[want], &nodes);
    }
}

#[test]
fn plain_operations_follow_their_dynamic_sizes() {
    let (kernel, slopes) = (randn([6, 6, 2]), randn(6));
    let forward = |inputs: &[Tensor]| {
        let (x, length) = (&inputs[0], inputs[0].size(1));
        let channels = x.transpose(1, 2);
        vec![
            x.mean(1) + x.var(1) * (length as f64).sqrt(),
            x.flip(1).cumsum(1).i((.., 1..)).roll(1, 2).flatten(0, 1).log_softmax(-1),
            x.matmul(&channels).tril(0).sort(-1).0.expm1().atan(),
            x.argmax(1).one_hot(64).sum(1),
            x.slice_scatter(1, length - 1, &x.narrow(1, 0, 1).trunc()).pad([1, 0, 0, 2]).unfold(1, 2, 2).amax(-1),
            channels.conv1d_with(&kernel, Some(&slopes), Conv::new().stride(2)).flatten(1, 2).softplus(),
            channels.conv1d_with(&kernel, None, Conv::new().same_padding()).group_norm(2, Some(&slopes), None, 1e-5),
            channels
                .conv_transpose1d_with(&kernel, None, ConvTranspose::new().stride(2).output_padding(1))
                .avg_pool1d(3),
            x.unsqueeze(1)
                .interpolate_with(Resize::ScaleFactor(&[2.0, 2.0]), Interpolate::new().mode(Interpolation::Linear)),
            x.scaled_dot_product_attention_with(x, x, Attention::new().attn_mask(&x.select(2, 0).gt(-1).unsqueeze(1))),
        ]
    };
    let (export, x) = (Export::new().input_with("x", &randn([2, 12, 6]), SEQUENCE), [randn([4, 17, 6])]);
    check(
        |path| export.save(&nn::Identity, forward, path),
        &x.each_ref(),
        &forward(&x),
        &["GroupNormalization", "ConvTranspose"],
    );
}

#[test]
fn what_cannot_be_right_is_refused_with_its_line_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let export = Export::new().input_with("x", &randn([2, 12]), SEQUENCE);
    let save = |forward: &dyn Fn(&Tensor) -> Tensor| {
        export.save(&nn::Identity, |x| vec![forward(&x[0])], folder.path().join("a.onnx"))
    };
    let (kernel, line) = (Kernel::new("twice", ["x"], Glsl::named("twice.comp", "void main() {}")), |line| {
        format!("export.rs:{line}: ")
    });
    let steered = |x: &Tensor| if x.sum(..).item::<f32>().unwrap() > 0.0 { x.relu() } else { -x };
    assert_refused(save(&steered), &[&line(line!() - 1), "reads a value"]);
    let custom = |x: &Tensor| kernel.call([x]);
    assert_refused(save(&custom), &[&line(line!() - 1), "custom kernel `twice`"]);
    let looped = |x: &Tensor| Tensor::stack(x.unbind(1), 0);
    assert_refused(save(&looped), &[&line(line!() - 1), "change with the size"]);
    let uploaded = |x: &Tensor| x + Tensor::new(vec![1.0; x.size(1)], &cpu());
    assert_refused(save(&uploaded), &[&line(line!() - 1), "the host makes anew"]);
    assert_refused(save(&|x| x + x.rand_like()), &["random numbers"]);
    assert_refused(save(&|x| x.reshape([2, 12])), &["it fails with batch = 3 and sequence = 9", "reshape"]);
    assert_refused(save(&|x| if x.size(1) > 20 { -x } else { x.relu() }), &["sequence = 31", "where the model's has"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
