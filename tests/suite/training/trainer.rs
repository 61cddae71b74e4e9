//! The trainer: checkpoints, logs and resuming.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tefra::prelude::*;
use tefra_datasets::{Dataset, Loader};
use tefra_models::{Metric, Trainer, Training};
use tefra_tests::{alone, device};

use super::{events, read};

/// Thirty points, each with the sign of its first coordinate as its class.
struct Points;

impl Dataset for Points {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        30
    }

    fn batch(&self, indices: &[usize], device: &Device) -> tefra::Result<Self::Batch> {
        let points: Vec<f32> = indices.iter().flat_map(|&at| [(at as f32).sin(), (at as f32).cos()]).collect();
        let classes: Vec<i64> = points.iter().step_by(2).map(|&first| i64::from(first > 0.0)).collect();
        Ok((
            Tensor::from_slice(&points, [indices.len(), 2], device),
            Tensor::from_slice(&classes, indices.len(), device),
        ))
    }
}

/// Twenty steps, seven to an epoch, with AdamW, warm-up, dropout, batch norm and shuffling.
fn training(seed: u64, device: &Device) -> Training<nn::Sequential> {
    tefra::seed(seed);
    let model = nn::Sequential::new()
        .then(nn::Linear::new(2, 8, device))
        .then(nn::BatchNorm::new(8, device))
        .then(nn::Dropout::new(0.25))
        .then(nn::Linear::new(8, 2, device));
    let optimizer = optim::AdamW::new(optim::Warmup::new(12, optim::Cosine::new(0.05, 8)));
    let loader = Loader::new(Points, 4).shuffled().drop_last().on(device);
    Training::new(model, optimizer, loader, 20, |model, (points, classes)| {
        model.forward(&points).cross_entropy(&classes)
    })
}

/// The run on the CPU, with these results of validation after each five steps.
fn validated(name: &str, results: [f64; 4]) -> Training<nn::Sequential> {
    let calls = AtomicUsize::new(0);
    let measure = move |_: &nn::Sequential| Ok(results[calls.fetch_add(1, Ordering::Relaxed)]);
    training(0, &tefra_tests::cpu()).validated_by(Metric::lower(name), measure).validate_every(5)
}

#[test]
fn ten_steps_a_save_a_new_process_and_ten_more_give_the_bits_of_twenty() {
    const SAVED: &str = "TEFRA_TEST_SAVED";
    if let Some(folder) = std::env::var_os(SAVED) {
        let mut second_half = training(0, &device());
        let halfway = nn::StateDict::load(Path::new(&folder).join("halfway"), &device()).unwrap();
        second_half.load_state_dict(&halfway).unwrap();
        assert_eq!(std::iter::from_fn(|| second_half.step().unwrap()).count(), 10);
        return second_half.state_dict().unwrap().save(Path::new(&folder).join("resumed")).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    for (steps, name) in [(20, "whole"), (10, "halfway")] {
        let mut training = training(0, &device());
        assert_eq!(std::iter::from_fn(|| training.step().unwrap()).take(steps).count(), steps);
        training.state_dict().unwrap().save(folder.path().join(name)).unwrap();
    }
    alone(&[(SAVED, folder.path().to_str().unwrap())], || ());
    assert!(read(&folder, "resumed") == read(&folder, "whole"));
}

#[test]
fn validating_logging_and_saving_change_no_weight() {
    let (device, folder) = (device(), tempfile::tempdir().unwrap());
    let mut plain = training(0, &device);
    while plain.step().unwrap().is_some() {}
    plain.save(folder.path().join("plain")).unwrap();

    let noisy =
        move |model: &nn::Sequential| Ok(model.forward(&Tensor::randn([4, 2], &device)).sum(..).item::<f32>()?.into());
    let watched = training(0, &device).validated_by(Metric::higher("sum"), noisy).validate_every(3);
    Trainer::new(watched).quiet().save_every(8).out(&folder).unwrap().run().unwrap();
    assert!(read(&folder, "model.safetensors") == read(&folder, "plain/model.safetensors"));
}

#[test]
fn the_best_model_is_kept_and_a_metrics_name_stays_text() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "a \"<b>\" &\n");
    let summary = Trainer::new(validated(name, [3.0, 1.0, 1.0, 2.0])).quiet().out(&folder).unwrap().run().unwrap();
    assert_eq!((summary.steps, summary.metric, summary.best), (20, Some(2.0), Some((10, 1.0))));

    let mut halfway = validated(name, [0.0; 4]);
    (0..10).for_each(|_| drop(halfway.step().unwrap()));
    halfway.save(folder.path().join("halfway")).unwrap();
    assert!(read(&folder, "best/model.safetensors") == read(&folder, "halfway/model.safetensors"));

    let lines = String::from_utf8(read(&folder, "metrics.jsonl")).unwrap();
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((lines.len(), &lines[5]), (24, &json!({ "step": 5, name: 3.0 })));
    assert!((lines[0]["learning_rate"].as_f64().unwrap() - 0.05 / 13.0).abs() < 1e-12, "{}", lines[0]);
    assert_eq!(lines[22]["loss"].as_f64().map(|loss| loss as f32), Some(summary.loss));
    assert!(String::from_utf8(read(&folder, "loss.svg")).unwrap().contains("a \"&lt;b&gt;\" &amp; : best 1.0000"));
}

