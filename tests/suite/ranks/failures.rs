//! Whatever goes wrong on one rank, all end with its cause, and none hangs.

use tefra::ErrorKind;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::Loader;
use tefra_tests::{alone, device, tensor};

use super::{Waves, on_ranks, outcomes};

/// The one error that a script gives on three ranks, and from then on.
fn common_error(script: impl Fn(&World) -> tefra::Result<()> + Sync) -> String {
    let errors = on_ranks(3, |world| [script(&world).unwrap_err(), world.barrier().unwrap_err()]).concat();
    assert!(errors.iter().all(|error| *error == errors[0] && error.kind() == ErrorKind::Ranks), "{errors:?}");
    errors[0].to_string()
}

#[test]
fn a_disagreement_names_the_rank_and_the_first_fact_that_differs() {
    let more = |world: &World| usize::from(world.rank() == 2);
    assert_eq!(
        common_error(|world| world.replicate(&nn::Linear::new(4, 2 + more(world), &device())).map(drop)),
        "the ranks disagree while comparing their models: rank 0 has `weight` as f32[2, 4], and rank 2 has `weight` as \
         f32[3, 4]"
    );
    let error = common_error(|world| {
        Loader::new(Waves(9 + more(world)), 3).shared_among(world).on(&device()).epoch(0).next().unwrap().map(drop)
    });
    assert!(error.ends_with("starting an epoch: rank 0 has 9 items, and rank 2 has 10 items"), "{error}");
    let error = common_error(|world| {
        let params = [1.0, 2.0].map(|value| nn::Param::from_tensor(&tensor(&[value], 1)));
        params[..more(world)].iter().for_each(Module::freeze);
        world.replicate(&params)?.backward(&(params[0].value() * params[1].value()), 1).map(drop)
    });
    assert!(error.contains("rank 0 has a trainable `0` of shape [1] in bucket 1, and rank 2 has nothing"), "{error}");
    let error = common_error(|world| if more(world) == 1 { world.barrier() } else { world.sum(1.0).map(drop) });
    assert!(error.contains("rank 0 is all-reducing a number, and rank 2 is waiting at a barrier"), "{error}");
}

#[test]
fn a_bad_index_on_one_rank_reaches_all_with_its_line() {
    let error = common_error(|world| {
        let embedding = nn::Embedding::new(3, 2, &device());
        let ids = Tensor::from_slice(&[2 * world.rank() as i64], 1, &device());
        world.replicate(&embedding)?.backward(&embedding.forward(&ids).square().sum(..), 1).map(drop)
    });
    assert!(error.starts_with("rank 2 failed: ") && error.contains("index 4") && error.contains(file!()), "{error}");
}

#[test]
fn a_rank_that_leaves_or_panics_ends_the_others() {
    let second_does = |end: fn(World)| {
        let all = outcomes(2, |world| {
            if world.is_first() {
                return world.barrier();
            }
            end(world);
            Ok(())
        });
        all[0].as_ref().unwrap().clone().unwrap_err().to_string()
    };
    assert!(second_does(drop).starts_with("rank 1 left the job while rank 0 was waiting at a barrier"));
    assert_eq!(second_does(|world| drop(world.fail("the disk is full"))), "rank 1 failed: the disk is full");
    assert!(second_does(|_world| std::panic::resume_unwind(Box::new(()))).starts_with("rank 1 failed: it panicked"));

    let all = outcomes(2, |world| {
        let (param, rank) = (nn::Param::from_tensor(&tensor(&[1.0], 1)), world.rank());
        let backward = move |gradient: &Tensor, _: [Tensor; 1], _: &Tensor| match rank {
            0 => [gradient.clone()],
            _ => std::panic::resume_unwind(Box::new(())),
        };
        world.replicate(&param)?.backward(&tefra::custom_gradient([&param.value()], |[x]| x, backward), 1)
    });
    let error = all[0].as_ref().unwrap().clone().unwrap_err().to_string();
    assert!(error.starts_with("rank 1 failed: its backward pass panicked"), "{error}");
}

#[test]
fn a_step_with_no_item_anywhere_is_an_error() {
    for ranks in [1, 2] {
        let errors = on_ranks(ranks, |world| {
            let param = nn::Param::from_tensor(&tensor(&[1.0], 1));
            world.replicate(&param).unwrap().backward(&param.value(), 0).unwrap_err().to_string()
        });
        assert!(errors.len() == ranks && errors.iter().all(|error| error.contains("no item on any rank")));
    }
}

#[test]
fn a_script_built_without_mpi_refuses_to_be_one_of_several() {
    alone(&[("SLURM_STEP_NUM_TASKS", "4")], || {
        let error = tefra::ranks::init().unwrap_err().to_string();
        assert!(
            error.contains("one of 4 (SLURM_STEP_NUM_TASKS is set)") && error.contains("--features mpi"),
            "{error}"
        );
    });
}
