//! The log of decisions.

use tefra::decisions::{Decision, Topic};
use tefra_tests::{alone, device, floats};

use super::{TrainingLoop, here, resident, submit};

/// The decisions about a topic while `work` runs.
fn decided(topic: Topic, work: impl FnOnce()) -> Vec<Decision> {
    let log = device().decisions();
    log.set_capacity(0);
    log.set_capacity(100);
    work();
    log.decisions().into_iter().filter(|decision| decision.topic == topic).collect()
}

#[test]
fn the_log_is_off_until_asked_then_bounded_and_its_loss_shows() {
    alone(&[], || {
        let (log, x) = (device().decisions(), resident([4]));
        // Enough for the plan to be made and specialized, after which every flush decides the same.
        (0..4).for_each(|_| submit(&x));
        assert_eq!((log.capacity(), log.published(), log.decisions()), (0, 0, Vec::new()));
        log.set_capacity(3);
        submit(&x);
        assert_eq!(log.published(), log.decisions().len() as u64);
        (0..9).for_each(|_| submit(&x));
        let kept = log.decisions();
        assert_eq!(kept.iter().filter(|decision| decision.topic == Topic::Flush).count(), 3);
        assert_eq!(log.published(), 1 + 10 * kept.len() as u64 / 3);
        log.set_capacity(0);
        assert_eq!(log.decisions(), []);
    });
}

#[test]
fn the_choice_of_device_is_logged_though_it_came_before_the_log() {
    alone(&[], || {
        let choice = &decided(Topic::Device, || ())[0];
        assert!(choice.chosen.starts_with(&device().to_string()) && choice.because == device().reason(), "{choice}");
    });
}

#[test]
fn each_flush_says_why_and_at_which_line() {
    alone(&[], || {
        let (mut trainer, mut line) = (TrainingLoop::new(), String::new());
        trainer.update(&trainer.loss());
        let flushes = decided(Topic::Flush, || {
            line = (trainer.loss().item::<f32>(), here!()).1;
            trainer.update(&trainer.loss());
            submit(&trainer.inputs);
        });
        let reasons: Vec<_> = flushes.iter().map(|flush| &flush.because).collect();
        assert_eq!(reasons, ["a pending tensor was read", "an optimizer step ended", "the script asked for it"]);
        assert_eq!(flushes[0].source.unwrap().to_string(), line);
    });
}

#[test]
fn a_cache_miss_says_what_differed_and_a_hit_says_nothing() {
    alone(&[], || {
        submit(&resident([4]));
        let misses = decided(Topic::Cache, || [4, 5].into_iter().for_each(|size| submit(&resident([size]))));
        assert!(misses.len() == 1 && misses[0].because.contains("shape [5] where it had [4]"), "{misses:?}");
    });
}

#[test]
fn a_fusion_that_is_made_or_refused_is_logged_with_its_dispatch() {
    alone(&[], || {
        let x = resident([16, 16]);
        let fusions = decided(Topic::Fusion, || drop(floats(&x.matmul(&x).exp().matmul(&x))));
        let made = fusions.iter().find(|fusion| fusion.chosen == "one kernel for 2 operations");
        let refused = fusions.iter().find(|fusion| fusion.instead_of == "keeping it in registers");
        assert!([made, refused].iter().all(|fusion| fusion.is_some_and(|it| it.dispatch.is_some())), "{fusions:#?}");
    });
}

#[test]
fn kernels_layouts_and_reuse_are_logged_with_their_dispatch_and_line() {
    alone(&[], || {
        let (images, weight) = (resident([2, 4, 12, 12]), resident([4, 4, 3, 3]));
        let work = || drop(floats(&(0..4).fold(images.clone(), |x, _| x.conv2d(&weight, None).relu())));
        for topic in [Topic::Kernel, Topic::Layout, Topic::Reuse] {
            let decisions = decided(topic, work);
            assert!(!decisions.is_empty(), "{topic}");
            for decision in &decisions {
                assert!(decision.dispatch.is_some() && decision.source.unwrap().to_string().starts_with(file!()));
                assert!(![&decision.chosen, &decision.instead_of, &decision.because].contains(&&String::new()));
            }
            let has_figures = decisions.iter().any(|decision| decision.required.and(decision.available).is_some());
            assert!(has_figures || topic != Topic::Reuse, "{decisions:#?}");
        }
    });
}
