//! Positions as a matrix, and where a rectangle of them lies in memory.

use std::cmp::Reverse;

use tefra_graph::DType;
use tefra_plan::{Access, BufferId, Dim, Offset, Strides};

use crate::context::LaunchContext;
use crate::tile::Tile;
use crate::transfer::{RawMatrix, Transfer, is_native, width};

/// A part of a tile that is a matrix with plain strides.
#[derive(Clone, Copy)]
pub struct Patch {
    pub size: [usize; 2],
    /// The offset of its first element.
    pub element_offset: isize,
    /// Its strides in memory.
    pub strides: [isize; 2],
    /// Its first position, from the start of the tile.
    at: [usize; 2],
    /// If all its rows lie along one row of the tile, the positions from each to the next.
    pitch: Option<usize>,
}

impl Patch {
    /// Where it lies in a matrix that holds the tile, with elements of `bytes` each.
    pub fn within(&self, tile: RawMatrix, bytes: usize) -> RawMatrix {
        let pitch = self.pitch.map_or(tile.strides[0], |pitch| pitch as isize * tile.strides[1]);
        RawMatrix { strides: [pitch, tile.strides[1]], ..tile.beginning_at(self.at, bytes) }
    }
}

/// Cuts a range of indices into folded patches of the two innermost dims.
fn folds(strides: &Strides, start: usize, length: usize) -> impl Iterator<Item = Patch> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (index, left) = (start + done, length - done);
        let (size, steps) = match *strides.dims() {
            _ if left == 0 => return None,
            [] => ([1, left], [0, 0]),
            [dim] => ([1, left], [0, dim.stride]),
            [.., outer, inner] => {
                let (line, column) = (index / inner.size, index % inner.size);
                let size = if column > 0 || left < inner.size {
                    [1, left.min(inner.size - column)]
                } else {
                    [(left / inner.size).min(outer.size - line % outer.size), inner.size]
                };
                (size, [outer.stride, inner.stride])
            }
        };
        let patch =
            Patch { size, element_offset: strides.at(index), strides: steps, at: [0, done], pitch: Some(size[1]) };
        done += size[0] * size[1];
        Some(patch)
    })
}

/// As [`folds`]. But where the two innermost dims are both short, as in a batch of tiny matrices, the patches run along
/// a longer dim and interleave.
fn interleaved_patches(strides: &Strides, start: usize, length: usize, mut visit: impl FnMut(Patch)) {
    let (dims, mut done) = (strides.dims(), 0);
    // Each dim but the innermost, with the positions in one step of it.
    let steps = dims.windows(2).rev().scan(1, |group, pair| {
        *group *= pair[1].size;
        Some((pair[0], *group))
    });
    let longest = steps.min_by_key(|&(dim, group)| Reverse(dim.size.min(length / group)));
    let Some(((long, group), &inner)) = longest.zip(dims.last()).filter(|((_, group), inner)| *group > inner.size)
    else {
        return folds(strides, start, length).for_each(visit);
    };
    while done < length {
        let index = start + done;
        let groups = ((length - done) / group).min(long.size - index / group % long.size);
        if groups == 0 || !index.is_multiple_of(group) {
            let part = (group - index % group).min(length - done);
            folds(strides, index, part).for_each(|patch| visit(Patch { at: [0, done + patch.at[1]], ..patch }));
            done += part;
            continue;
        }
        for first in (0..group).step_by(inner.size) {
            let (size, element_offset) = ([groups, inner.size], strides.at(index + first));
            let (strides, at) = ([long.stride, inner.stride], [0, done + first]);
            visit(Patch { size, element_offset, strides, at, pitch: Some(group) });
        }
        done += groups * group;
    }
}

/// The strides of a matrix's rows and of its columns.
#[derive(Clone, Debug)]
pub struct MatrixStrides {
    axis_strides: [Strides; 2],
    /// Set if each has a single stride.
    strides: Option<[isize; 2]>,
}

impl MatrixStrides {
    pub fn new(rows: Strides, columns: Strides) -> Self {
        Self { strides: rows.stride().zip(columns.stride()).map(Into::into), axis_strides: [rows, columns] }
    }

    /// The last axis as the columns, and all before it as the rows.
    pub fn of(axis_strides: &[Strides]) -> Self {
        let (columns, rows) = axis_strides.split_last().expect("an access has an axis");
        Self::new(rows.iter().flat_map(Strides::dims).copied().collect(), columns.clone())
    }

    /// [`Self::of`], or its transpose.
    pub fn layout(transposed: bool) -> impl Fn(&[Strides]) -> Self + Copy {
        move |axis_strides| {
            let [rows, columns] = Self::of(axis_strides).axis_strides;
            if transposed { Self::new(columns, rows) } else { Self::new(rows, columns) }
        }
    }

    pub fn columns(&self) -> usize {
        self.axis_strides[1].count()
    }

    pub fn varies(&self) -> [bool; 2] {
        self.axis_strides.each_ref().map(|strides| !strides.is_constant())
    }

    /// The innermost stride of an axis.
    pub fn step(&self, axis: usize) -> isize {
        self.axis_strides[axis].dims().last().map_or(0, |dim| dim.stride)
    }

    /// Whether it is column-major.
    pub fn is_transposed(&self) -> bool {
        self.step(0) == 1 && self.step(1).abs() > 1
    }

    /// Roughly the sixteenths of a cycle that an element takes to move: by rows, by transposing blocks, or singly.
    pub fn copy_cost(&self) -> usize {
        match self.axis_strides[1].dims() {
            [] | [.., Dim { stride: 0 | 1, .. }] => 1,
            [.., Dim { stride: 1, .. }, _] => 6,
            _ if self.is_transposed() => 6,
            _ => 40,
        }
    }

