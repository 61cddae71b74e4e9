//! Merges the drafts of several sizes into one graph that takes any.

use std::collections::{HashMap, HashSet};

use tefra::{DType, Result, Tensor};
use tefra_tensor::internal::identity;

use super::draft::{AttributeValue, Draft, Entry, Id, Item, refusal};
use super::formula::Formula;
use super::probes::Example;
use crate::array::data_type;
use crate::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};
use crate::signature::{Dimension, ValueInfo};
use crate::value::{Host, Number};

/// A graph, and the weights that are still to be added to its initializers.
pub struct Merged {
    pub graph: GraphProto,
    pub weights: Vec<(String, Tensor)>,
}

struct Merger<'a> {
    drafts: &'a [Draft],
    merged: Merged,
    /// That of each entry so far.
    names: Vec<String>,
    taken: HashSet<String>,
    /// The paths of the model's tensors, by their identity.
    paths: HashMap<usize, &'a str>,
    /// Each size that differs between the drafts, with the first value and axis that has it.
    sizes: Vec<Vec<i64>>,
    holders: Vec<(Id, usize)>,
    /// The names of constants, and of arithmetic on sizes, by what they are.
    known: HashMap<String, String>,
}

pub fn merge(
    drafts: &[Draft],
    examples: &[Example],
    output_names: &[String],
    paths: HashMap<usize, &str>,
) -> Result<Merged> {
    let (first, numbered) = (&drafts[0], |at| if at == 0 { "output".into() } else { format!("output_{at}") });
    let count = first.outputs.len();
    ensure!(
        count > 0 && [0, count].contains(&output_names.len()),
        "it gives {count} outputs, and {} are named",
        output_names.len()
    );
    let outputs = Vec::from_iter((0..count).map(|at| output_names.get(at).cloned().unwrap_or_else(|| numbered(at))));
    let taken = HashSet::from_iter(
        examples.iter().map(|example| &example.name).chain(&outputs).cloned().chain([String::new()]),
    );
    ensure!(taken.len() == examples.len() + count + 1, "its inputs and outputs do not each have a name of their own");

    drafts.iter().try_for_each(|other| check_alike(first, other))?;

    let merged = Merged { graph: GraphProto { name: "main".into(), ..GraphProto::default() }, weights: Vec::new() };
    let (names, sizes, holders, known) = Default::default();
    let mut merger = Merger { drafts, merged, names, taken, paths, sizes, holders, known };
    for (id, entry) in first.entries.iter().enumerate() {
        let name = match entry.item {
            Item::Input(number) => examples[number].name.clone(),
            _ => merger.entry(id, entry)?,
        };
        merger.names.push(name);
        merger.note_sizes(id);
    }
    merger.merged.graph.input =
        examples.iter().enumerate().map(|(id, example)| merger.info(id, &example.name, examples).encode()).collect();
    for (name, &id) in outputs.iter().zip(&first.outputs) {
        let (info, input) = (merger.info(id, name, examples).encode(), vec![merger.names[id].clone()]);
        merger.merged.graph.output.push(info);
        merger.push_node(name.clone(), "Identity", input, Vec::new());
    }
    Ok(merger.merged)
}

/// Fails at the first entry in which two drafts differ by more than numbers.
fn check_alike(first: &Draft, other: &Draft) -> Result<()> {
    let is_alike = |own: &Item, other: &Item| match (own, other) {
        (Item::Input(_), Item::Input(_))
        | (Item::NextOutput, Item::NextOutput)
        | (Item::Weight(_), Item::Weight(_)) => true,
        (Item::Node(own), Item::Node(other)) => own == other,
        (Item::Numbers(own), Item::Numbers(other)) | (Item::Shape(own), Item::Shape(other)) => {
            (own.dtype, &own.shape) == (other.dtype, &other.shape)
        }
        _ => false,
    };
    let common =
        first.entries.iter().zip(&other.entries).take_while(|(own, other)| is_alike(&own.item, &other.item)).count();
    let differing = first.entries.get(common).or(other.entries.get(common));
    let Some(entry) = differing.or(first.entries.last().filter(|_| first.outputs != other.outputs)) else {
        return Ok(());
    };
    let cause = "the operations here change with the size of a dynamic axis, as in a loop over it or a branch on it; fix that axis";
    Err(refusal(entry.site, cause))
}

