//! A vector for each text or image, such that similar ones lie close.

mod images;
mod pairs;
mod pooling;
mod texts;

use std::path::{Path, PathBuf};

use tefra::Result;
use tefra_datasets::{ReadOptions, TextTable};

pub use self::images::ImageEmbeddings;
pub use self::pairs::fine_tuning as pair_fine_tuning;
pub use self::texts::{OPTIONAL_FILES, TextEmbeddings};
use super::text_inputs::TextOutput;
use crate::error::invalid;
use crate::pretrained::Pretrained;

/// The vector of one image, or of one row of a file.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EmbeddingVector {
    /// The file; empty for a text that was given as it is.
    pub input: PathBuf,
    /// For a text from a file, the line on which it starts, from 1.
    pub line: Option<usize>,
    /// The vector.
    pub values: Vec<f32>,
    /// What was skipped, inferred or cut, in reading any of the inputs. Each note comes once.
    pub notes: Vec<String>,
}

impl EmbeddingVector {
    fn of(path: &Path, TextOutput { values, line, notes }: TextOutput) -> Self {
        Self { input: path.into(), line, values, notes }
    }

    /// The cosine of the angle to another, which is 0 if either is zero.
    pub fn similarity(&self, other: &Self) -> f32 {
        let dot = |a: &Self, b: &Self| a.values.iter().zip(&b.values).map(|(a, b)| a * b).sum::<f32>();
        dot(self, other) / (dot(self, self).sqrt() * dot(other, other).sqrt()).max(f32::MIN_POSITIVE)
    }
}

impl Pretrained {
    /// Embeds texts, in their order, with the pooling and the normalization that a sentence-transformers folder declares. Any
    /// other encoder gives the mean of its hidden states.
    ///
    /// ```no_run
    /// # use tefra::prelude::*;
    /// # use tefra_models::Pretrained;
    /// let model = Pretrained::open("hf:sentence-transformers/all-MiniLM-L6-v2", &Device::best()?)?;
    /// let embeddings = model.embed_texts(["A cat", "A kitten"])?;
    /// println!("{}", embeddings[0].similarity(&embeddings[1]));
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn embed_texts(&self, texts: impl IntoIterator<Item: Into<String>>) -> Result<Vec<EmbeddingVector>> {
        let (task, mut embeddings) = (TextEmbeddings::of(self.task())?, Vec::new());
        let texts = texts.into_iter().map(|text| (text.into(), None));
        task.run(self.network(), texts, Vec::new(), &mut |output| {
            embeddings.push(EmbeddingVector::of(Path::new(""), output));
            Ok(())
        })?;
        Ok(embeddings)
    }

    /// Embeds image files, as the class token of a transformer or the pooled features of a ResNet; or for a model of texts,
    /// each row of these tables, and each line of any other file.
    pub fn embed(&self, inputs: &[impl AsRef<Path>]) -> Result<Vec<EmbeddingVector>> {
        let mut embeddings = Vec::new();
        let keep = |embedding| {
            embeddings.push(embedding);
            Ok(())
        };
        self.embed_each(inputs, ReadOptions::new(), keep).map(|()| embeddings)
    }

    /// As [`Pretrained::embed`], with a chosen encoding or column, and handing over each embedding as it is made.
    pub fn embed_each(
        &self,
        inputs: &[impl AsRef<Path>],
        reading: ReadOptions,
        mut take: impl FnMut(EmbeddingVector) -> Result<()>,
    ) -> Result<()> {
        let paths = Vec::from_iter(inputs.iter().map(AsRef::as_ref));
        if let Some(preprocessing) = self.preprocessing() {
            return images::embed_files(self.network(), preprocessing, &paths, &mut take);
        }
        let task = TextEmbeddings::of(self.task())?;
        paths.into_iter().try_for_each(|path| {
            let table = TextTable::open(path, &reading)?;
            if let [one, other] = &table.column_names()[..] {
                let advice = format_args!("has texts in {one:?} and in {other:?}; name one of them with --text-column");
                return Err(invalid(format_args!("{} {advice}", path.display())));
            }
            let rows = table.texts(0).map(String::from).zip(table.lines().map(Some));
            task.run(self.network(), rows, table.notes().into(), &mut |output| take(EmbeddingVector::of(path, output)))
        })
    }
}
