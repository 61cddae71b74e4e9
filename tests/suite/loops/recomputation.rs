//! A step that would not fit is made to, with the same bits.

use tefra::device::DeviceType;
use tefra::prelude::*;
use tefra::{ErrorKind, RandomState, Result};
use tefra_models::{Gemma3, Gemma3Config, Gpt, GptConfig};
use tefra_tests::{alone, device};

#[derive(Clone, Copy, Debug)]
enum Case {
    GptWithDropout,
    AdaptersOverNf4,
    ConvolutionsInMicroBatches,
}

/// Two steps, in which activations outweigh all else. Returns the weights and the buffers.
fn train(case: Case, device: &Device) -> Result<Vec<Tensor>> {
    let ids = |shape: &[usize]| Tensor::randint(0, 10, shape, device);
    match case {
        Case::GptWithDropout => {
            steps(Gpt::new(&GptConfig::new(10, 64, 8, 2, 16).dropout(0.1), device), &[ids(&[8, 64])], DType::F32)
        }
        Case::AdaptersOverNf4 => {
            let mut model = Gemma3::new(&Gemma3Config::new(10, 128, 8, 2, 64).sliding_window(40).mlp_width(64), device);
            for (_, layer) in model.named_layers_mut().into_iter().filter(|(path, _)| path != "lm_head") {
                if let nn::LayerMut::Linear(layer) = layer {
                    layer.pack(nn::BlockFormat::Nf4)?;
                }
            }
            nn::Lora::new(2).except("lm_head").apply(&mut model)?;
            steps(model, &[ids(&[4, 128])], DType::BF16)
        }
        Case::ConvolutionsInMicroBatches => {
            let block = |layers: nn::Sequential, _| {
                layers
                    .then(nn::Conv2d::new(10, 10, 3, device).padding(1))
                    .then(nn::BatchNorm::new(10, device))
                    .then(nn::ReLU)
            };
            let model = (0..12).fold(nn::Sequential::new(), block).then_fn(|x| x.mean([2, 3]));
            steps(model, &[0; 2].map(|_| Tensor::randn([8, 10, 16, 16], device)), DType::F32)
        }
    }
}

fn steps(mut model: impl Module + Forward, inputs: &[Tensor], precision: DType) -> Result<Vec<Tensor>> {
    let device = &inputs[0].device();
    let mut optimizer = optim::Sgd::new(0.1);
    device.synchronize()?;
    for _ in 0..2 {
        let of_batch = |input: &Tensor| {
            let logits = autocast(precision, || model.forward(input).flatten(0, -2));
            logits.cross_entropy(&Tensor::randint(0, 10, logits.size(0), device)).backward()
        };
        let mut total = of_batch(&inputs[0]);
        inputs[1..].iter().for_each(|input| total.accumulate(of_batch(input)));
        optimizer.step(&mut model, total)?;
    }
    Ok(model.state_dict().into_iter().map(|(_, tensor)| tensor).collect())
}

/// The bits of the results, and the peak.
fn within(limit: Option<usize>, case: Case) -> Result<(Vec<u8>, usize)> {
    device().set_memory_limit(limit);
    device().reset_peak_bytes();
    let state = RandomState::new(0, 0).apply(|| train(case, &device()))?;
    let bits = state.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()?.concat();
    Ok((bits, device().counters().peak_bytes as usize))
}

#[test]
fn a_step_under_a_limit_has_the_bits_of_one_without() {
    alone(&[], || {
        let all = [(Case::GptWithDropout, 35), (Case::AdaptersOverNf4, 40), (Case::ConvolutionsInMicroBatches, 70)];
        for (case, least) in
            all.into_iter().take(if device().report().device_type == DeviceType::Software { 1 } else { 3 })
        {
            let (bits, peak) = within(None, case).unwrap();
            for percent in [90, least] {
                let limited = within(Some(peak * percent / 100), case);
                assert!(
                    limited.as_ref().is_ok_and(|(limited, _)| *limited == bits),
                    "{case:?} in {percent}%: {:?}",
                    limited.err()
                );
            }
            assert_eq!(within(Some(peak / 20), case).unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
    });
}

#[test]
fn the_profile_says_what_was_recomputed_where_and_at_what_cost() {
    alone(&[], || {
        let peak = within(None, Case::GptWithDropout).unwrap().1;
        let report = |limit| tefra::profile::run(&device(), || within(limit, Case::GptWithDropout).unwrap()).unwrap().1;
        assert!(!report(None).to_string().contains("recomputed"));
        let report = report(Some(peak / 2));
        assert!(
            report
                .notices
                .iter()
                .any(|notice| notice.contains("(recomputed)") && notice.contains("% of the busy time"))
        );
        let decisions = report.decisions.iter().map(|decision| serde_json::json!(**decision));
        let recomputed = Vec::from_iter(
            decisions.filter(|decision| decision["chosen"].as_str().unwrap().starts_with("recompute matmul")),
        );
        assert!(!recomputed.is_empty(), "{report}");
        assert!(recomputed.iter().all(|decision| decision["source"].as_str().unwrap().contains("gpt2.rs")
            && decision["required"].as_u64() > Some(0)));
    });
}

#[test]
fn a_rehearsal_recomputes_for_a_small_machine() {
    let rehearse = |capacity: u64| {
        let machine = crate::machines::card(&format!("capacity: {capacity} B,"), "capacity: 64 KiB");
        tefra::machine::rehearse(&machine, |device| train(Case::GptWithDropout, device).map(drop)).unwrap()
    };
    let roomy = rehearse(1 << 30);
    let tight = rehearse(roomy.peak_bytes / 2);
    assert!(tight.fits && tight.dispatches > roomy.dispatches, "{tight}");
}
