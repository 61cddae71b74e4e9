//! What layers do beyond matching PyTorch's numbers.

use tefra::nn::Attend;
use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats};

use super::{assert_mentions, assert_refused, exact};

#[test]
fn dropout_through_a_cached_plan_draws_the_masks_of_an_uncached_run() {
    alone(&[], || {
        let (layers, ones) = ([(); 2].map(|()| nn::Dropout::new(0.5)), Tensor::ones(64, &device()));
        let pair = || layers.each_ref().map(|layer| layer.forward(&ones));
        tefra::seed(3);
        let cached: Vec<_> = (0..5).flat_map(|_| pair().each_ref().map(floats)).collect();
        assert_eq!((device().counters().plans_built, device().counters().plan_hits), (1, 4));
        assert!((0..10).all(|at| !cached[..at].contains(&cached[at])));

        tefra::seed(3);
        let at_once: Vec<_> = (0..5).flat_map(|_| pair()).collect();
        assert_eq!(at_once.iter().map(floats).collect::<Vec<_>>(), cached);
        assert_eq!(device().counters().plans_built, 2);
    });
}

#[test]
fn no_norm_softmax_or_attention_cuts_the_gradient_of_the_layer_before() {
    tefra::seed(0);
    let device = device();
    let start = || nn::Sequential::new().then(nn::Linear::new(4, 4, &device));
    let models = [
        start().then(nn::LayerNorm::new(4, &device)),
        start().then(nn::RmsNorm::new(4, &device)),
        start().then(nn::GroupNorm::new(2, 4, &device)),
        start().then(nn::BatchNorm::new(4, &device).without_running_stats()),
        start().then_fn(|x| x.softmax(-1)),
        start().then_fn(|x| x.log_softmax(-1)),
        start().then(nn::MultiheadAttention::new(4, 2, &device).causal().dropout(0.1)),
    ];
    let [input, seed] = [(); 2].map(|()| Tensor::randn([4, 4, 4], &device));
    for model in models {
        let gradients = (model.forward(&input) * &seed).sum(..).backward();
        assert_eq!(gradients.len(), model.named_parameters().len(), "{model:?}");
        let first = floats(gradients.get(&model.get::<nn::Linear>(0).unwrap().weight().value()).unwrap());
        assert!(first.iter().all(|x| x.is_finite() && *x != 0.0), "{model:?}: {first:?}");
    }
}

fn decoder() -> nn::TransformerBlock {
    let block = nn::TransformerBlock::new(8, 2, 8, &device()).batch_first().causal().rotary(nn::Rotary::new(1e4));
    block.eval();
    block
}

#[test]
fn tokens_within_a_block_of_the_cache_need_no_new_plan_or_memory() {
    alone(&[], || {
        let (block, mut cache, mut tallies) = (decoder(), nn::KvCache::with_block(4096), Vec::new());
        for _ in 0..12 {
            let token = Tensor::randn([1, 1, 8], &device());
            device().reset_peak_bytes();
            floats(&no_grad(|| block.forward_with(&token, Attend::new().cache(&mut cache))));
            tallies.push(device().counters());
        }
        let (warm, last) = (tallies[4], tallies[11]);
        assert_eq!((last.plans_built, last.pipelines_built), (warm.plans_built, warm.pipelines_built));
        assert_eq!(last.live_bytes, warm.live_bytes);
        let keys = 4096 * 8 * 4;
        assert!(last.peak_bytes - last.live_bytes < keys, "the cache was copied: {last:?}");
    });
}

#[test]
fn a_padding_mask_covers_the_cached_keys() {
    tefra::seed(0);
    let (block, mut cache, tokens) = (decoder(), nn::KvCache::with_block(8), Tensor::randn([1, 3, 8], &device()));
    let padding = Tensor::from_slice(&[false, true, false], [1, 3], &device());
    let whole = block.forward_with(&tokens, Attend::new().key_padding_mask(&padding));
    let _ = block.forward_with(&tokens.narrow(1, 0, 2), Attend::new().cache(&mut cache));
    let last = block.forward_with(&tokens.narrow(1, 2, 1), Attend::new().key_padding_mask(&padding).cache(&mut cache));
    assert_close(&last, &exact(&whole.narrow(1, 2, 1)));
}

