//! Recurrences, as loops of two kernels: a GEMM with the recurrent weight, and a cell that adds up its partitions.

use std::cell::RefCell;

use tefra_graph::{DType, Node, NodeId, Recurrence, Slot};
use tefra_plan::{Access, Gemm, KernelKind, Kind, Loop, Step, Store, Strides, Ty};

use super::Lowering;
use super::cells::{self, Value};
use crate::expr::{FusedExpr, Term};
use crate::layout::{contiguous, join, repeated};
use crate::schedule::ExtraScalar;
use crate::tiling;

const IN_MEMORY: &str = "a recurrence reads it from memory, one time after another";

/// The sizes of a recurrence, and the order in which a loop visits its times.
#[derive(Clone, Copy)]
struct Sweep {
    times: usize,
    batch: usize,
    hidden: usize,
    descends: bool,
    counter: Slot,
}

impl Sweep {
    /// The part of a row-major `[rows, batch, planes, hidden]` that starts at a plane of a row.
    fn at(self, whole: &Access, row: usize, plane: usize, [planes, width]: [usize; 2]) -> Access {
        let mut access = whole.clone();
        access.offset.fixed += (row * self.batch * width + plane * self.hidden) as isize;
        access.axes = [join(&[Strides::strided(self.batch, width as isize), contiguous(planes * self.hidden)])].into();
        access
    }

    /// An access at time 0, made to follow the loop through rows of this many elements.
    fn moving(self, mut access: Access, row_size: usize) -> Access {
        if self.descends {
            access.offset.fixed += ((self.times - 1) * row_size) as isize;
        }
        access.offset.moving.push((self.counter, if self.descends { -1 } else { 1 } * row_size as isize));
        access
    }

    /// One plane of the row that lies `ahead` of the present time, in rows of so many planes.
    fn plane(self, whole: &Access, planes: usize, ahead: usize, plane: usize) -> Access {
        let width = planes * self.hidden;
        self.moving(self.at(whole, ahead, plane, [1, width]), self.batch * width)
    }

    fn valid(self, valid: &Access) -> Access {
        let axes = [join(&[contiguous(self.batch), repeated(self.hidden)])].into();
        self.moving(Access { axes, ..valid.clone() }, self.batch)
    }

    /// The kernel of a cell.
    fn cell(self, expr: &RefCell<FusedExpr>, results: impl Iterator<Item = (tefra_plan::Reg, Access)>) -> Step {
        let mut stores: Vec<_> = results.map(|(value, to)| Store { value, to, per_row: false }).collect();
        let mut expr = expr.take();
        expr.retain(stores.iter_mut().map(|store| &mut store.value));
        let axes = vec![self.batch * self.hidden];
        Step { kind: KernelKind::Elementwise, axes, expr: expr.instrs, stores, level: 1, stable_sizes: None, parts: 1 }
    }
}

fn load(expr: &RefCell<FusedExpr>, access: Access) -> Value<'_> {
    Value::new(expr, access.dtype.into(), Kind::Load(access))
}

/// The GEMM of one turn, whose results are `[splits, batch, planes, hidden]`.
struct Product {
    step: Step,
    partials: Access,
    splits: usize,
    planes: usize,
}

impl Product {
    fn total<'a>(&self, expr: &'a RefCell<FusedExpr>, sweep: Sweep, plane: usize) -> Value<'a> {
        let partial = |split| load(expr, sweep.at(&self.partials, split, plane, [1, self.planes * sweep.hidden]));
        (1..self.splits).fold(partial(0), |sum, split| sum + partial(split))
    }
}

