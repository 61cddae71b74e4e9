//! Choosing among boxes, and pooling within them. Both read their boxes from the device.

use tefra::options::{BagMode, Bags};
use tefra::{DType, Result, Tensor};

use super::{Call, Operator, one};
use crate::value::Number;

const ROI_ALIGN: &str = "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale";

/// The pixels that one `RoiAlign` weighs, over all its regions.
const MAX_TAPS: usize = 1 << 25;

pub const OPERATORS: &[Operator] =
    &[one("NonMaxSuppression", "center_point_box", suppress), one("RoiAlign", ROI_ALIGN, roi_align)];

/// A box's ends along each axis, the lower first.
type Bounds = [[f32; 2]; 2];

fn read_floats(x: &Tensor) -> Result<Vec<f32>> {
    x.to_dtype(DType::F32).to_vec()
}

fn area(bounds: Bounds) -> f32 {
    bounds.into_iter().map(|[low, high]| (high - low).max(0.0)).product()
}

/// Intersection over union. It is NaN for two empty boxes, which then do not suppress each other.
fn overlap(a: Bounds, b: Bounds) -> f32 {
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    shared / (area(a) + area(b) - shared)
}

fn suppress(call: &Call<'_>) -> Result<Tensor> {
    let ([boxes, scores], is_centered) = (call.tensors()?, call.flag("center_point_box")?);
    let [batch, classes, count] = scores.dims();
    ensure!(boxes.shape() == [batch, count, 4], "the boxes {boxes:?} do not fit the scores {scores:?}");
    let limit = call.optional_number(2)?.map_or(0, Number::int).max(0) as usize;
    let most_overlap = call.optional_number(3)?.map_or(0.0, Number::float) as f32;
    let least_score = call.optional_number(4)?.map(|score| score.float() as f32);
    let bounds = |numbers: &[f32]| {
        [0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
            (center, size) if is_centered => [center - size / 2.0, center + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let (boxes, mut chosen) = (Vec::from_iter(read_floats(&boxes)?.chunks(4).map(bounds)), Vec::new());
    for (row, scores) in read_floats(&scores)?.chunks(count.max(1)).enumerate() {
        let (image, class) = (row / classes, row % classes);
        let mut candidates =
            Vec::from_iter((0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least)));
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept = Vec::new();
        for at in candidates {
            if kept.len() == limit {
                break;
            }
            let own = boxes[image * count + at];
            if !kept.iter().any(|&other| overlap(own, other) > most_overlap) {
                kept.push(own);
                chosen.extend([image, class, at].map(|index| index as i64));
            }
        }
    }
    Ok(Tensor::from_slice(&chosen, [chosen.len() / 3, 3], call.device))
}

/// One axis of a region, cut into bins that are each sampled at evenly spaced points.
struct Bins {
    start: f32,
    width: f32,
    samples: usize,
    /// The image's pixels along the axis.
    size: usize,
}

impl Bins {
    /// The pixels on both sides of each sample of a bin, and their weights in its mean. A sample over a pixel outside is zero.
    fn taps(&self, bin: usize) -> Vec<(usize, f32)> {
        let count = self.samples as f32;
        let position = |sample| self.start + bin as f32 * self.width + (sample as f32 + 0.5) * self.width / count;
        let neighbours = |position: f32| {
            let position = position.clamp(0.0, (self.size - 1) as f32);
            let (low, fraction) = (position as usize, position.fract());
            [(low, (1.0 - fraction) / count), ((low + 1).min(self.size - 1), fraction / count)]
        };
        (0..self.samples)
            .map(position)
            .filter(|at| (-1.0..=self.size as f32).contains(at))
            .flat_map(neighbours)
            .collect()
    }
}

/// Each bin is a bag of weighted pixels. The mode `max` is refused: runtimes do not compute what its specification says.
fn roi_align(call: &Call<'_>) -> Result<Tensor> {
    call.choice("mode", &[("avg", ())])?;
    let [x, regions, images] = call.tensors()?;
    let ([_, channels, height, width], count) = (x.dims(), images.numel());
    ensure!(regions.shape() == [count, 4], "the regions {regions:?} do not fit the batch indices {images:?}");
    ensure!(height * width > 0, "images of shape {:?} have no pixels", x.shape());
    let (rows, columns) = (call.count("output_height", Some(1))?, call.count("output_width", Some(1))?);
    let (scale, ratio) = (call.float("spatial_scale", 1.0)? as f32, call.int("sampling_ratio", 0)?);
    let modes = [("half_pixel", call.opset >= 16), ("output_half_pixel", false)];
    let is_aligned = call.choice("coordinate_transformation_mode", &modes)?;
    let cut = |ends: [f32; 2], bins: usize, size| {
        let [start, end] = ends.map(|end| end * scale - if is_aligned { 0.5 } else { 0.0 });
        let width = if is_aligned { end - start } else { (end - start).max(1.0) } / bins as f32;
        Bins { start, width, samples: if ratio > 0 { ratio as usize } else { width.ceil() as usize }, size }
    };

    let (mut pixels, mut weights, mut offsets, mut taps) = (Vec::new(), Vec::new(), Vec::new(), 0_usize);
    for (region, image) in read_floats(&regions)?.chunks(4).zip(images.to_dtype(DType::I64).to_vec::<i64>()?) {
        ensure!((0..x.size(0) as i64).contains(&image), "there is no image {image} among {}", x.size(0));
        let (down, across) = (cut([region[1], region[3]], rows, height), cut([region[0], region[2]], columns, width));
        let factors = [rows, columns, down.samples.max(1), across.samples.max(1)];
        taps = taps.saturating_add(factors.into_iter().fold(4, usize::saturating_mul));
        ensure!(taps <= MAX_TAPS, "its regions weigh over {MAX_TAPS} pixels");
        for bin in 0..rows * columns {
            offsets.push(pixels.len() as i64);
            let along_row = across.taps(bin % columns);
            for (row, factor) in down.taps(bin / columns) {
                let first = (image as usize * height + row) * width;
                pixels.extend(along_row.iter().map(|&(column, _)| (first + column) as i64));
                weights.extend(along_row.iter().map(|&(_, weight)| factor * weight));
            }
        }
    }
    let options = Bags::new().mode(BagMode::Sum).per_sample_weights(&Tensor::new(weights, call.device));
    let (table, offsets) = (x.movedim(1, 3).flatten(0, 2), Tensor::new(offsets, call.device));
    let means = Tensor::new(pixels, call.device).embedding_bag_with(&table, Some(&offsets), options);
    Ok(means.reshape([count, rows, columns, channels]).movedim(3, 1))
}
