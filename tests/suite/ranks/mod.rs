//! Data-parallel training, with threads for ranks. `tests/run-mpi` has the tests that need real processes.

mod failures;
mod gradients;
mod prediction;
mod trainer;

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use tefra::internal::{RankInfo, Transport};
use tefra::ranks::World;

/// What each rank has brought to each collective so far.
type Mailboxes = (Mutex<Vec<Vec<Vec<u8>>>>, Condvar);

/// Stands in for MPI, and panics where that would hang or mix up messages.
struct ThreadTransport {
    rank_info: RankInfo,
    mailboxes: Arc<Mailboxes>,
}

impl ThreadTransport {
    fn collect_from_all(&self, own: &[u8]) -> Vec<Vec<u8>> {
        let (mailboxes, changed) = &*self.mailboxes;
        let mut mailboxes = mailboxes.lock().unwrap();
        let round = mailboxes[self.rank_info.rank].len();
        mailboxes[self.rank_info.rank].push(own.into());
        changed.notify_all();
        let is_short = |mailboxes: &mut Vec<Vec<Vec<u8>>>| mailboxes.iter().any(|brought| brought.len() <= round);
        let (mailboxes, wait) = changed.wait_timeout_while(mailboxes, Duration::from_secs(300), is_short).unwrap();
        assert!(!wait.timed_out(), "a rank never came to collective {round}");
        let all: Vec<_> = mailboxes.iter().map(|brought| brought[round].clone()).collect();
        assert!(all.iter().all(|other| other.len() == own.len()), "the ranks' collectives do not match");
        all
    }
}

impl Transport for ThreadTransport {
    fn rank_info(&self) -> RankInfo {
        self.rank_info
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) {
        all.copy_from_slice(&self.collect_from_all(own).concat());
    }

    fn all_to_all(&mut self, outgoing: &[u8], incoming: &mut [u8]) {
        let size = outgoing.len() / self.rank_info.ranks;
        for (piece, theirs) in incoming.chunks_mut(size).zip(self.collect_from_all(outgoing)) {
            piece.copy_from_slice(&theirs[self.rank_info.rank * size..][..size]);
        }
    }

    fn broadcast(&mut self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.collect_from_all(bytes)[0]);
    }

    fn all_reduce(&mut self, own: &[f32], total: &mut [f32]) {
        let all = self.collect_from_all(&own.iter().flat_map(|term| term.to_le_bytes()).collect::<Vec<_>>());
        for (at, total) in total.iter_mut().enumerate() {
            *total = all.iter().map(|theirs| f32::from_le_bytes(theirs[4 * at..][..4].try_into().unwrap())).sum();
        }
    }
}

/// Runs a script as this many ranks, and returns how each ended.
fn outcomes<T: Send>(ranks: usize, script: impl Fn(World) -> T + Sync) -> Vec<std::thread::Result<T>> {
    let (mailboxes, script) = (Arc::new((Mutex::new(vec![Vec::new(); ranks]), Condvar::new())), &script);
    std::thread::scope(|scope| {
        let start = |rank| {
            let transport =
                ThreadTransport { rank_info: RankInfo { rank, ranks, local_rank: rank }, mailboxes: mailboxes.clone() };
            scope.spawn(move || script(World::over(|| Ok(transport)).unwrap()))
        };
        (0..ranks).map(start).collect::<Vec<_>>().into_iter().map(|rank| rank.join()).collect()
    })
}

/// As [`outcomes`], where no rank may panic.
pub fn on_ranks<T: Send>(ranks: usize, script: impl Fn(World) -> T + Sync) -> Vec<T> {
    outcomes(ranks, script).into_iter().map(|outcome| outcome.expect("no rank panics")).collect()
}

/// The distance between two vectors, over the length of the second.
pub fn distance(got: &[f32], want: &[f32]) -> f32 {
    assert_eq!(got.len(), want.len());
    let squares: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
    (squares / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
}

/// Items of four inputs and two targets, which follow from their numbers.
pub struct Waves(pub usize);

impl tefra_datasets::Dataset for Waves {
    type Batch = (tefra::Tensor, tefra::Tensor);

    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, indices: &[usize], device: &tefra::Device) -> tefra::Result<Self::Batch> {
        let wave = |width: usize, pitch: f32| {
            let row = |&item: &usize| (0..width).map(move |at| ((item * width + at) as f32 * pitch).sin());
            tefra::Tensor::from_slice(&indices.iter().flat_map(row).collect::<Vec<_>>(), [indices.len(), width], device)
        };
        Ok((wave(4, 0.7), wave(2, 1.4)))
    }
}

/// Two layers, whose first weights follow from the seed.
pub fn network(seed: usize) -> tefra::nn::Sequential {
    use tefra::nn::{Linear, Sequential, Tanh};
    let device = tefra_tests::device();
    tefra::RandomState::new(seed as u64, 0).restore();
    Sequential::new().then(Linear::new(4, 8, &device)).then(Tanh).then(Linear::new(8, 2, &device))
}

/// All of a model's parameters, as one vector.
pub fn weights(model: &dyn tefra::nn::Module) -> Vec<f32> {
    model.named_parameters().iter().flat_map(|(_, param)| tefra_tests::floats(&param.value())).collect()
}
