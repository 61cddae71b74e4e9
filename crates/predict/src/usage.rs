//! What a program asked of a metered dry device.

use std::sync::Arc;

use tefra_decisions::{Explanation, FlushReason};
use tefra_machine::Route;
use tefra_runtime::machine::{HeldTensors, Usage, largest_tensors};
use tefra_schedule::Pricing;

use crate::backward::BackwardStats;

pub struct LoggedFlush {
    pub reason: FlushReason,
    pub explanation: Arc<Explanation>,
    pub pricing: Arc<Pricing>,
    pub operations: usize,
    pub submissions: usize,
    pub backward: BackwardStats,
    /// The transfers since the previous flush.
    pub transfers: Vec<Route>,
}

#[derive(Default)]
pub struct UsageLog {
    flushes: Vec<LoggedFlush>,
    transfers: Vec<Route>,
    /// The most bytes in the main space.
    pub peak: u64,
    /// The bytes of the plan that needs the most.
    plan_peak: u64,
    /// What that plan holds.
    pub largest: Vec<HeldTensors>,
}

impl UsageLog {
    pub fn record(&mut self, usage: Usage<'_>) {
        match usage {
            Usage::Allocation(bytes) => self.peak = self.peak.max(bytes),
            Usage::Plan(bytes, schedule, flush) => {
                self.peak = self.peak.max(bytes);
                if bytes > self.plan_peak {
                    (self.plan_peak, self.largest) = (bytes, largest_tensors(&schedule.explanation, flush.graph));
                }
            }
            Usage::Transfer(route) => self.transfers.push(route),
            // Initializing a parameter is no part of a step.
            Usage::Launch(_, _, flush, _) if flush.reason == FlushReason::Initializer => {}
            Usage::Launch(schedule, pricing, flush, routes) => self.flushes.push(LoggedFlush {
                reason: flush.reason,
                explanation: schedule.explanation.clone(),
                pricing: pricing.clone(),
                operations: flush.graph.nodes().len(),
                submissions: schedule.plan.batches.len(),
                backward: BackwardStats::of(flush, &schedule.explanation, pricing),
                transfers: self.transfers.drain(..).chain(routes).collect(),
            }),
        }
    }

    /// The flushes of each step. A step ends with an optimizer's flush; without an optimizer, each flush is a step.
    pub fn steps(&self) -> Vec<&[LoggedFlush]> {
        let is_update = |flush: &LoggedFlush| flush.reason == FlushReason::OptimizerStep;
        let is_training = self.flushes.iter().any(is_update);
        let ends_step = |flush: &LoggedFlush| is_update(flush) || !is_training;
        self.flushes.split_inclusive(ends_step).filter(|step| step.last().is_some_and(ends_step)).collect()
    }
}
