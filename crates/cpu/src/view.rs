//! Positions as a matrix, and where a rectangle of them lies in memory.

use tefra_graph::DType;
use tefra_plan::{Access, BufferId, Offset, Run, Strides};

use crate::frame::Frame;
use crate::tile::Tile;
use crate::transfer::{Strided, Transfer, is_native, width};

/// A part of a tile that is a matrix with plain strides.
#[derive(Clone, Copy)]
pub struct Patch {
    pub size: [usize; 2],
    /// The distance of its first element, by the walks.
    pub distance: isize,
    /// The strides of those distances.
    pub strides: [isize; 2],
    /// Its first position, from the start of the tile.
    at: [usize; 2],
    /// Whether its rows follow one another along one row of the tile.
    folded: bool,
}

impl Patch {
    /// Where it lies in a matrix that holds the tile, with elements of `bytes` each.
    pub fn within(&self, tile: Strided, bytes: usize) -> Strided {
        let pitch = if self.folded { self.size[1] as isize * tile.strides[1] } else { tile.strides[0] };
        Strided { strides: [pitch, tile.strides[1]], ..tile.beginning_at(self.at, bytes) }
    }
}

/// Cuts a range of a walk's indices into folded patches of its two innermost runs.
fn folds(walk: &Strides, start: usize, length: usize) -> impl Iterator<Item = Patch> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (index, left) = (start + done, length - done);
        let (size, strides) = match *walk.dims() {
            _ if left == 0 => return None,
            [] => ([1, left], [0, 0]),
            [run] => ([1, left], [0, run.stride]),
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
        let patch = Patch { size, distance: walk.at(index), strides, at: [0, done], folded: true };
        done += size[0] * size[1];
        Some(patch)
    })
}

/// The walks of a matrix's rows and of its columns.
#[derive(Clone, Debug)]
pub struct Grid {
    walks: [Strides; 2],
    /// Set if both are straight lines.
    strides: Option<[isize; 2]>,
}

impl Grid {
    pub fn new(rows: Strides, columns: Strides) -> Self {
        Self { strides: rows.stride().zip(columns.stride()).map(Into::into), walks: [rows, columns] }
    }

    /// The last walk as the columns, and all before it as the rows.
    pub fn of(walks: &[Strides]) -> Self {
        let (columns, rows) = walks.split_last().expect("an access has an axis");
        Self::new(rows.iter().flat_map(Strides::dims).copied().collect(), columns.clone())
    }

    pub fn transposed(self) -> Self {
        let [rows, columns] = self.walks;
        Self::new(columns, rows)
    }

    pub fn columns(&self) -> usize {
        self.walks[1].count()
    }

    pub fn varies(&self) -> [bool; 2] {
        self.walks.each_ref().map(|walk| !walk.is_constant())
    }

    /// The distance between the first two positions along an axis.
    pub fn step(&self, axis: usize) -> isize {
        self.walks[axis].dims().last().map_or(0, |run| run.stride)
    }

    /// Whether neighbours in memory lie down the columns, not along the rows.
    pub fn is_transposed(&self) -> bool {
        self.step(0) == 1 && self.step(1).abs() > 1
    }

    /// Roughly the sixteenths of a cycle that an element takes to move: by rows, by transposing blocks, or singly.
    pub fn sixteenths_to_move(&self) -> usize {
        match self.walks[1].dims() {
            [] | [.., Run { stride: 0 | 1, .. }] => 1,
            [.., Run { stride: 1, .. }, _] => 6,
            _ if self.is_transposed() => 6,
            _ => 40,
        }
    }

    /// The tile as one patch, if it is one.
    #[inline]
    fn whole(&self, tile: Tile) -> Option<Patch> {
        let mut patch = Patch { size: tile.size, distance: 0, strides: [0; 2], at: [0; 2], folded: false };
        for axis in 0..2 {
            let (distance, stride) = match self.strides {
                Some(strides) => (tile.start[axis] as isize * strides[axis], strides[axis]),
                None => {
                    let first = folds(&self.walks[axis], tile.start[axis], tile.size[axis]).next();
                    first.filter(|line| line.size[1] == tile.size[axis]).map(|line| (line.distance, line.strides[1]))?
                }
            };
            patch.distance += distance;
            patch.strides[axis] = stride;
        }
        Some(patch)
    }

