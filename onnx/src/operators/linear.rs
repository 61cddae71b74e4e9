//! Matmuls.

use tefra::{Result, Tensor};

use super::{Call, Operator, binary, one, unary};
use crate::error::invalid;

pub const OPERATORS: &[Operator] = &[
    binary("MatMul", Tensor::matmul),
    one("Gemm", "alpha beta transA transB", gemm),
    one("GroupedMatMul", "transB", grouped_matmul),
    one("Einsum", "equation", einsum),
    unary("Det", determinant),
];

fn gemm(call: &Call<'_>) -> Result<Tensor> {
    let ([a, b], alpha, beta) = (call.tensors()?, call.float("alpha", 1.0)?, call.float("beta", 1.0)?);
    ensure!(b.rank() == 2, "expected a matrix as B, but got {b:?}");
    let a = if call.flag("transA")? && a.rank() > 1 { a.transpose(-1, -2) } else { a };
    let (weight, addend) =
        (if call.flag("transB")? { b } else { b.t() }, call.optional_tensor(2).filter(|_| beta != 0.0));
    if [alpha, beta] == [1.0; 2] {
        return Ok(a.linear(&weight, addend.as_ref()));
    }
    let product = a.linear(&weight, None);
    Ok(addend.into_iter().fold(&product * alpha, |sum, addend| sum + addend * beta).to_dtype(product.dtype()))
}

/// Multiplies by every group's matrix and then selects, which takes far less memory than gathering a matrix for each row.
fn grouped_matmul(call: &Call<'_>) -> Result<Tensor> {
    let [x, weights, groups] = call.tensors()?;
    let weights = if call.flag("transB")? { weights.transpose(1, 2) } else { weights };
    let all = x.matmul(&weights).transpose(0, 1);
    let all = call.optional_tensor(3).into_iter().fold(all, |all, bias| all + bias);
    Ok(all.gather(1, &groups.unsqueeze(2).expand([groups.size(0), groups.size(1), all.size(2)])))
}

fn einsum(call: &Call<'_>) -> Result<Tensor> {
    let equation = call.text("equation")?.ok_or_else(|| invalid("it lacks its equation"))?;
    let operands = Vec::from_iter(call.values_from(0)?.iter().map(|operand| operand.tensor(call.device)));
    Ok(Tensor::einsum(equation, &operands).to_dtype(call.value(0)?.dtype()))
}

fn determinant(x: &Tensor) -> Tensor {
    let (sign, logarithm) = x.slogdet();
    sign * logarithm.exp()
}
