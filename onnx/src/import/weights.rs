//! What becomes of a file's tensors: linear layers, parameters, buffers, or numbers on the host.

use std::collections::{BTreeMap, HashMap, HashSet};

use tefra::nn::{Buffer, Copies, Duplicate, LayerMut, Linear, Module, Param, Visitor};
use tefra::{DType, Device, Result};

use super::compile::Constant;
use super::program::{Graph, Node, Operation, Slot};
use crate::array::Array;
use crate::value::{Host, Value};

/// Each with its path.
#[derive(Default)]
pub struct Weights {
    pub layers: Vec<(String, Linear)>,
    tensors: Vec<(String, Slot, Held)>,
    hosts: Vec<(Slot, Value)>,
}

enum Held {
    Param(Param),
    Buffer(Buffer),
}

/// What an operator does with an input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Operand,
    /// It is learned, however small it is.
    Weight,
    /// It is not learned, whatever else reads it.
    Setting,
}

fn role(node: &Node, position: usize) -> Role {
    match (node.op_type(), position) {
        ("BatchNormalization", 3 | 4) | ("RotaryEmbedding", 1 | 2) | ("Attention", 3) => Role::Setting,
        ("Resize" | "Upsample" | "Pad" | "Clip" | "OneHot" | "Dropout" | "Pow", 1..) | ("Range", _) => Role::Setting,
        ("NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 2) => Role::Setting,
        ("QuantizeLinear" | "DequantizeLinear" | "QLinearMatMul" | "QLinearConv", 1..) => Role::Setting,
        ("Conv" | "ConvTranspose" | "Gemm" | "MatMul" | "PRelu", 1..) => Role::Weight,
        (op_type, 1..) if op_type.ends_with("Normalization") => Role::Weight,
        _ => Role::Operand,
    }
}

/// Whether it holds infinities or the like, as an additive mask does.
fn is_mask(array: &Array) -> Result<bool> {
    let is_huge = |&bytes| f32::from_le_bytes(bytes).abs() >= 1e30;
    Ok(array.dtype == DType::F32 && array.bytes()?.as_chunks().0.iter().any(is_huge))
}

struct Builder<'a> {
    constants: &'a BTreeMap<Slot, Constant>,
    device: &'a Device,
    uses: HashMap<Slot, usize>,
    paths: HashSet<String>,
    weights: Weights,
}

/// A node that multiplies by an initializer.
struct LinearNode {
    input: Slot,
    weight: Slot,
    /// Whether the weight is stored as `[inputs, outputs]`.
    is_transposed: bool,
    bias: Option<Slot>,
}

impl Weights {
    /// Uploads what the graph reads, and turns its matmuls by weights into layers.
    pub fn new(graph: &mut Graph, constants: &BTreeMap<Slot, Constant>, device: &Device) -> Result<Self> {
        let mut builder =
            Builder { constants, device, uses: HashMap::new(), paths: HashSet::new(), weights: Self::default() };
        graph.each_use(&mut |slot, _| *builder.uses.entry(slot).or_default() += 1);
        let mut result = Ok(());
        graph.rewrite(&mut |graph| result = result.clone().and_then(|()| builder.find_layers(graph)));
        result?;
        let mut roles = BTreeMap::new();
        graph.each_use(&mut |slot, user| {
            let found = roles.entry(slot).or_insert(Role::Operand);
            *found = user.map_or(Role::Operand, |(node, position)| role(node, position)).max(*found);
        });
        roles.into_iter().try_for_each(|(slot, role)| builder.hold(slot, role))?;
        Ok(builder.weights)
    }

    /// The present value of each tensor that is in no layer.
    pub fn values(&self) -> impl Iterator<Item = (Slot, Value)> {
        let value = |held: &Held| match held {
            Held::Param(param) => param.value(),
            Held::Buffer(buffer) => buffer.value(),
        };
        self.tensors.iter().map(move |(_, slot, held)| (*slot, value(held).into())).chain(self.hosts.iter().cloned())
    }
}

