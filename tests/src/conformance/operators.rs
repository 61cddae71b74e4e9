//! The operators of `torch` and `torch.Tensor`, as calls of Tefra's.

use tefra::options::{Addmm, Order, Rounding};
use tefra::{Axes, DType, Scalar, Tensor, keepdim};

use super::arguments::{Arguments, Parsed};
use super::{functional, math};

/// Matches an operator against methods of the same names, which take the same arguments.
macro_rules! same_name {
    ($op:expr, $x:ident . [$($method:ident)*] $arguments:tt) => {
        match $op {
            $(stringify!($method) => return Ok(vec![$x.$method $arguments]),)*
            _ => {}
        }
    };
}

pub(super) use same_name;

pub fn both((values, indices): (Tensor, Tensor)) -> Vec<Tensor> {
    vec![values, indices]
}

/// The outputs of an operator.
pub fn apply(op: &str, a: &Arguments<'_>) -> Parsed<Vec<Tensor>> {
    let outputs = math::apply(op, a)?;
    if !outputs.is_empty() {
        return Ok(outputs);
    }
    let output = match op {
        "cat" => Tensor::cat(a.tensors("tensors")?, a.integer("dim")?),
        "stack" => Tensor::stack(a.tensors("tensors")?, a.integer("dim")?),
        "einsum" => Tensor::einsum(a.text("equation")?, a.tensors("operands")?),
        "where" => a.tensor("condition")?.where_cond(&*a.operand("input")?, &*a.operand("other")?),
        "pow" if a.tensor("input").is_err() => a.tensor("exponent")?.rpow(a.scalar("input")?),
        "one_hot" if a.integer("num_classes")? == -1 => a.tensor("tensor")?.one_hot_inferred()?,
        "one_hot" => a.tensor("tensor")?.one_hot(a.count("num_classes")?),
        "cosine_similarity" => {
            a.tensor("x1")?.cosine_similarity_with(a.tensor("x2")?, a.integer("dim")?, a.float("eps")?)
        }
        "scaled_dot_product_attention" => functional::attention(a)?,
        "affine_grid" => a.tensor("theta")?.affine_grid_with(a.integers("size")?, a.flag("align_corners")?),
        "ctc_loss" | "cosine_embedding_loss" | "margin_ranking_loss" | "triplet_margin_loss" => {
            functional::loss_of_several(op, a)?
        }
        "split" => {
            let (x, sizes, axis) = (a.tensor("tensor")?, "split_size_or_sections", a.integer("dim")?);
            return Ok(if a.is_list(sizes) {
                x.split_with_sizes(a.integers(sizes)?, axis)
            } else {
                x.split(a.count(sizes)?, axis)
            });
        }
        "sum" | "mean" | "prod" | "amax" | "amin" | "argmax" | "argmin" | "any" | "all" | "logsumexp" | "max"
        | "min" | "var" | "std" | "vector_norm" => {
            return match (a.optional("dim", Arguments::integers)?, a.flag("keepdim")?) {
                (None, false) => reduction(op, a, ..),
                (None, true) => reduction(op, a, keepdim(..)),
                (Some(axes), false) => reduction(op, a, axes),
                (Some(axes), true) => reduction(op, a, keepdim(axes)),
            };
        }
        _ => return method(op, a.tensor("input")?, a),
    };
    Ok(vec![output])
}

/// PyTorch's `dtype` argument converts the input first.
pub fn converted(x: &Tensor, a: &Arguments<'_>) -> Parsed<Tensor> {
    Ok(x.to_dtype(a.optional("dtype", Arguments::dtype)?.unwrap_or(x.dtype())))
}

fn reduction(op: &str, a: &Arguments<'_>, axes: impl Axes) -> Parsed<Vec<Tensor>> {
    let x = converted(a.tensor(if op == "vector_norm" { "x" } else { "input" })?, a)?;
    same_name!(op, x.[sum mean prod amax amin argmax argmin any all logsumexp](axes));
    let correction = a.optional("correction", Arguments::float)?.unwrap_or(1.0);
    Ok(match op {
        "max" => both(x.max(axes)),
        "min" => both(x.min(axes)),
        "var" => vec![x.var_with(axes, correction)],
        "std" => vec![x.std_with(axes, correction)],
        _ => vec![x.vector_norm_with(axes, a.float("ord")?)],
    })
}

