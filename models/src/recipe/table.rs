//! The recipe for a table: `mlp`, on classes or on numbers.

use std::path::Path;

use tefra::Result;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{DataKind, Loader, Splits, Table, TableOptions};

use super::start::{Started, fingerprint, measure, one_cycle_adamw, sizes};
use super::{Length, Recipe};
use crate::training::invalid;
use crate::{Metric, Mlp, Pretrained, Training};

/// A small table needs more passes than a large one: about this many steps, within 5 to 200 epochs.
const USUAL_STEPS: usize = 1000;

impl Recipe {
    pub(super) fn start_on_table(
        &self,
        source: &Path,
        base: Option<Pretrained>,
        world: &World,
        device: &Device,
    ) -> Result<Started> {
        let Splits { train, test, notes, .. } = Table::open(source, &self.table_options(source, base.as_ref())?)?;
        let batch_size = self.batch_size_or(64, train.len(), "rows")?;
        let steps_per_epoch = train.len() / batch_size;
        let steps = self.steps_or(Length::Epochs(USUAL_STEPS.div_ceil(steps_per_epoch).clamp(5, 200)), steps_per_epoch);
        let rate = self.rate_or(if base.is_some() { 1e-3 } else { 3e-3 });

        let encoding = train.encoding().clone();
        let (features, outputs, has_classes) =
            (encoding.features(), encoding.outputs(), encoding.class_names().is_some());
        let kind = if has_classes { format!("has {outputs} classes") } else { "is a number".into() };
        let counts = sizes(train.len(), test.len(), "rows");
        let data = format!("{counts}, as {features} inputs; the target {:?} {kind}", encoding.target());
        let fingerprint = match self.data_format_1 {
            true => fingerprint(&(&encoding, test.lines()), &[]),
            false => fingerprint(&encoding, &train.checksum().to_le_bytes()),
        };

        let model =
            base.unwrap_or_else(|| Pretrained::for_table(Mlp::new([features, 1, 1], outputs, device), encoding));
        let loader = Loader::new(train, batch_size).shuffled().drop_last().shared_among(world).on(device);
        let training =
            Training::new(model, one_cycle_adamw(rate, steps), loader, steps, move |model, (rows, targets)| {
                let outputs = model.forward(&rows);
                if has_classes { outputs.cross_entropy(&targets) } else { outputs.mse_loss(&targets) }
            });
        let metric = if has_classes { Metric::higher("accuracy") } else { Metric::lower("val_loss") };
        let training = training.validated_in_passes(metric, measure(test, features, world));
        Ok(Started { training, rate, unit: ("rows", batch_size), data, notes, fingerprint })
    }

    fn table_options(&self, source: &Path, base: Option<&Pretrained>) -> Result<TableOptions> {
        let options = match (base.map(Pretrained::encoding), self.target.as_deref()) {
            (Some(None), _) => return Err(self.unsuited_base(DataKind::Table)),
            (Some(Some(encoding)), Some(target)) if target != encoding.target() => {
                return Err(invalid(format!("the model predicts {:?}, but --target is {target:?}", encoding.target())));
            }
            (Some(Some(encoding)), _) => TableOptions::encoded_as(encoding),
            (None, Some(target)) => {
                TableOptions::new(target).ignore(&self.ignore).categorical(&self.categorical).numeric(&self.numeric)
            }
            (None, None) => {
                return Err(invalid(format!(
                    "{} is a table; name the column to predict with --target",
                    source.display()
                )));
            }
        };
        let options =
            self.task.into_iter().fold(options, TableOptions::task).encoding(self.encoding.unwrap_or_default());
        Ok(self.decimal.into_iter().fold(options, TableOptions::decimal).format_1(self.data_format_1))
    }
}