#[test]
fn a_run_that_fails_keeps_its_checkpoint_and_resumes_to_the_same_logs() {
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    Trainer::new(validated("val", [4.0, 3.0, 2.0, 1.0])).quiet().out(&whole).unwrap().run().unwrap();
    let error = Trainer::new(validated("val", [4.0, 3.0, f64::NAN, 0.0])).quiet().out(&broken).unwrap().run();
    assert!(error.unwrap_err().to_string().contains("at step 15 is NaN"));

    let mut resumed = Trainer::new(validated("val", [2.0, 1.0, 0.0, 0.0])).quiet().resume(&broken).unwrap();
    assert_eq!(resumed.training().steps_done(), 10);
    resumed.run().unwrap();
    for name in ["checkpoint.safetensors", "metrics.jsonl", "loss.svg"] {
        assert!(read(&whole, name) == read(&broken, name), "{name}");
    }
    let (whole, broken) = (events(&whole), events(&broken));
    assert!(whole.iter().map(|(_, rest)| rest).eq(broken.iter().map(|(_, rest)| rest)));
}

#[test]
fn events_have_the_time_at_which_they_were_first_logged() {
    let now = || std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (folder, start) = (tempfile::tempdir().unwrap(), now());
    Trainer::new(validated("val", [4.0, 3.0, f64::NAN, 0.0])).quiet().out(&folder).unwrap().run().unwrap_err();
    let (before, resumed_at) = (events(&folder), now());
    Trainer::new(validated("val", [2.0, 1.0, 0.0, 0.0])).quiet().resume(&folder).unwrap().run().unwrap();
    // The header, ten losses and rates, and two validations.
    let (after, kept) = (events(&folder), 23);
    assert_eq!(after[..kept], before[..kept]);
    assert!(after[..kept].iter().all(|(time, _)| (start..=resumed_at).contains(time)));
    assert!(after.len() == 45 && after[kept..].iter().all(|(time, _)| (resumed_at..=now()).contains(time)));
}

#[test]
fn every_metric_is_logged_and_the_first_chooses_the_best_model() {
    let folder = tempfile::tempdir().unwrap();
    let both = || validated("first", [3.0, 1.0, 2.0, 2.0]).validated_by(Metric::higher("second"), |_| Ok(7.0));
    assert_eq!(Trainer::new(both()).quiet().out(&folder).unwrap().run().unwrap().best, Some((10, 1.0)));
    let log = String::from_utf8(read(&folder, "metrics.jsonl")).unwrap();
    assert!(log.contains("{\"step\":5,\"first\":3.0}\n{\"step\":5,\"second\":7.0}\n"), "{log}");
    assert_eq!(log.matches("second").count(), 4);
    Trainer::new(both()).quiet().resume(&folder).unwrap().run().unwrap();
    assert!(read(&folder, "metrics.jsonl") == log.as_bytes());
}

#[test]
fn a_folder_in_use_another_order_and_a_later_format_are_refused() {
    let (folder, cpu) = (tempfile::tempdir().unwrap(), tefra_tests::cpu());
    let refusal = |seed| Trainer::new(training(seed, &cpu)).resume(&folder).unwrap_err().to_string();
    let mut first = Trainer::new(training(0, &cpu)).quiet().out(&folder).unwrap();
    first.run().unwrap();
    assert!(refusal(0).contains("another run is writing there"));
    drop(first);
    assert!(refusal(1).contains("loader_seed was"));

    let path = folder.path().join("checkpoint.safetensors");
    let mut checkpoint = nn::StateDict::load(&path, &cpu).unwrap();
    checkpoint.set_metadata("checkpoint", "2");
    checkpoint.save(&path).unwrap();
    assert!(refusal(0).contains("checkpoint.safetensors: the checkpoint's version is \"2\""), "{}", refusal(0));
}
