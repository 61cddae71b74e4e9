//! RMSprop.

use super::rule::{Algorithm, Hyperparams, UpdateFn, fraction, non_negative};

optimizer! {
    /// RMSprop, as `torch.optim.RMSprop`. Weight decay, none by default, is added to the gradient.
    RmsProp,
    RmsPropRule = RmsPropRule { alpha: 0.99, epsilon: 1e-8, momentum: 0.0, centered: false },
    weight_decay: 0.0
}

#[derive(Clone, Copy)]
struct RmsPropRule {
    alpha: f64,
    epsilon: f64,
    momentum: f64,
    centered: bool,
}

impl RmsProp {
    /// Sets the decay rate of the moving average of the squared gradient: 0.99 by default.
    #[track_caller]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.rule().alpha = fraction("alpha", alpha);
        self
    }

    /// Sets what is added to the denominator: 1e-8 by default.
    #[track_caller]
    pub fn eps(mut self, epsilon: f64) -> Self {
        self.rule().epsilon = non_negative("eps", epsilon);
        self
    }

    /// Sets the momentum: none by default.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.0.assert_unused("momentum");
        self.rule().momentum = non_negative("momentum", momentum);
        self
    }

    /// Divides by the gradient's deviation, and not by the root of its average square.
    #[track_caller]
    pub fn centered(mut self) -> Self {
        self.0.assert_unused("centered");
        self.rule().centered = true;
        self
    }
}

impl Algorithm for RmsPropRule {
    fn name(&self) -> &'static str {
        "RmsProp"
    }

    fn state(&self, schedule_has_momentum: bool) -> &'static [&'static str] {
        match (self.centered, self.momentum > 0.0 || schedule_has_momentum) {
            (false, false) => &["square_avg"],
            (false, true) => &["square_avg", "momentum_buffer"],
            (true, false) => &["square_avg", "grad_avg"],
            (true, true) => &["square_avg", "grad_avg", "momentum_buffer"],
        }
    }

    fn update(&self, hyper: &Hyperparams) -> UpdateFn {
        let Self { alpha, epsilon, momentum, centered } = *self;
        let [rate, alpha, one_minus_alpha, epsilon, momentum] =
            [hyper.rate, alpha, 1.0 - alpha, epsilon, hyper.momentum.unwrap_or(momentum)].map(|x| hyper.scalar(x));
        let with_decay = hyper.coupled_decay();
        Box::new(move |weight, gradient, state| {
            let (averages, buffer) = state.split_at_mut(1 + usize::from(centered));
            let gradient = with_decay(gradient, weight);
            averages[0] = &averages[0] * &alpha + &gradient * &one_minus_alpha * &gradient;
            let mut variance = averages[0].clone();
            if let [_, mean] = averages {
                *mean += (&gradient - &*mean) * &one_minus_alpha;
                variance -= mean.square();
            }
            let mut direction = gradient / (variance.sqrt() + &epsilon);
            if let [buffer] = buffer {
                *buffer = &*buffer * &momentum + direction;
                direction = buffer.clone();
            }
            weight - direction * &rate
        })
    }
}
