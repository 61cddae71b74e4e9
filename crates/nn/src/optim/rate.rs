//! A param group's learning rate: its schedule, unless a script has set one by hand.

use super::Schedule;
use super::rule::non_negative;

pub struct GroupRate {
    pub schedule: Box<dyn Schedule>,
    fixed: Option<FixedRate>,
}

#[derive(Clone, Copy)]
struct FixedRate {
    rate: f64,
    /// The step at which the schedule stopped, and whose momentum stays.
    since: u64,
}

impl GroupRate {
    pub fn new(schedule: impl Schedule + 'static) -> Self {
        Self { schedule: Box::new(schedule), fixed: None }
    }

    #[track_caller]
    pub fn at(&self, step: u64) -> f64 {
        match self.fixed {
            Some(fixed) => fixed.rate,
            None => self.schedule.rate(step),
        }
    }

    #[track_caller]
    pub fn momentum(&self, step: u64) -> Option<f64> {
        self.schedule.momentum(self.fixed.map_or(step, |fixed| fixed.since))
    }

    #[track_caller]
    pub fn set(&mut self, rate: f64, step: u64) {
        let rate = non_negative("the learning rate", rate);
        match self.schedule.feedback_mut() {
            Some(feedback) => feedback.set_rate(rate),
            None => self.fixed = Some(FixedRate { rate, since: self.fixed.map_or(step, |fixed| fixed.since) }),
        }
    }

    /// What the count of steps does not tell; nothing, for most.
    pub fn state(&self) -> RateState {
        match (self.schedule.feedback(), self.fixed) {
            (Some(feedback), _) => RateState::Feedback(feedback.state()),
            (None, Some(FixedRate { rate, since })) => RateState::Fixed(rate, since),
            (None, None) => RateState::Scheduled,
        }
    }

    /// Schedules are code, and a script may change its own. So state that this one has no use for is left out.
    pub fn load(&mut self, state: RateState) {
        self.fixed = None;
        match (state, self.schedule.feedback_mut()) {
            (RateState::Fixed(rate, since), _) => self.set(rate, since),
            (RateState::Feedback(numbers), Some(feedback)) => feedback.load_state(&numbers),
            _ => {}
        }
    }

    /// Reads what [`RateState::text`] wrote; `None` if it is damaged, or is of a schedule with other state.
    pub fn parse(&self, text: &str) -> Option<RateState> {
        match Vec::from_iter(text.split(' '))[..] {
            ["fixed", rate, since] => {
                let rate = rate.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)?;
                Some(RateState::Fixed(rate, since.parse().ok()?))
            }
            ["feedback", ref numbers @ ..] => {
                let numbers: Vec<f64> = numbers.iter().map(|number| number.parse().ok()).collect::<Option<_>>()?;
                let fits = self.schedule.feedback().is_none_or(|feedback| feedback.state().len() == numbers.len());
                fits.then_some(RateState::Feedback(numbers))
            }
            _ => None,
        }
    }
}

pub enum RateState {
    Scheduled,
    /// A rate, and the step at which the schedule stopped.
    Fixed(f64, u64),
    Feedback(Vec<f64>),
}

impl RateState {
    /// Rust prints as many digits as give back the same bits.
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Scheduled => None,
            Self::Fixed(rate, since) => Some(format!("fixed {rate:e} {since}")),
            Self::Feedback(numbers) => {
                Some(numbers.iter().fold("feedback".into(), |text, number| format!("{text} {number:e}")))
            }
        }
    }
}
