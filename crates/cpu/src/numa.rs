//! NUMA nodes: memory that is bound to one, and workers that are pinned to one. Only Linux has them here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tefra_plan::BackendError;

use crate::memory::{Allocation, MemoryPool};
use crate::os;
use crate::threads::Threads;

const NODES: &str = "/sys/devices/system/node";

/// Reads a list such as `0-3,8`.
fn numbers(path: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    std::fs::read_to_string(path).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}

/// The NUMA nodes that have memory, each with its bytes if the system says.
pub fn numa_nodes() -> Vec<(u32, Option<u64>)> {
    let bytes = |node| {
        let text = std::fs::read_to_string(format!("{NODES}/node{node}/meminfo")).ok()?;
        let kibibytes: u64 = text.split_once("MemTotal:")?.1.split_whitespace().next()?.parse().ok()?;
        kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
    };
    numbers(&format!("{NODES}/has_memory")).into_iter().map(|node| (node as u32, bytes(node))).collect()
}

/// Fails unless this computer has the node.
pub fn check_node(node: u32) -> Result<(), BackendError> {
    let nodes: Vec<_> = numa_nodes().into_iter().map(|(node, _)| node).collect();
    let message = || format!("NUMA node {node} does not exist: the nodes that this computer shows are {nodes:?}");
    nodes.contains(&node).then_some(()).ok_or_else(|| BackendError::Unsupported(message()))
}

struct Node {
    pool: Arc<MemoryPool>,
    /// Those of its processors that this process may use.
    processors: Vec<usize>,
}

#[derive(Default)]
struct State {
    /// Where new memory goes.
    home: Option<u32>,
    nodes: BTreeMap<u32, Node>,
    /// Where the helpers are pinned now.
    pinned: Option<u32>,
    /// Where they run otherwise.
    anywhere: Vec<usize>,
}

/// The nodes that one back end has used. Until it has used one, nothing here takes a lock.
#[derive(Default)]
pub struct Nodes {
    in_use: AtomicBool,
    state: Mutex<State>,
}

/// Gives the calling thread its processors back when it is dropped.
pub struct Pinned(Vec<usize>);

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Err(error) = os::confine(None, &self.0) {
            tracing::error!("a thread stays pinned to a NUMA node: {error}");
        }
    }
}

impl Nodes {
    /// The pool of a node, once it is known that memory can be bound to it and workers pinned.
    pub fn pool(&self, node: u32) -> Result<Arc<MemoryPool>, BackendError> {
        let mut state = self.state.lock();
        if let Some(known) = state.nodes.get(&node) {
            return Ok(known.pool.clone());
        }
        check_node(node)?;
        let refused = |why: String| BackendError::Unsupported(format!("NUMA node {node} cannot be used: {why}"));
        let trial = os::map(1, node).map_err(|error| refused(format!("the system refuses `mbind` ({error})")))?;
        // SAFETY: it was just mapped.
        unsafe { os::unmap(trial, 1) };
        state.anywhere = os::affinity().map_err(|error| refused(error.to_string()))?;
        let mut processors = numbers(&format!("{NODES}/node{node}/cpulist"));
        processors.retain(|processor| state.anywhere.contains(processor));
        if processors.is_empty() {
            return Err(refused("it has no processor on which this process may run".into()));
        }
        let own = numa_nodes().into_iter().filter(|(other, _)| *other == node).filter_map(|(_, bytes)| bytes);
        let limit = own.chain(crate::system::memory_bytes()).min().and_then(|bytes| bytes.try_into().ok());
        let pool = MemoryPool::on_node(limit.unwrap_or(usize::MAX), Some(node));
        state.nodes.insert(node, Node { pool: pool.clone(), processors });
        self.in_use.store(true, Ordering::Relaxed);
        Ok(pool)
    }

    pub fn set_home(&self, node: Option<u32>) -> Result<(), BackendError> {
        node.map(|node| self.pool(node)).transpose()?;
        self.state.lock().home = node;
        Ok(())
    }

    /// The pool of the home node, if there is one.
    pub fn home(&self) -> Option<Arc<MemoryPool>> {
        let state = self.in_use.load(Ordering::Relaxed).then(|| self.state.lock())?;
        Some(state.nodes[&state.home?].pool.clone())
    }

    pub fn release(&self) {
        self.state.lock().nodes.values().for_each(|node| node.pool.release());
    }

    /// Pins the workers, the caller among them, to the node other than home that holds most of a launch's bytes; or
    /// else to home; or else nowhere.
    pub fn pin(&self, threads: &Threads, bindings: &[&Allocation]) -> Result<Option<Pinned>, BackendError> {
        if !self.in_use.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let mut state = self.state.lock();
        let held =
            |node| bindings.iter().filter(|memory| memory.node() == Some(node)).map(|memory| memory.bytes()).sum();
        let placed = state.nodes.keys().filter(|&&node| Some(node) != state.home).map(|&node| (held(node), node));
        let node = placed.filter(|&(bytes, _): &(usize, _)| bytes > 0).max().map(|(_, node)| node).or(state.home);
        let failed = |error| BackendError::Driver(format!("the workers cannot be pinned: {error}"));
        let processors = node.map_or(&state.anywhere, |node| &state.nodes[&node].processors).clone();
        if state.pinned != node {
            threads.helpers().try_for_each(|helper| os::confine(Some(helper), &processors)).map_err(failed)?;
            state.pinned = node;
        }
        let pin = |_| os::affinity().and_then(|before| os::confine(None, &processors).map(|()| Pinned(before)));
        node.map(pin).transpose().map_err(failed)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn workers_follow_the_memory_that_they_read_and_are_let_go_after() {
        let (nodes, all) = (Nodes::default(), os::affinity().unwrap());
        let Some(pool) = nodes.pool(0).ok().filter(|_| all.len() > 1) else {
            return eprintln!("skipped: the test needs two processors, and memory that can be bound");
        };
        // With one node every processor is the node's, and pinning would not show.
        nodes.state.lock().nodes.get_mut(&0).unwrap().processors = vec![all[1]];
        let mut threads = Threads::new(2).unwrap();
        for (memory, expected) in [(pool, vec![all[1]]), (MemoryPool::new(usize::MAX), all.clone())] {
            let (both, memory) = (std::sync::Barrier::new(2), memory.allocate(100).unwrap());
            let pinned = nodes.pin(&threads, &[&memory]).unwrap();
            threads.run(2, 2, |_, _| {
                both.wait();
                assert_eq!(os::affinity().unwrap(), expected);
            });
            drop(pinned);
            assert_eq!(os::affinity().unwrap(), all);
        }
    }
}
