//! Finds the norms, activations, softmax, attention, angles and shapes that an exporter took apart, and puts each back
//! together.
//!
//! Only a pattern's last node is replaced. The others are pruned, unless something else reads them.

use std::collections::{BTreeMap, HashMap};
use std::f64::consts::{PI, SQRT_2};

use tefra::DType;

use super::compile::Constant;
use super::program::{Graph, Node, Operation, Slot};
use crate::operators::{self, Attribute, Attributes, Operator, fused};
use crate::value::Host;

/// A score that is this low has no weight beside any other.
const MASKED: f64 = -1e30;

pub fn fuse(graph: &mut Graph, constants: &BTreeMap<Slot, Constant>) {
    let producers = graph.producers();
    for at in 0..graph.nodes.len() {
        let (matcher, node) = (Matcher { nodes: &graph.nodes, producers: &producers, constants }, &graph.nodes[at]);
        let patterns = [
            Matcher::norm,
            Matcher::affine,
            Matcher::gelu,
            Matcher::silu,
            Matcher::softmax,
            Matcher::attention,
            Matcher::atan2,
            Matcher::sizes,
        ];
        if let Some(Fused(operator, inputs, attributes)) = patterns.iter().find_map(|pattern| pattern(&matcher, node)) {
            let node = &mut graph.nodes[at];
            (node.operation, node.inputs, node.attributes) = (Operation::Operator(operator), inputs, attributes);
        }
    }
}

struct Fused(&'static Operator, Vec<Option<Slot>>, Attributes);

struct Matcher<'a> {
    nodes: &'a [Node],
    producers: &'a HashMap<Slot, usize>,
    constants: &'a BTreeMap<Slot, Constant>,
}

fn operands<const N: usize>(node: &Node, op_type: &str) -> Option<[Slot; N]> {
    let inputs = <[_; N]>::try_from(&node.inputs[..]).ok().filter(|_| node.op_type() == op_type)?;
    inputs.iter().all(Option::is_some).then(|| inputs.map(Option::unwrap))
}

/// The first match of a commutative operator's operands, in either order.
fn either<T>([a, b]: [Slot; 2], pattern: impl Fn(Slot, Slot) -> Option<T>) -> Option<T> {
    pattern(a, b).or_else(|| pattern(b, a))
}