    /// Cuts a tile into patches.
    pub fn patches(&self, tile: Tile, visit: &mut dyn FnMut(Patch)) {
        if let Some(patch) = self.whole(tile) {
            return visit(patch);
        }
        for rows in folds(&self.walks[0], tile.start[0], tile.size[0]) {
            let ([lines, height], row_stride) = (rows.size, rows.strides[1]);
            for columns in folds(&self.walks[1], tile.start[1], tile.size[1]) {
                for line in 0..lines {
                    let distance = rows.distance + line as isize * rows.strides[0] + columns.distance;
                    let at = [rows.at[1] + line * height, columns.at[1]];
                    // There are three loops and a patch holds two: the shorter of the outer ones is run here.
                    if height < columns.size[0] {
                        for row in 0..height {
                            let distance = distance + row as isize * row_stride;
                            visit(Patch { distance, at: [at[0] + row, at[1]], ..columns });
                        }
                    } else {
                        let (size, strides) = ([height, columns.size[1]], [row_stride, columns.strides[1]]);
                        for fold in 0..columns.size[0] {
                            let distance = distance + fold as isize * columns.strides[0];
                            visit(Patch {
                                size,
                                distance,
                                strides,
                                at: [at[0], at[1] + fold * size[1]],
                                folded: false,
                            });
                        }
                    }
                }
            }
        }
    }
}

/// An access whose positions are a matrix.
#[derive(Clone, Debug)]
pub struct View {
    pub buffer: BufferId,
    pub offset: Offset,
    pub dtype: DType,
    pub grid: Grid,
}

impl View {
    pub fn new(access: &Access, grid: Grid) -> Self {
        Self { buffer: access.buffer, offset: access.offset.clone(), dtype: access.dtype, grid }
    }

    pub fn of(access: &Access) -> Self {
        Self::new(access, Grid::of(&access.axes))
    }

    /// Its memory in one launch.
    #[inline]
    pub fn bind<'a>(&'a self, frame: &'a Frame<'_>) -> Bound<'a> {
        Bound { view: self, frame, origin: frame.buffer(self.buffer).start }.shifted(frame.resolve(&self.offset))
    }
}

/// A view at its address.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    view: &'a View,
    frame: &'a Frame<'a>,
    pub origin: *mut u8,
}

impl Bound<'_> {
    #[inline]
    pub fn shifted(self, elements: isize) -> Self {
        Self { origin: self.origin.wrapping_offset(elements * self.view.dtype.size() as isize), ..self }
    }

    #[inline]
    pub fn locate(self, patch: &Patch) -> Strided {
        Strided { start: self.shifted(patch.distance).origin, strides: patch.strides }
    }

    /// The tile where it lies, if that is a plain matrix of a register's type.
    #[inline]
    pub fn in_place(self, tile: Tile) -> Option<Strided> {
        self.view.grid.whole(tile).filter(|_| is_native(self.view.dtype)).map(|patch| self.locate(&patch))
    }

    /// Loads a tile, in the type of its register.
    ///
    /// # Safety
    /// The tile must lie within the view, and `to` must have room for it.
    pub unsafe fn read(self, tile: Tile, to: Strided) {
        let (isa, dtype) = (self.frame.isa, self.view.dtype);
        self.view.grid.patches(tile, &mut |patch| {
            let to = patch.within(to, width(dtype.into()));
            // SAFETY: the frame has checked the view's bounds, and the caller vouches for the rest.
            unsafe { Transfer { from: self.locate(&patch), to, size: patch.size }.widen(isa, dtype) }
        });
    }

    /// Stores a tile from the type of its register.
    ///
    /// # Safety
    /// The tile must lie within the view, `from` must hold it, and no other thread may use those elements.
    pub unsafe fn write(self, tile: Tile, from: Strided) {
        let (isa, dtype) = (self.frame.isa, self.view.dtype);
        self.view.grid.patches(tile, &mut |patch| {
            let from = patch.within(from, width(dtype.into()));
            // SAFETY: the frame has checked the view's bounds, and the caller vouches for the rest.
            unsafe { Transfer { from, to: self.locate(&patch), size: patch.size }.narrow(isa, dtype) }
        });
    }
}
