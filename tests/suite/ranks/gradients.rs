//! Several ranks compute what one process does with their items together.

use std::ops::Range;

use tefra::decisions::Topic;
use tefra::prelude::*;
use tefra::profile::{Format, HostActivity};
use tefra::ranks::World;
use tefra::{Gradients, RandomState, autocast};
use tefra_datasets::{Dataset, Loader};
use tefra_tests::{alone, device, floats, tensor};

use super::{Waves, distance, network, on_ranks, weights};

fn loss_on(model: &nn::Sequential, items: Range<usize>) -> Tensor {
    let (inputs, targets) = Waves(0).batch(&Vec::from_iter(items), &device()).unwrap();
    model.forward(&inputs).mse_loss(&targets)
}

fn flat(model: &dyn Module, gradients: &Gradients) -> Vec<f32> {
    model.named_parameters().iter().flat_map(|(_, param)| floats(gradients.get(&param.value()).unwrap())).collect()
}

/// The gradients of one process, without a replica, over the first items.
fn expected(items: usize) -> Vec<f32> {
    let model = network(0);
    flat(&model, &loss_on(&model, 0..items).backward())
}

fn reduced(ranks: usize, items: usize, bucket_bytes: usize, dtype: DType) -> Vec<f32> {
    let all = on_ranks(ranks, |world| {
        let (model, share) = (network(world.rank()), world.share_of(items));
        let mut replica = world.replicate(&model).unwrap().bucket_bytes(bucket_bytes).reduce_as(dtype);
        flat(&model, &replica.backward(&loss_on(&model, share.clone()), share.len()).unwrap())
    });
    assert!(all.iter().all(|gradients| *gradients == all[0]), "all ranks have the same bits");
    all[0].clone()
}

#[test]
fn gradients_are_those_of_the_whole_batch_however_it_divides() {
    assert_eq!(reduced(1, 7, 0, DType::F32), expected(7));
    for (ranks, items) in [(2, 8), (3, 7), (4, 3)] {
        let whole = reduced(ranks, items, 1 << 20, DType::F32);
        assert!(distance(&whole, &expected(items)) < 1e-6, "{ranks} ranks, {items} items");
    }
    assert_eq!(reduced(3, 7, 0, DType::F32), reduced(3, 7, 1 << 20, DType::F32));
}

#[test]
fn gradients_sent_as_bf16_are_rounded_twice_and_no_more() {
    let error = distance(&reduced(3, 7, 40, DType::BF16), &expected(7));
    assert!((1e-4..2.0 / 256.0).contains(&error), "{error}");
}

#[test]
fn micro_batches_count_by_their_items_even_if_the_ranks_have_different_numbers_of_them() {
    for shares in [vec![vec![0..2, 2..3, 3..9]], vec![vec![0..2, 2..3, 3..6], vec![6..8], vec![8..9, 9..9]]] {
        let all = on_ranks(shares.len(), |world| {
            let (model, (last, earlier)) = (network(0), shares[world.rank()].split_last().unwrap());
            let mut replica = world.replicate(&model).unwrap().bucket_bytes(0);
            let mut step = || {
                earlier
                    .iter()
                    .for_each(|items| replica.accumulate(loss_on(&model, items.clone()).backward(), items.len()));
                flat(&model, &replica.backward(&loss_on(&model, last.clone()), last.len()).unwrap())
            };
            [step(), step()]
        });
        assert!(all.iter().flatten().all(|gradients| distance(gradients, &expected(9)) < 1e-6));
    }
}

#[test]
fn clipped_training_and_its_losses_follow_one_process_through_an_uneven_last_batch() {
    let train = |world: World| {
        let mut model = network(world.rank());
        let loader = Loader::new(Waves(16), 7).shuffled().shared_among(&world).on(&device());
        let mut replica = world.replicate(&model).unwrap();
        let (mut optimizer, mut losses) = (optim::Sgd::new(0.5).clip_norm(0.1), Vec::new());
        for batch in (0..2).flat_map(|epoch| loader.epoch(epoch)) {
            let (inputs, targets) = batch.unwrap();
            let loss = model.forward(&inputs).mse_loss(&targets);
            let gradients = replica.backward(&loss, inputs.size(0)).unwrap();
            assert!(floats(&optim::gradient_norm(&model, &gradients).unwrap())[0] > 0.1, "the clipping acts");
            optimizer.step(&mut model, gradients).unwrap();
            losses.extend(floats(&world.mean(&loss, inputs.size(0)).unwrap()));
        }
        assert!(replica.are_identical().unwrap());
        (weights(&model), losses)
    };
    let (one, three) = (train(World::alone()), on_ranks(3, train));
    assert!(three.iter().all(|rank| *rank == three[0]));
    assert!(distance(&three[0].0, &one.0) < 1e-6 && distance(&three[0].1, &one.1) < 1e-6, "{one:?} {three:?}");
}

