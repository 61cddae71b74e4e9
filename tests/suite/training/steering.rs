//! Metrics that end a run early, or set its rate.

use std::sync::Mutex;

use tefra::prelude::*;
use tefra_datasets::Loader;
use tefra_models::{Metric, Trainer, Training};
use tefra_tests::cpu;

use super::{logged, read};
use crate::ranks::Waves;

/// Ten epochs of two steps.
fn training(rate: impl Schedule + 'static) -> Training<nn::Linear> {
    tefra::RandomState::new(0, 0).restore();
    let (model, loader) = (nn::Linear::new(4, 2, &cpu()), Loader::new(Waves(8), 4).on(&cpu()));
    Training::new(model, optim::Sgd::new(rate), loader, 20, |model, (x, y)| model.forward(&x).mse_loss(&y))
}

/// A measure that gives these values in turn.
fn giving(values: &[f64]) -> impl Fn(&nn::Linear) -> tefra::Result<f64> + Send + use<> {
    let values = Mutex::new(Vec::from(values).into_iter());
    move |_| Ok(values.lock().unwrap().next().expect("no further validation is due"))
}

#[test]
fn a_run_stops_after_its_patience_and_a_resumed_one_stays_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let run = |values, patience| training(0.1).validated_by(Metric::lower("val"), giving(values)).stop_early(patience);
    let summary = Trainer::new(run(&[3.0, 4.0, 2.0, 2.0, 2.5], 2)).quiet().out(&folder).unwrap().run().unwrap();
    assert!(summary.stopped_early && !summary.interrupted);
    assert_eq!((summary.steps, summary.metric, summary.best), (10, Some(2.5), Some((6, 2.0))));
    assert!(read(&folder, "model.safetensors") != read(&folder, "best/model.safetensors"));

    let again = Trainer::new(run(&[], 2)).quiet().resume(&folder).unwrap().run().unwrap();
    assert_eq!((again.steps, again.stopped_early, again.loss), (10, true, summary.loss));
    let patient = Trainer::new(run(&[1.0, 1.0, 1.0, 1.0, 1.0], 4)).quiet().resume(&folder).unwrap().run().unwrap();
    assert_eq!((patient.steps, patient.stopped_early), (20, false));
}

#[test]
fn a_gain_within_min_delta_is_no_improvement_and_no_folder_is_needed() {
    let run = training(0.1).validated_by(Metric::higher("accuracy"), giving(&[0.5, 0.56, 0.62, 0.66, 0.7]));
    let summary = Trainer::new(run.stop_early_with(2, 0.1)).quiet().run().unwrap();
    assert_eq!((summary.steps, summary.stopped_early, summary.best), (10, true, Some((10, 0.7))));
}

#[test]
fn a_plateau_lowers_the_rate_and_a_resumed_run_remembers_how_long_it_has_waited() {
    let values = [3.0, 3.0, 3.0, 3.0, 3.0, 2.0, 2.0, 1.0, 1.0, 1.0];
    let run = |values: &[f64]| {
        let schedule = optim::Warmup::new(1, optim::ReduceOnPlateau::new(0.1).factor(0.5).patience(1));
        Trainer::new(training(schedule).validated_by(Metric::lower("val"), giving(values))).quiet()
    };
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    run(&values).out(&whole).unwrap().run().unwrap();
    let mut rates = logged(&whole, "learning_rate");
    rates.dedup_by_key(|(_, rate)| *rate);
    assert_eq!(rates, [(1, 0.05), (2, 0.1), (7, 0.05), (11, 0.025)]);

    run(&[&values[..4], &[f64::NAN]].concat()).out(&broken).unwrap().run().unwrap_err();
    run(&values[4..]).resume(&broken).unwrap().run().unwrap();
    assert!(["checkpoint.safetensors", "metrics.jsonl"].iter().all(|name| read(&whole, name) == read(&broken, name)));
}

#[test]
fn steering_by_a_metric_that_is_missing_or_goes_the_other_way_is_refused() {
    let refusal = |run: Training<nn::Linear>| Trainer::new(run).quiet().run().unwrap_err().to_string();
    assert!(refusal(training(0.1).stop_early(1)).contains("validated_by"));
    let opposed = training(optim::ReduceOnPlateau::new(0.1)).validated_by(Metric::higher("accuracy"), giving(&[]));
    assert!(refusal(opposed).contains("`maximize()`"));
}

#[test]
fn one_measure_gives_several_metrics_to_the_logs_the_plot_and_the_summary() {
    let (folder, metrics) = (tempfile::tempdir().unwrap(), [Metric::higher("precision"), Metric::higher("recall")]);
    let run =
        training(0.1).validated_by(Metric::lower("val"), |_| Ok(1.0)).validated_by_all(metrics, |_| Ok([0.5, 0.75]));
    assert_eq!(run.validate_all().unwrap(), [1.0, 0.5, 0.75]);
    let summary = Trainer::new(run.validate_every(10)).quiet().out(&folder).unwrap().run().unwrap();
    assert_eq!(summary.metrics, [("val".into(), 1.0), ("precision".into(), 0.5), ("recall".into(), 0.75)]);
    assert_eq!(logged(&folder, "recall"), [(10, 0.75), (20, 0.75)]);
    assert!(String::from_utf8(read(&folder, "loss.svg")).unwrap().contains("recall: best 0.7500"));
}
