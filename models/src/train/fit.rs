//! What a recipe would need on a machine.

use serde::Serialize;
use tefra::device::DeviceType;
use tefra::machine::{self, Fit, Machine};
use tefra::{Device, ErrorKind, Result};

use super::Recipe;

/// The first makes the optimizer's state, and the others are like all that follow.
pub(crate) const REHEARSED_STEPS: usize = 3;

/// What a machine file predicts for a recipe.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RecipeFit {
    /// The recipe's batch size.
    pub batch_size: usize,
    /// A training step at that size. Validation is not counted.
    #[serde(flatten)]
    pub fit: Fit,
}

/// The largest batch with which a recipe fits a machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LargestBatch {
    /// It fits, and one more does not; 0 if nothing does.
    pub size: usize,
    /// What is wrong with one more.
    pub limit: String,
}

/// The machine against which a whole run can be admitted before it starts, if a real device has one.
pub(crate) fn limiting_machine(device: &Device) -> Option<Machine> {
    let machine = device.declared_machine().filter(|machine| machine.main().capacity.is_some())?;
    (device.report().device_type != DeviceType::Dry).then_some(machine)
}

impl Recipe {
    /// Reads the data, and rehearses a few steps for a machine. Nothing is computed.
    pub fn fit(&self, machine: &Machine) -> Result<RecipeFit> {
        let mut batch_size = 0;
        let fit = machine::rehearse(machine, |device| {
            let mut training = self.clone().steps(REHEARSED_STEPS).start(device)?;
            batch_size = training.micro_batch_size();
            (0..REHEARSED_STEPS).try_for_each(|_| training.step().map(drop))
        })?;
        Ok(RecipeFit { batch_size, fit })
    }

    /// Searches for the largest batch that fits, by rehearsing each size that it tries. It is `None` if the machine's
    /// main space has no capacity. The search also ends at the size of the data, and at the device's largest tensor.
    pub fn largest_batch(&self, machine: &Machine) -> Result<Option<LargestBatch>> {
        if machine.main().capacity.is_none() {
            return Ok(None);
        }
        let objection = |fit: Fit| (!fit.fits).then(|| fit.admission.to_string());
        let try_size = |size: usize| match self.clone().batch_size(size).fit(machine) {
            Ok(tried) => Ok(objection(tried.fit)),
            // Two is tried first, since batch norm may refuse one. After that, such an error is the size's doing.
            Err(error) if size != 2 && matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Unsupported) => {
                Ok(error.to_string().lines().next().map(String::from))
            }
            Err(error) => Err(error),
        };
        let (mut fitting, mut beyond) = (0, None::<(usize, String)>);
        loop {
            let size = match beyond {
                Some((size, limit)) if size == fitting + 1 => return Ok(Some(LargestBatch { size: fitting, limit })),
                Some((size, _)) => fitting.midpoint(size),
                None => (2 * fitting).max(2),
            };
            match try_size(size)? {
                Some(limit) => beyond = Some((size, limit)),
                None => fitting = size,
            }
        }
    }

    /// Refuses a run whose share of each batch would not fit the device's declared machine.
    pub(super) fn admit(&self, ranks: usize, device: &Device) -> Result<()> {
        let Some(machine) = limiting_machine(device) else { return Ok(()) };
        let whole = self.fit(&machine)?;
        let share =
            if ranks > 1 { self.clone().batch_size(whole.batch_size.div_ceil(ranks)).fit(&machine)? } else { whole };
        share.fit.require()
    }
}
