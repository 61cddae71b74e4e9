use tefra::nn::Attend;
use tefra::prelude::*;
use tefra_tests::{device, floats};

use super::{assert_matches, reference};

/// Loads PyTorch's state under PyTorch's names, and compares outputs, every gradient, and the buffers afterwards.
#[track_caller]
fn check<M: Module>(case: &str, module: M, run: impl Fn(&M, &[Tensor]) -> Vec<Tensor>) {
    let part = |name: &str| reference(&format!("{case}/{name}"));
    let list = |name: &str| part(name).into_iter().map(|(_, tensor)| tensor).collect::<Vec<_>>();
    module.load_state_dict(&part("state")).unwrap();
    let inputs: Vec<_> =
        list("input").into_iter().map(|x| if x.dtype().is_float() { x.with_grad() } else { x }).collect();
    let outputs = run(&module, &inputs);
    let loss = outputs.iter().zip(list("seed")).map(|(output, seed)| (output * seed).sum(..)).reduce(|a, b| a + b);
    let gradients = loss.unwrap().backward();

    assert_eq!(outputs.len(), list("output").len());
    for (output, want) in outputs.iter().zip(list("output")) {
        assert_matches(&format!("{case}: an output"), output, &want);
    }
    let state = module.state_dict();
    let mut leaves: nn::StateDict = module.named_parameters().into_iter().map(|(path, p)| (path, p.value())).collect();
    leaves.extend(inputs.into_iter().enumerate().map(|(number, input)| (number.to_string(), input)));
    assert_eq!(gradients.len(), part("gradient").len());
    for (name, want) in part("gradient") {
        let got = gradients.get(leaves.get(&name).unwrap()).unwrap();
        assert_matches(&format!("{case}: the gradient of {name}"), got, &want);
    }
    for (name, want) in part("after") {
        assert_matches(&format!("{case}: {name}"), state.get(&name).unwrap(), &want);
    }
}

fn forward(module: &impl Forward, inputs: &[Tensor]) -> Vec<Tensor> {
    vec![module.forward(&inputs[0])]
}

fn train_twice_then_evaluate(module: &(impl Forward + Module), batches: &[Tensor]) -> Vec<Tensor> {
    let mut outputs = vec![module.forward(&batches[0]), module.forward(&batches[1])];
    module.eval();
    outputs.push(module.forward(&batches[2]));
    outputs
}

#[test]
fn convolutions_match_pytorch() {
    check("conv1d", nn::Conv1d::new(4, 6, 3, &device()).same_padding().dilation(2).groups(2), forward);
    let transposed = nn::ConvTranspose2d::new(4, 2, [3, 2], &device()).stride(2).padding(1).output_padding(1).groups(2);
    check("conv_transpose2d", transposed, forward);
}

#[test]
fn a_sequence_of_pools_norms_and_activations_matches_pytorch() {
    let device = device();
    let model = nn::Sequential::new()
        .then(nn::Conv2d::new(2, 4, 3, &device).padding(1).without_bias())
        .then(nn::GroupNorm::new(2, 4, &device))
        .then(nn::SiLU)
        .then(nn::MaxPool2d::new(3).stride(2).padding(1))
        .then(nn::AvgPool2d::new(2).stride(1).padding(1).count_include_pad(false))
        .then(nn::AdaptiveAvgPool2d::new([2, 1]))
        .then(nn::Flatten::new())
        .then(nn::RmsNorm::new(8, &device))
        .then(nn::GELU)
        .then(nn::Linear::new(8, 3, &device))
        .then(nn::Sigmoid);
    check("sequential", model, forward);
}

#[test]
fn an_embedding_with_a_padding_row_matches_pytorch() {
    check("embedding", nn::Embedding::new(5, 3, &device()).padding_idx(1), forward);
}

