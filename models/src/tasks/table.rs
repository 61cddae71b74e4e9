//! Predicting one column of a table, of classes or of numbers.

use std::path::Path;

use serde_json::{Value, json};
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{DataKind, Loader, ReadOptions, Splits, Table, TableEncoding, TableOptions};

use super::supervised::{MAX_BATCH_ELEMENTS, TestSet, calibration_batches, guesses, one_cycle_adamw, rmse};
use super::{Evaluation, ModelTask, Part, Prediction, Score};
use crate::checkpoint::Checkpoint;
use crate::error::{check_finite, invalid};
use crate::families::{Mlp, Model, Network};
use crate::pretrained::Pretrained;
use crate::tasks::task::example_floats;
use crate::train::{Metric, Preset, RecipeRun, RecipeSetup, Training, split_sizes};

/// A small table needs more passes than a large one: about this many steps, within 5 to 200 epochs.
const USUAL_STEPS: usize = 1000;

pub const RECIPE: Preset = Preset {
    name: "mlp",
    data: DataKind::Table,
    options: &["target", "task", "ignore", "categorical", "numeric", "decimal", "encoding"],
    start,
};

/// The task of predicting one column of a table from the others.
#[derive(Clone, Debug)]
pub struct TableColumn(TableEncoding);

impl Pretrained {
    /// A model of one column of a table.
    ///
    /// # Panics
    /// If the network does not have the encoding's number of outputs.
    #[track_caller]
    pub fn for_table(network: impl Into<Network>, encoding: TableEncoding) -> Self {
        Self::new(network, TableColumn(encoding))
    }

    /// For a model of a table, how a row becomes numbers.
    pub fn encoding(&self) -> Option<&TableEncoding> {
        self.task_as().map(|TableColumn(encoding)| encoding)
    }
}

impl ModelTask for TableColumn {
    fn name() -> &'static str {
        "table"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let encoding: TableEncoding = checkpoint.config.required("table")?;
        checkpoint.config.check_size("table", encoding.outputs())?;
        checkpoint.config.check_size("table", encoding.features()).map(|()| Self(encoding))
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        config["table"] = json!(self.0);
    }

    fn subject(&self) -> &'static str {
        "a table"
    }

    fn example_inputs(&self, network: &dyn Model) -> Result<Vec<(&'static str, Tensor)>> {
        Ok(vec![("features", example_floats(&[2, self.0.features()], &network.device()))])
    }

    fn input_shape(&self) -> Option<[usize; 3]> {
        Some([self.0.features(), 1, 1])
    }

    fn outputs(&self) -> Option<usize> {
        Some(self.0.outputs())
    }

    fn class_names(&self) -> &[String] {
        self.0.class_names().unwrap_or_default()
    }

    fn score(&self, metric: f64) -> Option<Score> {
        self.0.class_names().is_none().then(|| rmse(metric, self.0.scale()))
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        let (notes, table) = match part {
            Part::All => self.0.read_with(source, reading).map(|table| (table.notes().to_vec(), table)),
            Part::HeldOut => Table::open(source, &TableOptions::encoded_as(&self.0).reading(reading).for_scoring())
                .map(|data| (data.notes, data.test)),
        }?;
        test_set(table, &self.0).evaluate(network, "row", notes)
    }

    fn predict(
        &self,
        network: &dyn Model,
        inputs: &[&Path],
        top: usize,
        reading: ReadOptions,
        take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        let rows_at_once = (MAX_BATCH_ELEMENTS / self.0.features()).clamp(1, 4096);
        for &path in inputs {
            let table = self.0.read_inputs_with(path, reading.clone())?;
            let mut notes = table.notes().to_vec();
            for first in (0..table.len()).step_by(rows_at_once) {
                let rows = table.inputs_in(first..table.len().min(first + rows_at_once), &network.device());
                let answers: Vec<_> = if let Some(labels) = self.0.class_names() {
                    guesses(network, labels, &rows, top)?.into_iter().map(|top| (top, None)).collect()
                } else {
                    let outputs = network.infer(|| network.forward(&rows)).to_vec()?;
                    check_finite(&outputs)?;
                    outputs.into_iter().map(|output| (Vec::new(), Some(self.0.to_number(output)))).collect()
                };
                for (&line, (top, value)) in table.lines()[first..].iter().zip(answers) {
                    let notes = std::mem::take(&mut notes);
                    take(Prediction { input: path.into(), line: Some(line), top, value, notes })?;
                }
            }
        }
        Ok(())
    }

    fn calibration_inputs(
        &self,
        network: &dyn Model,
        data: Option<&Path>,
        reading: ReadOptions,
    ) -> Result<Vec<Tensor>> {
        let Some(source) = data else { return Ok(Vec::new()) };
        let rows = Table::open(source, &TableOptions::encoded_as(&self.0).reading(reading))?.train;
        calibration_batches(rows, self.0.features(), &network.device())
    }
}

