//! Special functions, scans, order statistics, writes by index, FFTs and linear algebra, as calls of Tefra's.

use tefra::options::{
    Bincount, DiffOptions, Fft, FftNorm, Indexing, IsClose, NanToNum, QuantileMethod, ScatterReduce, SearchSorted,
    SolveTriangular, Stft,
};
use tefra::{Axes, Tensor, keepdim};

use super::arguments::{Arguments, Parsed};
use super::functional::{pad_mode, set};
use super::operators::{both, converted, same_name};

/// The outputs of an operator, or none if it is not of these.
pub fn apply(op: &str, a: &Arguments<'_>) -> Parsed<Vec<Tensor>> {
    let output = match op {
        "meshgrid" => {
            let indexing = a.variant("indexing", &[("ij", Indexing::Ij), ("xy", Indexing::Xy)])?;
            return Ok(Tensor::meshgrid_with(a.tensors("tensors")?, indexing));
        }
        "slogdet" => return Ok(both(a.tensor("A")?.slogdet())),
        "inv" => a.tensor("A")?.inv(),
        "solve" => a.tensor("A")?.solve_with(a.tensor("B")?, a.flag("left")?),
        "cdist" => a.tensor("x1")?.cdist_with(a.tensor("x2")?, a.float("p")?),
        "tensordot" => {
            let [ours, theirs] = a.pair_of_lists("dims")?;
            a.tensor("a")?.tensordot(a.tensor("b")?, ours, theirs)
        }
        "searchsorted" => {
            let options = set(SearchSorted::new(), SearchSorted::sorter, a.optional_tensor("sorter")?);
            a.tensor("sorted_sequence")?.searchsorted_with(&*a.operand("input")?, options.right(a.flag("right")?))
        }
        "xlogy" if a.tensor("input").is_err() => {
            let other = a.tensor("other")?;
            Tensor::full((), a.scalar("input")?, &other.device()).xlogy(other)
        }
        "nansum" | "nanmean" | "count_nonzero" | "median" | "kthvalue" | "quantile" => {
            return match (a.optional("dim", Arguments::integers)?, a.optional("keepdim", Arguments::flag)?) {
                (None, Some(true)) => reduction(op, a, keepdim(..)),
                (None, _) => reduction(op, a, ..),
                (Some(axes), Some(true)) => reduction(op, a, keepdim(axes)),
                (Some(axes), _) => reduction(op, a, axes),
            };
        }
        _ => return a.tensor("input").map_or(Ok(Vec::new()), |x| method(op, x, a)),
    };
    Ok(vec![output])
}

fn reduction(op: &str, a: &Arguments<'_>, axes: impl Axes) -> Parsed<Vec<Tensor>> {
    use QuantileMethod::{Higher, Linear, Lower, Midpoint, Nearest};
    let x = converted(a.tensor("input")?, a)?;
    same_name!(op, x.[nansum nanmean count_nonzero](axes));
    let methods =
        [("linear", Linear), ("lower", Lower), ("higher", Higher), ("nearest", Nearest), ("midpoint", Midpoint)];
    Ok(match op {
        "median" => both(x.median(axes)),
        "kthvalue" => both(x.kthvalue(a.count("k")?, axes)),
        _ => vec![x.quantile_with(&*a.operand("q")?, axes, a.variant("interpolation", &methods)?)],
    })
}

/// A tensor and its axis, where no axis stands for the flattened tensor.
fn along(x: &Tensor, a: &Arguments<'_>) -> Parsed<(Tensor, i64)> {
    Ok(a.optional("dim", Arguments::integer)?.map_or_else(|| (x.flatten(0, -1), 0), |axis| (x.clone(), axis)))
}

