//! From the file's messages to a program: names become slots, functions are inlined, and all that is unsupported is listed.

use std::collections::{BTreeMap, HashMap, HashSet};

use tefra::{DType, Error, ErrorKind, Result};

use super::program::{Graph, Node, Operation, Slot};
use crate::array::{Array, DataFiles, dtype_or_name};
use crate::error::{invalid, unsupported};
use crate::operators::{self, Attribute, Attributes};
use crate::proto::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};
use crate::signature::{Signature, ValueInfo};
use crate::value::Host;

const OPSETS: std::ops::RangeInclusive<i64> = 7..=29;

/// Functions and subgraphs within each other.
const MAX_DEPTH: usize = 32;

/// Nodes, their inputs and outputs, and the numbers in their attributes, once functions are inlined.
const MAX_SIZE: usize = 1 << 22;

/// A tensor whose value is in the file.
pub struct Constant {
    pub name: String,
    pub array: Array,
    /// Whether it is an initializer, as weights are, rather than a `Constant` node.
    pub is_initializer: bool,
}

pub struct Compiled {
    pub graph: Graph,
    pub signature: Signature,
    pub constants: BTreeMap<Slot, Constant>,
    pub slot_count: usize,
}

/// The names that a graph or a function's body sees.
struct Scope<'a> {
    /// `None` for a function's input that the call leaves out.
    names: HashMap<&'a str, Option<Slot>>,
    outer: Option<&'a Scope<'a>>,
    call: &'a FunctionCall<'a>,
    depth: usize,
}

/// The call that is being inlined, or the model itself.
struct FunctionCall<'a> {
    /// What its nodes' names start with.
    prefix: String,
    attributes: HashMap<&'a str, Argument>,
    opset: i64,
}

/// An attribute, or a subgraph that has been compiled.
enum Argument {
    Plain(Attribute),
    Graph(Graph),
}

impl Scope<'_> {
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        match (self.names.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(&slot), _) => Ok(slot),
            (None, Some(outer)) => outer.find(name),
            (None, None) => Err(invalid(format_args!("nothing gives the value {name:?}"))),
        }
    }

    fn require(&self, name: &str) -> Result<Slot> {
        self.find(name)?.ok_or_else(|| invalid(format_args!("the output {name:?} has no value")))
    }
}

struct Compiler<'m> {
    /// By domain, name and overload.
    functions: HashMap<[&'m str; 3], &'m FunctionProto>,
    files: DataFiles,
    constants: BTreeMap<Slot, Constant>,
    /// By the address of their messages, so that the calls of a function share its tensors.
    arrays: HashMap<usize, Array>,
    slot_count: usize,
    size: usize,
    /// What is not supported, and how often it occurs.
    refusals: BTreeMap<String, usize>,
}

pub fn compile(model: &ModelProto, files: DataFiles) -> Result<Compiled> {
    let proto = model.graph.as_ref().ok_or_else(|| invalid("it has no graph, so it is no ONNX model"))?;
    let functions = model.functions.iter().map(|f| ([&f.domain[..], &f.name, &f.overload], f)).collect();
    let (constants, arrays, refusals) = Default::default();
    let mut compiler = Compiler { functions, files, constants, arrays, slot_count: 0, size: 0, refusals };
    let opset = compiler.opset(&model.opset_import).unwrap_or(0);
    let call = FunctionCall { prefix: String::new(), attributes: HashMap::new(), opset };
    let graph = compiler.graph(proto, &Scope { names: HashMap::new(), outer: None, call: &call, depth: 0 })?;
    let mut decode = |info| ValueInfo::decode(info).map_err(|what| compiler.refuse(what)).ok();
    let inputs = true_inputs(proto).filter_map(&mut decode).collect();
    let signature = Signature { inputs, outputs: proto.output.iter().filter_map(decode).collect() };
    if !compiler.refusals.is_empty() {
        let counted = |(what, count): (String, usize)| if count > 1 { format!("{what} ({count} times)") } else { what };
        let list = Vec::from_iter(compiler.refusals.into_iter().map(counted)).join(", ");
        return Err(Error::new(ErrorKind::Unsupported, format_args!("it needs what is not supported: {list}")));
    }
    ensure!(!signature.outputs.is_empty(), "its graph has no outputs");
    Ok(Compiled { graph, signature, constants: compiler.constants, slot_count: compiler.slot_count })
}