#[test]
fn batch_norm_and_its_running_statistics_match_pytorch() {
    check("batch_norm", nn::BatchNorm::new(2, &device()), train_twice_then_evaluate);
    let plain = nn::BatchNorm::new(3, &device()).eps(1e-2).momentum(0.3).without_affine();
    check("batch_norm_1d", plain, train_twice_then_evaluate);
}

#[test]
fn lstm_matches_pytorch() {
    check("lstm", nn::Lstm::new(3, 2, &device()).layers(2).bidirectional(), |lstm, inputs| {
        let (output, (hidden, memory)) = lstm.forward_with(&inputs[0], Some((&inputs[1], &inputs[2])));
        vec![output, hidden, memory]
    });
    check("lstm_plain", nn::Lstm::new(3, 4, &device()).without_bias().batch_first(), forward);
}

#[test]
fn gru_matches_pytorch() {
    check("gru", nn::Gru::new(3, 2, &device()).batch_first().bidirectional().layers(2), |gru, inputs| {
        let (output, hidden) = gru.forward_with(&inputs[0], Some(&inputs[1]));
        vec![output, hidden]
    });
}

#[test]
fn attention_with_masks_matches_pytorch() {
    check("cross_attention", nn::MultiheadAttention::new(6, 3, &device()), |attention, inputs| {
        let rest = Attend::new().key_value(&inputs[1], &inputs[2]).attn_mask(&inputs[3]).key_padding_mask(&inputs[4]);
        vec![attention.forward_with(&inputs[0], rest)]
    });
    check("self_attention", nn::MultiheadAttention::new(6, 3, &device()).batch_first(), |attention, inputs| {
        vec![attention.forward_with(&inputs[0], Attend::new().attn_mask(&inputs[1]))]
    });
}

#[test]
fn rotary_attention_with_grouped_heads_matches_pytorch_with_and_without_a_cache() {
    let attention = |rotary| {
        nn::MultiheadAttention::new(16, 4, &device()).kv_heads(2).without_bias().batch_first().causal().rotary(rotary)
    };
    check("rotary", attention(nn::Rotary::new(100.0)), forward);
    check("rotary_interleaved", attention(nn::Rotary::new(100.0).interleaved()), forward);
    check("rotary", attention(nn::Rotary::new(100.0)), |attention, inputs| {
        let mut cache = nn::KvCache::with_block(4);
        let pieces = inputs[0].split_with_sizes([2, 1, 2], 1);
        vec![Tensor::cat(pieces.iter().map(|piece| attention.forward_with(piece, Attend::new().cache(&mut cache))), 1)]
    });
}

#[test]
fn the_transformer_block_matches_pytorch() {
    let block = || nn::TransformerBlock::new(6, 2, 8, &device()).dropout(0.0);
    check("block", block(), forward);
    let like_gpt = block().activation(Tensor::gelu).eps(1e-3).batch_first().norm_first().without_bias().causal();
    check("block_norm_first", like_gpt, forward);
}

#[test]
fn the_decoder_block_matches_pytorch() {
    let block = || nn::TransformerDecoderBlock::new(6, 2, 8, &device()).dropout(0.0);
    check("decoder", block(), |block, inputs| vec![block.forward(&inputs[0], &inputs[1])]);
    let causal = block().activation(Tensor::gelu).eps(1e-3).batch_first().norm_first().without_bias().causal();
    check("decoder_norm_first", causal, |block, inputs| {
        vec![block.forward_with(&inputs[0], Attend::new(), &inputs[1], Attend::new().key_padding_mask(&inputs[2]))]
    });
}

