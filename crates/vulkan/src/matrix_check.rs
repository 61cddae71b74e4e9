//! A check of tensor-core GEMMs against the SIMT kernel, before the first use of each tile.
//!
//! A driver that lays out or loads cooperative matrices otherwise than the kernel expects gives wrong numbers and no
//! error. Small whole numbers make every order of summing exact, so here the two kernels must agree in every bit.

use tefra_graph::{DType, DispatchIds, random};
use tefra_plan::{
    Access, Backend, BackendError, BufferId, Gemm, GpuLimits, KernelKind, Kind, Launch, MatrixShape, MmaKind, Offset,
    Plan, Sizes, Step, Strides, Tile, Ty,
};

use crate::Result;
use crate::backend::Vulkan;

/// The tile that tensor cores are checked against.
pub const SIMT_TILE: Tile = Tile { m: 32, n: 32, k: 8, subtile: [2, 4], mma: MmaKind::Fma };

/// The bits of 1, 2, 3 and 5.
const F16: [u16; 4] = [0x3c00, 0x4000, 0x4200, 0x4500];
const BF16: [u16; 4] = [0x3f80, 0x4000, 0x4040, 0x40a0];

/// Reads the buffer `from` and the next, both by rows or both by columns, and fills the buffer `to`.
fn gemm(dtype: DType, [m, n, k]: [usize; 3], tile: Tile, transposed: bool, [from, to]: [usize; 2]) -> Step {
    let matrix = |buffer: usize, dtype, [rows, columns]: [usize; 2], transposed| {
        let strides = if transposed { [1, rows] } else { [columns, 1] }.map(|stride| stride as isize);
        let axes = vec![Strides::default(), Strides::strided(rows, strides[0]), Strides::strided(columns, strides[1])];
        Access { buffer: BufferId(buffer as u32), dtype, offset: Offset::default(), axes }
    };
    let (a, b) = (matrix(from, dtype, [m, k], transposed), matrix(from + 1, dtype, [k, n], transposed));
    let kind = KernelKind::Gemm(Gemm { a, b, batch: 1, k, chunk: k, tile: Some(tile), conv: None });
    Step::new(kind, &[1, m, n], [(Ty::F32, Kind::KernelOutput)], matrix(to, DType::F32, [m, n], false))
}

fn operand(dtype: DType, seed: u64, count: usize) -> Vec<u8> {
    let numbers = if dtype == DType::BF16 { BF16 } else { F16 };
    let draw = |position| random::bits(seed, position);
    (0..count as u32)
        .map(draw)
        .flat_map(|bits| (numbers[bits as usize % 4] | bits as u16 & 0x8000).to_le_bytes())
        .collect()
}

impl Vulkan {
    /// Checks the plan's tiles on tensor cores that have not passed yet.
    pub fn check_matrices(&self, plan: &Plan, limits: &GpuLimits, width: Option<usize>) -> Result<()> {
        let mut tiles = Vec::new();
        for step in &plan.steps {
            if let KernelKind::Gemm(Gemm { tile: Some(tile @ Tile { mma: MmaKind::Matrices(matrix), .. }), .. }) =
                step.kind
                && !tiles.contains(&(tile, matrix.shape))
                && !self.sound_tiles.lock().contains(&tile)
            {
                tiles.push((tile, matrix.shape));
            }
        }
        if !tiles.is_empty() {
            let print = |step: &Step| tefra_kernels::shader(step, limits, Sizes::RunTime);
            self.compare_with_simt(&tiles, print, width)?;
            self.sound_tiles.lock().extend(tiles.iter().map(|(tile, _)| tile));
        }
        Ok(())
    }

    /// Runs each tile on a GEMM with ragged edges and several K steps, with both operands in both layouts.
    pub fn compare_with_simt(
        &self,
        tiles: &[(Tile, MatrixShape)],
        print: impl Fn(&Step) -> Result<tefra_kernels::Shader>,
        width: Option<usize>,
    ) -> Result<()> {
        let (mut steps, mut buffers) = (Vec::new(), Vec::new());
        let sizes = |tile: &Tile| [tile.m + 8, tile.n + 8, 2 * tile.k + 8];
        for (tile, shape) in tiles {
            let ([m, n, k], dtype, first) = (sizes(tile), shape.operands, buffers.len());
            buffers.extend([self.upload(&operand(dtype, 0, m * k))?, self.upload(&operand(dtype, 1, k * n))?]);
            for (transposed, tile) in [(false, SIMT_TILE), (false, *tile), (true, SIMT_TILE), (true, *tile)] {
                steps.push(gemm(dtype, [m, n, k], tile, transposed, [first, buffers.len()]));
                buffers.push(self.upload(&vec![0xff; 4 * m * n])?);
            }
        }
        let plan = Plan::sequential(steps, buffers.len(), |_| "check of tensor cores".into());
        let program = self
            .link(&plan, plan.steps.iter().map(|step| Ok(print(step)?.into())).collect::<Result<_>>()?, width)
            .map_err(advised)?;
        let (bindings, faults) = (Vec::from_iter(buffers.iter().map(|buffer| &**buffer)), self.fault_cell()?);
        let (program, ids) = (&program, DispatchIds::reserve(plan.steps.len()));
        let launch =
            Launch { plan: &plan, program, bindings: &bindings, scalars: &[], faults: &*faults, serial: 0, ids };
        self.call(|| self.submit_as(&launch, &[], false))?;

        let results = |step: &Step| {
            let mut words = vec![[0; 4]; step.axes.iter().product()];
            self.download(bindings[step.stores[0].to.buffer.0 as usize], 0, words.as_flattened_mut()).map(|()| words)
        };
        for (pair, (tile, shape)) in plan.steps.chunks(2).zip(tiles.iter().flat_map(|tile| [tile; 2])) {
            let (wanted, got) = (results(&pair[0])?, results(&pair[1])?);
            if let Some(at) = wanted.iter().zip(&got).position(|(wanted, got)| wanted != got) {
                let ([m, n, k], [wanted, got]) = (sizes(tile), [wanted[at], got[at]].map(f32::from_le_bytes));
                return Err(advised(BackendError::Driver(format!(
                    "the tensor cores of {} failed their check: with {shape} in {tile}, element [{}, {}] of a \
                     {m}x{n}x{k} GEMM is {got}, where the SIMT kernel gives {wanted}",
                    self.device.physical.name(),
                    at / n,
                    at % n,
                ))));
            }
        }
        Ok(())
    }
}

fn advised(error: BackendError) -> BackendError {
    match error {
        BackendError::Driver(cause) => BackendError::Driver(format!(
            "{cause}\nthis is a bug in Tefra or in the driver; TEFRA_TENSOR_CORES=0 multiplies without tensor cores"
        )),
        other => other,
    }
}
