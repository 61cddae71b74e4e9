//! The half copies of weights that an optimizer writes change nothing but the number of dispatches.

use tefra::prelude::*;
use tefra_tests::{alone, device};

use super::contents;

/// Who casts the weights.
#[derive(Clone, Copy)]
enum Casts {
    Autocast,
    /// The script, with `to_dtype`, which knows of no copy.
    Script,
}

type MakeOptimizer = fn() -> Box<dyn Optimizer>;

/// Each way of updating: fused into the gradient's matmul, in a flat bucket, separately after clipping, and under loss scaling.
const OPTIMIZERS: [(MakeOptimizer, DType); 4] = [
    (|| Box::new(optim::Sgd::new(0.1).momentum(0.9)), DType::BF16),
    (|| Box::new(optim::AdamW::new(0.01).clip_norm(0.5)), DType::BF16),
    (|| Box::new(optim::AdamW::new(0.01).clip_norm(0.5).allow_missing_gradients()), DType::BF16),
    (|| Box::new(optim::AdamW::new(0.01).loss_scaling(64.0, 100)), DType::F16),
];

struct Run {
    /// A convolution's weight, and then matrices.
    weights: Vec<nn::Param>,
    images: Tensor,
    optimizer: Box<dyn Optimizer>,
    half: DType,
    casts: Casts,
}

impl Run {
    fn new(kind: usize, casts: Casts, batch: usize, side: usize, matrices: usize) -> Self {
        tefra::seed(5);
        let (device, width) = (device(), 4 * side * side);
        let mut weights = vec![nn::Param::new([4, 2, 2, 2], nn::Init::normal(0.0, 0.3), &device)];
        weights.extend((0..matrices).map(|_| nn::Param::new([width, width], nn::Init::normal(0.0, 0.2), &device)));
        let images = Tensor::randn([batch, 2, side + 1, side + 1], &device).to_dtype(OPTIMIZERS[kind].1);
        tefra::flush().unwrap();
        Self { weights, images, optimizer: OPTIMIZERS[kind].0(), half: OPTIMIZERS[kind].1, casts }
    }

    fn small(kind: usize, casts: Casts) -> Self {
        Self::new(kind, casts, 64, 2, 3)
    }

    fn loss(&self, label: i64) -> Tensor {
        let weight = |param: &nn::Param| match self.casts {
            Casts::Autocast => param.value(),
            Casts::Script => param.value().to_dtype(self.half),
        };
        autocast(self.half, || {
            let features = self.images.conv2d(&weight(&self.weights[0]), None).flatten(1, -1);
            let logits = self.weights[1..].iter().fold(features, |x, param| x.linear(&weight(param), None).tanh());
            logits.cross_entropy(&Tensor::from_slice(&vec![label; logits.size(0)], logits.size(0), &device()))
        })
    }

    fn update(&mut self, loss: &Tensor) -> tefra::Result<()> {
        let gradients = if self.half == DType::F16 { self.optimizer.scaled_backward(loss) } else { loss.backward() };
        self.optimizer.step(&mut self.weights, gradients)
    }

    fn steps(&mut self, count: usize) {
        (0..count).for_each(|_| self.update(&self.loss(1)).unwrap());
    }
}

