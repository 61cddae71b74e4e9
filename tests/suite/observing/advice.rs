//! Performance mistakes, each of which the advice must find at its line.

use std::time::Duration;

use tefra::prelude::*;
use tefra::profile::{self, AdviceKind};
use tefra_datasets::{Dataset, Loader};
use tefra_tests::{alone, device};

use super::{TrainingLoop, here, resident};

const STEPS: usize = 12;

/// The advice for a loop, after a warm-up that builds its kernels, and the line that the loop returns.
fn advise(mut train: impl FnMut(&mut TrainingLoop) -> String) -> (Vec<(AdviceKind, String)>, String) {
    let mut trainer = TrainingLoop::new();
    (0..4).for_each(|_| trainer.update(&trainer.loss()));
    let (line, report) = profile::run(&device(), || train(&mut trainer)).unwrap();
    assert!(report.advice.iter().all(|advice| report.to_string().contains(&format!("* {}: ", advice.source))));
    (report.advice.into_iter().map(|advice| (advice.kind, advice.source)).collect(), line)
}

fn every_step(mut step: impl FnMut(&mut TrainingLoop, usize) -> String) -> impl FnMut(&mut TrainingLoop) -> String {
    move |trainer| Vec::from_iter((0..STEPS).map(|number| step(trainer, number))).swap_remove(0)
}

#[test]
fn a_read_in_the_middle_of_every_step_is_named() {
    alone(&[], || {
        let (advice, line) = advise(every_step(|trainer, _| {
            let loss = trainer.loss();
            let (_, line) = (loss.item::<f32>().unwrap(), here!());
            trainer.update(&loss);
            line
        }));
        assert_eq!(advice, [(AdviceKind::StallingRead, line)]);
    });
}

#[test]
fn a_rare_read_and_one_that_does_not_wait_draw_no_advice() {
    alone(&[], || {
        let (advice, _) = advise(every_step(|trainer, step| {
            let loss = trainer.loss();
            if step % 5 == 0 {
                loss.item::<f32>().unwrap();
            }
            trainer.update(&loss);
            loss.try_item::<f32>().unwrap();
            String::new()
        }));
        assert_eq!(advice, []);
    });
}

#[test]
fn a_shape_that_keeps_missing_the_cache_is_named() {
    alone(&[], || {
        let (advice, line) = advise(every_step(|trainer, step| {
            let (inputs, line) = (resident([20 + step, 16]).tanh(), here!());
            trainer.update(&trainer.model.forward(&inputs).square().mean(..));
            line
        }));
        assert_eq!(advice, [(AdviceKind::CacheMisses, line)]);
    });
}

struct SlowDataset;

impl Dataset for SlowDataset {
    type Batch = Tensor;

    fn len(&self) -> usize {
        STEPS
    }

    fn batch(&self, _: &[usize], _: &Device) -> tefra::Result<Tensor> {
        std::thread::sleep(Duration::from_millis(60));
        Ok(resident([8, 16]))
    }
}

#[test]
fn a_starved_loader_is_named_at_its_loop() {
    alone(&[], || {
        let (advice, line) = advise(|trainer| {
            let mut epoch = Loader::new(SlowDataset, 1).on(&device()).epoch(0);
            loop {
                let (batch, line) = (epoch.next(), here!());
                let Some(batch) = batch else { return line };
                trainer.inputs = batch.unwrap();
                trainer.update(&trainer.loss());
            }
        });
        assert_eq!(advice, [(AdviceKind::StarvedLoader, line)]);
    });
}
