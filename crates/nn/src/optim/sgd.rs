//! Stochastic gradient descent.

use super::rule::{Algorithm, Hyperparams, UpdateFn, non_negative};

optimizer! {
    /// Stochastic gradient descent, as `torch.optim.SGD`. By default it has no momentum and no weight decay; decay is
    /// added to the gradient.
    Sgd, SgdRule = SgdRule::default(), weight_decay: 0.0
}

#[derive(Default)]
struct SgdRule {
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl Sgd {
    /// Sets the momentum.
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.0.assert_unused("momentum");
        self.rule().momentum = non_negative("momentum", momentum);
        self
    }

    /// Leaves this share of each gradient after the first out of the momentum.
    #[track_caller]
    pub fn dampening(mut self, dampening: f64) -> Self {
        assert!(!self.rule().nesterov || dampening == 0.0, "dampening: Nesterov momentum takes none");
        self.rule().dampening = non_negative("dampening", dampening);
        self
    }

    /// Uses Nesterov's momentum.
    ///
    /// # Panics
    /// If no momentum has been set, or dampening has.
    #[track_caller]
    pub fn nesterov(mut self) -> Self {
        let has_momentum = self.rule().momentum > 0.0 || self.0.groups[0].rate.momentum(0).is_some();
        assert!(has_momentum && self.rule().dampening == 0.0, "nesterov: set a momentum first, and no dampening");
        self.rule().nesterov = true;
        self
    }
}

impl Algorithm for SgdRule {
    fn name(&self) -> &'static str {
        "Sgd"
    }

    fn state(&self, schedule_has_momentum: bool) -> &'static [&'static str] {
        if self.momentum > 0.0 || schedule_has_momentum { &["momentum_buffer"] } else { &[] }
    }

    fn update(&self, hyper: &Hyperparams<'_>) -> UpdateFn {
        let (with_decay, nesterov) = (hyper.coupled_decay(), self.nesterov);
        let rate = hyper.scalar(hyper.rate);
        let momentum = hyper.scalar(hyper.momentum.unwrap_or(self.momentum));
        let gradient_weight = (self.dampening > 0.0).then(|| match hyper.steps_taken() {
            Some(steps_taken) => steps_taken.eq(0.0).where_cond(1.0, 1.0 - self.dampening),
            None => hyper.scalar(if hyper.updates == 0 { 1.0 } else { 1.0 - self.dampening }),
        });
        Box::new(move |weight, gradient, state| {
            let mut direction = with_decay(gradient, weight);
            if let [buffer] = state {
                let fresh = gradient_weight.as_ref().map_or_else(|| direction.clone(), |share| &direction * share);
                *buffer = &*buffer * &momentum + fresh;
                direction = if nesterov { direction + &*buffer * &momentum } else { buffer.clone() };
            }
            weight - direction * &rate
        })
    }
}
