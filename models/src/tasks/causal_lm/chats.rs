//! Fine-tuning and measuring on examples that are records: chats, or prompts and their completions.

use std::path::Path;

use indicatif::HumanCount;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra::{Error, Result};
use tefra_datasets::{ChatReader, Dataset, Loader, PackedBatch, PackedRows, Splits, TextEncoding};

use super::perplexity::unigram_baseline;
use super::recipes::{adapt, optimizer};
use super::{CausalLm, LanguageModel};
use crate::error::{check_context, invalid, other_held_out, read_finite};
use crate::families::{Inputs, Model};
use crate::pretrained::Pretrained;
use crate::tasks::{Baseline, Evaluation, Part, Score};
use crate::train::{MeanLoss, Metric, RecipeRun, RecipeSetup, Training, ValidationPass, split_sizes};

/// The tokens in a row, unless the model's context is less.
const ROW_TOKENS: usize = 1024;
const EPOCHS: usize = 2;
/// The most tokens in a validation before the end of a run.
const SAMPLED_TOKENS: usize = 1 << 16;

impl Pretrained {
    /// Reads examples with this model's tokenizer, chat template and end token, into rows of this many tokens.
    pub fn chat_reader(&self, length: usize) -> Result<ChatReader> {
        let (model, task) = self.language_model("reading chats")?;
        task.chat_reader(model, length)
    }

    /// The mean cross-entropy of a batch's targets, with their number. No example sees another.
    #[track_caller]
    pub fn packed_loss(&self, batch: &PackedBatch) -> (Tensor, usize) {
        (summed_loss(self.network(), batch) / batch.count.max(1), batch.count)
    }
}

#[track_caller]
fn summed_loss(network: &dyn Model, batch: &PackedBatch) -> Tensor {
    let states = network.hidden_states(Inputs::new(&batch.ids).positions(&batch.positions).segments(&batch.segments));
    network.summed_cross_entropy(&states, &batch.targets)
}

impl CausalLm {
    fn chat_reader(&self, model: LanguageModel<'_>, length: usize) -> Result<ChatReader> {
        check_context(length, model.context)?;
        let reader = self
            .eos
            .first()
            .into_iter()
            .fold(ChatReader::new(&self.tokenizer, length), |reader, &id| reader.end_token(id));
        Ok(self.chat_template()?.into_iter().fold(reader, ChatReader::template))
    }

    /// The perplexity of the replies.
    pub(super) fn evaluate_records(
        &self,
        model: LanguageModel<'_>,
        source: &Path,
        part: Part,
        encoding: TextEncoding,
    ) -> Result<Evaluation> {
        let reader =
            self.chat_reader(model, self.row_tokens.unwrap_or(ROW_TOKENS).min(model.context))?.encoding(encoding);
        let (rows, notes) = match part {
            Part::All => reader.whole(source)?,
            Part::HeldOut => reader.open(source).map(|data| (data.test, data.notes))?,
        };
        if part == Part::HeldOut && self.held_out.is_some_and(|checksum| checksum != rows.checksum() as u32) {
            return Err(other_held_out(source));
        }
        model.check_ids(rows.largest_id())?;
        let loss = mean_loss(model.network, &rows, &World::alone(), &mut ValidationPass::whole())?;
        let score = Score { name: "perplexity", value: loss.expect("nothing stops the pass").exp() };
        Ok(Evaluation { score, items: rows.targets().count(), unit: "token", baseline: Some(baseline(&rows)), notes })
    }
}

fn baseline(rows: &PackedRows) -> Baseline {
    unigram_baseline(&Vec::from_iter(rows.targets()))
}

fn mean_loss(network: &dyn Model, rows: &PackedRows, world: &World, pass: &mut ValidationPass) -> Result<Option<f64>> {
    if rows.is_empty() {
        return Err(invalid(
            "nothing is held out, since all the examples have one prompt; name other data with --test-data",
        ));
    }
    let sums = pass.sum_among(world, rows.len(), pass.stride(rows.tokens(), SAMPLED_TOKENS), |row| {
        let batch = rows.batch(&[row], &network.device())?;
        Ok([read_finite(&network.infer(|| summed_loss(network, &batch)))?, batch.count as f64])
    })?;
    Ok(sums.map(|[loss, tokens]| loss / tokens))
}

pub fn start(mut setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { source, options, world, device, .. } = setup;
    let task = setup.base_task::<CausalLm>()?.cloned();
    let no_model =
        || invalid(format!("{} holds examples to fine-tune on; name the model with --from", source.display()));
    let (task, mut model) = task.zip(setup.base.take()).ok_or_else(no_model)?;
    let language = LanguageModel::of(model.network())?;
    let length = options.context.unwrap_or(ROW_TOKENS.min(language.context));
    let reader = task.chat_reader(language, length)?.encoding(options.encoding.unwrap_or_default());
    let (train, test, mut notes) = match &options.test_data {
        None => reader.open(source).map(|Splits { train, test, notes, .. }| (train, test, notes))?,
        Some(path) => {
            let ((train, notes), (test, more)) = (reader.whole(source)?, reader.whole(path)?);
            (
                train,
                test,
                notes.into_iter().chain(more.iter().map(|note| format!("{}: {note}", path.display()))).collect(),
            )
        }
    };
    if train.is_empty() || test.is_empty() {
        let cause = "its examples are too few to hold some out; add more, or name other data with --test-data";
        return Err(Error::invalid_file(source, cause));
    }
    language.check_ids(train.largest_id().max(test.largest_id()))?;
    let [tokens, targets] = [train.tokens(), train.targets().count()].map(|count| HumanCount(count as u64));
    notes.insert(
        0,
        format!("{tokens} tokens, packed into {} rows of {length}; the loss is on {targets} of them", train.len()),
    );

    let batch_size = setup.batch_size_or(world.ranks(), train.len(), "rows")?;
    let steps_per_epoch = train.len().div_ceil(batch_size);
    let steps = setup.steps_or(EPOCHS * steps_per_epoch, steps_per_epoch);
    let rate = setup.rate_or(if options.lora.is_some() { 2e-4 } else { 2e-5 });
    adapt(&mut model, CausalLm { held_out: Some(test.checksum() as u32), row_tokens: Some(length), ..task }, options)?;
    let (data, unit) = (
        split_sizes(train.examples(), test.examples(), "examples"),
        ("tokens", batch_size * train.tokens() / train.len()),
    );
    let checksum = RecipeRun::checksum(&[train.checksum(), test.checksum()], &[]);

    let (loader, world) = (Loader::new(train, batch_size).shuffled().shared_among(world).on(device), world.clone());
    let training = Training::new(model, optimizer(rate, steps), loader, steps, |model, batch| {
        MeanLoss::from(model.packed_loss(&batch))
    })
    .validated_in_passes(Metric::lower("val_loss"), move |model, pass| {
        pass.baseline = pass.is_whole.then(|| baseline(&test));
        mean_loss(model.network(), &test, &world, pass)
    })
    .validate_every(steps_per_epoch.clamp(25, 250));
    Ok(RecipeRun { training, rate, unit, data, notes, checksum })
}
