//! Tokenized texts with their classes or numbers.

use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{Dataset, EncodedTexts, Targets, TextEncoder, TextTable, TokenBatch};

use crate::families::Model;
use crate::tasks::fine_tuning::Subset;
use crate::tasks::supervised::TestSet;
use crate::tasks::text_inputs::{encode, truncation_note};

/// What a token counts for against the numbers that a batch for validation may have.
const TOKEN_SIZE: usize = 128;

pub struct LabelledTexts {
    texts: EncodedTexts,
    lengths: Vec<usize>,
    pub targets: Targets,
}

impl LabelledTexts {
    pub fn new(table: &mut TextTable, targets: Targets, encoder: &TextEncoder, network: &dyn Model) -> Result<Self> {
        let texts = encode(encoder, network, table.inputs())?;
        table.note_rows(truncation_note(encoder), texts.truncated().iter().copied());
        Ok(Self { lengths: texts.lengths().collect(), texts, targets })
    }

    pub fn checksum(&self) -> (u64, u32) {
        let targets = match &self.targets {
            Targets::Classes(_, places) => bytemuck::cast_slice(places),
            Targets::Numbers(numbers) => bytemuck::cast_slice(numbers),
        };
        (self.texts.checksum(), crc32fast::hash(targets))
    }
}

impl Dataset for LabelledTexts {
    /// The targets are `[batch]` of classes, or `[batch, 1]` of numbers.
    type Batch = (TokenBatch, Tensor);

    fn len(&self) -> usize {
        self.texts.len()
    }

    fn batch(&self, rows: &[usize], device: &Device) -> Result<Self::Batch> {
        let targets = match &self.targets {
            Targets::Classes(_, places) => {
                Tensor::from_slice(&Vec::from_iter(rows.iter().map(|&row| places[row] as i64)), rows.len(), device)
            }
            Targets::Numbers(numbers) => {
                Tensor::from_slice(&Vec::from_iter(rows.iter().map(|&row| numbers[row])), [rows.len(), 1], device)
            }
        };
        Ok((self.texts.batch(rows, device)?, targets))
    }
}

impl Subset<LabelledTexts> {
    pub fn lengths(&self) -> Vec<usize> {
        self.items.iter().map(|&row| self.all.lengths[row]).collect()
    }

    /// Those of the targets, if they are numbers that vary; otherwise what changes nothing.
    pub fn mean_and_deviation(&self) -> (f64, f64) {
        let Targets::Numbers(numbers) = &self.all.targets else { return (0.0, 1.0) };
        let mean_of = |term: &dyn Fn(f64) -> f64| {
            self.items.iter().map(|&row| term(numbers[row].into())).sum::<f64>() / self.len().max(1) as f64
        };
        let mean = mean_of(&|number| number);
        let deviation = mean_of(&|number| (number - mean).powi(2)).sqrt();
        (mean, if deviation > 0.0 { deviation } else { 1.0 })
    }

    /// These in the order of their lengths.
    pub fn test_set(self, mean: f64) -> TestSet<Self> {
        let (mut items, lengths) = (self.items.to_vec(), &self.all.lengths);
        items.sort_by_key(|&row| lengths[row]);
        let input_size = TOKEN_SIZE * items.last().map_or(1, |&row| lengths[row].max(1));
        let labels = if let Targets::Classes(labels, _) = &self.all.targets { labels.clone() } else { Vec::new() };
        TestSet { data: Self { items: items.into(), ..self }, input_size, labels, mean, scale: 1.0 }
    }
}
