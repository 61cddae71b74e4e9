//! Operations that pass through the host: moves between devices, and those whose shape depends on values.

use std::sync::Arc;

use tefra_graph::DType;

use super::promotion::common_shape;
use crate::autograd::ToSave;
use crate::primitives::SliceSpec;
use crate::stream::{DataSource, TensorData};
use crate::{Device, Error, Result, Tensor};

impl Tensor {
    /// The same elements on a device; gradients flow back. A move is a read: it runs what is pending, and waits. If it
    /// fails, the error comes from the first read of the result.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Self {
        let (from, shape, dtype) = (self.device(), self.data.shape.clone(), self.dtype());
        if from == *device {
            return self.alias();
        }
        let moved = match self.data.source {
            DataSource::Filled { bits, structural } => {
                Arc::new(TensorData::new(shape, dtype, *device, DataSource::Filled { bits, structural })).into()
            }
            _ => match self.to_bytes() {
                Ok(bytes) => Self::from_bytes(&bytes, dtype, &shape[..], device),
                Err(error) => self.failed_like(error, *device),
            },
        };
        moved.with_unary_grad_fn(self, ToSave::NOTHING, move |ctx| ctx.grad_output.to_device(&from))
    }

    /// A tensor of this shape and dtype whose first read gives an error.
    pub(super) fn failed_like(&self, error: Error, device: Device) -> Self {
        Arc::new(TensorData::materialized(self.data.shape.clone(), self.dtype(), device, Err(error))).into()
    }

    /// The `i64` coordinates of the nonzero elements, as `[count, rank]` in row-major order. It is a read.
    #[track_caller]
    pub fn nonzero(&self) -> Result<Self> {
        let (offsets, rank) = (self.nonzero_offsets()?, self.rank());
        let mut coordinates = vec![0; offsets.len() * rank];
        for (row, mut offset) in coordinates.chunks_mut(rank.max(1)).zip(offsets.iter().copied()) {
            for (coordinate, &size) in row.iter_mut().zip(self.shape()).rev() {
                (*coordinate, offset) = (offset % size as i64, offset / size as i64);
            }
        }
        Ok(Self::from_slice(&coordinates, [offsets.len(), rank], &self.device()))
    }

    #[track_caller]
    fn nonzero_offsets(&self) -> Result<Vec<i64>> {
        let mask = self.to_dtype(DType::Bool).to_vec::<bool>()?;
        Ok((0..).zip(mask).filter_map(|(offset, holds)| holds.then_some(offset)).collect())
    }

    /// PyTorch's `x[mask]`: the slices where a bool mask over the first axes holds, along one axis. It reads the mask.
    #[track_caller]
    pub fn index_mask(&self, mask: &Self) -> Result<Self> {
        let fits = mask.dtype() == DType::Bool && self.shape().starts_with(mask.shape());
        assert!(fits, "index_mask: expected bools over the first axes of shape {:?}, but got {mask:?}", self.shape());
        let offsets = mask.nonzero_offsets()?;
        let slices = self.reshaped(&[&[mask.numel()], &self.shape()[mask.rank()..]].concat());
        Ok(slices.index_select(0, &Self::from_slice(&offsets, offsets.len(), &self.device())))
    }

    /// The elements where a bool mask holds, as a vector. The two broadcast. It reads the mask.
    #[track_caller]
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        assert!(mask.dtype() == DType::Bool, "masked_select: the mask must be bool, but it is {mask:?}");
        let shape = common_shape("masked_select", self.shape(), mask.shape());
        self.expanded(&shape).index_mask(&mask.expanded(&shape))
    }

    /// The distinct elements, in ascending order; each NaN is distinct. It is a read.
    #[track_caller]
    pub fn unique(&self) -> Result<Self> {
        let (sorted, _) = self.flat().sort(0);
        sorted.index_mask(&sorted.run_starts())
    }

    /// [`Tensor::unique`]; for each element, its index among those; and for each of those, how often it occurs.
    #[track_caller]
    pub fn unique_with_inverse_and_counts(&self) -> Result<(Self, Self, Self)> {
        let (sorted, origins) = self.flat().sort(0);
        let starts = sorted.run_starts();
        let (values, runs) = (sorted.index_mask(&starts)?, starts.cumsum(0) - 1);
        let counts = runs.zeros_of(values.shape()).index_add(0, &runs, &runs.ones_like());
        Ok((values, runs.zeros_like().index_add(0, &origins, &runs).reshaped(self.shape()), counts))
    }

    /// As [`Tensor::one_hot`], with one class more than the largest element: PyTorch's `num_classes=-1`. It is a read.
    #[track_caller]
    pub fn one_hot_inferred(&self) -> Result<Self> {
        assert!(self.numel() > 0, "one_hot: the number of classes cannot be inferred from no elements");
        let largest = self.as_index("one_hot").amax(..).to_dtype(DType::I64).item::<i64>()?;
        // An element beyond these bounds is reported as any bad index is.
        Ok(self.one_hot(largest.clamp(0, i64::from(i32::MAX) - 1) as usize + 1))
    }

    /// Where a vector differs from the element before.
    #[track_caller]
    fn run_starts(&self) -> Self {
        let (first, rest) = (self.numel().min(1), self.numel().saturating_sub(1));
        let changes = self.sliced(SliceSpec::fixed(0, first), rest).ne(self.leading(0, rest));
        Self::cat([Self::full(first, true, &self.device()), changes], 0)
    }
}
