//! Running a graph: find or make its plan, get its memory, launch it.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tefra_decisions::{CacheMiss, Explanation, FlushRecord, LogEntry};
use tefra_graph::{DispatchIds, Site};
use tefra_plan::{Capabilities, Launch, Memory};
use tefra_profiler::HostActivity;
use tefra_schedule::{Pricing, Request, Schedule, ScheduleError};

use crate::cached_plan::CachedPlan;
use crate::recent::GraphSummary;
use crate::specialize::Compiled;
use crate::storage::Storage;
use crate::{Device, Error, ErrorKind, Faults, Flush, LaunchResult, Result, Value, observer};

/// The least and the most of the host's memory that cached plans may take.
const MIN_PLAN_BYTES: usize = 16 << 20;
const MAX_PLAN_BYTES: usize = 512 << 20;
/// A plan that recomputes leaves one part in so many of the free memory unused.
const HEADROOM: usize = 128;

impl Flush<'_> {
    /// Adds the pending operations to an error.
    fn add_context(&self, error: Error) -> Error {
        let summary = GraphSummary::of(self.graph);
        let (count, lines) = (summary.count, summary.lines(&summary.sites(self.graph)));
        let message = format!(
            "{error}\n{count} operations were pending when {}, at {}; the largest:{lines}",
            self.reason, self.site
        );
        Error::new(error.kind(), message)
    }
}

impl Device {
    /// Starts a graph, and returns its outputs without waiting for them.
    pub fn execute(self, flush: Flush<'_>, faults: &mut Faults) -> Result<Vec<Value>> {
        let observers = observer::current();
        let outputs = if observers.is_empty() || self.0.machine.meter().is_some() {
            self.with_fallback(flush.site, || self.try_execute(flush, faults, false)).map(|(outputs, _)| outputs)
        } else {
            let cell = faults.weak_id();
            let launched = observer::launch_through(&observers, self, &flush, &cell, &mut || {
                self.execute_with_record(flush, faults)
            });
            launched.map(|(outputs, _)| outputs)
        };
        outputs.map_err(|error| self.with_loss_context(flush.add_context(error)))
    }

    /// As [`Self::execute`], with the record of how the graph ran, and unseen by observers.
    pub fn execute_with_record(self, flush: Flush<'_>, faults: &mut Faults) -> LaunchResult {
        let (outputs, record) = self.with_fallback(flush.site, || self.try_execute(flush, faults, true))?;
        Ok((outputs, record.expect("a record was asked for")))
    }

    fn try_execute(
        self,
        flush: Flush<'_>,
        faults: &mut Faults,
        explain: bool,
    ) -> Result<(Vec<Value>, Option<FlushRecord>)> {
        tracing::trace!("flushing {} operations at {}, as {}", flush.graph.nodes().len(), flush.site, flush.reason);
        let layouts: Vec<_> = flush.inputs.iter().map(Value::layout).collect();
        let request = Request { graph: flush.graph, inputs: &layouts, outputs: flush.outputs };
        let explains = explain || self.decisions().capacity() > 0;
        let (cached, miss) = self.plan_for(flush, request, explains)?;
        let cached = self.replan_to_fit_memory(cached, flush, request)?;
        let mut kernels = cached.kernels.lock();
        let (has_changed, compiled, runs) =
            (self.poll_specialization(&mut kernels, flush)?, kernels.current.clone(), kernels.runs);
        drop(kernels);
        let explanation = explains.then(|| self.explanation(&compiled, request, flush.site)).transpose()?;
        let ids = DispatchIds::reserve(compiled.schedule.plan.steps.len());
        let launch = || self.retry_on_oom(|| self.launch((&cached, &compiled), flush, faults, ids));
        let (outputs, live_bytes) = self.profiler().host(HostActivity::Launch, flush.site, launch)?;

        let record = explanation.map(|explanation| {
            let mut sites = cached.sites.lock();
            if **sites != *flush.graph.sites() {
                *sites = flush.graph.sites().into();
            }
            let record = FlushRecord {
                explanation,
                sites: sites.clone(),
                ids,
                reason: flush.reason,
                site: flush.site,
                miss,
                specialized_after: has_changed.then_some(runs),
                live_bytes,
            };
            drop(sites);
            self.decisions().publish(LogEntry::Flush(record.clone()));
            record
        });
        Ok((outputs, record))
    }

