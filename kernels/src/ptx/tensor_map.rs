//! TMA's descriptors, or tensor maps.

use tefra_plan::{Access, BufferId, Offset, Strides, hopper};

/// A tensor of a half type in four dimensions, from which TMA copies boxes of 64 columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// Its buffer.
    pub buffer: BufferId,
    /// Its first element.
    pub offset: Offset,
    /// From the innermost dimension, which is contiguous.
    pub(super) sizes: [usize; 4],
    /// Those of the other three, in elements.
    pub(super) strides: [usize; 3],
    /// The rows of a box.
    pub(super) rows: usize,
}

impl TensorMap {
    /// The memory of one map: the device's 128 bytes, and then the host's description. It must be aligned to 128.
    pub const BYTES: usize = 256;
    /// Where the description starts.
    pub const DESCRIPTION: usize = 128;

    /// The map of a batch of matrices, given the access's row and column axes, if TMA can address it.
    pub(super) fn of(access: &Access, [rows, columns]: [usize; 2], box_rows: usize) -> Option<Self> {
        let axes @ [stack, rows, columns] = [0, rows, columns].map(|axis| &access.axes[axis]);
        if !hopper::tma_can_address(axes) || !access.offset.is_multiple_of(hopper::VECTOR as isize) {
            return None;
        }
        let pitch = rows.stride()? as usize;
        let outer = |place: usize| match stack.dims().iter().rev().nth(place) {
            Some(dim) if dim.stride > 0 => (dim.size, dim.stride as usize),
            _ => (1, pitch),
        };
        Some(Self {
            buffer: access.buffer,
            offset: access.offset.clone(),
            sizes: [Strides::count(columns), rows.count(), outer(0).0, outer(1).0],
            strides: [pitch, outer(0).1, outer(1).1],
            rows: box_rows,
        })
    }

    /// What `tensor_maps.ptx` builds the map from, given the device address of the buffer and the launch's scalars.
    pub fn describe(&self, buffer: u64, scalars: &[u64]) -> [u8; 52] {
        let start = buffer.wrapping_add_signed(2 * self.offset.resolve(scalars) as i64);
        let wide = [start].into_iter().chain(self.strides.map(|stride| 2 * stride as u64)).flat_map(u64::to_le_bytes);
        let narrow = self.sizes.into_iter().chain([self.rows]).flat_map(|size| (size as u32).to_le_bytes());
        let mut bytes = wide.chain(narrow);
        std::array::from_fn(|_| bytes.next().expect("there are 52"))
    }
}
