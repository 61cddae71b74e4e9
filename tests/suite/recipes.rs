//! The loader, the recipes and the benchmark workloads, on the device under test.

use tefra::prelude::*;
use tefra::profile::{HostActivity, Timing};
use tefra_datasets::{FashionMnist, Loader};
use tefra_models::{Bench, Cnn, Mlp, Recipe, Training, Workload};
use tefra_tests::{alone, device, floats, panic_of};

fn weights(model: &(impl Module + ?Sized)) -> Vec<Vec<f32>> {
    model.named_parameters().iter().map(|(_, param)| floats(&param.value())).collect()
}

/// Three steps to an epoch.
fn short_epochs(steps: usize) -> Training<Mlp> {
    tefra::seed(0);
    let model = Mlp::new([1, 28, 28], 10, &device());
    let loader = Loader::new(FashionMnist::mini().test, 300).shuffled().drop_last().on(&device());
    Training::new(model, optim::AdamW::new(1e-3), loader, steps, |model, (images, labels)| {
        model.forward(&images).cross_entropy(&labels)
    })
}

#[test]
fn the_workloads_have_the_parameter_counts_of_their_pytorch_twins() {
    assert_eq!(Bench::new(Workload::Mlp, &device()).unwrap().parameter_count(), 101_770);
    assert_eq!(Cnn::new([3, 32, 32], 100, &device()).parameter_count(), 298_148);
}

#[test]
fn a_step_of_the_cnn_workload_is_one_submission_of_one_plan() {
    alone(&[], || {
        let mut bench = Bench::new(Workload::Cnn, &device()).unwrap();
        assert_eq!(bench.parameter_count(), 298_148);
        // The first step changes the weights' layout, and the plan after that is specialized at its third run.
        bench.run(3).unwrap();
        let before = device().counters();
        bench.run(2).unwrap();
        let after = device().counters();
        assert_eq!(after.submissions - before.submissions, 2);
        assert_eq!((after.plans_built, after.pipelines_built), (before.plans_built, before.pipelines_built));
    });
}

#[test]
fn images_too_small_for_the_cnn_panic_at_the_callers_line() {
    let (message, place) = panic_of(|| Cnn::new([1, 7, 28], 10, &device())).unwrap();
    assert!(message.contains("7 x 28") && place.contains("recipes.rs"), "{place}: {message}");
}

#[test]
fn a_recipe_gives_the_weights_and_the_accuracy_of_the_plain_loop() {
    let device = device();
    let mut training = Recipe::new("mlp").batch_size(2000).steps(6).start(&device).unwrap();
    while training.step().unwrap().is_some() {}

    tefra::seed(0);
    let data = FashionMnist::mini();
    let mut model = Mlp::new([1, 28, 28], 10, &device);
    let loader = Loader::new(data.train, 2000).shuffled().drop_last().on(&device);
    let mut optimizer = optim::AdamW::new(optim::OneCycle::new(3e-3, 6).rising(0.15)).weight_decay(0.01);
    for batch in (0..2).flat_map(|epoch| loader.epoch(epoch)) {
        let (images, labels) = batch.unwrap();
        let loss = model.forward(&images).cross_entropy(&labels);
        optimizer.step(&mut model, loss.backward()).unwrap();
    }
    assert!(weights(training.model()) == weights(&model));

    let (images, labels) = data.test.all(&device).unwrap();
    let accuracy = model.forward(&images).accuracy(&labels).item::<f32>().unwrap();
    assert!((training.validate().unwrap().unwrap() - f64::from(accuracy)).abs() < 1e-6);
}

#[test]
fn columns_that_a_recipe_is_given_in_several_calls_all_count() {
    let folder = tempfile::tempdir().unwrap();
    let rows: String = (0..20).map(|row| format!("{row},{row},{},{},{}\n", row % 2, row % 3, row % 2)).collect();
    std::fs::write(folder.path().join("rows.csv"), format!("a,b,c,d,y\n{rows}")).unwrap();
    let recipe = Recipe::new("mlp").data(folder.path().join("rows.csv")).target("y");
    let recipe = recipe.ignore(["a"]).ignore(["b"]).categorical(["c"]).categorical(["d"]);
    let model = recipe.start(&device()).unwrap().into_model();
    let encoding = model.encoding().unwrap();
    assert_eq!((Vec::from_iter(encoding.columns()), encoding.features()), (vec!["c", "d"], 2 + 3));
}

#[test]
fn keeping_or_reading_losses_changes_no_plan_even_across_epochs() {
    alone(&[], || {
        let mut training = short_epochs(10);
        training.step().unwrap();
        training.step().unwrap();
        let (before, mut kept) = (device().counters(), Vec::new());
        while let Some(loss) = training.step().unwrap() {
            match training.steps_done() % 4 {
                0 => kept.push(loss),
                1 => drop(loss.try_item::<f32>().unwrap()),
                2 => drop(loss.item::<f32>().unwrap()),
                _ => {}
            }
        }
        let after = device().counters();
        assert_eq!((after.submissions - before.submissions, after.plans_built), (8, before.plans_built));
        assert!(kept[1].item::<f32>().unwrap() < kept[0].item::<f32>().unwrap());
    });
}

#[test]
fn a_step_that_fails_comes_again_and_the_run_ends_as_one_that_never_did() {
    alone(&[], || {
        let (mut clean, mut troubled) = (short_epochs(4), short_epochs(4));
        while clean.step().unwrap().is_some() {}
        troubled.step().unwrap();
        device().set_memory_limit(Some(1));
        assert_eq!(troubled.step().unwrap_err().kind(), tefra::ErrorKind::OutOfMemory);
        device().set_memory_limit(None);
        while troubled.step().unwrap().is_some() {}
        assert!(weights(troubled.model()) == weights(clean.model()));
    });
}

#[test]
fn asking_for_a_batch_flushes_and_the_wait_is_filed_under_the_loop() {
    alone(&[], || {
        let device = device();
        device.profiler().set_capacity(100);
        device.profiler().set_timing(Timing::On);
        let loader = Loader::new(FashionMnist::mini().test, 250).on(&device);
        let mut sums = Vec::new();
        let line_of_the_loop = line!() + 1;
        for batch in loader.epoch(0) {
            assert_eq!(device.counters().submissions, sums.len() as u64);
            sums.push(batch.unwrap().0.sum(..));
        }
        assert_eq!((device.counters().submissions, device.counters().plans_built), (4, 1));

        let mut waits = device.profiler().host_spans();
        waits.retain(|span| span.activity == HostActivity::LoaderWait);
        assert_eq!(waits.len(), 5);
        assert!(waits.iter().all(|wait| wait.site.info().line == line_of_the_loop));
    });
}
