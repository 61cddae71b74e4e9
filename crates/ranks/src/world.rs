//! The process group, and the communication thread that runs its collectives.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use tefra_decisions::{Decision, Topic};
use tefra_graph::Site;
use tefra_nn::nn::Module;
use tefra_profiler::HostActivity;
use tefra_runtime::{Error, ErrorKind, Result};
use tefra_tensor::internal::{SiteGuard, current_site, export, runtime_device};
use tefra_tensor::{DType, Device, RandomState, Tensor};

use crate::communicator::Communicator;
use crate::{RankInfo, Transport};

type CommTask = Box<dyn FnOnce(&mut Communicator) + Send>;

/// The communication thread, which owns the transport. It runs tasks in the order in which they were queued.
struct CommThread {
    running: Option<(Sender<CommTask>, JoinHandle<()>)>,
    /// The device whose timeline and log show the collectives: the first that one of them concerned.
    device: OnceLock<Device>,
}

impl Drop for CommThread {
    fn drop(&mut self) {
        let Some((tasks, thread)) = self.running.take() else { return };
        if std::thread::panicking() {
            drop(tasks.send(Box::new(|comm| drop(comm.fail("it panicked, and has printed why")))));
        }
        drop(tasks);
        // A panic of that thread has been printed, and has failed whoever waited for it.
        drop(thread.join());
    }
}

/// The handle to a task that is queued on the communication thread.
pub(crate) struct AsyncWork<T> {
    result: Receiver<Result<T>>,
    profiled_on: Option<(Device, Site)>,
}

impl<T> AsyncWork<T> {
    pub(crate) fn wait(self) -> Result<T> {
        let wait = || self.result.recv().unwrap_or_else(|_| Err(comm_thread_panicked()));
        self.profiled_on.map_or_else(wait, |(device, site)| device.profiler().host(HostActivity::RankWait, site, wait))
    }
}

fn comm_thread_panicked() -> Error {
    Error::new(ErrorKind::Internal, "the communication thread has panicked")
}

/// The process group of a job, as one rank sees it. Clones are handles to the same group, which this rank leaves
/// cleanly when the last is dropped.
///
/// Whatever returns a `Result` here is a collective: every rank must call it, in the same order. If they do not, or one
/// fails or leaves, all get an error of the kind [`ErrorKind::Ranks`] that says so, then and from then on. With a single
/// rank, nothing is sent.
#[derive(Clone)]
pub struct World {
    rank_info: RankInfo,
    comm_thread: Option<Arc<CommThread>>,
}

impl World {
    /// A world of this process alone, whatever has started it.
    pub fn alone() -> Self {
        Self { rank_info: RankInfo { rank: 0, ranks: 1, local_rank: 0 }, comm_thread: None }
    }

