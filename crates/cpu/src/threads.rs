//! The private pool of threads.
//!
//! The calling thread works too, and never waits for a helper that has not begun: when other processes hold the cores,
//! it does all the tasks itself.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tefra_plan::BackendError;

/// How long a thread polls before it sleeps: about what sleeping and waking cost.
const SPIN_TIME: Duration = Duration::from_micros(60);

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;
const QUIT: u8 = 3;

type Work<'a> = dyn Fn(usize) + Sync + 'a;

/// What a helper and the caller share.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    job: Mutex<Option<(&'static Work<'static>, Thread)>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// The next task in one worker's range.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// The tasks of one worker: its own consecutive range, so that from step to step it finds its data in its cache, and
/// then whatever it can steal from the others.
pub struct Tasks<'a> {
    cursors: &'a [Cursor],
    count: usize,
    owner: usize,
    owners_left: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.owners_left > 0 {
            let task = self.cursors[self.owner].0.fetch_add(1, Relaxed);
            if task < (self.owner + 1) * self.count / self.cursors.len() {
                return Some(task);
            }
            self.owner = (self.owner + 1) % self.cursors.len();
            self.owners_left -= 1;
        }
        None
    }
}

pub struct Threads {
    helpers: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
    cursors: Vec<Cursor>,
}

impl Threads {
    /// A pool in which `count` threads work, the caller among them.
    pub fn new(count: usize) -> Result<Self, BackendError> {
        let mut threads = Self { helpers: Vec::new(), cursors: (0..count).map(|_| Cursor::default()).collect() };
        for worker in 1..count {
            let mailbox = Arc::new(Mailbox::default());
            let shared = mailbox.clone();
            let spawned = thread::Builder::new().name(format!("tefra-{worker}")).spawn(move || help(&shared, worker));
            let handle = spawned.map_err(|error| {
                BackendError::Driver(format!("cannot start {count} threads ({error}); set TEFRA_THREADS to fewer"))
            })?;
            threads.helpers.push((mailbox, handle));
        }
        Ok(threads)
    }

    /// The threads beside the caller.
    pub fn helpers(&self) -> impl Iterator<Item = &JoinHandle<()>> {
        self.helpers.iter().map(|(_, handle)| handle)
    }

    /// Has up to `workers` threads call `work` with their number and their tasks. Each task goes to one of them.
    pub fn run(&mut self, workers: usize, count: usize, work: impl Fn(usize, Tasks<'_>) + Sync) {
        let (cursors, helpers) = (&self.cursors[..workers], &self.helpers[..workers - 1]);
        for (owner, cursor) in cursors.iter().enumerate() {
            cursor.0.store(owner * count / workers, Relaxed);
        }
        let work = |worker| work(worker, Tasks { cursors, count, owner: worker, owners_left: workers });
        // SAFETY: before this function returns or unwinds, each offer is withdrawn or its helper has finished.
        let lent = unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(&work) };
        for (mailbox, handle) in helpers {
            *mailbox.job.lock() = Some((lent, thread::current()));
            mailbox.state.store(OFFERED, Release);
            handle.thread().unpark();
        }
        let mut panic = catch_unwind(AssertUnwindSafe(|| work(0))).err();
        for (mailbox, _) in helpers {
            if mailbox.state.compare_exchange(OFFERED, IDLE, AcqRel, Acquire).is_ok() {
                *mailbox.job.lock() = None;
            } else {
                wait_until(|| mailbox.state.load(Acquire) == IDLE);
                panic = panic.or(mailbox.panic.lock().take());
            }
        }
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for (mailbox, handle) in self.helpers.drain(..) {
            mailbox.state.store(QUIT, Release);
            handle.thread().unpark();
            // A helper catches every panic of its work, so it has none to pass on.
            let _ = handle.join();
        }
    }
}

fn help(mailbox: &Mailbox, worker: usize) {
    loop {
        wait_until(|| mailbox.state.load(Acquire) != IDLE);
        match mailbox.state.compare_exchange(OFFERED, RUNNING, AcqRel, Acquire) {
            Ok(_) => {
                let (work, caller) = mailbox.job.lock().take().expect("an offer comes with a job");
                *mailbox.panic.lock() = catch_unwind(AssertUnwindSafe(|| work(worker))).err();
                mailbox.state.store(IDLE, Release);
                caller.unpark();
            }
            Err(QUIT) => return,
            Err(_) => {}
        }
    }
}

/// Polls briefly, then sleeps. Whoever makes the condition true must unpark this thread.
fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        let start = Instant::now();
        while start.elapsed() < SPIN_TIME {
            if condition() {
                return;
            }
            std::hint::spin_loop();
        }
        thread::park();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_exactly_once() {
        let mut threads = Threads::new(4).unwrap();
        for (workers, count) in [(1, 5), (2, 1), (3, 100), (4, 1001)] {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            threads.run(workers, count, |_, tasks| tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed)));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_pool_still_works() {
        let mut threads = Threads::new(2).unwrap();
        let both = std::sync::Barrier::new(2);
        let run = |threads: &mut Threads, failing| {
            threads.run(2, 2, |worker, _| {
                both.wait();
                assert_ne!(worker, failing);
            });
        };
        assert!(catch_unwind(AssertUnwindSafe(|| run(&mut threads, 1))).is_err());
        run(&mut threads, 2);
    }
}
