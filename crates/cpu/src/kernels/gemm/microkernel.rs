//! The microkernel: a few rows by a few vectors of accumulators, held in registers over a block's whole depth.

use pulp::Simd;

use crate::isa::Isa;
use crate::transfer::RawMatrix;

/// The rows of the register tile.
pub const ROWS: usize = 6;

/// The columns of the register tile.
#[derive(Clone, Copy, Debug)]
pub struct RegisterTile {
    /// Floats in a vector.
    pub lanes: usize,
    pub vectors: usize,
}

/// Evaluates an expression with `$simd` as the `pulp` token of an instruction set.
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $work:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $work,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $work,
            Isa::Scalar => {
                let $simd = pulp::Scalar::new();
                $work
            }
        }
    };
}

impl RegisterTile {
    pub fn of(isa: Isa) -> Self {
        with_simd!(isa, simd => Self::for_simd(simd))
    }

    fn for_simd<S: Simd>(_: S) -> Self {
        Self { lanes: S::F32_LANES, vectors: S::REGISTER_COUNT / 8 }
    }

    /// The width of a panel.
    pub fn panel(self) -> usize {
        self.lanes * self.vectors
    }
}

/// A right block: panels of [`RegisterTile::panel`] neighbouring columns, the last padded to whole vectors.
#[derive(Clone, Copy)]
pub struct Panels {
    pub start: *const f32,
    /// From one depth to the next.
    pub depth_stride: isize,
    /// From one panel to the next.
    pub panel_stride: usize,
}

/// `sums = left * right`, or `sums += left * right`.
#[derive(Clone, Copy)]
pub struct Microkernel {
    /// Rows by depth.
    pub left: RawMatrix,
    pub right: Panels,
    /// Its rows are contiguous.
    pub sums: RawMatrix,
    /// Rows, columns in whole vectors, and depth.
    pub size: [usize; 3],
    /// Whether it accumulates onto `sums`, instead of starting from zero.
    pub resume: bool,
}

impl Microkernel {
    /// # Safety
    /// All three matrices must be valid at this size, and the sums apart from the others.
    pub unsafe fn run(&self, isa: Isa) {
        // SAFETY: the caller guarantees the matrices.
        unsafe { with_simd!(isa, simd => self.run_panels(simd)) }
    }

    unsafe fn run_panels<S: Simd>(&self, simd: S) {
        let ([_, columns, _], width) = (self.size, RegisterTile::for_simd(simd).panel());
        for (panel, column) in (0..columns).step_by(width).enumerate() {
            // SAFETY: the panel is within the matrices.
            unsafe {
                let right = Panels { start: self.right.start.add(panel * self.right.panel_stride), ..self.right };
                let this = Self { right, sums: self.sums.beginning_at([0, column], size_of::<f32>()), ..*self };
                match width.min(columns - column) / S::F32_LANES {
                    4 if const { S::REGISTER_COUNT >= 32 } => this.run_panel::<S, 4>(simd),
                    3 if const { S::REGISTER_COUNT >= 32 } => this.run_panel::<S, 3>(simd),
                    2 => this.run_panel::<S, 2>(simd),
                    _ => this.run_panel::<S, 1>(simd),
                }
            }
        }
    }

    unsafe fn run_panel<S: Simd, const VECTORS: usize>(&self, simd: S) {
        let rows = self.size[0];
        let whole = rows / ROWS * ROWS;
        // SAFETY: the strips partition the rows.
        unsafe {
            self.run_strips::<S, ROWS, VECTORS>(simd, 0, rows / ROWS);
            match rows - whole {
                1 => self.run_strips::<S, 1, VECTORS>(simd, whole, 1),
                2 => self.run_strips::<S, 2, VECTORS>(simd, whole, 1),
                3 => self.run_strips::<S, 3, VECTORS>(simd, whole, 1),
                4 => self.run_strips::<S, 4, VECTORS>(simd, whole, 1),
                5 => self.run_strips::<S, 5, VECTORS>(simd, whole, 1),
                _ => {}
            }
        }
    }

    unsafe fn run_strips<S: Simd, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first: usize,
        count: usize,
    ) {
        simd.vectorize(
            #[inline(always)]
            move || {
                for strip in 0..count {
                    // SAFETY: the caller guarantees the strips.
                    unsafe { self.run_strip::<S, HEIGHT, VECTORS>(simd, first + strip * HEIGHT) }
                }
            },
        )
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run_strip<S: Simd, const HEIGHT: usize, const VECTORS: usize>(&self, simd: S, first: usize) {
        let Self { left, right, sums: out, size: [_, _, depth], resume } = *self;
        let place = |row: usize, vector: usize| out.at::<f32>(first + row, 0).cast::<S::f32s>().wrapping_add(vector);
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
        let (mut a, mut b) = (left.at::<f32>(first, 0), right.start);
        // SAFETY: the caller guarantees the strip of the left matrix and of the sums, and for the panel.
        unsafe {
            if resume {
                for row in 0..HEIGHT {
                    for vector in 0..VECTORS {
                        sums[row][vector] = place(row, vector).read_unaligned();
                    }
                }
            }
            for _ in 0..depth {
                let columns = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
                for row in 0..HEIGHT {
                    let factor = simd.splat_f32s(*a.offset(row as isize * left.strides[0]));
                    for vector in 0..VECTORS {
                        sums[row][vector] = simd.mul_add_f32s(factor, columns[vector], sums[row][vector]);
                    }
                }
                (a, b) = (a.wrapping_offset(left.strides[1]), b.wrapping_offset(right.depth_stride));
            }
            for row in 0..HEIGHT {
                for vector in 0..VECTORS {
                    place(row, vector).write_unaligned(sums[row][vector]);
                }
            }
        }
    }
}
