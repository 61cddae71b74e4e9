//! The printer of PTX kernels.
//!
//! PTX has no preprocessor, so the files in `ptx/` are Jinja templates: a line that starts with `#` is a statement, and
//! `${..}` is a hook. The modules here work out each kernel's constants and its layout of shared memory.

mod attention;
mod convolution;
mod epilogue;
mod gemm;
mod hooks;
mod map_builder;
mod operand;
mod roles;
mod tensor_map;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value, context};
use tefra_plan::{BackendError, GpuLimits, KernelKind, SizeMode, Step};

use self::hooks::Hooks;
pub use self::map_builder::MapBuilder;
pub use self::tensor_map::TensorMap;
use crate::Parameter;

/// The size of an `mbarrier` in shared memory.
const BARRIER_BYTES: usize = 8;

/// A step as a launch of PTX.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ptx {
    /// A whole module, with entry point `main`. Steps with equal sources share a function.
    pub source: Arc<str>,
    /// The parameter block, which is the entry's one parameter.
    pub parameters: Vec<Parameter>,
    /// What must be at [`Parameter::TensorMaps`].
    pub maps: Vec<TensorMap>,
    /// The blocks of its grid, which has one axis.
    pub blocks: u32,
    /// The threads of a block.
    pub threads: u32,
    /// A block's dynamic shared memory.
    pub shared_bytes: u32,
}

/// A kernel whose hooks are known.
struct KernelSpec {
    file: &'static str,
    hooks: Value,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
}

macro_rules! files {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!("../../ptx/", $path)))),*]
    };
}

const FILES: &[(&str, &str)] = &files![
    "attention.ptx",
    "attention/backward.ptx",
    "attention/forward.ptx",
    "attention/mma.ptx",
    "attention/scores.ptx",
    "attention/mainloop.ptx",
    "gemm.ptx",
    "gemm/epilogue.ptx",
    "gemm/producer.ptx",
    "gemm/scheduler.ptx",
    "lib/common.ptx",
    "lib/memory.ptx",
    "lib/operations.ptx",
    "tensor_maps.ptx",
];

static TEMPLATES: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    let mut syntax = SyntaxConfig::builder();
    syntax.variable_delimiters("${", "}").line_statement_prefix("#").line_comment_prefix("//");
    syntax.block_delimiters("<%", "%>").comment_delimiters("<#", "#>");
    templates.set_syntax(syntax.build().expect("the delimiters differ"));
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_loader(|path| Ok(FILES.iter().find(|file| file.0 == path).map(|file| file.1)));
    templates.add_function("float", |value: f64| format!("0f{:08x}", (value as f32).to_bits()));
    templates.add_function("registers", |name: &str, first: usize, count: usize| {
        (first..first + count).map(|number| format!("{name}{number}")).collect::<Vec<_>>().join(", ")
    });
    templates
});

/// The PTX of a step.
pub(crate) fn print(step: &Step, limits: &GpuLimits, sizes: SizeMode) -> Result<Ptx, BackendError> {
    let mut hooks = Hooks::new(sizes);
    hooks.stable_sizes = step.stable_sizes.clone();
    let spec = match &step.kind {
        KernelKind::Gemm(gemm) => gemm::gemm(&mut hooks, step, gemm, limits)?,
        KernelKind::Attention(attention) => attention::attention(&mut hooks, step, attention)?,
        _ => unreachable!("no PTX kernel runs {}", step.kernel_name()),
    };
    Ok(finish(hooks, spec))
}

fn finish(hooks: Hooks, spec: KernelSpec) -> Ptx {
    /// Filling a template takes milliseconds, and most steps differ from an earlier one only in their parameters.
    static PRINTED: LazyLock<Mutex<HashMap<String, Arc<str>>>> = LazyLock::new(Mutex::default);
    const MAX_PRINTED: usize = 256;

    let KernelSpec { file, hooks: own, blocks, threads, shared_bytes } = spec;
    let (common, parameters, maps) = hooks.finish();
    let key = format!("{own:?}{common:?}");
    let known = PRINTED.lock().expect("nothing panics under the lock").get(&key).cloned();
    let source = known.unwrap_or_else(|| {
        let text = TEMPLATES.get_template(file).and_then(|template| template.render(context! { ..own, ..common }));
        let text: Arc<str> = text.unwrap_or_else(|error| unreachable!("{file} cannot be filled: {error:#}")).into();
        let mut printed = PRINTED.lock().expect("nothing panics under the lock");
        if printed.len() == MAX_PRINTED {
            printed.clear();
        }
        printed.insert(key, text.clone());
        text
    });
    let [blocks, threads, shared_bytes] = [blocks, threads, shared_bytes].map(|size| size as u32);
    Ptx { source, parameters, maps, blocks, threads, shared_bytes }
}

fn unsupported(step: &Step, what: &str) -> BackendError {
    BackendError::Unsupported(format!("the PTX kernel for {} cannot take {what}", step.kernel_name()))
}
