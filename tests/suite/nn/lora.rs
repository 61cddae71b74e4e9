//! LoRA and other hooks, on modules that Tefra has never seen.

use tefra::nn::{ForwardHook, Lora, Quantization, Quantize};
use tefra::prelude::*;
use tefra_tests::{device, floats};

#[derive(Module)]
struct Net {
    stem: nn::Sequential,
    blocks: Vec<(nn::Linear, Option<Box<nn::Linear>>)>,
    #[module(rename = "out")]
    head: nn::Linear,
}

impl Net {
    fn new() -> Self {
        tefra::seed(0);
        let linear = || nn::Linear::new(8, 8, &device());
        let stem = nn::Sequential::new().then(nn::ReLU).then(linear());
        Self { stem, blocks: vec![(linear(), None), (linear(), Some(linear().into()))], head: linear() }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let layers = self.blocks.iter().flat_map(|(first, second)| [first].into_iter().chain(second.as_deref()));
        self.head.forward(&layers.fold(self.stem.forward(x), |x, layer| layer.forward(&x).tanh()))
    }
}

fn trainable(model: &impl Module) -> Vec<String> {
    model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()).map(|(path, _)| path).collect()
}

#[test]
fn layers_are_found_under_the_paths_of_their_parameters() {
    let paths = Vec::from_iter(Net::new().named_layers_mut().into_iter().map(|(path, _)| path));
    assert_eq!(paths, ["stem.1", "blocks.0.0", "blocks.1.0", "blocks.1.1", "out"]);
}

#[test]
fn adapters_chosen_by_path_learn_and_merge_into_the_plain_model() {
    let (mut model, lora) = (Net::new(), Lora::new(2).targets(["stem.1", "1.1", "out"]));
    let x = Tensor::randn([4, 8], &device());
    let before = floats(&model.forward(&x));
    lora.apply(&mut model).unwrap();
    let expected =
        ["stem.1", "blocks.1.1", "out"].map(|layer| ["a", "b"].map(|side| format!("{layer}.lora.{side}.weight")));
    assert_eq!(trainable(&model), expected.concat());
    assert_eq!(floats(&model.forward(&x)), before);

    let (mut optimizer, loss) = (optim::AdamW::new(3e-2), |model: &Net| model.forward(&x).square().mean(..));
    let first = floats(&loss(&model))[0];
    for _ in 0..10 {
        let gradients = loss(&model).backward();
        optimizer.step(&mut model, gradients).unwrap();
    }
    assert!(floats(&loss(&model))[0] < 0.8 * first);
    assert_eq!(floats(&model.duplicate().forward(&x)), floats(&model.forward(&x)));

    let plain = Net::new();
    plain.load_state_dict(&lora.merged_state_dict(&model).unwrap()).unwrap();
    assert!(floats(&(plain.forward(&x) - model.forward(&x)).abs().amax(..))[0] < 1e-5);
}

#[test]
fn what_lora_cannot_do_is_refused_and_changes_nothing() {
    let mut model = Net::new();
    for (lora, words) in [(Lora::new(2).targets(["out", "ut"]), "`ut` matches no"), (Lora::new(9), "rank of 1 to 8")] {
        assert!(lora.apply(&mut model).unwrap_err().to_string().contains(words), "{words}");
        assert_eq!(trainable(&model).len(), 10);
    }
    Lora::new(2).apply(&mut model).unwrap();
    assert!(Lora::new(2).apply(&mut model).unwrap_err().to_string().contains("already"));
    model.head.quantize(&Quantization::new()).unwrap();
    assert!(Lora::new(2).merged_state_dict(&model).unwrap_err().to_string().contains("`out.weight`"));
}

#[derive(Debug, Module)]
struct Shift(#[module(rename = "shift")] nn::Param);

impl ForwardHook<nn::Linear> for Shift {
    fn forward(&self, _: &nn::Linear, input: &Tensor, inner: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        inner(input) + self.0.value()
    }
}

#[test]
fn a_hook_has_parameters_under_its_layer_and_stays_around_it_when_that_is_quantized() {
    let (mut plain, x) = (nn::Linear::new(32, 4, &device()), Tensor::randn([3, 32], &device()));
    let mut hooked = plain.duplicate();
    hooked.add_hook(Shift(nn::Param::new(4, nn::Init::constant(5.0), &device())));
    assert_eq!(trainable(&hooked), ["weight", "bias", "shift"]);
    [&mut plain, &mut hooked].into_iter().for_each(|layer| layer.quantize(&Quantization::new()).unwrap());
    assert_eq!(floats(&hooked.forward(&x)), floats(&(plain.forward(&x) + 5.0)));
}
