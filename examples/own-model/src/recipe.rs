//! How the family is trained on the task.

use crate::family::BagOfBytes;
use crate::task::{LineClasses, encode};

// ANCHOR: recipe
use std::collections::BTreeSet;

use tefra::prelude::*;
use tefra::{Error, Result};
use tefra_datasets::{DataKind, Dataset, Loader};
use tefra_models::{Inputs, Metric, Preset, Pretrained, RecipeRun, RecipeSetup, Training};

pub const PRESET: Preset = Preset { name: "bag-of-bytes", data: DataKind::Text, options: &[], start };

/// Texts with the numbers of their classes.
struct Lines(Vec<(String, i64)>);

impl Dataset for Lines {
    type Batch = ([Tensor; 2], Tensor);

    fn len(&self) -> usize {
        self.0.len()
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<Self::Batch> {
        let (texts, classes): (Vec<_>, Vec<_>) = indices.iter().map(|&at| (&self.0[at].0[..], self.0[at].1)).unzip();
        Ok((encode(&texts, device), Tensor::from_slice(&classes, classes.len(), device)))
    }
}

/// Trains on lines of a label, a tab and a text. The last fifth is held out.
fn start(setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { source, world, device, .. } = setup;
    let text = std::fs::read_to_string(source).map_err(|cause| Error::io(source, cause))?;
    let pairs: Option<Vec<_>> = text.lines().map(|line| line.split_once('\t')).collect();
    let malformed = || Error::invalid_file(source, "expected five or more lines of a label, a tab and a text");
    let pairs = pairs.filter(|pairs| pairs.len() >= 5).ok_or_else(malformed)?;
    let labels = match setup.base_task::<LineClasses>()? {
        Some(task) => task.labels.clone(),
        None => BTreeSet::from_iter(pairs.iter().map(|(label, _)| label.to_string())).into_iter().collect(),
    };
    let numbered = |&(label, text): &(&str, &str)| match labels.iter().position(|known| known == label) {
        Some(class) => Ok((text.to_owned(), class as i64)),
        None => Err(Error::invalid_file(source, format!("the model has no class {label:?}"))),
    };
    let mut train = pairs.iter().map(numbered).collect::<Result<Vec<_>>>()?;
    let test = Lines(train.split_off(train.len() * 4 / 5));
    let ([test_ids, test_mask], test_classes) = test.batch(&Vec::from_iter(0..test.len()), device)?;

    let (rate, batch_size) = (setup.rate_or(1e-2), setup.batch_size_or(16, train.len(), "lines")?);
    let steps = setup.steps_or(200, train.len() / batch_size);
    let data = format!("{} lines in {} classes", pairs.len(), labels.len());
    let loader = Loader::new(Lines(train), batch_size).shuffled().drop_last().shared_among(world).on(device);
    let new = || Pretrained::new(BagOfBytes::new(32, labels.len(), device), LineClasses { labels });
    let model = setup.base.unwrap_or_else(new);
    let training = Training::new(model, optim::AdamW::new(rate), loader, steps, |model, ([ids, mask], classes)| {
        model.forward_with(Inputs::new(&ids).mask(&mask)).cross_entropy(&classes)
    })
    .validated_by(Metric::higher("accuracy"), move |model| {
        let logits = model.forward_with(Inputs::new(&test_ids).mask(&test_mask));
        Ok(logits.accuracy(&test_classes).item::<f32>()?.into())
    });
    let checksum = RecipeRun::checksum(&(), text.as_bytes());
    Ok(RecipeRun { training, rate, unit: ("lines", batch_size), data, notes: Vec::new(), checksum })
}
// ANCHOR_END: recipe
