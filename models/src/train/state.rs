//! A [`Training`] as a checkpoint.

use std::path::Path;

use tefra::nn::StateDict;
use tefra::prelude::*;
use tefra::{RandomState, Result};
use tefra_datasets::internal::Place;

use super::Training;
use crate::error::invalid;

/// The version of the state's layout, which is apart from that of the file that holds it.
const VERSION: &str = "1";
const VERSION_KEY: &str = "checkpoint";
const MODEL: &str = "model.";

impl<M: Module> Training<M> {
    /// All that later steps depend on: the model, the optimizer with its place in the schedule, the place in the data,
    /// and the random state. It waits for the device.
    pub fn state_dict(&self) -> Result<StateDict> {
        let mut state = StateDict::new();
        state.insert_section("optimizer.", self.optimizer.state_dict(&self.model)?);
        state.insert_section(MODEL, self.model.state_dict());
        state.set_metadata(VERSION_KEY, VERSION);
        state.set_metadata("step", self.steps_done.to_string());
        state.set_metadata("random.seed", self.random.seed().to_string());
        state.set_metadata("random.draws", self.random.draws().to_string());
        if self.epoch_steps().is_none() {
            state.set_metadata("stream.epoch", self.stream_place.epoch.to_string());
            state.set_metadata("stream.step", self.stream_place.step.to_string());
        }
        if let Some(checksum) = self.stream_place.after {
            state.set_metadata("stream.checksum", checksum.to_string());
        }
        Ok(state)
    }

    /// Reads a saved state. A frozen tensor that the model already has is shared with it, since a base that fills most of the
    /// device would not fit twice.
    pub(super) fn read_checkpoint(&self, path: &Path, device: &Device) -> Result<StateDict> {
        let mut frozen = self.model.state_dict();
        for (name, _) in self.model.named_parameters().iter().filter(|(_, param)| param.is_trainable()) {
            frozen.remove(name);
        }
        StateDict::load_with(path, device, |name, saved| {
            let is_alike = |own: &&Tensor| (own.dtype(), own.shape()) == (saved.dtype(), saved.shape());
            match name.strip_prefix(MODEL).and_then(|name| frozen.get(name)).filter(is_alike) {
                Some(own) if own.to_bytes()? == saved.to_bytes()? => Ok(own.clone()),
                _ => Ok(saved),
            }
        })
    }

    /// Continues from a [`Training::state_dict`] of a run that was built in the same way. An error changes nothing.
    pub fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        match state.metadata(VERSION_KEY) {
            Some(VERSION) => {}
            Some(other) => {
                return Err(invalid(format!("the checkpoint's version is {other:?}, and this Tefra reads {VERSION}")));
            }
            None => return Err(invalid(format!("not a checkpoint of a run: it lacks the note `{VERSION_KEY}`"))),
        }
        let number = |key| {
            let number = state.metadata(key).and_then(|text| text.parse::<u64>().ok());
            number.ok_or_else(|| invalid(format!("the note `{key}` is missing, or is not a whole number")))
        };
        let (step, random) = (number("step")?, RandomState::new(number("random.seed")?, number("random.draws")?));
        if step > self.steps as u64 {
            return Err(invalid(format!("the checkpoint is of step {step}, but the run has {}", self.steps)));
        }
        let place = match self.epoch_steps() {
            Some(_) => Place::default(),
            None => Place {
                epoch: number("stream.epoch")? as usize,
                step: number("stream.step")? as usize,
                after: state.metadata("stream.checksum").map(|_| number("stream.checksum")).transpose()?,
            },
        };
        if place.epoch.saturating_add(place.step) as u64 > step {
            return Err(invalid(format!("the checkpoint's place in the stream is beyond its {step} steps")));
        }
        let before = self.optimizer.state_dict(&self.model)?;
        self.optimizer.load_state_dict(&self.model, &state.section("optimizer."))?;
        if let Err(error) = self.model.load_state_dict(&state.section(MODEL)) {
            return self.optimizer.load_state_dict(&self.model, &before).and(Err(error));
        }
        (self.steps_done, self.random, self.stream_place) = (step as usize, random, place);
        Ok(())
    }
}
