//! Formatting operations and counts for reports. Text from a file is untrusted, and goes through [`printable`].

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;
use tefra_attribution::printable;
use tefra_graph::{Graph, NodeId, Phase, SiteInfo};

/// A number with its noun: `1 step`, `2 steps`.
pub fn counted(number: u64, noun: &str) -> String {
    let ending = if noun.ends_with('h') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}

/// A number in few characters.
pub fn short_number(number: f64) -> String {
    if number == 0.0 || (1e-3..1e6).contains(&number.abs()) {
        (number as f32).to_string()
    } else {
        format!("{:e}", number as f32)
    }
}

/// One recorded operation, and where it came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Operation {
    /// The name of the primitive, such as `log` or `matmul`.
    pub name: String,
    /// The dtype of its result.
    pub dtype: String,
    /// The shape of its result.
    pub shape: Vec<usize>,
    /// The source file, as the compiler named it.
    pub file: String,
    /// The line; for part of a gradient, that of the forward operation.
    pub line: u32,
    /// Whether it is part of a gradient.
    pub backward: bool,
    /// The path of the innermost module around it.
    pub module: Option<String>,
    /// The user's scopes around it, outermost first.
    pub scopes: Vec<String>,
}

impl Operation {
    pub(crate) fn of(graph: &Graph, id: NodeId) -> Self {
        let (node, SiteInfo { file, line, scope, phase }) = (&graph[id], graph.sites()[id.index()].info());
        Self {
            name: match &node.op {
                tefra_graph::Op::Custom(kernel) => printable(&kernel.name),
                op => op.name().into(),
            },
            dtype: node.dtype.name().into(),
            shape: node.shape.to_vec(),
            file: file.to_string(),
            line,
            backward: phase == Phase::Backward,
            module: scope.module_path(),
            scopes: scope.labels().iter().map(|label| label.to_string()).collect(),
        }
    }

    /// Its name and type.
    pub(crate) fn signature(&self) -> String {
        format!("{} {}{:?}", self.name, self.dtype, self.shape)
    }

    /// Its line, pass and scopes.
    pub(crate) fn location(&self) -> String {
        let mut location =
            format!("{}:{}{}", printable(&self.file), self.line, if self.backward { " (backward)" } else { "" });
        let scopes: Vec<_> = self.scopes.iter().chain(&self.module).map(|name| printable(name)).collect();
        if !scopes.is_empty() {
            location += &format!(" in {}", scopes.join(" > "));
        }
        location
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.signature(), self.location())
    }
}

/// Lists the operations of a fused kernel, a line for each.
pub fn write_kernel(f: &mut fmt::Formatter<'_>, kernel: &[Operation]) -> fmt::Result {
    if !kernel.is_empty() {
        write!(f, "\nThe kernel holds:")?;
    }
    kernel.iter().try_for_each(|operation| write!(f, "\n  {operation}"))
}

/// The steps, in words.
pub fn describe_steps(steps: &RangeInclusive<u64>) -> String {
    match (*steps.start(), *steps.end()) {
        (first, last) if first == last => format!("step {first}"),
        (first, u64::MAX) => format!("step {first} or later"),
        (first, last) => format!("steps {first} to {last}"),
    }
}
