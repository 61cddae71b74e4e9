//! Decisions and the explanations of plans, to and from the format. They only describe a run, so an unknown name from a
//! newer Tefra is read as the most general known one, and the file stays usable.

use tefra_decisions::{
    CacheMiss, Decision, Explanation, FlushReason, MemoryRole, PeakBuffer, PlanDecision, StepInfo, Topic,
};
use tefra_graph::NodeId;
use tefra_profiler::HostActivity;

use crate::format;

/// A function from an enum to its names, and the inverse.
macro_rules! names {
    ($name:ident, $parse:ident, $type:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        pub fn $name(value: $type) -> &'static str {
            match value { $($type::$variant => $text,)* _ => "other" }
        }

        pub fn $parse(name: &str) -> Option<$type> {
            match name { $($text => Some($type::$variant),)* _ => None }
        }
    };
}

names!(reason_name, parse_reason, FlushReason {
    Read = "read", Requested = "requested", OptimizerStep = "optimizer_step", NextBatch = "next_batch",
    NodeBudget = "node_budget", ByteBudget = "byte_budget", OtherThread = "other_thread", Initializer = "initializer",
    Replay = "replay", Bucket = "bucket", HeadStart = "head_start", Gradients = "gradients",
});
names!(topic_name, parse_topic, Topic {
    Device = "device", Flush = "flush", Cache = "cache", Simplify = "simplify", Fusion = "fusion", Kernel = "kernel",
    Layout = "layout", Reuse = "reuse", Batch = "batch", Admission = "admission", Transfer = "transfer",
    Collective = "collective",
});
names!(activity_name, parse_activity, HostActivity {
    Schedule = "schedule", Compile = "compile", Launch = "launch", Read = "read", Upload = "upload",
    LoaderWait = "loader_wait", Collective = "collective", RankWait = "rank_wait",
});
names!(role_name, parse_role, MemoryRole { Input = "input", Output = "output", Temporary = "temporary" });

impl From<&Decision> for format::Decision {
    fn from(decision: &Decision) -> Self {
        Self {
            topic: topic_name(decision.topic).into(),
            chosen: decision.chosen.as_str().into(),
            instead_of: decision.instead_of.as_str().into(),
            because: decision.because.as_str().into(),
            required: decision.required,
            available: decision.available,
            dispatch: None,
            node: None,
        }
    }
}

impl From<&format::Decision> for Decision {
    fn from(stored: &format::Decision) -> Self {
        let topic = parse_topic(&stored.topic).unwrap_or(Topic::Kernel);
        let mut decision = Self::new(topic, &*stored.chosen, &*stored.instead_of, &*stored.because);
        (decision.required, decision.available) = (stored.required, stored.available);
        decision
    }
}

impl From<&Explanation> for format::Plan {
    fn from(explanation: &Explanation) -> Self {
        let decision = |choice: &PlanDecision| format::Decision {
            dispatch: choice.step.map(|step| step as u32),
            node: choice.node.map(|node| node.0),
            ..(&choice.decision).into()
        };
        let dispatch = |step: &StepInfo| format::Dispatch {
            label: (*step.label).into(),
            operations: step.operations.iter().map(|(name, node)| ((**name).into(), node.0)).collect(),
            main: step.main.0,
            level: step.level,
            flops: step.flops,
            bytes: step.bytes,
        };
        let buffer = |held: &PeakBuffer| format::PeakBuffer {
            node: held.node.0,
            bytes: held.bytes,
            role: role_name(held.role).into(),
        };
        Self {
            decisions: explanation.choices.iter().map(decision).collect(),
            dispatches: explanation.steps.iter().map(dispatch).collect(),
            peak: explanation.peak.iter().map(buffer).collect(),
        }
    }
}

impl format::Plan {
    /// The explanation, and the number of nodes that a graph needs for all its references to hold.
    pub fn read(&self) -> Result<(Explanation, usize), String> {
        if self.decisions.iter().filter_map(|decision| decision.dispatch).any(|at| at as usize >= self.dispatches.len())
        {
            return Err("a decision names a dispatch that the plan lacks".into());
        }
        let mut nodes = 0;
        let mut node = |number: u32| {
            nodes = nodes.max(number as usize + 1);
            NodeId(number)
        };
        let mut explanation = Explanation::default();
        for stored in &self.decisions {
            let step = stored.dispatch.map(|step| step as usize);
            explanation.choices.push(PlanDecision { decision: stored.into(), step, node: stored.node.map(&mut node) });
        }
        for stored in &self.dispatches {
            explanation.steps.push(StepInfo {
                label: (*stored.label).into(),
                operations: stored.operations.iter().map(|(name, number)| ((**name).into(), node(*number))).collect(),
                main: node(stored.main),
                level: stored.level,
                flops: stored.flops,
                bytes: stored.bytes,
            });
        }
        for stored in &self.peak {
            let role = parse_role(&stored.role).unwrap_or(MemoryRole::Temporary);
            explanation.peak.push(PeakBuffer { node: node(stored.node), bytes: stored.bytes, role });
        }
        Ok((explanation, nodes))
    }
}

impl From<&CacheMiss> for format::CacheMiss {
    fn from(miss: &CacheMiss) -> Self {
        let CacheMiss { difference, node, shape_changed } = miss;
        Self { difference: difference.as_str().into(), node: node.map(|node| node.0), shape_changed: *shape_changed }
    }
}

impl From<&format::CacheMiss> for CacheMiss {
    fn from(miss: &format::CacheMiss) -> Self {
        Self { difference: miss.difference.0.clone(), node: miss.node.map(NodeId), shape_changed: miss.shape_changed }
    }
}