#[test]
fn an_overflow_on_one_rank_makes_all_skip_the_step() {
    let all = on_ranks(2, |world| {
        let mut model = network(world.rank());
        let mut replica = world.replicate(&model).unwrap();
        let (mut optimizer, before) = (optim::Sgd::new(1.0).loss_scaling(1024.0, 100), weights(&model));
        let mut step = |factor: f64| {
            let loss = autocast(DType::F16, || loss_on(&model, world.share_of(7))) * factor;
            let gradients = replica.scaled_backward(&optimizer, &loss, world.share_of(7).len()).unwrap();
            optimizer.step(&mut model, gradients).unwrap();
            (weights(&model), floats(optimizer.loss_scale().unwrap().scale())[0])
        };
        assert_eq!(step(if world.is_first() { 1.0 } else { 1e6 }), (before.clone(), 512.0));
        before.iter().zip(step(1.0).0).map(|(before, after)| before - after).collect::<Vec<_>>()
    });
    assert!(all[0] == all[1] && distance(&all[0], &expected(7)) < 5e-3, "{all:?}");
}

#[test]
fn a_parameter_has_a_gradient_if_any_rank_has_used_it() {
    let all = on_ranks(2, |world| {
        let params = [1.0, 2.0, 3.0, 4.0].map(|value| nn::Param::from_tensor(&tensor(&[value], 1)));
        params[3].freeze();
        let mut replica = world.replicate(&params).unwrap().bucket_bytes(0);
        let shared = params[0].value().square() * params[3].value() + params[0].value();
        let loss = if world.is_first() { shared } else { shared + params[1].value() * 6.0 };
        let gradients = replica.backward(&loss, 1).unwrap();
        (gradients.len(), [0, 1].map(|at| floats(gradients.get(&params[at].value()).unwrap())[0]))
    });
    assert_eq!(all, [(2, [9.0, 3.0]); 2]);
}

#[test]
fn ranks_draw_their_own_numbers_and_keep_their_own_statistics() {
    let all = on_ranks(2, |world| {
        RandomState::new(5, 0).restore();
        let norm = nn::BatchNorm::new(1, &device());
        let replica = world.replicate(&norm).unwrap();
        let _ = norm.forward(&tensor(&[0.0, 20.0 + 20.0 * world.rank() as f32], [2, 1]));
        let mean = || floats(norm.state_dict().get("running_mean").unwrap())[0];
        let means = [mean(), world.with_first_buffers(&norm, || Ok(mean())).unwrap(), mean()];

        norm.named_parameters()[0].1.assign(&tensor(&[world.rank() as f32], 1)).unwrap();
        assert!(!replica.are_identical().unwrap());
        assert_eq!(floats(&world.broadcast(&tensor(&[7.0 + world.rank() as f32], 1)).unwrap()), [7.0]);
        assert_eq!((world.sum(1.5).unwrap(), world.any(world.rank() == 1).unwrap()), (3.0, true));
        (means, floats(&Tensor::rand(4, &device())))
    });
    assert_eq!([all[0].0, all[1].0], [[1.0; 3], [2.0, 1.0, 2.0]]);
    assert_ne!(all[0].1, all[1].1);
}

#[test]
fn a_bucket_is_all_reduced_before_the_rest_of_the_pass_is_recorded_and_reports_show_it() {
    alone(&[], || {
        let session = tefra::profile::start(&device()).unwrap();
        on_ranks(2, |world| {
            let [early, late] = [2.0, 3.0].map(|value| nn::Param::from_tensor(&tensor(&[value], 1)));
            let mut replica = world.replicate(&[early.tied(), late.tied()]).unwrap().bucket_bytes(0);
            let collectives = || {
                let spans = device().profiler().host_spans();
                spans.iter().filter(|span| span.activity == HostActivity::Collective).count()
            };
            world.barrier().unwrap();
            let hidden = tefra::custom_gradient(
                [&early.value()],
                |[x]| x,
                move |gradient, _, _| {
                    // The pass stands still here, between the layers, until both ranks have done a handshake and an all-reduce.
                    let start = std::time::Instant::now();
                    while collectives() < 2 * (BEFORE_THE_PASS + 2) {
                        assert!(
                            start.elapsed().as_secs() < 120,
                            "the later layer's bucket was not all-reduced meanwhile"
                        );
                        std::thread::yield_now();
                    }
                    [gradient.clone()]
                },
            );
            let gradients = replica.backward(&(hidden * late.value()), 1).unwrap();
            assert_eq!([early, late].map(|param| floats(gradients.get(&param.value()).unwrap())), [[3.0], [2.0]]);
        });
        let report = session.finish().unwrap();
        let said = report.decisions.iter().filter(|decision| decision.topic == Topic::Collective);
        let said: Vec<_> = said.map(|decision| decision.chosen.as_str()).collect();
        assert!(said.contains(&"all-reduce bucket 1 of 2 over 2 ranks: 4 bytes of f32"), "{said:?}");
        assert!(said.contains(&"broadcast 4 bytes from rank 0"), "{said:?}");
        let mut timeline = Vec::new();
        report.write(Format::Perfetto, &mut timeline).unwrap();
        assert!(String::from_utf8(timeline).unwrap().contains(r#"{"name":"collectives"}"#));
    });
}

/// A handshake and a broadcast for each of two parameters, and a barrier.
const BEFORE_THE_PASS: usize = 5;
