//! Training and measuring embeddings on pairs that belong together. The other rows of a batch are each anchor's negatives:
//! the InfoNCE loss, which sentence-transformers calls `MultipleNegativesRankingLoss`.

use std::path::Path;
use std::sync::Arc;

use tefra::Result;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{DataKind, Dataset, Loader, ReadOptions, Splits, TextTable};

use crate::error::{invalid, read_finite};
use crate::families::Model;
use crate::tasks::fine_tuning::{Subset, TrainedOn, add_adapters, default_steps, divide, linear_adamw};
use crate::tasks::{Baseline, Evaluation, ModelTask, Part, Score};
use crate::train::{FINE_TUNE, Metric, Preset, RecipeRun, RecipeSetup, Training, ValidationPass, split_sizes};

/// The factor on the cosines: one over the temperature.
const SCALE: f64 = 20.0;
const BATCH_SIZE: usize = 32;
/// The rows among whose candidates an anchor must find its positive, when it is measured.
const MEASURED_ROWS: usize = 64;

/// A task that embeds the cells of a table.
pub trait Embedder: ModelTask + Clone {
    type Column: Dataset;

    /// One of the inputs' columns, with a number for each cell that equal cells share.
    fn column(&self, network: &dyn Model, table: &mut TextTable, input: usize) -> Result<(Self::Column, Vec<u64>)>;

    fn embed(&self, network: &dyn Model, batch: &<Self::Column as Dataset>::Batch) -> Tensor;

    fn trained_on(&mut self) -> &mut Option<TrainedOn>;
}

/// Anchors, positives and perhaps negatives.
struct Pairs<E: Embedder> {
    columns: Vec<E::Column>,
    digests: Vec<Vec<u64>>,
}

struct PairBatch<E: Embedder> {
    columns: Vec<<E::Column as Dataset>::Batch>,
    /// Bools `[rows, candidates]`: the others that are known to be right for an anchor too, and so are no negatives.
    is_also_right: Tensor,
}

impl<E: Embedder> Pairs<E> {
    fn read(task: &E, network: &dyn Model, path: &Path, reading: &ReadOptions) -> Result<(TextTable, Self)> {
        let mut table = TextTable::open_pairs(path, reading)?;
        let columns = (0..table.column_names().len()).map(|input| task.column(network, &mut table, input));
        let (columns, digests) = columns.collect::<Result<_>>()?;
        Ok((table, Self { columns, digests }))
    }
}

impl<E: Embedder> Dataset for Pairs<E> {
    type Batch = PairBatch<E>;

    fn len(&self) -> usize {
        self.digests[0].len()
    }

    fn batch(&self, rows: &[usize], device: &Device) -> Result<PairBatch<E>> {
        let (anchors, positives) = (&self.digests[0], &self.digests[1]);
        let candidates =
            Vec::from_iter(self.digests[1..].iter().flat_map(|column| rows.iter().map(|&row| column[row])));
        let flags = rows.iter().enumerate().flat_map(|(place, &row)| {
            let alike =
                rows.iter().filter(|&&other| anchors[other] == anchors[row] || positives[other] == positives[row]);
            let right = Vec::from_iter(alike.flat_map(|&other| [anchors[other], positives[other]]));
            candidates.iter().enumerate().map(move |(at, candidate)| at != place && right.contains(candidate))
        });
        Ok(PairBatch {
            columns: self.columns.iter().map(|column| column.batch(rows, device)).collect::<Result<_>>()?,
            is_also_right: Tensor::from_slice(&Vec::from_iter(flags), [rows.len(), candidates.len()], device),
        })
    }
}

impl<E: Embedder> PairBatch<E> {
    /// The logits `[rows, candidates]`, and the place of each row's positive among them.
    fn logits(&self, task: &E, network: &dyn Model) -> (Tensor, Tensor) {
        let embedded = Vec::from_iter(self.columns.iter().map(|batch| task.embed(network, batch).normalize(1)));
        let cosines = autocast(DType::F32, || embedded[0].matmul(&Tensor::cat(&embedded[1..], 0).t()));
        let places = Tensor::arange(cosines.size(0), &cosines.device()).to_dtype(DType::I64);
        ((cosines * SCALE).masked_fill(&self.is_also_right, -1e4), places)
    }
}