#[test]
fn a_cache_that_took_a_bad_token_fails_until_it_is_cleared() {
    let (embedding, block, mut cache) = (nn::Embedding::new(10, 8, &device()), decoder(), nn::KvCache::with_block(4));
    let next = |token: i64, cache: &mut nn::KvCache| {
        let embedded = embedding.forward(&Tensor::from_slice(&[token], [1, 1], &device()));
        no_grad(|| block.forward_with(&embedded, Attend::new().cache(cache))).to_vec::<f32>()
    };
    let first = next(1, &mut cache).unwrap();
    for token in [10, 2] {
        assert_mentions(&next(token, &mut cache).unwrap_err().to_string(), &["index 10", file!()]);
    }
    cache.clear();
    assert_eq!(next(1, &mut cache).unwrap(), first);
}

#[test]
fn a_misused_layer_panics_at_the_callers_line() {
    let device = device();
    let (flat, sequence) = (Tensor::zeros([2, 5], &device), Tensor::zeros([2, 3, 4], &device));
    let model = nn::Sequential::new().then(nn::Sequential::new().then(nn::Linear::new(4, 3, &device)));
    assert_refused(&["[2, 5]", "[3, 4]"], || model.forward(&flat));
    assert_refused(&["[2, 5]"], || nn::Conv2d::new(1, 1, 3, &device).forward(&flat));
    assert_refused(&["batch_norm", "[5]", "[4]"], || nn::BatchNorm::new(4, &device).forward(&flat));
    assert_refused(&["[2, 5]"], || nn::LayerNorm::new(4, &device).forward(&flat));
    assert_refused(&["[time, batch, 4]", "[2, 5]"], || nn::TransformerBlock::new(4, 2, 4, &device).forward(&flat));
    assert_refused(&["Lstm", "[time, batch, 4]", "[2, 5]"], || nn::Lstm::new(4, 2, &device).forward(&flat));
    assert_refused(&["[1, 3, 2]", "[2, 5]"], || nn::Gru::new(4, 2, &device).forward_with(&sequence, Some(&flat)));
    let attention = nn::MultiheadAttention::new(4, 2, &device);
    assert_refused(&["[2, 2]", "[2, 5]"], || attention.forward_with(&sequence, Attend::new().attn_mask(&flat)));
    assert_refused(&["3 heads", "width of 4"], || nn::MultiheadAttention::new(4, 3, &device));
    assert_refused(&["kernel", "[3, 0]"], || nn::Conv2d::new(1, 1, [3, 0], &device));
    assert_refused(&["4 must divide", "(4, 6)"], || nn::Conv1d::new(4, 6, 1, &device).groups(4));
    assert_refused(&["probability", "1.5"], || nn::Dropout::new(1.5));
    assert_refused(&["even width", "[2, 5]"], || nn::Rotary::new(1e4).apply(&flat, 0));
}

#[test]
fn dropout2d_drops_whole_channels_in_training_and_nothing_in_evaluation() {
    tefra::seed(0);
    let (layer, ones) = (nn::Dropout2d::new(0.75), Tensor::ones([20, 50, 2, 3], &device()));
    let dropped = floats(&layer.forward(&ones));
    assert!(dropped.chunks(6).all(|channel| channel == [0.0; 6] || channel == [4.0; 6]));
    assert!((200..300).contains(&dropped.chunks(6).filter(|channel| channel[0] > 0.0).count()));
    layer.eval();
    assert_eq!(floats(&layer.forward(&ones)), floats(&ones));
}

#[test]
fn upsample_repeats_pixels_and_identity_changes_nothing() {
    let model = nn::Sequential::new().then(nn::Upsample::new(2)).then(nn::Identity);
    let output = model.forward(&Tensor::new([[[[1.0, 2.0]]]], &device()));
    assert_eq!((output.shape(), floats(&output)), (&[1, 1, 2, 4][..], vec![1.0, 1.0, 2.0, 2.0, 1.0, 1.0, 2.0, 2.0]));
}
