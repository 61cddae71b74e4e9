//! The values of a replay. Each is freed, and donated, when the recorded program's was.

use rustc_hash::FxHashMap;
use tefra_runtime::{Device, Error, Faults, Result, Value};

use crate::Trace;
use crate::format::framing::zeroed;
use crate::format::{Slot, move_slots};
use crate::read::{Cursor, Event, RecordedFlush, TensorReader};

pub struct Player<'t> {
    cursor: Cursor<'t>,
    pub tensors: TensorReader<'t>,
    structure_only: bool,
    values: FxHashMap<Slot, Value>,
    cells: FxHashMap<Slot, (Device, Faults)>,
    errors: Vec<String>,
}

impl<'t> Player<'t> {
    pub fn new(trace: &'t Trace) -> Result<Self> {
        trace.require_trust()?;
        Self::for_planning(trace)
    }

    /// For a dry device alone, on which no code that the file carries can run.
    pub fn for_planning(trace: &'t Trace) -> Result<Self> {
        Ok(Self {
            cursor: trace.cursor()?,
            tensors: trace.tensors()?,
            structure_only: trace.summary.structure_only,
            values: FxHashMap::default(),
            cells: FxHashMap::default(),
            errors: Vec::new(),
        })
    }

    /// The next event. A flush must be given to [`Self::take_inputs`] and [`Self::launch`] before the next is asked for.
    pub fn next(&mut self) -> Result<Option<Event<'t>>> {
        let event = self.cursor.next()?;
        match &event {
            Some(Event::Forget) => self.release_all()?,
            Some(Event::Move(moves)) => {
                move_slots(&mut self.values, moves);
                move_slots(&mut self.cells, moves);
            }
            _ => {}
        }
        Ok(event)
    }

    pub fn next_flush(&mut self) -> Result<Option<Box<RecordedFlush<'t>>>> {
        while let Some(event) = self.next()? {
            if let Event::Flush(flush) = event {
                return Ok(Some(flush));
            }
        }
        Ok(None)
    }

    fn release(&mut self, slot: Slot) -> Result<()> {
        self.values.remove(&slot);
        if let Some((device, mut faults)) = self.cells.remove(&slot) {
            device.synchronize()?;
            // Zeros in the place of data cause faults of their own.
            self.errors.extend(faults.report().err().filter(|_| !self.structure_only).map(|fault| fault.to_string()));
        }
        Ok(())
    }

    fn release_all(&mut self) -> Result<()> {
        self.values.clear();
        self.cells.keys().copied().collect::<Vec<_>>().into_iter().try_for_each(|slot| self.release(slot))
    }

    /// The inputs of a flush. Those that the program donated will be overwritten, unless the caller keeps clones.
    pub fn take_inputs(&mut self, flush: &RecordedFlush<'_>, device: Device) -> Result<Vec<Value>> {
        let call = flush.call;
        call.released.iter().try_for_each(|&slot| self.release(slot))?;
        for (index, &number) in call.given.iter().enumerate() {
            let id = flush.inputs[number as usize];
            let (dtype, count, site) = (flush.graph[id].dtype, flush.graph[id].count(), flush.sites[id.index()]);
            let value = match flush.frame.given.get(index) {
                _ if device.is_dry() => Value::empty(device, dtype, count)?,
                Some(&tensor) => self.tensors.read(tensor, dtype)?.upload(device, site)?,
                None => Value::upload(device, dtype, &zeroed(count * dtype.size())?, site)?,
            };
            self.values.insert(call.inputs[number as usize], value);
        }
        let held = |slot| self.values.get(slot).expect("the cursor has checked the slots").clone();
        let inputs = call.inputs.iter().map(held).collect();
        for slot in &call.donated {
            self.values.remove(slot);
        }
        Ok(inputs)
    }

    /// Runs a flush, and returns its outputs; `None` if it fails, as it did when it was recorded.
    pub fn launch(
        &mut self,
        flush: &RecordedFlush<'_>,
        device: Device,
        inputs: &[Value],
    ) -> Result<Option<Vec<Value>>> {
        if self.cells.get(&flush.call.faults).is_some_and(|(owner, _)| *owner != device) {
            self.cells.remove(&flush.call.faults);
        }
        let (_, faults) = self.cells.entry(flush.call.faults).or_insert_with(|| (device, Faults::default()));
        let outputs: Vec<_> = match device.execute(flush.on(inputs), faults) {
            Ok(outputs) => outputs.into_iter().map(Value::ignoring_faults).collect(),
            Err(error) => {
                let error = Error::new(error.kind(), format_args!("in step {}: {error}", flush.step));
                if flush.failure.is_none() {
                    return Err(error);
                }
                self.errors.push(error.to_string());
                return Ok(None);
            }
        };
        if flush.results.is_some() {
            self.values.extend(flush.call.outputs.iter().map(|&(_, slot)| slot).zip(outputs.iter().cloned()));
        }
        Ok(Some(outputs))
    }

    /// Runs every remaining flush on one device, and returns the errors that were reproduced.
    pub fn run_all(mut self, device: Device) -> Result<Vec<String>> {
        while let Some(flush) = self.next_flush()? {
            let inputs = self.take_inputs(&flush, device)?;
            self.launch(&flush, device, &inputs)?;
        }
        self.release_all()?;
        Ok(self.errors)
    }
}