    /// The tile as one patch, if it is one.
    #[inline]
    fn whole(&self, tile: Tile) -> Option<Patch> {
        let mut patch = Patch { size: tile.size, element_offset: 0, strides: [0; 2], at: [0; 2], pitch: None };
        for axis in 0..2 {
            let (element_offset, stride) = match self.strides {
                Some(strides) => (tile.start[axis] as isize * strides[axis], strides[axis]),
                None => {
                    let first = folds(&self.axis_strides[axis], tile.start[axis], tile.size[axis]).next();
                    first
                        .filter(|line| line.size[1] == tile.size[axis])
                        .map(|line| (line.element_offset, line.strides[1]))?
                }
            };
            patch.element_offset += element_offset;
            patch.strides[axis] = stride;
        }
        Some(patch)
    }

    /// Cuts a tile into patches.
    pub fn patches(&self, tile: Tile, visit: &mut dyn FnMut(Patch)) {
        if let Some(patch) = self.whole(tile) {
            return visit(patch);
        }
        for rows in folds(&self.axis_strides[0], tile.start[0], tile.size[0]) {
            let ([lines, height], row_stride) = (rows.size, rows.strides[1]);
            interleaved_patches(&self.axis_strides[1], tile.start[1], tile.size[1], |columns| {
                for line in 0..lines {
                    let element_offset = rows.element_offset + line as isize * rows.strides[0] + columns.element_offset;
                    let at = [rows.at[1] + line * height, columns.at[1]];
                    // There are three loops and a patch holds two: the shorter of the outer ones is run here.
                    if height < columns.size[0] {
                        for row in 0..height {
                            let element_offset = element_offset + row as isize * row_stride;
                            visit(Patch { element_offset, at: [at[0] + row, at[1]], ..columns });
                        }
                    } else {
                        let (size, strides) = ([height, columns.size[1]], [row_stride, columns.strides[1]]);
                        for fold in 0..columns.size[0] {
                            let element_offset = element_offset + fold as isize * columns.strides[0];
                            let at = [at[0], at[1] + fold * columns.pitch.unwrap_or(0)];
                            visit(Patch { size, element_offset, strides, at, pitch: None });
                        }
                    }
                }
            });
        }
    }
}

/// The address of an access's element at position zero.
pub fn origin(access: &Access, context: &LaunchContext<'_>) -> *mut u8 {
    context.buffer(access.buffer).start.wrapping_offset(context.resolve(&access.offset) * access.dtype.size() as isize)
}

/// An access whose positions are a matrix.
#[derive(Clone, Debug)]
pub struct View {
    pub buffer: BufferId,
    pub offset: Offset,
    pub dtype: DType,
    pub grid: MatrixStrides,
}

impl View {
    pub fn new(access: &Access, grid: MatrixStrides) -> Self {
        Self { buffer: access.buffer, offset: access.offset.clone(), dtype: access.dtype, grid }
    }

    pub fn of(access: &Access) -> Self {
        Self::new(access, MatrixStrides::of(&access.axes))
    }

    /// Its memory in one launch.
    #[inline]
    pub fn bind<'a>(&'a self, context: &'a LaunchContext<'_>) -> BoundView<'a> {
        BoundView { view: self, context, origin: context.buffer(self.buffer).start }
            .shifted(context.resolve(&self.offset))
    }
}

/// A view at its address.
#[derive(Clone, Copy)]
pub struct BoundView<'a> {
    view: &'a View,
    context: &'a LaunchContext<'a>,
    pub origin: *mut u8,
}

impl BoundView<'_> {
    #[inline]
    pub fn shifted(self, elements: isize) -> Self {
        Self { origin: self.origin.wrapping_offset(elements * self.view.dtype.size() as isize), ..self }
    }

    #[inline]
    pub fn locate(self, patch: &Patch) -> RawMatrix {
        RawMatrix { start: self.shifted(patch.element_offset).origin, strides: patch.strides }
    }

    /// The tile in place, if that is a plain matrix of a register's type.
    #[inline]
    pub fn in_place(self, tile: Tile) -> Option<RawMatrix> {
        self.view.grid.whole(tile).filter(|_| is_native(self.view.dtype)).map(|patch| self.locate(&patch))
    }

    /// Loads a tile, in the type of its register.
    ///
    /// # Safety
    /// The tile must lie within the view, and `to` must have room for it.
    pub unsafe fn read(self, tile: Tile, to: RawMatrix) {
        let (isa, dtype) = (self.context.isa, self.view.dtype);
        self.view.grid.patches(tile, &mut |patch| {
            let to = patch.within(to, width(dtype.into()));
            // SAFETY: the context has checked the view's bounds, and the caller guarantees the rest.
            unsafe { Transfer { from: self.locate(&patch), to, size: patch.size }.widen(isa, dtype) }
        });
    }

    /// Stores a tile from the type of its register.
    ///
    /// # Safety
    /// The tile must lie within the view, `from` must hold it, and no other thread may use those elements.
    pub unsafe fn write(self, tile: Tile, from: RawMatrix) {
        let (isa, dtype) = (self.context.isa, self.view.dtype);
        self.view.grid.patches(tile, &mut |patch| {
            let from = patch.within(from, width(dtype.into()));
            // SAFETY: the context has checked the view's bounds, and the caller guarantees the rest.
            unsafe { Transfer { from, to: self.locate(&patch), size: patch.size }.narrow(isa, dtype) }
        });
    }
}