fn method(op: &str, x: &Tensor, a: &Arguments<'_>) -> Parsed<Vec<Tensor>> {
    same_name!(op, x.[asin acos atan sinh cosh asinh acosh atanh exp2 log10 erfc erfinv lgamma bitwise_not trace]());
    same_name!(op, x.[logaddexp xlogy hypot copysign fmod bitwise_and bitwise_or bitwise_xor](&*a.operand("other")?));
    let output = match op {
        "logit" => a.optional("eps", Arguments::float)?.map_or_else(|| x.logit(), |eps| x.logit_with(eps)),
        "nan_to_num" => {
            let options = set(NanToNum::new(), NanToNum::nan, a.optional("nan", Arguments::float)?);
            let options = set(options, NanToNum::posinf, a.optional("posinf", Arguments::float)?);
            x.nan_to_num_with(set(options, NanToNum::neginf, a.optional("neginf", Arguments::float)?))
        }
        "isclose" => {
            let options = IsClose::new().rtol(a.float("rtol")?).atol(a.float("atol")?);
            x.isclose_with(a.tensor("other")?, options.equal_nan(a.flag("equal_nan")?))
        }
        "cumprod" => converted(x, a)?.cumprod(a.integer("dim")?),
        "cummax" => return Ok(both(x.cummax(a.integer("dim")?))),
        "cummin" => return Ok(both(x.cummin(a.integer("dim")?))),
        "logcumsumexp" => x.logcumsumexp(a.integer("dim")?),
        "bincount" => {
            let options = set(Bincount::new(), Bincount::weights, a.optional_tensor("weights")?);
            x.bincount_with(options.minlength(a.count("minlength")?))?
        }
        "diff" => {
            let options = set(DiffOptions::new().n(a.count("n")?), DiffOptions::prepend, a.optional_tensor("prepend")?);
            x.diff_with(a.integer("dim")?, set(options, DiffOptions::append, a.optional_tensor("append")?))
        }
        "scatter_reduce" => {
            use ScatterReduce::{Amax, Amin, Mean, Prod, Sum};
            let reduce =
                a.variant("reduce", &[("sum", Sum), ("prod", Prod), ("mean", Mean), ("amax", Amax), ("amin", Amin)])?;
            x.scatter_reduce_with(
                a.integer("dim")?,
                a.tensor("index")?,
                a.tensor("src")?,
                reduce,
                a.flag("include_self")?,
            )
        }
        "index_put" => x.index_put_with(a.tensors("indices")?, a.tensor("values")?, a.flag("accumulate")?),
        "index_copy" => x.index_copy(a.integer("dim")?, a.tensor("index")?, a.tensor("source")?),
        "index_fill" => x.index_fill(a.integer("dim")?, a.tensor("index")?, &*a.operand("value")?),
        "masked_scatter" => x.masked_scatter(a.tensor("mask")?, a.tensor("source")?),
        "take_along_dim" => {
            let ((x, axis), (indices, _)) = (along(x, a)?, along(a.tensor("indices")?, a)?);
            x.take_along_dim(&indices, axis)
        }
        "repeat_interleave" => match (along(x, a)?, a.tensor("repeats")) {
            ((x, axis), Ok(repeats)) => x.repeat_interleave_by(repeats, axis)?,
            ((x, axis), Err(_)) => x.repeat_interleave(a.count("repeats")?, axis),
        },
        "diag" => x.diag(a.integer("diagonal")?),
        "diag_embed" => x.diag_embed_with(a.integer("offset")?, a.integer("dim1")?, a.integer("dim2")?),
        "cross" => x.cross(a.tensor("other")?, a.integer("dim")?),
        "rfft" => x.rfft_with(a.integer("dim")?, fft(a)?),
        "irfft" => x.irfft_with(a.integer("dim")?, fft(a)?),
        "stft" => x.stft_with(a.count("n_fft")?, stft(a)?),
        "cholesky" => x.cholesky_with(a.flag("upper")?),
        "solve_triangular" => {
            let options = SolveTriangular::new().upper(a.flag("upper")?).left(a.flag("left")?);
            x.solve_triangular_with(a.tensor("B")?, options.unitriangular(a.flag("unitriangular")?))
        }
        _ => return Ok(Vec::new()),
    };
    Ok(vec![output])
}

fn fft(a: &Arguments<'_>) -> Parsed<Fft> {
    let norms = [("backward", FftNorm::Backward), ("forward", FftNorm::Forward), ("ortho", FftNorm::Ortho)];
    let norm = a.optional("norm", Arguments::text)?.map(|_| a.variant("norm", &norms)).transpose()?;
    Ok(set(set(Fft::new(), Fft::norm, norm), Fft::n, a.optional("n", Arguments::count)?))
}

fn stft(a: &Arguments<'_>) -> Parsed<Stft> {
    let options = Stft::new().center(a.flag("center")?).pad_mode(pad_mode("pad_mode", a)?);
    let options =
        set(options.normalized(a.flag("normalized")?), Stft::onesided, a.optional("onesided", Arguments::flag)?);
    let options = set(options, Stft::hop_length, a.optional("hop_length", Arguments::count)?);
    let options = set(options, Stft::win_length, a.optional("win_length", Arguments::count)?);
    Ok(set(options, Stft::window, a.optional_tensor("window")?))
}