/// An operator whose first argument is the tensor `input`.
fn method(op: &str, x: &Tensor, a: &Arguments<'_>) -> Parsed<Vec<Tensor>> {
    same_name!(op, x.[abs exp expm1 log log1p log2 sqrt rsqrt reciprocal square sin cos tan tanh erf sigmoid sign]());
    same_name!(op, x.[floor ceil round trunc isnan isinf isfinite logical_not relu silu mish hardswish]());
    same_name!(op, x.[selu relu6 hardsigmoid logsigmoid]());
    same_name!(op, x.[remainder maximum minimum atan2 eq ne lt le gt ge](&*a.operand("other")?));
    same_name!(op, x.[logical_and logical_or logical_xor matmul](a.tensor("other")?));
    same_name!(op, x.[unsqueeze softmax log_softmax glu](a.integer("dim")?));
    same_name!(op, x.[permute flip](a.integers("dims")?));
    same_name!(op, x.[tril triu](a.integer("diagonal")?));
    same_name!(op, x.[index_select gather](a.integer("dim")?, a.tensor("index")?));
    let order = |name| Parsed::Ok(if a.flag(name)? { Order::Descending } else { Order::Ascending });
    let output = match op {
        "neg" => -x,
        "add" | "sub" => sum_or_difference(op == "add", x, a)?,
        "mul" => x * &*a.operand("other")?,
        "div" => match a.optional("rounding_mode", Arguments::text)? {
            None => x / &*a.operand("other")?,
            Some("trunc") => x.div_with(&*a.operand("other")?, Rounding::Trunc),
            Some("floor") => x.div_with(&*a.operand("other")?, Rounding::Floor),
            Some(_) => return Err(a.no_variant("rounding_mode")),
        },
        "pow" => x.pow(&*a.operand("exponent")?),
        "clamp" => match (a.optional("min", Arguments::operand)?, a.optional("max", Arguments::operand)?) {
            (Some(min), Some(max)) => x.clamp(&*min, &*max),
            (Some(min), None) => x.clamp_min(&*min),
            (None, Some(max)) => x.clamp_max(&*max),
            (None, None) => return Err(super::Refusal::Rejected("no clamp is without bounds".into())),
        },
        "lerp" => x.lerp(a.tensor("end")?, &*a.operand("weight")?),
        "masked_fill" => x.masked_fill(a.tensor("mask")?, &*a.operand("value")?),
        "cumsum" => converted(x, a)?.cumsum(a.integer("dim")?),
        // Sorting is always stable, and the top elements always sorted, which serves either value of those arguments.
        "sort" => return Ok(both(x.sort_with(a.integer("dim")?, order("descending")?))),
        "argsort" => x.argsort_with(a.integer("dim")?, order("descending")?),
        "topk" => return Ok(both(x.topk_with(a.count("k")?, a.integer("dim")?, order("largest")?))),
        "reshape" => x.reshape(a.integers("shape")?),
        "transpose" => x.transpose(a.integer("dim0")?, a.integer("dim1")?),
        "squeeze" => a.optional("dim", Arguments::integers)?.map_or_else(|| x.squeeze(..), |axes| x.squeeze(axes)),
        "flatten" => x.flatten(a.integer("start_dim")?, a.integer("end_dim")?),
        "expand" => x.expand(a.integers("size")?),
        "narrow" => x.narrow(a.integer("dim")?, a.integer("start")?, a.count("length")?),
        "roll" => match a.optional("dims", Arguments::integers)? {
            Some(axes) => x.roll(a.integers("shifts")?, axes),
            None => x.roll(a.integers("shifts")?, ..),
        },
        "repeat" => x.repeat(a.integers("repeats")?),
        "chunk" => return Ok(x.chunk(a.count("chunks")?, a.integer("dim")?)),
        "diagonal" => x.diagonal_with(a.integer("offset")?, a.integer("dim1")?, a.integer("dim2")?),
        "unfold" => x.unfold(a.integer("dimension")?, a.count("size")?, a.count("step")?),
        "scatter" => x.scatter(a.integer("dim")?, a.tensor("index")?, &*a.operand("src")?),
        "scatter_add" => x.scatter_add(a.integer("dim")?, a.tensor("index")?, a.tensor("src")?),
        "index_add" => x.index_add(a.integer("dim")?, a.tensor("index")?, &times_alpha(a.tensor("source")?, x, a)?),
        "bmm" => x.bmm(a.tensor("mat2")?),
        "addmm" => x.addmm_with(
            a.tensor("mat1")?,
            a.tensor("mat2")?,
            Addmm::new().beta(a.scalar("beta")?).alpha(a.scalar("alpha")?),
        ),
        "outer" => x.outer(a.tensor("vec2")?),
        _ => functional::apply(op, x, a)?,
    };
    Ok(vec![output])
}

/// What PyTorch's `alpha` makes of an operand that is to be added to `x`. It never changes the result's dtype.
fn times_alpha(operand: &Tensor, x: &Tensor, a: &Arguments<'_>) -> Parsed<Tensor> {
    let alpha = a.scalar("alpha")?;
    if alpha == Scalar::Integer(1) {
        return Ok(operand.clone());
    }
    let common = if operand.dtype() == DType::Bool || x.dtype().is_float() { x.dtype() } else { operand.dtype() };
    Ok(operand.to_dtype(common) * Tensor::full((), alpha, &x.device()).to_dtype(common))
}

fn sum_or_difference(is_sum: bool, x: &Tensor, a: &Arguments<'_>) -> Parsed<Tensor> {
    let other: Box<dyn tefra::Operand> = match a.scalar("other") {
        Ok(_) if a.scalar("alpha")? == Scalar::Integer(1) => a.operand("other")?,
        Ok(number) => Box::new(times_alpha(&Tensor::full((), number, &x.device()), x, a)?),
        Err(_) => Box::new(times_alpha(a.tensor("other")?, x, a)?),
    };
    Ok(if is_sum { x + &*other } else { x - &*other })
}