fn test_set(data: Table, encoding: &TableEncoding) -> TestSet<Table> {
    let labels = encoding.class_names().unwrap_or_default().to_vec();
    TestSet { data, input_size: encoding.features(), labels, mean: 0.0, scale: encoding.scale() }
}

fn start(setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { source, world, device, .. } = setup;
    let Splits { train, test, notes, .. } = Table::open(source, &table_options(&setup)?)?;
    let batch_size = setup.batch_size_or(64, train.len(), "rows")?;
    let steps_per_epoch = train.len() / batch_size;
    let steps = setup.steps_or(USUAL_STEPS.div_ceil(steps_per_epoch).clamp(5, 200) * steps_per_epoch, steps_per_epoch);
    let rate = setup.rate_or(if setup.base.is_some() { 1e-3 } else { 3e-3 });

    let encoding = train.encoding().clone();
    let (features, outputs, has_classes) = (encoding.features(), encoding.outputs(), encoding.class_names().is_some());
    let kind = if has_classes { format!("has {outputs} classes") } else { "is a number".into() };
    let counts = split_sizes(train.len(), test.len(), "rows");
    let data = format!("{counts}, as {features} inputs; the target {:?} {kind}", encoding.target());
    let checksum = match setup.data_format_1 {
        true => RecipeRun::checksum(&(&encoding, test.lines()), &[]),
        false => RecipeRun::checksum(&encoding, &train.checksum().to_le_bytes()),
    };

    let validation = test_set(test, &encoding).validation(world);
    let model =
        setup.base.unwrap_or_else(|| Pretrained::for_table(Mlp::new([features, 1, 1], outputs, device), encoding));
    let loader = Loader::new(train, batch_size).shuffled().drop_last().shared_among(world).on(device);
    let training = Training::new(model, one_cycle_adamw(rate, steps), loader, steps, move |model, (rows, targets)| {
        let outputs = model.forward(&rows);
        if has_classes { outputs.cross_entropy(&targets) } else { outputs.mse_loss(&targets) }
    });
    let metric = if has_classes { Metric::higher("accuracy") } else { Metric::lower("val_loss") };
    let training = training.validated_in_passes(metric, validation);
    Ok(RecipeRun { training, rate, unit: ("rows", batch_size), data, notes, checksum })
}

fn table_options(setup: &RecipeSetup<'_>) -> Result<TableOptions> {
    let RecipeSetup { source, options: given, .. } = setup;
    let options = match (setup.base_task::<TableColumn>()?, given.target.as_deref()) {
        (Some(TableColumn(encoding)), Some(target)) if target != encoding.target() => {
            return Err(invalid(format!("the model predicts {:?}, but --target is {target:?}", encoding.target())));
        }
        (Some(_), _) if given.task.is_some() => {
            return Err(invalid("--task applies only to a new model of a table, or a classifier of texts"));
        }
        (Some(TableColumn(encoding)), _) => TableOptions::encoded_as(encoding),
        (None, Some(target)) => {
            TableOptions::new(target).ignore(&given.ignore).categorical(&given.categorical).numeric(&given.numeric)
        }
        (None, None) => {
            return Err(invalid(format!("{} is a table; name the column to predict with --target", source.display())));
        }
    };
    let options = given.task.into_iter().fold(options, TableOptions::task).encoding(given.encoding.unwrap_or_default());
    Ok(given.decimal.into_iter().fold(options, TableOptions::decimal).format_1(setup.data_format_1))
}