/// Old files list their initializers among the inputs.
fn true_inputs(graph: &GraphProto) -> impl Iterator<Item = &ValueInfoProto> {
    let initialized = HashSet::<&str>::from_iter(graph.initializer.iter().map(|tensor| &tensor.name[..]));
    graph.input.iter().filter(move |input| !initialized.contains(&input.name[..]))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl Compiler<'_> {
    fn refuse(&mut self, what: String) {
        *self.refusals.entry(what).or_default() += 1;
    }

    fn grow(&mut self, size: usize) -> Result<()> {
        self.size += size;
        ensure!(
            self.size <= MAX_SIZE,
            "with its functions inlined, it has over {MAX_SIZE} nodes, edges and attributes"
        );
        Ok(())
    }

    fn opset(&mut self, imports: &[OperatorSetIdProto]) -> Option<i64> {
        let version = imports.iter().find(|import| is_standard(&import.domain))?.version;
        if !OPSETS.contains(&version) {
            self.refuse(format!("opset {version}, which is outside {} to {}", OPSETS.start(), OPSETS.end()));
        }
        Some(version)
    }

    fn declare<'a>(&mut self, name: &'a str, scope: &mut Scope<'a>) -> Result<Slot> {
        self.grow(1 + name.len() / 64)?;
        ensure!(scope.names.insert(name, Some(self.slot_count)).is_none(), "the value {name:?} is given twice");
        self.slot_count += 1;
        Ok(self.slot_count - 1)
    }

    /// `None` if its data type is refused.
    fn array(&mut self, proto: &TensorProto) -> Result<Option<Array>> {
        let address = std::ptr::from_ref(proto).addr();
        if let Some(array) = self.arrays.get(&address).cloned() {
            return self.grow(array.numel()).map(|()| Some(array));
        }
        let array = Array::decode(proto, &mut self.files)?.map_err(|what| self.refuse(what)).ok();
        self.arrays.extend(array.clone().map(|array| (address, array)));
        Ok(array)
    }

    fn graph<'a>(&mut self, proto: &'a GraphProto, outer: &'a Scope<'a>) -> Result<Graph> {
        let mut scope = Scope { names: HashMap::new(), outer: Some(outer), call: outer.call, depth: outer.depth + 1 };
        if !proto.sparse_initializer.is_empty() {
            return Err(unsupported("a sparse initializer"));
        }
        for tensor in &proto.initializer {
            let (slot, name) = (self.declare(&tensor.name, &mut scope)?, tensor.name.clone());
            let constant = self.array(tensor)?.map(|array| (slot, Constant { name, array, is_initializer: true }));
            self.constants.extend(constant);
        }
        let inputs = true_inputs(proto).map(|input| self.declare(&input.name, &mut scope)).collect::<Result<_>>()?;
        let mut graph = Graph { inputs, ..Graph::default() };
        self.nodes(&proto.node, &mut scope, &mut graph.nodes)?;
        graph.outputs = proto.output.iter().map(|output| scope.require(&output.name)).collect::<Result<_>>()?;
        graph.sort()?;
        graph.skip_identities();
        graph.prune();
        Ok(graph)
    }

    /// Some files have their nodes out of order, so all results are declared first.
    fn nodes<'a>(&mut self, protos: &'a [NodeProto], scope: &mut Scope<'a>, nodes: &mut Vec<Node>) -> Result<()> {
        ensure!(scope.depth <= MAX_DEPTH, "its functions and subgraphs are nested more than {MAX_DEPTH} deep");
        for name in protos.iter().flat_map(|proto| &proto.output).filter(|name| !name.is_empty()) {
            self.declare(name, scope)?;
        }
        protos.iter().try_for_each(|proto| self.node(proto, scope, nodes))
    }

    fn node<'a>(&mut self, proto: &'a NodeProto, scope: &'a Scope<'a>, nodes: &mut Vec<Node>) -> Result<()> {
        let NodeProto { op_type, domain, .. } = proto;
        let own_name = [&proto.name].into_iter().chain(&proto.output).find(|name| !name.is_empty()).unwrap_or(op_type);
        let name = format!("{}{own_name}", scope.call.prefix);
        self.grow(8 + proto.input.len() + proto.output.len() + name.len() / 16)?;
        let slots = |names: &[String]| names.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = (slots(&proto.input)?, slots(&proto.output)?);
        let mut arguments = self.arguments(&proto.attribute, scope)?;

        if let Some(&function) = self.functions.get(&[&domain[..], op_type, &proto.overload]) {
            let mut attributes = self.arguments(&function.attribute_proto, scope)?;
            attributes.extend(arguments);
            let opset = self.opset(&function.opset_import).unwrap_or(scope.call.opset);
            let call = FunctionCall { prefix: name + "/", attributes, opset };
            return self.inline(function, &call, [&inputs, &outputs], scope.depth + 1, nodes);
        }
        let known = operation(op_type, scope.call.opset).filter(|_| is_standard(domain));
        let Some((operation, attribute_names, body_names)) = known else {
            self.refuse(if is_standard(domain) { op_type.clone() } else { format!("{domain}.{op_type}") });
            return Ok(());
        };
        ensure!(scope.call.opset != 0, "it imports no opset for {op_type}");
        let mut body = |&name: &&'static str| match arguments.remove(name) {
            Some(Argument::Graph(graph)) => Ok(graph),
            _ => Err(invalid(format_args!("a node of {op_type} lacks its {name}"))),
        };
        let bodies = body_names.iter().map(&mut body).collect::<Result<_>>()?;
        let attributes = self.known_attributes(op_type, attribute_names, arguments);
        if op_type == "Constant" {
            let value = constant_value(&attributes);
            ensure!(value.is_some() || !self.refusals.is_empty(), "the constant {name:?} has no value");
            let constant = |array| Constant { name: proto.output.concat(), array, is_initializer: false };
            self.constants.extend(outputs.first().copied().flatten().zip(value.map(constant)));
            return Ok(());
        }
        let (name, opset) = (name.into(), scope.call.opset);
        nodes.push(Node { name, operation, attributes, opset, inputs, outputs, bodies, frees: Vec::new() });
        Ok(())
    }

    fn inline<'a>(
        &mut self,
        function: &'a FunctionProto,
        call: &'a FunctionCall<'a>,
        [inputs, outputs]: [&[Option<Slot>]; 2],
        depth: usize,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        self.grow(function.input.len())?;
        let given = inputs.iter().copied().chain(std::iter::repeat(None));
        let names = function.input.iter().map(String::as_str).zip(given).collect();
        let mut scope = Scope { names, outer: None, call, depth };
        self.nodes(&function.node, &mut scope, nodes)?;
        for (name, &output) in function.output.iter().zip(outputs) {
            nodes.push(Node::identity(scope.require(name)?, output));
        }
        Ok(())
    }

    fn arguments<'a>(
        &mut self,
        protos: &'a [AttributeProto],
        scope: &'a Scope<'a>,
    ) -> Result<HashMap<&'a str, Argument>> {
        let mut arguments = HashMap::new();
        for proto in protos {
            let argument = match &proto.ref_attr_name[..] {
                "" => self.argument(proto, scope)?,
                name => self.passed_argument(name, scope)?,
            };
            arguments.extend(argument.map(|argument| (&proto.name[..], argument)));
        }
        Ok(arguments)
    }

    fn passed_argument(&mut self, name: &str, scope: &Scope<'_>) -> Result<Option<Argument>> {
        match scope.call.attributes.get(name) {
            Some(Argument::Graph(_)) => self.refuse("a graph as the attribute of a function".into()),
            Some(Argument::Plain(attribute)) => {
                return self.grow(attribute.size()).map(|()| Some(Argument::Plain(attribute.clone())));
            }
            None => {}
        }
        Ok(None)
    }

    fn argument<'a>(&mut self, proto: &'a AttributeProto, scope: &'a Scope<'a>) -> Result<Option<Argument>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let attribute = match (proto.kind, &proto.t, &proto.g) {
            (AttributeProto::FLOAT, ..) => Attribute::Float(proto.f().into()),
            (AttributeProto::INT, ..) => Attribute::Int(proto.i()),
            (AttributeProto::STRING, ..) => Attribute::Text(text(proto.s())),
            (AttributeProto::FLOATS, ..) => Attribute::Floats(proto.floats.iter().map(|&x| x.into()).collect()),
            (AttributeProto::INTS, ..) => Attribute::Ints(proto.ints.clone()),
            (AttributeProto::STRINGS, ..) => Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect()),
            (AttributeProto::TENSOR, Some(tensor), _) => {
                return Ok(self.array(tensor)?.map(|array| Argument::Plain(Attribute::Tensor(array))));
            }
            (AttributeProto::GRAPH, _, Some(graph)) => return Ok(Some(Argument::Graph(self.graph(graph, scope)?))),
            _ => {
                self.refuse(format!("the type of the attribute {}", proto.name));
                return Ok(None);
            }
        };
        self.grow(attribute.size()).map(|()| Some(Argument::Plain(attribute)))
    }

    /// An attribute that is not known would change the result unnoticed, so it is refused.
    fn known_attributes(
        &mut self,
        op_type: &str,
        known: &'static str,
        arguments: HashMap<&str, Argument>,
    ) -> Attributes {
        let mut attributes = Attributes::default();
        for (name, argument) in arguments {
            match (known.split_whitespace().find(|&known| known == name), argument) {
                (Some("to" | "dtype"), Argument::Plain(Attribute::Int(code))) if dtype_or_name(code).is_err() => {
                    self.refuse(format!("{op_type} to {}", dtype_or_name(code).err().unwrap_or_default()));
                }
                (Some(name), Argument::Plain(attribute)) => attributes.insert(name, attribute),
                _ => self.refuse(format!("{op_type} with the attribute {name}")),
            }
        }
        attributes
    }
}