/// The share of anchors whose nearest candidate is their positive, and that of a random choice. The rows are grouped by their
/// anchors' digests, since neighbours in a table are often alike.
fn accuracy<E: Embedder>(
    task: &E,
    network: &dyn Model,
    pairs: &Subset<Pairs<E>>,
    world: &World,
    pass: &mut ValidationPass,
) -> Result<Option<(f64, Baseline)>> {
    if pairs.len() < 2 {
        return Err(invalid("there are under two pairs to measure on; add more, or name other data with --test-data"));
    }
    let groups = pairs.len().div_ceil(MEASURED_ROWS);
    let mut order = Vec::from_iter(0..pairs.len());
    order.sort_by_key(|&pair| pairs.all.digests[0][pairs.items[pair]]);
    let sums = pass.sum_among(world, groups, 1, |group| {
        let batch =
            pairs.batch(&Vec::from_iter(order.iter().copied().skip(group).step_by(groups)), &network.device())?;
        let (logits, places) = network.infer(|| batch.logits(task, network));
        let choices = batch.is_also_right.logical_not().to_dtype(DType::F32).sum(1);
        read_finite(&logits.amax(..))?;
        Ok([read_finite(&logits.argmax(1).eq(places).sum(..))?, read_finite(&choices.reciprocal().sum(..))?])
    })?;
    let Some(sums) = sums else { return Ok(None) };
    let [found, guessing] = sums.map(|sum| sum / pairs.len() as f64);
    Ok(Some((found, Baseline { guessing, method: "choosing among the candidates at random", classes: Vec::new() })))
}

pub fn evaluate<E: Embedder>(
    task: &E,
    trained_on: Option<&TrainedOn>,
    network: &dyn Model,
    source: &Path,
    part: Part,
    reading: ReadOptions,
) -> Result<Evaluation> {
    let (table, pairs) = Pairs::read(task, network, source, &TrainedOn::reading(trained_on, source, reading))?;
    let pairs = Subset::new(pairs, TrainedOn::rows(trained_on, source, &table, part)?);
    let measured = accuracy(task, network, &pairs, &World::alone(), &mut ValidationPass::whole())?;
    let (value, baseline) = measured.expect("nothing stops the pass");
    let (score, notes) = (Score { name: "accuracy", value }, table.notes().into());
    Ok(Evaluation { score, items: pairs.len(), unit: "pair", baseline: Some(baseline), notes })
}

pub fn fine_tuning<E: Embedder>() -> Preset {
    let options = &["text_column", "test_data", "encoding", "lora", "lora_alpha", "lora_targets"];
    Preset { name: FINE_TUNE, data: DataKind::Table, options, start: start::<E> }
}

fn start<E: Embedder>(mut setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { options, world, device, .. } = setup;
    let mut model = setup.base.take().expect("fine-tuning has a model");
    let has_head =
        || invalid("a classifier of images is trained on a folder of classes; pairs need a checkpoint without a head");
    let mut task = model.task_as::<E>().ok_or_else(has_head)?.clone();
    if options.accumulate.is_some_and(|batches| batches > 1) {
        return Err(invalid("--accumulate does not apply to pairs, whose loss compares all the rows of a batch"));
    }
    let (Splits { train, test, notes, .. }, trained_on) =
        divide(&setup, None, |path, reading| Pairs::read(&task, model.network(), path, reading))?;
    let batch_size = setup.batch_size_or(BATCH_SIZE, train.len(), "pairs")?;
    if batch_size < 2 * world.ranks() && train.all.columns.len() == 2 {
        return Err(invalid(format!(
            "the batch size is {batch_size}; expected two pairs on each rank, to have a negative"
        )));
    }
    let steps_per_epoch = train.len() / batch_size;
    let steps = setup.steps_or(default_steps(1, steps_per_epoch), steps_per_epoch);
    let rate = setup.rate_or(if options.lora.is_some() { 2e-4 } else { 2e-5 });
    let data = split_sizes(train.len(), test.len(), "pairs");
    let checksum = RecipeRun::checksum(&[&train.all.digests, &test.all.digests], &[]);

    *task.trained_on() = Some(trained_on);
    let task = Arc::new(task);
    model.task = task.clone();
    add_adapters(&mut model, options)?;
    let loader = Loader::new(train, batch_size).shuffled().drop_last().shared_among(world).on(device);
    let (measuring, world) = (task.clone(), world.clone());
    let training = Training::new(model, linear_adamw(rate, steps), loader, steps, move |model, batch: PairBatch<E>| {
        let (logits, places) = batch.logits(&task, model.network());
        logits.cross_entropy(&places)
    })
    .validated_in_passes(Metric::higher("accuracy"), move |model, pass| {
        let (value, baseline) = accuracy(&*measuring, model.network(), &test, &world, pass)?.unzip();
        pass.baseline = baseline;
        Ok(value)
    });
    Ok(RecipeRun { training, rate, unit: ("pairs", batch_size), data, notes, checksum })
}