impl Matcher<'_> {
    fn producer(&self, slot: Slot) -> Option<&Node> {
        Some(&self.nodes[*self.producers.get(&slot)?])
    }

    /// The operands of the node that gives a value, if it has this type.
    fn of<const N: usize>(&self, op_type: &str, slot: Slot) -> Option<[Slot; N]> {
        operands(self.producer(slot)?, op_type)
    }

    fn number(&self, slot: Slot) -> Option<f64> {
        let array =
            Some(&self.constants.get(&slot)?.array).filter(|array| array.numel() == 1 && array.shape.len() <= 1)?;
        Some(Host::of(array).ok()??.numbers[0].float())
    }

    /// Whether it is this number, as `f32` rounds it.
    fn is(&self, slot: Slot, number: f64) -> bool {
        self.number(slot).is_some_and(|found| (found - number).abs() <= 2e-7 * number.abs())
    }

    /// A value and the constant that it is multiplied by, or divided by the inverse of.
    fn scaled(&self, slot: Slot) -> Option<(Slot, f64)> {
        let float = |slot| self.number(slot).filter(|_| self.constants[&slot].array.dtype.is_float());
        let divided = self.of("Div", slot).and_then(|[x, divisor]| Some((x, float(divisor)?.recip())));
        divided.or_else(|| either(self.of("Mul", slot)?, |x, factor| Some((x, float(factor)?))))
    }

    /// The operand and the one axis of a reduction that keeps it.
    fn reduced(&self, op_type: &str, slot: Slot) -> Option<(Slot, i64)> {
        let node = self.producer(slot).filter(|node| node.op_type() == op_type)?;
        let axis = match (node.attributes.ints("axes").ok()?, node.input(1)) {
            (Some(&[axis]), None) => axis,
            (None, Some(axes)) => self.number(axes)? as i64,
            _ => return None,
        };
        node.input(0).zip((node.attributes.int("keepdims", 1).ok()? == 1).then_some(axis))
    }

    /// `x / sqrt(mean(x * x) + epsilon)`, where `x` may be `y - mean(y)`.
    fn norm(&self, node: &Node) -> Option<Fused> {
        let by_inverse = |x, inverse| {
            let divided = || self.of("Div", inverse).filter(|&[one, _]| self.is(one, 1.0)).map(|[_, root]| root);
            Some([x, self.of("Reciprocal", inverse).map(|[root]| root).or_else(divided)?])
        };
        let [x, root] = operands(node, "Div").or_else(|| either(operands(node, "Mul")?, by_inverse))?;
        let [sum] = self.of("Sqrt", root)?;
        let ((squares, axis), epsilon) =
            either(self.of("Add", sum)?, |a, b| self.reduced("ReduceMean", a).zip(self.number(b)))?;
        let is_power = self.of("Pow", squares).is_some_and(|[base, exponent]| base == x && self.is(exponent, 2.0));
        if !is_power && self.of("Mul", squares) != Some([x, x]) {
            return None;
        }
        let uncentered =
            self.of("Sub", x).filter(|&[y, mean]| self.reduced("ReduceMean", mean) == Some((y, axis))).map(|[y, _]| y);
        let attributes = Attributes::from([
            ("axis", Attribute::Int(axis)),
            ("epsilon", Attribute::Float(epsilon)),
            ("centers", Attribute::Int(uncentered.is_some().into())),
        ]);
        Some(Fused(&fused::NORM, vec![Some(uncentered.unwrap_or(x))], attributes))
    }

    /// The weight of such a norm, and then its bias.
    fn affine(&self, node: &Node) -> Option<Fused> {
        let (pair, taken) =
            operands(node, "Mul").map(|pair| (pair, 1)).or(operands(node, "Add").map(|pair| (pair, 2)))?;
        either(pair, |norm, operand| {
            let norm =
                self.producer(norm).filter(|norm| norm.op_type() == fused::NORM.name && norm.inputs.len() == taken)?;
            let inputs = [&norm.inputs[..], &[Some(operand)]].concat();
            self.constants.contains_key(&operand).then(|| Fused(&fused::NORM, inputs, norm.attributes.clone()))
        })
    }

    /// The product of `x`, `0.5` and `1 + erf(x / sqrt(2))`, in any order.
    fn gelu(&self, node: &Node) -> Option<Fused> {
        either(operands(node, "Mul")?, |product, c| {
            let [a, b] = self.of("Mul", product)?;
            [[a, b, c], [b, c, a], [c, a, b]].into_iter().find_map(|[half, first, second]| {
                either([first, second], |x, sum| {
                    let [argument] =
                        either(self.of("Add", sum)?, |erf, one| self.of("Erf", erf).filter(|_| self.is(one, 1.0)))?;
                    let (operand, factor) = self.scaled(argument)?;
                    let matches = operand == x && (factor * SQRT_2 - 1.0).abs() < 2e-7 && self.is(half, 0.5);
                    matches.then(|| Fused(&fused::GELU, vec![Some(x)], Attributes::default()))
                })
            })
        })
    }

    fn silu(&self, node: &Node) -> Option<Fused> {
        either(operands(node, "Mul")?, |x, gate| {
            (self.of("Sigmoid", gate)? == [x]).then(|| Fused(&fused::SILU, vec![Some(x)], Attributes::default()))
        })
    }

    /// `atan(y / x)`, with half a turn added or taken away where `x` is negative.
    fn atan2(&self, node: &Node) -> Option<Fused> {
        let [is_left, turned, angle] = operands(node, "Where")?;
        let ([y, x], [is_above, added, taken]) =
            (self.of("Div", self.of::<1>("Atan", angle)?[0])?, self.of("Where", turned)?);
        let steps = [
            ("Less", is_left, x, 0.0),
            ("Greater", is_above, y, 0.0),
            ("Add", added, angle, PI),
            ("Sub", taken, angle, PI),
        ];
        let matches = steps.into_iter().all(|(op_type, slot, operand, number)| {
            self.of(op_type, slot).is_some_and(|[a, b]| a == operand && self.is(b, number))
        });
        matches.then(|| Fused(&fused::ATAN2, vec![Some(y), Some(x)], Attributes::default()))
    }

    /// A list such as `[x.size(0), -1, 64]`, which takes three nodes for each size.
    fn sizes(&self, node: &Node) -> Option<Fused> {
        let is_list = node.op_type() == "Concat" && node.attributes.int("axis", 0) == Ok(0);
        let entries = (is_list && (1..=Host::MAX_ELEMENTS).contains(&node.inputs.len())).then_some(&node.inputs)?;
        let (tensors, numbers) = entries.iter().map(|&entry| self.size(entry?)).collect::<Option<_>>()?;
        Some(Fused(&fused::SIZES, tensors, Attributes::from([("numbers", Attribute::Ints(numbers))])))
    }

    /// A list of one number: a constant, or a tensor and the axis whose size it is.
    fn size(&self, slot: Slot) -> Option<(Option<Slot>, i64)> {
        let integer = |slot, shape: &[usize]| {
            let array = &self.constants.get(&slot)?.array;
            (array.dtype == DType::I64 && array.shape == shape)
                .then(|| Some(Host::of(array).ok()??.numbers[0].int()))?
        };
        let Some(list) = self.producer(slot) else { return Some((None, integer(slot, &[1])?)) };
        let is_first = list.input(1).map_or(list.attributes.ints("axes") == Ok(Some(&[0])), |axes| self.is(axes, 0.0));
        let number = list.input(0).filter(|_| list.op_type() == "Unsqueeze" && is_first)?;
        let Some(gather) = self.producer(number) else { return Some((None, integer(number, &[])?)) };
        let [shape, axis] = operands(gather, "Gather").filter(|_| gather.attributes.int("axis", 0) == Ok(0))?;
        let [x] = operands(self.producer(shape).filter(|shape| shape.attributes.values().count() == 0)?, "Shape")?;
        Some((Some(x), integer(axis, &[])?))
    }

    /// `exp(shifted) / sum(exp(shifted))`, or `shifted - log(sum(exp(shifted)))`, where `shifted` is `x - max(x)`.
    fn softmax(&self, node: &Node) -> Option<Fused> {
        let logarithm = || {
            operands(node, "Sub")
                .and_then(|[shifted, log]| Some(("LogSoftmax", [shifted, self.of::<1>("Log", log)?[0]])))
        };
        let plain =
            operands(node, "Div").and_then(|[powers, sum]| Some(("Softmax", [self.of::<1>("Exp", powers)?[0], sum])));
        let (op_type, [shifted, sum]) = plain.or_else(logarithm).filter(|_| node.opset >= 13)?;
        let ((powers, axis), [x, largest]) = (self.reduced("ReduceSum", sum)?, self.of("Sub", shifted)?);
        let matches = self.of("Exp", powers)? == [shifted] && self.reduced("ReduceMax", largest)? == (x, axis);
        let operator = operators::find(op_type).filter(|_| matches)?;
        Some(Fused(operator, vec![Some(x)], Attributes::from([("axis", Attribute::Int(axis))])))
    }

    /// `softmax(scale * query @ transposed keys + mask) @ values`.
    fn attention(&self, node: &Node) -> Option<Fused> {
        let [weights, values] = operands(node, "MatMul")?;
        let (weights, is_blind) = self.plain_weights(weights);
        let softmax = self.producer(weights)?;
        let [scores] = operands(softmax, "Softmax")?.map(|scores| self.uncast(scores));
        let axis = softmax.attributes.int("axis", if softmax.opset < 13 { 1 } else { -1 }).ok()?;
        let with_bias =
            || either(self.of("Add", scores)?, |scores, bias| Some((self.scores(scores)?, [Some(bias), None], false)));
        let with_mask = || {
            let [mask, a, b] = self.of("Where", scores)?;
            let (scores, fill, hides) = if self.number(a).is_some() { (b, a, true) } else { (a, b, false) };
            (self.number(fill)? <= MASKED).then_some((self.scores(scores)?, [Some(fill), Some(mask)], hides))
        };
        let plain = self.scores(scores).map(|scores| (scores, [None, None], false));
        let (([query, keys], scale), [bias, mask], hides) = plain.or_else(with_bias).or_else(with_mask)?;
        let attributes = Attributes::from([
            ("scale", Attribute::Float(scale)),
            ("axis", Attribute::Int(axis)),
            ("flattens", Attribute::Int((softmax.opset < 13).into())),
            ("mask_hides", Attribute::Int(hides.into())),
        ]);
        Some(Fused(&fused::ATTENTION, vec![Some(query), Some(keys), Some(values), bias, mask, is_blind], attributes))
    }

    /// A value before a cast to a float type, and before one more.
    fn uncast(&self, slot: Slot) -> Slot {
        let is_to_float = |node: &&Node| node.attributes.dtype("to").is_ok_and(|to| to.is_some_and(DType::is_float));
        let before = |slot| {
            self.producer(slot).filter(is_to_float).and_then(|node| operands(node, "Cast")).map_or(slot, |[x]| x)
        };
        before(before(slot))
    }

    /// The weights before exporters give zeros to a query that sees no key, as the kernel does unasked where they are NaN.
    /// Any other condition for those zeros comes second.
    fn plain_weights(&self, slot: Slot) -> (Slot, Option<Slot>) {
        let is_zero = |zero| self.is(self.of("CastLike", zero).map_or(zero, |[zero, _]| zero), 0.0);
        match self.of("Where", self.uncast(slot)).filter(|&[_, zero, _]| is_zero(zero)) {
            Some([is_blind, _, x]) => (self.uncast(x), (self.of("IsNaN", is_blind) != Some([x])).then_some(is_blind)),
            None => (self.uncast(slot), None),
        }
    }

    /// The query, the transposed keys and the scale of some scores. Each of the three may have a factor.
    fn scores(&self, slot: Slot) -> Option<([Slot; 2], f64)> {
        let unscaled = |slot| self.scaled(slot).unwrap_or((slot, 1.0));
        let (product, scale) = unscaled(self.uncast(slot));
        let [(query, of_query), (keys, of_keys)] = self.of("MatMul", product)?.map(unscaled);
        Some(([query, keys], scale * of_query * of_keys))
    }
}