impl Lowering<'_> {
    fn sweep(&mut self, node: &Node, descends: bool) -> Sweep {
        let (times, batch, hidden) = (node.shape[0] - 1, node.shape[1], node.shape[3]);
        Sweep { times, batch, hidden, descends, counter: self.slot(ExtraScalar::LoopCounter) }
    }

    fn row_major(&mut self, id: NodeId) -> Access {
        self.materialize_as(id, contiguous(self.node(id).count()), IN_MEMORY)
    }

    /// Multiplies the first planes of a row of `state` by a row-major `weight` that is `[in_planes, out_planes]` planes large.
    fn product(&mut self, id: NodeId, sweep: Sweep, state: Access, weight: Access, planes: [usize; 2]) -> Product {
        let (m, [k, n]) = (sweep.batch, planes.map(|planes| planes * sweep.hidden));
        let (tile, chunk) = tiling::recurrent_gemm(self.capabilities, [1, m, n, k], planes[1]);
        let splits = k.div_ceil(chunk);
        let rows = state.axes[0].split(&[m, sweep.hidden]).expect("it is a plane").remove(0);
        let a = Access { axes: [contiguous(1), rows, contiguous(k)].into(), ..state };
        let b = Access { axes: [contiguous(1), Strides::strided(k, n as isize), contiguous(n)].into(), ..weight };
        let partials = self.allocate(id, DType::F32, contiguous(splits * m * n));
        let to = Access::contiguous(partials.buffer.0, DType::F32, &[splits, m, n]);
        let kind = KernelKind::Gemm(Gemm { a, b, batch: 1, k, chunk, tile, conv: None });
        let step = Step::new(kind, &[splits, m, n], [(Ty::F32, Kind::KernelOutput)], to);
        Product { step, partials, splits, planes: planes[1] }
    }

    /// Adds the loop, which continues what has been written to `result`.
    fn add_loop(&mut self, id: NodeId, sweep: Sweep, product: Product, cell: Step, result: Access) -> Term {
        let after = self.ir.buffer(result.buffer).writers.clone();
        let kind = KernelKind::Loop(Loop::new(vec![product.step, cell], sweep.times, sweep.counter).into());
        let (axes, output) = (vec![sweep.times, sweep.batch, sweep.hidden], Term::leaf(Ty::F32, Kind::KernelOutput));
        let kernel = self.add_kernel(id, kind, axes, output, result.clone());
        kernel.after.extend(after);
        kernel.stores.push(Store { to: product.partials, ..kernel.stores[0].clone() });
        Term::load(result)
    }

    pub(super) fn recurrence(&mut self, id: NodeId, node: &Node, Recurrence { cell, reverse }: Recurrence) -> Term {
        let &[weight, valid, terms, bias, initial] = &node.inputs[..] else { unreachable!("the graph is valid") };
        let (sweep, gates, states, planes) = (self.sweep(node, reverse), cell.gates(), cell.states(), node.shape[2]);
        let (hidden, [from, to]) = (sweep.hidden, [reverse, !reverse].map(usize::from));
        let transposed = join(&[contiguous(gates * hidden), Strides::strided(hidden, (gates * hidden) as isize)]);
        let weight = self.materialize_as(weight, transposed, IN_MEMORY);
        let [valid, terms, bias] = [valid, terms, bias].map(|operand| self.row_major(operand));

        let trajectory = self.allocate(id, DType::F32, contiguous(node.count()));
        let first = |plane, count| sweep.at(&trajectory, from * sweep.times, plane, [count, planes * hidden]);
        self.write(id, self.term(initial).clone(), first(0, states));
        if planes > states {
            let zero = self.constant(Ty::F32, 0);
            self.write(id, zero, first(states, planes - states));
        }

        let row = |ahead, plane| sweep.plane(&trajectory, planes, ahead, plane);
        let (product, expr) = (self.product(id, sweep, row(from, 0), weight, [1, gates]), &RefCell::default());
        let bias = |gate| Access {
            axes: [join(&[repeated(sweep.batch), contiguous(hidden)])].into(),
            ..sweep.at(&bias, 0, gate, [1, 0])
        };
        let of_hidden =
            Vec::from_iter((0..gates).map(|gate| product.total(expr, sweep, gate) + load(expr, bias(gate))));
        let of_input = Vec::from_iter((0..gates).map(|gate| load(expr, sweep.plane(&terms, gates, 0, gate))));
        let before = Vec::from_iter((0..states).map(|plane| load(expr, row(from, plane))));
        let (mut after, valid) =
            (cells::forward(cell, &of_input, &of_hidden, &before), load(expr, sweep.valid(&valid)));
        after.iter_mut().zip(before).for_each(|(after, before)| *after = valid.select(*after, before));
        let step = sweep.cell(expr, (0..planes).map(|plane| (after[plane].reg, row(to, plane))));
        self.add_loop(id, sweep, product, step, trajectory)
    }

    pub(super) fn recurrence_gradient(
        &mut self,
        id: NodeId,
        node: &Node,
        Recurrence { cell, reverse }: Recurrence,
    ) -> Term {
        let [weight, valid, trajectory, incoming] = [0, 1, 2, 3].map(|operand| self.row_major(node.inputs[operand]));
        let (sweep, gates, states, planes) = (self.sweep(node, !reverse), cell.gates(), cell.states(), cell.planes());
        let [from, to] = [reverse, !reverse].map(usize::from);
        let constants = [0.0, 1.0_f32].map(|number| self.slot(ExtraScalar::Constant(number.to_bits().into())));

        let (gradient, zero) = (self.allocate(id, DType::F32, contiguous(node.count())), self.constant(Ty::F32, 0));
        self.write(id, zero, sweep.at(&gradient, to * sweep.times, 0, [planes, planes * sweep.hidden]));

        let row = |ahead, plane| sweep.plane(&gradient, planes, ahead, plane);
        let (product, expr) = (self.product(id, sweep, row(to, 0), weight, [gates, 1]), &RefCell::default());
        let of_state =
            |state| load(expr, sweep.plane(&incoming, states, to, state)) + load(expr, row(to, gates + state));
        let mut of_state = Vec::from_iter((0..states).map(of_state));
        of_state[0] = of_state[0] + product.total(expr, sweep, 0);
        let saved =
            |ahead| Vec::from_iter((0..planes).map(|plane| load(expr, sweep.plane(&trajectory, planes, ahead, plane))));
        let constants = constants.map(|slot| Value::new(expr, Ty::F32, Kind::Scalar(slot)));
        let (results, valid) =
            (cells::backward(cell, &of_state, [&saved(from), &saved(to)], constants), load(expr, sweep.valid(&valid)));
        // A time that is not valid carries the state's gradient on, and gives its gates none.
        let passed = |plane: usize| plane.checked_sub(gates).and_then(|state| of_state.get(state).copied());
        let results = (0..planes).map(|plane| valid.select(results[plane], passed(plane).unwrap_or(constants[0])));
        let step = sweep.cell(expr, results.enumerate().map(|(plane, value)| (value.reg, row(from, plane))));
        self.add_loop(id, sweep, product, step, gradient)
    }
}