impl Builder<'_> {
    /// An initializer of floats with so many axes.
    fn weight(&self, slot: Slot, rank: usize) -> Option<&Array> {
        let Constant { array, is_initializer, .. } = self.constants.get(&slot)?;
        (*is_initializer && array.dtype.is_float() && array.shape.len() == rank && array.numel() > 0).then_some(array)
    }

    /// A weight that something else reads too is left a plain parameter, so that it stays tied.
    fn as_linear(&self, node: &Node) -> Option<LinearNode> {
        let (input, weight, attributes) = (node.input(0)?, node.input(1)?, &node.attributes);
        self.weight(weight, 2).filter(|_| self.uses[&weight] == 1)?;
        let is_unscaled = ["alpha", "beta"].into_iter().all(|name| attributes.float(name, 1.0) == Ok(1.0));
        let is_linear =
            matches!(node.op_type(), "MatMul" | "Gemm") && is_unscaled && !attributes.flag("transA").ok()?;
        let mut linear = LinearNode { input, weight, is_transposed: !attributes.flag("transB").ok()?, bias: None };
        (is_linear && node.input(2).is_none_or(|bias| self.take_bias(&mut linear, bias))).then_some(linear)
    }

    fn take_bias(&self, linear: &mut LinearNode, bias: Slot) -> bool {
        let weight = &self.constants[&linear.weight].array;
        let fits = |array: &Array| {
            array.dtype == weight.dtype && array.shape[0] == weight.shape[usize::from(linear.is_transposed)]
        };
        let takes = linear.bias.is_none() && self.weight(bias, 1).is_some_and(fits) && self.uses[&bias] == 1;
        linear.bias = linear.bias.or(takes.then_some(bias));
        takes
    }

    fn find_layers(&mut self, graph: &mut Graph) -> Result<()> {
        // The sum that each value is a term of, with the other term.
        let mut sums = HashMap::new();
        for (at, node) in graph.nodes.iter().enumerate() {
            if let ("Add", &[Some(a), Some(b)]) = (node.op_type(), &node.inputs[..]) {
                sums.extend([(a, (at, b)), (b, (at, a))]);
            }
        }
        for at in 0..graph.nodes.len() {
            let node = &graph.nodes[at];
            let Some(mut linear) = self.as_linear(node) else { continue };
            let sum =
                node.writes().next().filter(|product| self.uses[product] == 1).and_then(|product| sums.get(&product));
            let last = sum.filter(|&&(_, bias)| self.take_bias(&mut linear, bias)).map_or(at, |&(sum, _)| sum);
            let (name, path, layer) = (node.name.clone(), self.layer_path(node, &linear), self.layer(&linear)?);
            let node = &mut graph.nodes[last];
            (node.name, node.inputs) = (name, vec![Some(linear.input)]);
            node.operation = Operation::Linear(self.weights.layers.len());
            self.weights.layers.push((path, layer));
        }
        Ok(())
    }

    fn layer(&self, linear: &LinearNode) -> Result<Linear> {
        let upload = |slot| self.constants[&slot].array.upload(self.device);
        let (weight, bias) = (upload(linear.weight)?, linear.bias.map(upload).transpose()?);
        let weight = Param::from_tensor(&if linear.is_transposed { weight.t() } else { weight });
        Ok(Linear::from_parameters(weight, bias.as_ref().map(Param::from_tensor)))
    }

    /// Exporters rename a weight that they transpose. Then the bias or the node still has the layer's name.
    fn layer_path(&mut self, node: &Node, linear: &LinearNode) -> String {
        let stem = |slot, ending| self.constants[&slot].name.strip_suffix(ending).map(str::to_owned);
        let of_node =
            || node.name.trim_end_matches("/MatMul").trim_end_matches("/Gemm").trim_matches('/').replace('/', ".");
        let path = stem(linear.weight, ".weight").or_else(|| stem(linear.bias?, ".bias")).unwrap_or_else(of_node);
        self.unique(&path, &["", ".weight", if linear.bias.is_some() { ".bias" } else { "" }])
    }

    /// Reserves a path with these endings, under a number if one of them is taken.
    fn unique(&mut self, wanted: &str, endings: &[&str]) -> String {
        let is_free = |path: &String| endings.iter().all(|ending| !self.paths.contains(&format!("{path}{ending}")));
        let numbered = (self.paths.len()..).map(|number| format!("{wanted}_{number}"));
        let path = [wanted.to_owned()].into_iter().chain(numbered).find(is_free).expect("some number is free");
        self.paths.extend(endings.iter().map(|ending| format!("{path}{ending}")));
        path
    }

    fn hold(&mut self, slot: Slot, role: Role) -> Result<()> {
        let Some(Constant { name, array, is_initializer }) = self.constants.get(&slot) else { return Ok(()) };
        let is_learned = *is_initializer
            && array.dtype.is_float()
            && (role == Role::Weight || role == Role::Operand && array.numel() > 1);
        let may_be_sizes = array.shape.len() <= 1 || array.numel() <= 1;
        if may_be_sizes
            && !is_learned
            && let Some(host) = Host::of(array)?
        {
            self.weights.hosts.push((slot, host.into()));
            return Ok(());
        }
        let array = array.loaded()?;
        let tensor = array.upload(self.device)?;
        let held = match is_learned && !is_mask(&array)? {
            true => Held::Param(Param::from_tensor(&tensor)),
            false => Held::Buffer(Buffer::from_tensor(&tensor)),
        };
        let path = self.unique(name, &[""]);
        self.weights.tensors.push((path, slot, held));
        Ok(())
    }
}

impl Module for Weights {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (path, _, held) in &self.tensors {
            match held {
                Held::Param(param) => visitor.child(path, param),
                Held::Buffer(buffer) => visitor.child(path, buffer),
            }
        }
        self.layers.iter().for_each(|(path, layer)| visitor.child(path, layer));
    }

    fn named_layers_mut(&mut self) -> Vec<(String, LayerMut<'_>)> {
        self.layers.iter_mut().map(|(path, layer)| (path.clone(), LayerMut::Linear(layer))).collect()
    }
}

impl Duplicate for Weights {
    fn duplicate_with(&self, copies: &mut Copies) -> Self {
        let layers = self.layers.iter().map(|(path, layer)| (path.clone(), layer.duplicate_with(copies))).collect();
        let mut copy = |held: &Held| match held {
            Held::Param(param) => Held::Param(param.duplicate_with(copies)),
            Held::Buffer(buffer) => Held::Buffer(buffer.duplicate_with(copies)),
        };
        let tensors = self.tensors.iter().map(|(path, slot, held)| (path.clone(), *slot, copy(held))).collect();
        Self { layers, tensors, hosts: self.hosts.clone() }
    }
}
