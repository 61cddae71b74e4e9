//! Drawing the next operation of a program, and the inputs that it needs.

use std::rc::Rc;

use tefra::{DType, Device, RandomState, Tensor};

use super::array::Array;
use super::rng::Rng;

/// How an operation treats the errors of `f32`.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// It adds none.
    Exact,
    /// It adds none, but its result jumps, so its operands must have none either. It has no gradient.
    Jumps,
    /// It rounds its result.
    Rounded,
    /// It rounds its result, and its slope swings however large its operand is.
    Periodic,
    /// It rounds its result, and also values on the way that may be far larger, as if its operands had been rounded.
    Staged,
    /// It rounds each term of a sum.
    Sum,
}

type Script = Rc<dyn Fn(&[Tensor], &Device) -> Tensor>;
type Reference = Rc<dyn Fn(&[Array]) -> Array>;

#[derive(Clone)]
pub struct Operation {
    pub name: String,
    pub operands: Vec<usize>,
    pub precision: Precision,
    pub tensor: Script,
    pub reference: Reference,
}

impl Operation {
    fn source(name: &str, array: Array, tensor: impl Fn(&Device) -> Tensor + 'static) -> Self {
        Self {
            name: name.into(),
            operands: Vec::new(),
            precision: Precision::Exact,
            tensor: Rc::new(move |_, device| tensor(device)),
            reference: Rc::new(move |_| array.clone()),
        }
    }

    /// A leaf that requires a gradient.
    pub fn input(array: Array) -> Self {
        Self::source("input", array.clone(), move |device| upload(&array, device).with_grad())
    }
}

pub fn upload(array: &Array, device: &Device) -> Tensor {
    Tensor::from_slice(&array.data.iter().map(|&x| x as f32).collect::<Vec<_>>(), &array.shape, device)
}

/// One operation being drawn, with the inputs that it needs.
pub struct Draw<'a> {
    pub rng: &'a mut Rng,
    shapes: Vec<Vec<usize>>,
    drawn: Vec<Operation>,
}

/// Some operations to append to a program whose values have these shapes; perhaps none.
pub fn operations(rng: &mut Rng, shapes: Vec<Vec<usize>>, numerical: bool) -> Vec<Operation> {
    let mut draw = Draw { rng, shapes, drawn: Vec::new() };
    if draw.shapes.is_empty() || draw.rng.below(25) == 0 {
        let rank = draw.rng.pick(&[1, 2, 2, 3, 4, 4, 4, 5]);
        let shape = draw.rng.shape(rank);
        draw.input(shape);
        return draw.drawn;
    }
    let back = draw.rng.pick(&[0, 0, 0, 0, 1, 2, 5, 9]);
    let x = draw.shapes.len().saturating_sub(1 + back);
    let shape = draw.shapes[x].clone();
    match draw.rng.below(if numerical { 40 } else { 20 }) {
        20.. => draw.numerical(x, shape),
        0..=2 => draw.unary(x),
        3..=6 => draw.binary(x, shape),
        7 => draw.jump(x, shape),
        _ if shape.is_empty() => {}
        8..=11 => draw.view(x, shape),
        12..=14 => draw.reduction(x, shape),
        15 | 16 => draw.indexing(x, shape),
        _ if shape.len() >= 2 && draw.rng.below(6) == 0 => draw.attention(x, shape),
        _ if shape.len() == 4 && draw.rng.below(4) > 0 => draw.image(x, shape),
        _ if shape.len() >= 2 => draw.matmul(x, shape),
        _ => {}
    }
    draw.drawn
}

impl Draw<'_> {
    pub fn add(
        &mut self,
        name: impl Into<String>,
        operands: &[usize],
        precision: Precision,
        tensor: impl Fn(&[Tensor]) -> Tensor + 'static,
        reference: impl Fn(&[Array]) -> Array + 'static,
    ) {
        let tensor: Script = match precision {
            Precision::Jumps => {
                Rc::new(move |x, _| tensor(&x.iter().map(Tensor::detach).collect::<Vec<_>>()).to_dtype(DType::F32))
            }
            _ => Rc::new(move |x, _| tensor(x)),
        };
        self.drawn.push(Operation {
            name: name.into(),
            operands: operands.to_vec(),
            precision,
            tensor,
            reference: Rc::new(reference),
        });
    }

    /// The number that the next operation's result will have, while only inputs have been drawn before it.
    pub fn next_value(&self) -> usize {
        self.shapes.len()
    }

    fn source(&mut self, operation: Operation, shape: Vec<usize>) -> usize {
        self.drawn.push(operation);
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    pub fn scaled_input(&mut self, shape: Vec<usize>, scale: f64) -> usize {
        let array = Array::from_fn(&shape, |_| f64::from((scale * self.rng.signed()) as f32));
        self.source(Operation::input(array), shape)
    }

    fn input(&mut self, shape: Vec<usize>) -> usize {
        self.scaled_input(shape, 2.0)
    }

    /// A value of this shape: an earlier one, or something new.
    pub fn partner(&mut self, shape: Vec<usize>) -> usize {
        let earlier: Vec<_> = (0..self.shapes.len()).filter(|&value| self.shapes[value] == shape).collect();
        let count: usize = shape.iter().product();
        match self.rng.below(8) {
            0..=4 if !earlier.is_empty() => self.rng.pick(&earlier),
            5 => {
                let array = Array { shape: shape.clone(), data: (0..count).map(|at| (at % 7) as f64 - 2.5).collect() };
                let sizes = shape.clone();
                let arange = move |device: &Device| Tensor::arange(count, device).remainder(7).reshape(&sizes) - 2.5;
                self.source(Operation::source("arange", array, arange), shape)
            }
            6 => {
                let state = RandomState::new(self.rng.next(), 0);
                let rand = move |device: &Device| state.apply(|| Tensor::rand(&shape, device));
                let on_cpu = rand(&Device::cpu().unwrap());
                let array = Array {
                    shape: on_cpu.shape().to_vec(),
                    data: crate::floats(&on_cpu).into_iter().map(f64::from).collect(),
                };
                self.source(Operation::source("rand", array, rand), on_cpu.shape().to_vec())
            }
            _ => self.input(shape),
        }
    }

    /// A value that broadcasts to this shape.
    pub fn stretching_partner(&mut self, shape: &[usize]) -> usize {
        if self.rng.below(2) == 0 {
            return self.partner(shape.to_vec());
        }
        let first = self.rng.below(shape.len() + 1);
        let smaller = shape[first..].iter().map(|&size| self.rng.pick(&[1, size])).collect();
        self.partner(smaller)
    }
}