    /// Whether it runs shaders.
    pub fn is_vulkan(self) -> bool {
        self.0.backend.capabilities().gpu.is_some()
    }

    fn schedule(self, request: Request<'_>, site: Site, explains: bool) -> Result<(Schedule, Option<Arc<Pricing>>)> {
        self.schedule_by(
            request,
            site,
            if explains { tefra_schedule::schedule } else { tefra_schedule::schedule_unexplained },
        )
    }

    fn schedule_by(
        self,
        request: Request<'_>,
        site: Site,
        passes: impl Fn(Request<'_>, &Capabilities) -> Result<Schedule, ScheduleError>,
    ) -> Result<(Schedule, Option<Arc<Pricing>>)> {
        let make = || passes(request, &self.planning_capabilities());
        let schedule = self.profiler().host(HostActivity::Schedule, site, make).map_err(|error| match error {
            ScheduleError::TooLarge { node, .. } => {
                Error::new(ErrorKind::Unsupported, format_args!("{error}, at {}", request.graph.sites()[node.index()]))
            }
            _ => Error::new(ErrorKind::Internal, error),
        })?;
        self.apply_machine_limits(schedule, request.graph)
    }

    /// A plan that was made while nobody was listening is made again for its decisions. It comes out the same.
    fn explanation(self, compiled: &Compiled, request: Request<'_>, site: Site) -> Result<Arc<Explanation>> {
        if compiled.schedule.is_explained {
            return Ok(compiled.schedule.explanation.clone());
        }
        if let Some(explanation) = compiled.explanation.get() {
            return Ok(explanation.clone());
        }
        let (mut again, _) = self.schedule(request, site, true)?;
        again
            .retile(&self.tile_limits(), &compiled.schedule.tuned_tiles)
            .map_err(|error| Error::new(ErrorKind::Internal, error))?;
        Ok(compiled.explanation.get_or_init(|| again.explanation).clone())
    }

    /// The plan, and if it is new and decisions are wanted, why it is.
    fn plan_for(
        self,
        flush: Flush<'_>,
        request: Request<'_>,
        explains: bool,
    ) -> Result<(Arc<CachedPlan>, Option<CacheMiss>)> {
        let mut plans = self.0.plans.lock();
        if let Some(cached) = plans.find(request) {
            self.0.counters.plan_hits.add(1);
            return Ok((cached.clone(), None));
        }
        let miss = (explains || tracing::enabled!(tracing::Level::DEBUG)).then(|| plans.explain_miss(request));
        drop(plans);
        if let Some(miss) = &miss {
            tracing::debug!(
                "planning {} operations from {}: {}",
                flush.graph.nodes().len(),
                flush.site,
                miss.difference
            );
        }
        let (schedule, pricing) = self.schedule(request, flush.site, explains || self.declared_machine().is_some())?;
        let bytes = schedule.host_bytes();
        let cached = self.compile_plan(schedule, pricing, flush)?;
        self.0.plans.lock().insert(request, cached.clone(), bytes, self.plan_budget());
        Ok((cached, miss))
    }

    fn compile_plan(
        self,
        schedule: Schedule,
        pricing: Option<Arc<Pricing>>,
        flush: Flush<'_>,
    ) -> Result<Arc<CachedPlan>> {
        let bytes = schedule.allocated_bytes();
        let kernels = self
            .profiler()
            .host(HostActivity::Compile, flush.site, || self.compile_initial_program(schedule, flush))?;
        self.0.counters.plans_built.add(1);
        let summary = GraphSummary::of(flush.graph).into();
        Ok(Arc::new(CachedPlan {
            kernels: kernels.into(),
            pricing,
            summary,
            sites: Mutex::default(),
            bytes,
            recomputing: Mutex::default(),
        }))
    }

    /// The plan, or if that would not fit in the memory that is left, one that recomputes as much as it must.
    fn replan_to_fit_memory(
        self,
        plan: Arc<CachedPlan>,
        flush: Flush<'_>,
        request: Request<'_>,
    ) -> Result<Arc<CachedPlan>> {
        let room = self.memory_left();
        if plan.bytes <= room {
            return Ok(plan);
        }
        let mut recomputing = plan.recomputing.lock();
        if let Some((recomputing, _)) =
            recomputing.as_ref().filter(|(recomputing, made_for)| recomputing.bytes <= room || *made_for <= room)
        {
            return Ok(recomputing.clone());
        }
        // A loader's batches come and go, and must not each bring a new plan.
        let budget = room - room / HEADROOM;
        let passes =
            |request: Request<'_>, capabilities: &_| tefra_schedule::schedule_within(request, capabilities, budget);
        let (schedule, pricing) = self.schedule_by(request, flush.site, passes)?;
        let built = self.compile_plan(schedule, pricing, flush)?;
        *recomputing = Some((built.clone(), room));
        Ok(built)
    }

    /// On the CPU, plans take the tensors' memory, and making one again costs less than on a GPU.
    fn plan_budget(self) -> usize {
        let beside_tensors = self.0.counters.peak_bytes.get() as usize / 4;
        if self.is_vulkan() { MAX_PLAN_BYTES } else { beside_tensors.clamp(MIN_PLAN_BYTES, MAX_PLAN_BYTES) }
    }

    /// Returns the outputs, and the bytes that were live. Nothing is overwritten until nothing more can fail.
    fn launch(
        self,
        (cached, Compiled { schedule, program, sizes, .. }): (&CachedPlan, &Compiled),
        flush: Flush<'_>,
        faults: &mut Faults,
        ids: DispatchIds,
    ) -> Result<(Vec<Value>, u64)> {
        let backend = &self.0.backend;
        let routes = self.admit_launch(schedule, &flush)?;
        let allocate = |(number, &bytes): (usize, &usize)| {
            Storage::new(self, bytes, || {
                if number < schedule.first_scratch { backend.allocate(bytes) } else { backend.allocate_scratch(bytes) }
            })
        };
        let fresh = schedule.allocations.iter().enumerate().map(allocate).collect::<Result<SmallVec<[_; 8]>>>()?;
        let storages: SmallVec<[_; 64]> = flush.inputs.iter().map(|input| &input.storage).chain(&fresh).collect();
        let scalars = schedule.scalars(flush.graph, |input| flush.inputs[input].offset);
        let in_bounds = schedule.check_launch(&scalars, |binding| storages[binding].bytes);
        in_bounds.map_err(|error| Error::new(ErrorKind::Internal, error))?;

        let bindings: SmallVec<[&dyn Memory; 64]> = storages.iter().map(|storage| &*storage.buffer).collect();
        let (cell, serial) = faults.next(self)?;
        if !schedule.plan.steps.is_empty() {
            let launch = Launch {
                plan: &schedule.plan,
                program,
                bindings: &bindings,
                scalars: &scalars,
                faults: &**cell,
                serial,
                ids,
            };
            if self.0.inspection.is_on() {
                let sites = schedule.explanation.steps.iter().map(|step| flush.graph.sites()[step.main.index()]);
                self.inspect(&launch, *sizes, sites)?;
            } else {
                backend.launch(&launch)?;
            }
            self.0.recent.lock().push(&cached.summary, flush.graph, flush.site);
            self.0.counters.dispatches.add(schedule.plan.dispatches());
        }

        self.log_launch(schedule, cached.pricing.as_ref(), &flush, routes);
        let serials = Faults::propagate(flush.graph, flush.inputs, serial);
        let outputs = schedule.outputs.iter().zip(flush.outputs).map(|(output, &node)| Value {
            storage: storages[output.binding].clone(),
            dtype: flush.graph[node].dtype,
            offset: output.offset.resolve(&scalars) as usize,
            strides: output.strides.clone(),
            fault: faults.pending(serials[node.index()]),
            alive: Arc::default(),
        });
        Ok((outputs.collect(), self.0.counters.live_bytes.get()))
    }
}
