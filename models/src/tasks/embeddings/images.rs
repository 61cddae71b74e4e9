//! The task of embedding images, which is also that of a vision transformer's base checkpoint.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{Dataset, ImageOptions, Images, Preprocessing, ReadOptions, TextTable};

use super::EmbeddingVector;
use super::pairs::{self, Embedder};
use crate::checkpoint::Checkpoint;
use crate::error::{check_finite, invalid};
use crate::families::{Inputs, Model};
use crate::tasks::fine_tuning::TrainedOn;
use crate::tasks::image_classes::IMAGES_AT_ONCE;
use crate::tasks::image_processor::{PREPROCESSOR_CONFIG, read_preprocessor};
use crate::tasks::supervised::calibration_batches;
use crate::tasks::{Evaluation, ModelTask, Part, Prediction};
use crate::train::{Preset, RecipeOptions};

/// The task of giving an image a vector.
#[derive(Clone, Debug)]
pub struct ImageEmbeddings {
    pub(in crate::tasks) preprocessing: Preprocessing,
    preprocessor_file: Vec<u8>,
    trained_on: Option<TrainedOn>,
}

/// A transformer's class token, or the features that any other network's head sees.
fn embed(network: &dyn Model, images: &Tensor) -> Tensor {
    let states = network.hidden_states(Inputs::new(images)).to_dtype(DType::F32);
    if states.rank() == 3 { states.select(1, 0) } else { states.flatten(1, -1) }
}

pub fn embed_files(
    network: &dyn Model,
    preprocessing: &Preprocessing,
    paths: &[&Path],
    take: &mut dyn FnMut(EmbeddingVector) -> Result<()>,
) -> Result<()> {
    for paths in paths.chunks(IMAGES_AT_ONCE) {
        let images = preprocessing.load(paths, &network.device())?;
        let values = network.infer(|| embed(network, &images)).to_vec()?;
        check_finite(&values)?;
        for (path, values) in paths.iter().zip(values.chunks(values.len() / paths.len())) {
            take(EmbeddingVector { input: path.into(), values: values.into(), ..EmbeddingVector::default() })?;
        }
    }
    Ok(())
}

/// Images that are decoded as their batch is made.
pub struct ImageFiles {
    preprocessing: Preprocessing,
    paths: Vec<PathBuf>,
}

impl Dataset for ImageFiles {
    type Batch = Tensor;

    fn len(&self) -> usize {
        self.paths.len()
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<Tensor> {
        self.preprocessing.load(&Vec::from_iter(indices.iter().map(|&index| &self.paths[index])), device)
    }
}

impl Embedder for ImageEmbeddings {
    type Column = ImageFiles;

    fn column(&self, _: &dyn Model, table: &mut TextTable, input: usize) -> Result<(ImageFiles, Vec<u64>)> {
        let paths = Vec::from_iter(table.files(input));
        let digest = |(row, path): (usize, &PathBuf)| {
            let unreadable = |cause| table.invalid_row(row, format_args!("{}: {cause}", path.display()));
            tefra_datasets::internal::file_digest(path).map_err(unreadable)
        };
        let digests = paths.iter().enumerate().map(digest).collect::<Result<_>>()?;
        Ok((ImageFiles { preprocessing: self.preprocessing.clone(), paths }, digests))
    }

    fn embed(&self, network: &dyn Model, images: &Tensor) -> Tensor {
        embed(network, images)
    }

    fn trained_on(&mut self) -> &mut Option<TrainedOn> {
        &mut self.trained_on
    }
}

impl ModelTask for ImageEmbeddings {
    fn name() -> &'static str {
        "image-embeddings"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        Ok(Self {
            preprocessing: read_preprocessor(checkpoint)?,
            preprocessor_file: checkpoint.bytes(PREPROCESSOR_CONFIG)?.unwrap_or_default(),
            trained_on: TrainedOn::read(checkpoint.config)?,
        })
    }

    fn fine_tuning(_: &RecipeOptions) -> Option<Preset> {
        Some(pairs::fine_tuning::<Self>())
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        TrainedOn::write(self.trained_on.as_ref(), config);
    }

    fn subject(&self) -> &'static str {
        "embeddings of images"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        vec![(PREPROCESSOR_CONFIG, &self.preprocessor_file)]
    }

    fn named_outputs(&self, network: &dyn Model, inputs: Inputs<'_>) -> Vec<(&'static str, Tensor)> {
        vec![("embedding", embed(network, inputs.main()))]
    }

    fn input_shape(&self) -> Option<[usize; 3]> {
        Some(self.preprocessing.shape())
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        pairs::evaluate(self, self.trained_on.as_ref(), network, source, part, reading)
    }

    fn predict(
        &self,
        _: &dyn Model,
        _: &[&Path],
        _: usize,
        _: ReadOptions,
        _: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        Err(invalid(
            "the checkpoint has no classifier; train one with `tefra train --from MODEL --data FOLDER`, or use `tefra embed`",
        ))
    }

    fn calibration_inputs(&self, network: &dyn Model, data: Option<&Path>, _: ReadOptions) -> Result<Vec<Tensor>> {
        let Some(source) = data else { return Ok(Vec::new()) };
        let images = Images::open_with(source, &ImageOptions::new().preprocessing(self.preprocessing.clone()))?.train;
        calibration_batches(images, self.preprocessing.shape().iter().product(), &network.device())
    }
}
