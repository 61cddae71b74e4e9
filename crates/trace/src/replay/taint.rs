//! Taint tracking: following each NaN and infinity, element by element, from the operation that made it.
//!
//! Each element of a tensor has a tag. Where an operation only moves elements, running the same operation on the tags
//! moves them too; so what a `where` discards taints nothing.

use std::rc::Rc;

use tefra_graph::{Binary, DType, Graph, NodeId, Op, Reduction};
use tefra_runtime::{Result, Value};

use super::fused::view_base;
use super::op_runner::OpRunner;
use crate::host_tensor::HostTensor;

/// The number of an operation's run that made a NaN or an infinity. Earlier ones are smaller.
pub type Origin = i32;

/// Added to the origin of an infinity. Of several tags the least is passed on, so a NaN's counts before an infinity's.
const INFINITE: i32 = 1 << 30;
/// An infinity that the program asked for.
const DELIBERATE: i32 = i32::MAX - 1;
const FINITE: i32 = i32::MAX;

/// The tag of each element, for a tensor that is not all finite.
#[derive(Clone)]
pub struct Taint(Rc<[i32]>);

impl Taint {
    /// The origins of its elements, deliberate ones aside.
    pub fn origins(&self) -> impl Iterator<Item = Origin> {
        self.0.iter().filter(|&&tag| tag < DELIBERATE).map(|tag| tag % INFINITE)
    }

    /// The positions of the elements that have this origin.
    pub fn positions(&self, origin: Origin) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |&at| self.0[at] < DELIBERATE && self.0[at] % INFINITE == origin)
    }

    /// Tags a result that is not all finite. An element that inherits no origin gets `fresh`.
    pub fn of(op: &Op, result: &HostTensor, inherited: Option<&Self>, fresh: Origin) -> Self {
        let is_fill = matches!(op, Op::Scalar(_) | Op::Constant(_));
        let accumulates =
            matches!(op, Op::Matmul | Op::Conv(_) | Op::Attention(_) | Op::Reduce(Reduction::Sum | Reduction::Prod, _));
        // These give an infinity only as the identity of a maximum, or because it was handed in.
        let never_overflows = matches!(
            op,
            Op::Input(_)
                | Op::MaxPool(_)
                | Op::Reduce(Reduction::Max | Reduction::Min, _)
                | Op::Scatter(Reduction::Max | Reduction::Min)
        );
        let tag = |(at, number): (usize, f64)| {
            let kind = if number.is_nan() { 0 } else { INFINITE };
            match inherited.map_or(FINITE, |tags| tags.0[at]) {
                _ if number.is_finite() => FINITE,
                _ if is_fill => DELIBERATE,
                DELIBERATE if number.is_infinite() && !accumulates => DELIBERATE,
                FINITE if number.is_infinite() && never_overflows => DELIBERATE,
                DELIBERATE | FINITE => fresh + kind,
                earlier => earlier % INFINITE + kind,
            }
        };
        Self(result.numbers().enumerate().map(tag).collect())
    }

    /// What each element of a node's result inherits from its operands; `None` for nothing.
    pub fn inherited(
        graph: &Graph,
        id: NodeId,
        operands: &[(Value, Option<Self>)],
        cpu: &mut OpRunner,
    ) -> Result<Option<Self>> {
        let (node, site, device) = (&graph[id], graph.sites()[id.index()], cpu.device);
        // A mask is selected, or compared with. Arithmetic with a bare infinity makes one.
        let is_arithmetic = matches!(node.op, Op::Binary(op) if !matches!(op, Binary::Max | Binary::Min));
        let is_fill = |input| matches!(graph[view_base(graph, input)].op, Op::Scalar(_) | Op::Constant(_));
        let tainted = operands.iter().zip(&node.inputs).filter(|&(_, &input)| !(is_arithmetic && is_fill(input)));
        let tainted: Vec<_> =
            tainted.filter_map(|((_, tags), &input)| Some((tags.as_ref()?, &graph[input].shape))).collect();
        let Some(least) = tainted.iter().flat_map(|(tags, _)| tags.0.iter().copied()).min() else { return Ok(None) };

        let upload = |tags: &[i32]| Value::upload(device, DType::I32, bytemuck::cast_slice(tags), site);
        let download =
            |value: Value| HostTensor::read(&value).map(|array| bytemuck::pod_collect_to_vec::<_, i32>(&array.bytes));
        let mut apply = |op: Op, (tags, shape): (&Self, _)| {
            download(cpu.apply(op, &[], &[(upload(&tags.0)?, shape)], (DType::I32, &node.shape), site)?)
        };
        let mut tags = vec![FINITE; node.count()];
        match node.op {
            Op::Unary(_) | Op::Binary(_) | Op::Cast | Op::Commit => {
                for operand in tainted {
                    let broadcast = apply(Op::Expand, operand)?;
                    tags.iter_mut().zip(broadcast).for_each(|(tag, other)| *tag = other.min(*tag));
                }
            }
            Op::Reduce(_, axes) => tags = apply(Op::Reduce(Reduction::Min, axes), tainted[0])?,
            ref op
                if op.is_view()
                    || matches!(op, Op::Select | Op::Opaque | Op::Concat(_) | Op::Overwrite(_) | Op::Gather(_)) =>
            {
                let tags_of = |(value, tags): &(Value, Option<Self>)| match tags {
                    Some(tags) => upload(&tags.0),
                    None if value.dtype().is_float() => {
                        upload(&vec![FINITE; value.dense_bytes() / value.dtype().size()])
                    }
                    None => HostTensor::read(value)?.upload(device, site),
                };
                let operands = operands.iter().map(tags_of).collect::<Result<_>>()?;
                tags = download(cpu.run(graph, id, operands, DType::I32)?)?;
            }
            _ => tags.fill(least),
        }
        Ok(Some(Self(tags.into())))
    }
}
