//! Rectangles of positions.

/// A rectangle of positions: rows, then columns.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub start: [usize; 2],
    pub size: [usize; 2],
}

impl Tile {
    pub fn count(self) -> usize {
        self.size[0] * self.size[1]
    }

    pub fn end(self, axis: usize) -> usize {
        self.start[axis] + self.size[axis]
    }

    pub fn transposed(self) -> Self {
        Self { start: [self.start[1], self.start[0]], size: [self.size[1], self.size[0]] }
    }

    /// The same but along one axis.
    pub fn with(mut self, axis: usize, start: usize, size: usize) -> Self {
        (self.start[axis], self.size[axis]) = (start, size);
        self
    }

    /// Its consecutive pieces along an axis, each at most `step` long.
    pub fn pieces(self, axis: usize, step: usize) -> impl Iterator<Item = Self> {
        let end = self.end(axis);
        let starts = std::iter::successors(Some(self.start[axis]), move |start| Some(start + step));
        starts.take_while(move |&start| start < end).map(move |start| self.with(axis, start, step.min(end - start)))
    }
}

/// A matrix of positions cut into tiles, numbered in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct TileGrid {
    pub whole: [usize; 2],
    pub tile: [usize; 2],
}

impl TileGrid {
    pub fn along(&self, axis: usize) -> usize {
        self.whole[axis].div_ceil(self.tile[axis])
    }

    pub fn count(&self) -> usize {
        self.along(0) * self.along(1)
    }

    pub fn get(&self, index: usize) -> Tile {
        let across = self.along(1);
        let start = [index / across * self.tile[0], index % across * self.tile[1]];
        Tile { start, size: [0, 1].map(|axis| self.tile[axis].min(self.whole[axis] - start[axis])) }
    }
}