    /// The world of a transport, which is opened on a thread of its own.
    #[doc(hidden)]
    pub fn over<T: Transport + 'static>(open: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let ((opened, rank_info), (tasks, queue)) = (bounded(1), unbounded::<CommTask>());
        let run = move || match open() {
            Err(error) => drop(opened.send(Err(error))),
            Ok(transport) => {
                drop(opened.send(Ok(transport.rank_info())));
                let mut comm = Communicator::new(Box::new(transport));
                queue.iter().for_each(|task| task(&mut comm));
                comm.leave();
            }
        };
        let thread = std::thread::Builder::new().name("tefra-ranks".into()).spawn(run)?;
        let comm_thread = CommThread { running: Some((tasks, thread)), device: OnceLock::new() };
        let rank_info: RankInfo = rank_info.recv().map_err(|_| comm_thread_panicked())??;
        Ok(Self { rank_info, comm_thread: (rank_info.ranks > 1).then(|| Arc::new(comm_thread)) })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank_info.rank
    }

    /// The number of processes.
    pub fn ranks(&self) -> usize {
        self.rank_info.ranks
    }

    /// This process's number among those of its machine, by which [`Device::best`] picks its GPU.
    pub fn local_rank(&self) -> usize {
        self.rank_info.local_rank
    }

    /// Whether this is rank 0, which is the one to print and to save.
    pub fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of `0..items`. The parts follow one another, and the first ranks have one more if need be.
    pub fn share_of(&self, items: usize) -> std::ops::Range<usize> {
        self.sharing()(items)
    }

    /// [`World::share_of`] for a thread that must not keep this rank in its job, as holding the world would.
    #[doc(hidden)]
    pub fn sharing(&self) -> impl Fn(usize) -> std::ops::Range<usize> + Send + use<> {
        let RankInfo { rank, ranks, .. } = self.rank_info;
        move |items| {
            let start = |rank: usize| items / ranks * rank + rank.min(items % ranks);
            start(rank)..start(rank + 1)
        }
    }

    /// A name that no other rank gets: `run.trace` becomes `run.rank2.trace`. With a single rank it stays as it is.
    pub fn own_path(&self, path: impl AsRef<Path>) -> PathBuf {
        tefra_runtime::path_of_rank(path.as_ref(), self.rank(), self.ranks())
    }

    /// A sequence that no other rank gets from this one. That of rank 0 is the same.
    pub fn own_random(&self, shared: RandomState) -> RandomState {
        let offset = (self.rank() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        RandomState::new(shared.seed().wrapping_add(offset), shared.draws())
    }

    /// Waits until every rank is here.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.handshake("waiting at a barrier", Vec::new()).map(drop)
    }

    /// Whether this holds on any rank: for a choice that all must make alike, such as to stop.
    #[track_caller]
    pub fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.handshake("taking a vote", vec![holds.into()])?.iter().any(|payload| payload == &[1]))
    }

    /// An all-reduce of a number: its sum over the ranks, added in their order.
    #[track_caller]
    pub fn sum(&self, number: f64) -> Result<f64> {
        let payloads = self.handshake("all-reducing a number", number.to_le_bytes().into())?;
        Ok(payloads.iter().map(|payload| bytemuck::pod_read_unaligned::<f64>(payload)).sum())
    }

    /// As [`World::sum`], of each of several numbers, in place.
    #[track_caller]
    pub fn sum_each(&self, numbers: &mut [f64]) -> Result<()> {
        let purpose = format!("all-reducing numbers\n{} of them", numbers.len());
        let payloads = self.handshake(&purpose, bytemuck::cast_slice(numbers).into())?;
        for (at, number) in numbers.iter_mut().enumerate() {
            *number = payloads.iter().map(|payload| bytemuck::pod_read_unaligned::<f64>(&payload[8 * at..][..8])).sum();
        }
        Ok(())
    }

    /// From each rank's mean over its own `items`, the mean over the items of all: for a loss or a metric. A rank with no
    /// item counts for nothing, whatever its tensor holds. The result has no gradient.
    ///
    /// With several ranks this reads the tensor, and the result is `f32`.
    ///
    /// # Panics
    /// If the tensor does not have exactly one element.
    #[track_caller]
    pub fn mean(&self, own: &Tensor, items: usize) -> Result<Tensor> {
        assert!(own.numel() == 1, "mean: expected one element, but the shape is {:?}", own.shape());
        if self.ranks() == 1 {
            return Ok(own.detach());
        }
        self.profile_on(own.device());
        let mut value = [0.0_f32];
        if items > 0 {
            self.or_fail(export(&own.detach().to_dtype(DType::F32), bytemuck::cast_slice_mut(&mut value)))?;
        }
        let payload = [f64::from(value[0]) * items as f64, items as f64];
        let payloads = self.handshake("taking a mean", bytemuck::bytes_of(&payload).into())?;
        let terms = payloads.iter().map(|payload| bytemuck::pod_read_unaligned::<[f64; 2]>(payload));
        let [total, count] = terms.fold([0.0; 2], |[total, count], [term, items]| [total + term, count + items]);
        Ok(Tensor::from_slice(&[(total / count) as f32], own.shape(), &own.device()))
    }

    /// Rank 0's tensor, on this one's device. All must have one shape and dtype. The result has no gradient.
    #[track_caller]
    pub fn broadcast(&self, own: &Tensor) -> Result<Tensor> {
        self.broadcast_with("a tensor", own.dtype(), own.shape(), own.device(), || own.detach())
    }

    /// As [`World::broadcast`], where only rank 0 has to make the tensor.
    #[track_caller]
    pub(crate) fn broadcast_with(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        device: Device,
        make: impl FnOnce() -> Tensor,
    ) -> Result<Tensor> {
        if self.ranks() == 1 {
            return Ok(make());
        }
        self.profile_on(device);
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        let own = self.is_first().then(make);
        own.iter().try_for_each(|own| self.or_fail(export(own, &mut bytes)))?;
        let because = format!("{name} must be the same on all {} ranks", self.ranks());
        self.log_decision(format!("broadcast {} bytes from rank 0", bytes.len()), "keeping each rank's own", because);
        let purpose = format!("broadcasting {name}\n{dtype}{shape:?}");
        let task = move |comm: &mut Communicator| {
            comm.handshake(&purpose, &[])?;
            comm.broadcast(&mut bytes);
            Ok(bytes)
        };
        let bytes = self.start(task).wait()?;
        Ok(own.unwrap_or_else(|| Tensor::from_bytes(&bytes, dtype, shape, &device)))
    }

    /// Runs `work` with rank 0's buffers in the model, and then puts this rank's own back. Batch norm's statistics differ
    /// from rank to rank, and rank 0's are the ones that get saved, so this is how to measure the saved model.
    #[track_caller]
    pub fn with_first_buffers<T>(&self, model: &dyn Module, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _site = SiteGuard::here();
        let mut kept = Vec::new();
        for (path, buffer) in if self.ranks() == 1 { Vec::new() } else { model.named_buffers() } {
            let own = buffer.value();
            let first =
                self.broadcast_with(&format!("`{path}`"), own.dtype(), own.shape(), own.device(), || own.clone())?;
            kept.extend((!self.is_first()).then_some((buffer, own, first)));
        }
        drop(_site);
        let result = kept.iter().try_for_each(|(buffer, _, first)| buffer.assign(first)).and_then(|()| work());
        kept.iter().try_for_each(|(buffer, own, _)| buffer.assign(own)).and(result)
    }

    /// Ends the job: the other ranks get this cause from their next collective. Returns the error that all then have,
    /// which is another if the job had ended already. Without this they learn only that this rank has left.
    #[track_caller]
    pub fn fail(&self, cause: impl fmt::Display) -> Error {
        let cause = cause.to_string();
        if self.ranks() == 1 {
            return Error::new(ErrorKind::Ranks, cause);
        }
        self.start(move |comm| Ok(comm.fail(&cause))).wait().unwrap_or_else(|error| error)
    }

    #[track_caller]
    pub(crate) fn or_fail<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| if self.ranks() == 1 { error } else { self.fail(error) })
    }

    /// Rank 0's number, if all have the same purpose: what they are doing, and then a line for each fact.
    #[doc(hidden)]
    #[track_caller]
    pub fn agree(&self, purpose: &str, number: u64) -> Result<u64> {
        Ok(bytemuck::pod_read_unaligned(&self.handshake(purpose, number.to_le_bytes().into())?[0]))
    }

    /// See [`Communicator::handshake`].
    #[track_caller]
    pub(crate) fn handshake(&self, purpose: &str, payload: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if self.ranks() == 1 {
            return Ok(vec![payload]);
        }
        let because = format!("they are {}", purpose.lines().next().unwrap_or_default());
        self.log_decision(format!("handshake among {} ranks", self.ranks()), "going on alone", because);
        let purpose = purpose.to_owned();
        self.start(move |comm| comm.handshake(&purpose, &payload)).wait()
    }

    pub(crate) fn profile_on(&self, device: Device) {
        self.comm_thread.iter().for_each(|thread| _ = thread.device.set(device));
    }

    fn device(&self) -> Option<Device> {
        self.comm_thread.as_ref()?.device.get().copied()
    }

    /// Notes a collective in the decisions log.
    #[track_caller]
    pub(crate) fn log_decision(&self, chosen: String, instead_of: &str, because: String) {
        let mut decision = Decision::new(Topic::Collective, chosen, instead_of, because);
        decision.source = Some(current_site());
        self.device().into_iter().for_each(|device| runtime_device(&device).decide(&decision));
    }

    /// Queues a task on the communication thread, and returns at once. There must be several ranks.
    #[track_caller]
    pub(crate) fn start<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Communicator) -> Result<T> + Send + 'static,
    ) -> AsyncWork<T> {
        let (site, (done, result)) = (current_site(), bounded(1));
        let profiled_on = self.device().map(|device| (device, site));
        let task = move |comm: &mut Communicator| {
            let _site = SiteGuard::at(site);
            comm.profiled_on = profiled_on;
            drop(done.send(task(comm)));
        };
        let (tasks, _) =
            self.comm_thread.as_ref().and_then(|thread| thread.running.as_ref()).expect("there are others");
        // If the thread is gone, the wait says so.
        drop(tasks.send(Box::new(task)));
        AsyncWork { result, profiled_on }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.ranks())
    }
}