#[test]
fn whatever_happens_between_steps_the_bits_are_those_of_casting_anew() {
    alone(&[], || {
        let disturbances: [fn(&mut Run); 9] = [
            |run| run.weights[1].assign(&(run.weights[1].value() * 0.5)).unwrap(),
            |run| {
                let earlier = run.weights.state_dict();
                run.steps(2);
                run.weights.load_state_dict(&earlier).unwrap();
            },
            |run| assert!(run.update(&run.loss(99)).and_then(|()| device().synchronize()).is_err()),
            |run| {
                let overflow = if run.half == DType::F16 { f32::INFINITY } else { 1.0 };
                run.update(&(run.loss(1) * overflow)).unwrap();
            },
            |run| {
                let loss = run.loss(1);
                device().set_memory_limit(Some(0));
                assert!(run.update(&loss).is_err());
                device().set_memory_limit(None);
            },
            |run| {
                run.weights[2].freeze();
                run.steps(1);
                run.weights[2].unfreeze();
            },
            |run| {
                let loss = run.loss(1);
                assert!(loss.item::<f32>().unwrap().is_finite());
                run.update(&loss).unwrap();
            },
            |run| run.weights[3].reset(nn::Init::normal(0.0, 0.1)),
            |run| run.half = DType::F16,
        ];
        for kind in 0..OPTIMIZERS.len() {
            let [copied, cast] = [Casts::Autocast, Casts::Script].map(|casts| {
                let mut run = Run::small(kind, casts);
                disturbances.map(|disturb| {
                    run.steps(3);
                    disturb(&mut run);
                    (run.loss(1).to_bytes().unwrap(), contents(&run.weights.state_dict()))
                })
            });
            let differs = copied.iter().zip(&cast).position(|(copied, cast)| copied != cast);
            assert_eq!(differs, None, "optimizer {kind}");
        }
    });
}

#[test]
fn an_old_value_of_a_weight_is_not_read_from_the_new_copy() {
    for kind in 0..OPTIMIZERS.len() {
        let mut run = Run::small(kind, Casts::Autocast);
        run.steps(3);
        let (old, x) = (run.weights[1].value(), Tensor::ones([2, 16], &device()));
        run.steps(2);
        let matmul = |weight: &Tensor| autocast(run.half, || x.linear(weight, None)).to_bytes().unwrap();
        assert_eq!(matmul(&old), matmul(&old.to_dtype(run.half)));
        assert_ne!(matmul(&old), matmul(&run.weights[1].value()));
    }
}

#[test]
fn a_step_has_no_dispatch_that_casts_a_weight_and_needs_no_new_plan() {
    alone(&[], || {
        for kind in 0..OPTIMIZERS.len() {
            let [copied, cast] = [Casts::Autocast, Casts::Script].map(|casts| {
                let mut run = Run::small(kind, casts);
                run.steps(2);
                let before = device().counters();
                let ((), report) = tefra::profile::run(&device(), || run.steps(4)).unwrap();
                let after = device().counters();
                assert_eq!(after.plans_built, before.plans_built, "optimizer {kind}");
                let casting = report.by_kernel.iter().filter(|row| row.name.starts_with("cast"));
                (casting.map(|row| row.count).sum::<u64>(), after.dispatches - before.dispatches)
            });
            assert!(cast.0 >= 4 * 4, "optimizer {kind}: four steps with four weights");
            assert_eq!(copied, (0, cast.1 - cast.0), "optimizer {kind}");
        }
    });
}

#[test]
fn copies_raise_no_peak_that_gradients_set_and_go_with_the_optimizer() {
    // Memory is planned alike for every device, and a software driver would take minutes over these plans.
    alone(&[("TEFRA_DEVICE", "cpu")], || {
        for kind in 0..OPTIMIZERS.len() {
            for (batch, reads_loss) in [(1, false), (1, true), (256, false), (256, true)] {
                let [copied, cast] = [Casts::Autocast, Casts::Script].map(|casts| {
                    device().reset_peak_bytes();
                    let mut run = Run::new(kind, casts, batch, 6, 8);
                    for _ in 0..5 {
                        let loss = run.loss(1);
                        assert!(!reads_loss || loss.item::<f32>().unwrap().is_finite());
                        run.update(&loss).unwrap();
                    }
                    drop(run.optimizer);
                    device().counters()
                });
                // Within one flush the backward pass casts anew, so that casts are never all in memory, as copies are.
                let copies = if kind == 0 && batch > 1 && !reads_loss { 8 * 144 * 144 * 2 } else { 0 };
                let (peak, bound) = (copied.peak_bytes, cast.peak_bytes * 21 / 20 + copies);
                assert!(peak <= bound, "optimizer {kind}, batch {batch}, {reads_loss}: {peak} against {bound}");
                assert_eq!(copied.live_bytes, cast.live_bytes);
            }
        }
    });
}