/// What a node of the standard domain does, with the names of its attributes and of its subgraphs.
fn operation(op_type: &str, opset: i64) -> Option<(Operation, &'static str, &'static [&'static str])> {
    const SCAN: &str = "num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions";
    const CONSTANT: &str = "value value_float value_floats value_int value_ints";
    Some(match op_type {
        "If" => (Operation::If, "", &["then_branch", "else_branch"]),
        "Loop" => (Operation::Loop, "", &["body"]),
        "Scan" if opset >= 9 => (Operation::Scan, SCAN, &["body"]),
        "Constant" => (Operation::Operator(operators::find("Identity")?), CONSTANT, &[]),
        _ => operators::find(op_type).map(|operator| (Operation::Operator(operator), operator.attributes, &[][..]))?,
    })
}

fn constant_value(attributes: &Attributes) -> Option<Array> {
    let floats = |values: &[f64], shape| {
        Array::new(DType::F32, shape, values.iter().flat_map(|&x| (x as f32).to_le_bytes()).collect())
    };
    let ints = |values: &[i64], shape| Array::new(DType::I64, shape, Host::ints(values.iter().copied()).to_bytes());
    Some(match attributes.values().next()? {
        Attribute::Tensor(array) => array.clone(),
        &Attribute::Float(value) => floats(&[value], Vec::new()),
        Attribute::Floats(values) => floats(values, vec![values.len()]),
        &Attribute::Int(value) => ints(&[value], Vec::new()),
        Attribute::Ints(values) => ints(values, vec![values.len()]),
        Attribute::Text(_) | Attribute::Texts(_) => return None,
    })
}
