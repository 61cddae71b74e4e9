//! Frozen weights that are quantized only to save memory, as in QLoRA (Dettmers et al., 2023). A layer's floats exist while
//! its matmul runs, forward or backward, and the arithmetic is that of a layer of floats.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{DType, Result, Tensor, custom_gradient, keepdim};

use super::refuse;
use super::weights::{LARGEST, TINY, check_computed, frozen};
use crate::nn::cell::Content;
use crate::nn::layers::value_of;
use crate::nn::{Buffer, ForwardHook, Linear, Module};

/// The levels of NormalFloat: quantiles of a normal distribution, scaled to reach 1, with an exact zero.
const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// How [`Linear::pack`] stores a weight. Each block of inputs shares a scale, which is its largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockFormat {
    /// A byte for each weight, with even steps.
    Int8,
    /// 4-bit NormalFloat, whose steps are finer near zero.
    Nf4,
}

impl BlockFormat {
    /// The inputs in a block.
    pub const BLOCK: usize = 64;
}

/// What a packed layer holds beside its codes. A byte of NF4 has a weight of each half of its block, the first in its low bits.
#[derive(Debug, Module)]
struct Blocks {
    /// `[blocks, 1]`, in the weight's dtype.
    absmax: Buffer,
    /// For NF4, what each code stands for.
    levels: Option<Buffer>,
}

impl Linear {
    /// Replaces the weight by codes of 8 or 4 bits, and freezes it for good. Gradients still pass to the input, so the layer
    /// can have an [adapter](crate::nn::Lora). It fails, and changes nothing, unless the weight is floats in whole blocks.
    ///
    /// ```
    /// # use tefra::prelude::*;
    /// # let device = Device::cpu()?;
    /// let mut layer = nn::Linear::new(256, 10, &device);
    /// layer.pack(nn::BlockFormat::Nf4)?;
    /// assert_eq!((layer.weight().dtype(), layer.weight().shape()), (DType::U8, vec![10, 128]));
    /// # Ok::<(), tefra::Error>(())
    /// ```
    #[track_caller]
    pub fn pack(&mut self, format: BlockFormat) -> Result<()> {
        let (_site, dtype, shape) = (SiteGuard::here(), self.weight.dtype(), self.weight.sizes());
        if !dtype.is_float() {
            return refuse("it is quantized already");
        }
        if self.weight.numel() == 0 || !shape[1].is_multiple_of(BlockFormat::BLOCK) {
            return refuse(format_args!("its weight {shape:?} is not made of blocks of {} inputs", BlockFormat::BLOCK));
        }
        let blocks = self.weight.value().detach().reshape([-1, BlockFormat::BLOCK as isize]);
        let absmax = Buffer::from_tensor(&blocks.abs().amax(keepdim(-1)));
        let codes = {
            let normalized = blocks.to_dtype(DType::F32) / absmax.value().to_dtype(DType::F32).clamp_min(TINY);
            match format {
                BlockFormat::Int8 => (normalized * LARGEST).round().to_dtype(DType::I8),
                BlockFormat::Nf4 => nf4_bytes(normalized),
            }
        };
        let codes = frozen(Content::holding(&codes.reshape([shape[0] as isize, -1])), self.weight.scope_id);
        let levels = (format == BlockFormat::Nf4).then(|| Buffer::from_tensor(&Tensor::new(NF4, &codes.device())));
        let blocks = Blocks { absmax, levels };
        check_computed(&[&codes, &blocks])?;
        self.weight = codes;
        self.hooks.push_innermost(blocks);
        Ok(())
    }

    /// The floats that a packed weight stands for; `None` if it is not packed.
    #[track_caller]
    pub(crate) fn unpacked_weight(&self) -> Option<Tensor> {
        Some(self.hooks.get::<Blocks>()?.values(self).unpack(None))
    }
}

/// Blocks within -1 to 1, as the pairs of their nearest levels.
#[track_caller]
fn nf4_bytes(blocks: Tensor) -> Tensor {
    let nearest = |x: &Tensor| -> Tensor {
        NF4.windows(2).map(|pair| x.gt(f32::midpoint(pair[0], pair[1])).to_dtype(DType::I32)).sum()
    };
    let halves = blocks.chunk(2, 1);
    (nearest(&halves[0]) + nearest(&halves[1]) * NF4.len()).to_dtype(DType::U8)
}

impl Blocks {
    #[track_caller]
    fn values(&self, layer: &Linear) -> PackedWeight {
        let levels = self.levels.as_ref().map(Buffer::value);
        PackedWeight { codes: layer.weight.value(), absmax: self.absmax.value(), levels }
    }
}

#[derive(Clone)]
struct PackedWeight {
    codes: Tensor,
    absmax: Tensor,
    levels: Option<Tensor>,
}

impl PackedWeight {
    /// The floats. They wait for the other operand of their matmul, or else those of every layer would be made at once.
    #[track_caller]
    fn unpack(&self, operand: Option<&Tensor>) -> Tensor {
        let [codes, absmax] = [&self.codes, &self.absmax]
            .map(|part| operand.map_or_else(|| part.clone(), |operand| part.computed_after(operand)));
        let (blocks, scales) = (absmax.size(0) as isize, absmax.to_dtype(DType::F32).unsqueeze(2));
        let bytes = codes.reshape([blocks, 1, -1]);
        let weights = match &self.levels {
            None => bytes.to_dtype(DType::F32) * (scales / LARGEST),
            Some(levels) => {
                // Every value has the result's shape, so all of this is one kernel that stores nothing else.
                let bytes = bytes.expand([blocks, 2, -1]).to_dtype(DType::F32);
                let (high, is_first) =
                    ((&bytes * 0.0625).floor(), Tensor::arange(2, &bytes.device()).eq(0).unsqueeze(1));
                let codes = is_first.where_cond(bytes - &high * 16, high).to_dtype(DType::I32);
                levels.to_dtype(DType::F32).reshape([1, 1, 16]).expand([blocks, 2, 16]).gather(2, &codes) * scales
            }
        };
        weights.to_dtype(absmax.dtype()).reshape([self.codes.size(0) as isize, -1])
    }
}

impl ForwardHook<Linear> for Blocks {
    fn forward(&self, layer: &Linear, input: &Tensor, _: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let (weight, kept) = (self.values(layer), self.values(layer));
        let backward = move |g: &Tensor, [input]: [Tensor; 1], _: &Tensor| {
            [g.matmul(&kept.unpack(Some(g)).to_dtype(g.dtype())).to_dtype(input.dtype())]
        };
        let output = custom_gradient([input], |[input]| input.linear(&weight.unpack(Some(&input)), None), backward);
        value_of(&layer.bias).into_iter().fold(output, |output, bias| (&output + bias).to_dtype(output.dtype()))
    }
}
