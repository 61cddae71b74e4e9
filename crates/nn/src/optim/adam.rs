//! Adam, with weight decay in the gradient or apart from it.

use super::rule::{Algorithm, Hyperparams, UpdateFn, fraction, non_negative};

struct AdamRule {
    betas: (f64, f64),
    epsilon: f64,
    amsgrad: bool,
    decoupled: bool,
}

macro_rules! adam {
    ($(#[$doc:meta])* $type:ident, decay: $decay:literal, decoupled: $decoupled:literal) => {
        optimizer! {
            $(#[$doc])*
            $type,
            AdamRule = AdamRule { betas: (0.9, 0.999), epsilon: 1e-8, amsgrad: false, decoupled: $decoupled },
            weight_decay: $decay
        }

        impl $type {
            /// Sets the decay rates of the moving averages of the gradient and of its square: 0.9 and 0.999 by default.
            #[track_caller]
            pub fn betas(mut self, beta1: f64, beta2: f64) -> Self {
                self.rule().betas = (fraction("betas", beta1), fraction("betas", beta2));
                self
            }

            /// Sets what is added to the denominator: 1e-8 by default.
            #[track_caller]
            pub fn eps(mut self, epsilon: f64) -> Self {
                self.rule().epsilon = non_negative("eps", epsilon);
                self
            }

            /// Divides by the largest average square so far.
            #[track_caller]
            pub fn amsgrad(mut self) -> Self {
                self.0.assert_unused("amsgrad");
                self.rule().amsgrad = true;
                self
            }
        }
    };
}

adam! {
    /// Adam, as `torch.optim.Adam`. Weight decay, none by default, is added to the gradient.
    Adam, decay: 0.0, decoupled: false
}
adam! {
    /// Adam with decoupled weight decay, 0.01 by default, as `torch.optim.AdamW`.
    AdamW, decay: 0.01, decoupled: true
}

impl Algorithm for AdamRule {
    fn name(&self) -> &'static str {
        if self.decoupled { "AdamW" } else { "Adam" }
    }

    fn state(&self, _: bool) -> &'static [&'static str] {
        if self.amsgrad { &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] } else { &["exp_avg", "exp_avg_sq"] }
    }

    fn update(&self, hyper: &Hyperparams<'_>) -> UpdateFn {
        let (beta1, beta2) = (hyper.momentum.unwrap_or(self.betas.0), self.betas.1);
        // Both corrections are folded into two scalars, which spares each element a division.
        let [step_size, epsilon] = if let Some(steps_taken) = hyper.steps_taken() {
            let correction = |beta: f64| -((&steps_taken + 1.0) * beta.ln()).expm1();
            let root = correction(beta2).sqrt();
            [&root * hyper.rate / correction(beta1), root * self.epsilon]
        } else {
            let correction = |beta: f64| 1.0 - beta.powf((hyper.updates + 1) as f64);
            let root = correction(beta2).sqrt();
            [hyper.rate * root / correction(beta1), self.epsilon * root].map(|x| hyper.scalar(x))
        };
        let [one_minus_beta1, beta2, one_minus_beta2] = [1.0 - beta1, beta2, 1.0 - beta2].map(|x| hyper.scalar(x));
        let with_decay = Hyperparams { decay: hyper.decay.filter(|_| !self.decoupled), ..*hyper }.coupled_decay();
        let decayed = Hyperparams { decay: hyper.decay.filter(|_| self.decoupled), ..*hyper }.decoupled_decay();
        Box::new(move |weight, gradient, state| {
            let [exp_avg, exp_avg_sq, max_sq @ ..] = state else { unreachable!("Adam keeps two or three tensors") };
            let gradient = with_decay(gradient, weight);
            *exp_avg += (&gradient - &*exp_avg) * &one_minus_beta1;
            *exp_avg_sq = &*exp_avg_sq * &beta2 + &gradient * &one_minus_beta2 * &gradient;
            if let [max_sq] = max_sq {
                *max_sq = max_sq.maximum(&*exp_avg_sq);
            }
            let denominator = max_sq.first().unwrap_or(exp_avg_sq).sqrt() + &epsilon;
            decayed(weight) - &*exp_avg / denominator * &step_size
        })
    }
}