impl Merger<'_> {
    fn unique(&mut self, wanted: &str) -> String {
        let mut names = [wanted.into()].into_iter().chain((1..).map(|number| format!("{wanted}_{number}")));
        let name: String = names.find(|name| !self.taken.contains(name)).expect("some number is free");
        self.taken.insert(name.clone());
        name
    }

    /// A node has the name of its first output.
    fn push_node(&mut self, name: String, op_type: &str, input: Vec<String>, attribute: Vec<AttributeProto>) -> String {
        let (op_type, output) = (op_type.into(), vec![name.clone()]);
        self.merged.graph.node.push(NodeProto {
            name: name.clone(),
            op_type,
            input,
            output,
            attribute,
            ..NodeProto::default()
        });
        name
    }

    fn entry(&mut self, id: Id, Entry { item, site, .. }: &Entry) -> Result<String> {
        let mut hosts = Vec::new();
        for draft in self.drafts {
            match (item, &draft.entries[id].item) {
                (Item::Weight(own), Item::Weight(other)) if !is_same(own, other)? => {
                    let cause = "this uses a tensor that the host makes anew for each size or call; make it with Tensor::arange and \
                                 other operations, or make it an input";
                    return Err(refusal(*site, cause));
                }
                (_, Item::Numbers(host) | Item::Shape(host)) => hosts.push(host),
                _ => {}
            }
        }
        Ok(match item {
            Item::Node(node) => {
                let module = site.info().scope.module_path().unwrap_or_default();
                let name = self.unique(&format!("{module}/{}", node.op_type));
                let inputs = node.inputs.iter().map(|input| input.map_or(String::new(), |id| self.names[id].clone())).collect();
                self.push_node(name, node.op_type, inputs, node.attributes.clone())
            }
            Item::NextOutput => {
                let name = self.unique(&self.names[id - 1].clone());
                self.merged.graph.node.last_mut().expect("a node comes before").output.push(name.clone());
                name
            }
            Item::Weight(tensor) => {
                let name = self.unique(self.paths.get(&identity(tensor)).unwrap_or(&"tensor"));
                self.merged.weights.push((name.clone(), tensor.clone()));
                name
            }
            _ => self.numbers(&hosts, matches!(item, Item::Shape(_))).ok_or_else(|| {
                refusal(*site, "a number here depends on the size of a dynamic axis, and no sum, product or power of sizes gives it")
            })?,
        })
    }

    /// The sizes of a captured value's axes, each in every draft.
    fn axes_of(&self, id: Id) -> Vec<Vec<i64>> {
        let shapes = Vec::from_iter(self.drafts.iter().filter_map(|draft| Some(&draft.entries[id].spec.as_ref()?.1)));
        let rank =
            shapes.iter().map(|shape| shape.len()).min().filter(|_| shapes.len() == self.drafts.len()).unwrap_or(0);
        (0..rank).map(|axis| shapes.iter().map(|shape| shape[axis] as i64).collect()).collect()
    }

    fn note_sizes(&mut self, id: Id) {
        for (axis, sizes) in self.axes_of(id).into_iter().enumerate() {
            if sizes.iter().any(|&size| size != sizes[0]) && !self.sizes.contains(&sizes) {
                self.sizes.push(sizes);
                self.holders.push((id, axis));
            }
        }
    }

    fn info(&self, id: Id, name: &str, examples: &[Example]) -> ValueInfo {
        let dimension = |(axis, sizes): (usize, Vec<i64>)| {
            let Some(position) = self.sizes.iter().position(|known| *known == sizes) else {
                return Dimension::Fixed(sizes[0] as usize);
            };
            let (holder, held) = self.holders[position];
            let given = examples.get(holder).and_then(|example| example.axes.iter().find(|(axis, _)| *axis == held));
            Dimension::Dynamic(given.map_or_else(|| format!("{name}_{axis}"), |(_, name)| name.clone()))
        };
        let dtype = self.drafts[0].entries[id].spec.as_ref().expect("inputs and outputs are captured values").0;
        ValueInfo {
            name: name.into(),
            dtype,
            shape: Some(self.axes_of(id).into_iter().enumerate().map(dimension).collect()),
        }
    }

    fn constant(&mut self, host: &Host) -> String {
        let (key, name) = (format!("{host:?}"), format!("constant_{}", self.known.len()));
        if let Some(name) = self.known.get(&key) {
            return name.clone();
        }
        let (name, dims) = (self.unique(&name), host.shape.iter().map(|&size| size as i64).collect());
        let (data_type, raw_data) = (data_type(host.dtype), Some(host.to_bytes().into()));
        self.merged.graph.initializer.push(TensorProto {
            name: name.clone(),
            dims,
            data_type,
            raw_data,
            ..TensorProto::default()
        });
        self.known.entry(key).or_insert(name).clone()
    }

    /// A node that computes with sizes, unless there is one like it.
    fn arithmetic(&mut self, op_type: &str, inputs: Vec<String>, attributes: Vec<AttributeProto>) -> String {
        let key = format!("{op_type}{inputs:?}{attributes:?}");
        if let Some(name) = self.known.get(&key) {
            return name.clone();
        }
        let name = self.unique(&format!("sizes/{op_type}"));
        self.known.insert(key, name.clone());
        self.push_node(name, op_type, inputs, attributes)
    }

    /// A scalar or a list, from its value in each draft.
    fn numbers(&mut self, hosts: &[&Host], mut may_infer: bool) -> Option<String> {
        let Host { dtype, shape, numbers } = hosts[0];
        if hosts.iter().all(|host| host.to_bytes() == hosts[0].to_bytes()) {
            return Some(self.constant(hosts[0]));
        }
        let mut parts = Vec::new();
        for at in 0..numbers.len() {
            let values = Vec::from_iter(hosts.iter().map(|host| host.numbers[at]));
            let is_fixed = values.iter().all(|&value| value == values[0]);
            parts.push(match Formula::fit(&values, &self.sizes).filter(|_| !is_fixed) {
                Some(formula) => self.formula(formula, *dtype),
                None if is_fixed => self.constant(&Host::ints([values[0].int()])),
                None => std::mem::take(&mut may_infer).then(|| self.constant(&Host::ints([-1])))?,
            });
        }
        Some(match shape.is_empty() {
            true => self.arithmetic("Squeeze", parts, Vec::new()),
            false => self.arithmetic("Concat", parts, vec![0_usize.named("axis")]),
        })
    }

    /// As a list of one number.
    fn formula(&mut self, formula: Formula, dtype: DType) -> String {
        let (Formula::Affine { factors, .. } | Formula::Power { factors, .. }) = &formula;
        let sizes = Vec::from_iter(factors.iter().map(|&size| {
            let (id, axis) = self.holders[size];
            self.arithmetic("Shape", vec![self.names[id].clone()], vec![axis.named("start"), (axis + 1).named("end")])
        }));
        let mut value = if let [size] = &sizes[..] { size.clone() } else { self.arithmetic("Mul", sizes, Vec::new()) };
        let (own, steps) = match formula {
            Formula::Affine { scale, offset, .. } => {
                (DType::I64, [("Mul", Number::Int(scale), 1.0), ("Add", Number::Int(offset), 0.0)])
            }
            Formula::Power { scale, exponent, .. } => {
                value = self.arithmetic("Cast", vec![value], vec![DType::F32.named("to")]);
                (DType::F32, [("Pow", Number::Float(exponent), 1.0), ("Mul", Number::Float(scale), 1.0)])
            }
        };
        for (op_type, number, _) in steps.into_iter().filter(|(_, number, neutral)| number.float() != *neutral) {
            let operand = self.constant(&Host::scalar(own, number));
            value = self.arithmetic(op_type, vec![value, operand], Vec::new());
        }
        if own == dtype { value } else { self.arithmetic("Cast", vec![value], vec![dtype.named("to")]) }
    }
}

fn is_same(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(identity(a) == identity(b)
        || (a.dtype(), a.shape()) == (b.dtype(), b.shape()) && a.to_bytes()? == b.to_bytes()?)
}