#[test]
fn layers_over_volumes_and_sequences_match_pytorch() {
    let device = device();
    let volumes = nn::Sequential::new()
        .then(nn::Conv3d::new(2, 4, [2, 3, 3], &device).padding(1).groups(2))
        .then(nn::InstanceNorm::new(4, &device).affine())
        .then(nn::PRelu::new(4, &device))
        .then(nn::MaxPool3d::new(2).stride(1))
        .then(nn::ConvTranspose3d::new(4, 2, 2, &device).stride([2, 1, 1]).output_padding([1, 0, 0]))
        .then(nn::AvgPool3d::new(2).stride(1).padding(1).count_include_pad(false))
        .then(nn::AdaptiveMaxPool3d::new([3, 4, 3]))
        .then(nn::AdaptiveAvgPool3d::new(2));
    check("volumes", volumes, forward);
    let sequences = nn::Sequential::new()
        .then(nn::WeightNorm::new(nn::ConvTranspose1d::new(2, 3, 3, &device).stride(2)))
        .then(nn::MaxPool1d::new(2).ceil_mode(true))
        .then(nn::WeightNorm::new(nn::Conv1d::new(3, 2, 2, &device)))
        .then(nn::AvgPool1d::new(3).stride(1))
        .then(nn::AdaptiveMaxPool1d::new(4))
        .then(nn::AdaptiveAvgPool1d::new(3));
    check("sequences", sequences, forward);
}

#[test]
fn instance_norm_and_spectral_norm_keep_their_estimates_as_pytorch_does() {
    let device = device();
    let norm = nn::InstanceNorm::new(2, &device).eps(1e-3).track_running_stats(0.3);
    check("instance_norm", norm, train_twice_then_evaluate);
    check("spectral_linear", nn::SpectralNorm::new(nn::Linear::new(5, 4, &device)), train_twice_then_evaluate);
    check("spectral_transposed", nn::SpectralNorm::new(nn::ConvTranspose1d::new(2, 3, 2, &device)), forward);
}

#[test]
fn bags_of_embeddings_match_pytorch() {
    check("bag_mean", nn::EmbeddingBag::new(5, 3, &device()).padding_idx(1), forward);
    check("bag_sum", nn::EmbeddingBag::new(5, 3, &device()).mode(BagMode::Sum), |bags, inputs| {
        vec![bags.forward_with(&inputs[0], Some(&inputs[1]), Some(&inputs[2]))]
    });
}

#[test]
fn recurrent_cells_match_pytorch() {
    check("rnn_cell", nn::RnnCell::new(3, 2, &device()).without_bias().relu(), |cell, inputs| {
        vec![cell.forward(&inputs[0], Some(&cell.forward(&inputs[0], None)))]
    });
    check("gru_cell", nn::GruCell::new(3, 2, &device()), |cell, x| vec![cell.forward(&x[0], Some(&x[1]))]);
    check("lstm_cell", nn::LstmCell::new(3, 2, &device()), |cell, inputs| {
        let (hidden, memory) = cell.forward(&inputs[0], None);
        <[Tensor; 2]>::from(cell.forward(&inputs[0], Some((&hidden, &memory)))).into()
    });
}

#[test]
fn fresh_layers_have_the_spread_of_pytorchs() {
    tefra::seed(0);
    let device = device();
    let model = nn::Sequential::new()
        .then(nn::Linear::new(20, 300, &device))
        .then(nn::Conv2d::new(8, 300, 3, &device).groups(2))
        .then(nn::ConvTranspose2d::new(2, 300, 2, &device))
        .then(nn::Embedding::new(2, 300, &device).padding_idx(0))
        .then(nn::BatchNorm::new(3, &device))
        .then(nn::Gru::new(5, 100, &device))
        .then(nn::TransformerBlock::new(256, 2, 300, &device));
    let (state, spreads) = (model.state_dict(), reference("initial"));
    assert_eq!(state.len(), spreads.len());
    for (path, want) in spreads {
        let (elements, want) = (floats(state.get(&path).unwrap()), floats(&want)[0]);
        let got = (elements.iter().map(|x| x * x).sum::<f32>() / elements.len() as f32).sqrt();
        // The smallest random tensor has 256 elements, whose spread has a standard error of 3%.
        assert!((got - want).abs() <= 0.12 * want, "{path}: {got}, expected {want}");
    }
}
