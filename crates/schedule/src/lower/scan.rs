//! Scans. A long row is cut into chunks, each of which starts from the scan of the totals of those before it.

use tefra_graph::{Node, NodeId, Reduction};
use tefra_plan::{Access, KernelKind, Strides};

use super::Lowering;
use crate::expr::Term;
use crate::layout::{join, with_axes};
use crate::tiling;

const BECAUSE: &str = "a scan reads it from memory";

fn flat(access: &Access) -> Term {
    Term::load(Access { axes: [join(&access.axes)].into(), ..access.clone() })
}

impl Lowering<'_> {
    pub(super) fn scan(&mut self, id: NodeId, node: &Node, op: Reduction) -> Term {
        let (source, sizes) = self.rows_of(node.inputs[0], BECAUSE);
        Term::load(self.scan_rows(id, op, source, sizes))
    }

    fn scan_rows(&mut self, id: NodeId, op: Reduction, source: Access, [rows, length]: [usize; 2]) -> Access {
        let (chunk, dtype) = (tiling::scan_chunk(self.capabilities, rows, length), source.dtype);
        let sizes = [rows, length.div_ceil(chunk)];
        let carry = (sizes[1] > 1).then(|| {
            let totals = self.reduce_chunks(id, flat(&source), op, [rows, length], chunk, dtype);
            with_axes(self.scan_rows(id, op, with_axes(totals, &sizes), sizes), &sizes)
        });
        self.store_output(id, KernelKind::Scan { op, source, factors: None, chunk, carry }, [rows, length], dtype)
    }

    pub(super) fn linear_scan(&mut self, id: NodeId, node: &Node) -> Term {
        let [(factors, sizes), (terms, _)] = [0, 1].map(|operand| self.rows_of(node.inputs[operand], BECAUSE));
        Term::load(self.linear_scan_rows(id, factors, terms, sizes))
    }

    /// A chunk is one step of a shorter recurrence: its factor is the product of its own, and its term is the last
    /// result of its scan from zero.
    fn linear_scan_rows(&mut self, id: NodeId, factors: Access, terms: Access, sizes: [usize; 2]) -> Access {
        let ([rows, length], dtype) = (sizes, terms.dtype);
        let chunk =
            self.capabilities.gpu.as_ref().map_or(length, |_| tiling::scan_chunk(self.capabilities, rows, length));
        let kind = |carry| KernelKind::Scan {
            op: Reduction::Sum,
            source: terms.clone(),
            factors: Some(factors.clone()),
            chunk,
            carry,
        };
        let chunks = length.div_ceil(chunk);
        let carry = (chunks > 1).then(|| {
            // No chunk starts from the last one, which alone may be short.
            let leading = [rows, chunks - 1];
            let axes = |pitch: usize, step: usize| {
                [Strides::strided(rows, pitch as isize), Strides::strided(chunks - 1, step as isize)].into()
            };
            let products = self.reduce_chunks(id, flat(&factors), Reduction::Prod, sizes, chunk, dtype);
            let mut ends = Access { axes: axes(length, chunk), ..self.store_output(id, kind(None), sizes, dtype) };
            ends.offset.fixed += chunk as isize - 1;
            with_axes(self.linear_scan_rows(id, Access { axes: axes(chunks, 1), ..products }, ends, leading), &leading)
        });
        self.store_output(id, kind(carry), sizes, dtype)
    }
}
