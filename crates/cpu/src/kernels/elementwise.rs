//! Element-wise steps.

use tefra_plan::{Kind, Step, Strides};

use crate::expr::Code;
use crate::kernel::{Demand, Kernel, TASK, Worker, block_for, transposes};
use crate::tile::Tiling;
use crate::view::Grid;

pub struct Map(Tiling);

/// How a step's one axis becomes a matrix. An index is read as the digits `[outer, raised, passed, column]`, and its
/// row is `[outer, passed, raised]`: the order of positions is free, so the digit along which a transposed access has
/// its neighbours can be made the one that runs down a block.
#[derive(Clone, Copy)]
struct Digits {
    raised: usize,
    passed: usize,
    columns: usize,
}

impl Digits {
    fn grid(self, walk: &Strides) -> Option<Grid> {
        let outer = walk.count() / (self.raised * self.passed * self.columns);
        let [outer, raised, passed, columns] =
            walk.split(&[outer, self.raised, self.passed, self.columns])?.try_into().ok()?;
        Some(Grid::of(&[outer, passed, raised, columns]))
    }

    /// The same columns, with the walk's neighbours down them, if they lie in a digit of the rows.
    fn raising(self, walk: &Strides) -> Option<Self> {
        let [rows, columns] = walk.split(&[walk.count() / self.columns, self.columns])?.try_into().ok()?;
        let at = rows.dims().iter().position(|run| run.stride == 1)?;
        let passed = rows.dims()[at + 1..].iter().map(|run| run.size).product();
        (columns.stride()?.abs() > 1).then_some(Self { raised: rows.dims()[at].size, passed, ..self })
    }
}

impl Map {
    /// The positions become a matrix whose rows end where some walk turns. Then what is broadcast along a row or a
    /// column is computed once for it, and what is transposed is moved in square blocks.
    pub fn new(step: &Step) -> (Self, Code) {
        let count = step.axes[0];
        let loads = step.body.iter().filter_map(|instr| instr.kind.walks());
        let walks: Vec<&Strides> =
            loads.chain(step.stores.iter().map(|store| &store.to.axes[..])).map(|w| &w[0]).collect();
        let fits = |digits: &Digits| walks.iter().all(|walk| digits.grid(walk).is_some());
        let plain = |columns| Digits { raised: 1, passed: 1, columns };
        let turns = walks.iter().filter_map(|walk| Some(walk.dims().last()?.size)).filter(|&columns| columns >= 8);
        let mut digits = turns.map(plain).filter(fits).min_by_key(|digits| digits.columns).unwrap_or(plain(count));
        // Of several faults, the one that is reported is the first in the order of the positions.
        if !step.body.iter().any(|instr| matches!(instr.kind, Kind::Check { .. })) {
            digits = walks.iter().filter_map(|walk| digits.raising(walk)).find(fits).unwrap_or(digits);
        }
        let layout = |walks: &[Strides]| digits.grid(&walks[0]).expect("every walk can be cut there");

        let columns = digits.columns;
        let whole = [count / columns, columns];
        let block = block_for(whole, transposes(step, layout));
        let blocks = TASK / (block[0] * block[1]);
        let tile = if block[1] == columns { [block[0] * blocks, columns] } else { [block[0], block[1] * blocks] };
        (Self(Tiling { whole, tile }), Code::new(step, &layout, block, None))
    }
}

impl Kernel for Map {
    fn demand(&self) -> Demand {
        Demand { tasks: self.0.count(), cycles: 0, scratch: 0 }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        for task in worker.tasks {
            // SAFETY: the tiles partition the step.
            unsafe { worker.body.run(self.0.get(task), None) };
        }
    }
}
