//! The time of a data-parallel step on several ranks, from the links of a node.
//!
//! Each bucket of gradients is copied to the host, all-reduced in a ring, and copied back. In a ring every rank sends
//! `2 (ranks - 1) / ranks` of the bytes at the same time, so the slowest link sets the time.

use std::fmt;

use tefra_graph::DType;
use tefra_machine::{Bound, Bytes, Machine, Route};
use tefra_runtime::machine::BUCKET_BYTES;
use tefra_runtime::{Error, ErrorKind, Result};

use crate::fit::{Fit, Part, Scaling, time};
use crate::usage::BackwardStats;

/// The space that stands for the devices of other nodes.
const REMOTE: &str = "Remote_HBM";

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// The time of a route's slowest hop, which is that of a pipelined transfer through all of them.
fn slowest_hop(route: &Route) -> Result<f64> {
    let unpriced = || invalid(format_args!("the all-reduce cannot be priced: it moves {route}"));
    route.hops.iter().try_fold(0.0, |slowest, hop| Ok(hop.picoseconds.ok_or_else(unpriced)?.ms().max(slowest)))
}

impl Fit {
    /// The most ranks that [`Fit::across`] predicts for.
    pub const MAX_RANKS: u64 = 1024;

    /// Predicts the step of a job in which each of `ranks` devices does what this one does, and sends its gradients as
    /// `f32` or `bf16`. `node` is the machine that this is the fit for; beyond its devices, it needs a route to
    /// `Remote_HBM`.
    pub fn across(mut self, node: &Machine, ranks: u64, sent_as: DType) -> Result<Self> {
        if !(1..=Self::MAX_RANKS).contains(&ranks) {
            return Err(invalid(format_args!("there are {ranks} ranks; expected 1 to {}", Self::MAX_RANKS)));
        }
        if !matches!(sent_as, DType::F32 | DType::BF16) {
            return Err(invalid(format_args!("gradients are to be sent as {sent_as}; expected f32 or bf16")));
        }
        if self.scaling.is_some() || self.machine != node.name() {
            return Err(invalid(format_args!("expected the fit of one process for {}", node.name())));
        }
        let BackwardStats { elements, time: backward, is_distributed } = self.backward;
        if elements == 0 {
            return Err(invalid("the program has no optimizer's step, so its ranks would have no gradients to sum"));
        }
        let (bytes, alone_ms) = (elements.saturating_mul(sent_as.size() as u64), self.step_ms);
        let (nodes, mut reduce_ms, mut exposed_ms) = (ranks.div_ceil(node.peers()), 0.0, 0.0);
        if ranks > 1 {
            reduce_ms = self.all_reduce_ms(node, ranks, bytes, is_distributed)?;
            // The first bucket cannot start until its gradients exist, nor the last until the pass has ended.
            let buckets = bytes.div_ceil(BUCKET_BYTES as u64) as f64;
            exposed_ms = (reduce_ms - backward.ms() * (1.0 - 1.0 / buckets)).max(reduce_ms / buckets);
            // The host waits for the all-reduce, so it no longer records one step while the device runs another.
            let (name, ms) = ("the all-reduce, beyond the backward pass".into(), time(exposed_ms).ms());
            self.step_ms = self.step_ms.max(self.device_ms + self.host_ms) + ms;
            self.device_ms += ms;
            self.parts.push(Part { name, ms, count: 1, bound: Bound::Transfer });
            self = self.sorted();
            self.peak_bytes = self.peak_bytes.saturating_add(if is_distributed { 0 } else { bytes });
            self.admission = node.main().admit_total(Bytes(self.peak_bytes));
            self.fits = self.admission.fits;
        }
        let speedup = if self.step_ms > 0.0 { ranks as f64 * alone_ms / self.step_ms } else { ranks as f64 };
        let scaling =
            Scaling { prediction: true, ranks, nodes, gradient_bytes: bytes, reduce_ms, exposed_ms, alone_ms, speedup };
        Ok(Self { scaling: Some(scaling), ..self })
    }

    /// The time to all-reduce some bytes. Its caveats are added to the notices.
    fn all_reduce_ms(&mut self, node: &Machine, ranks: u64, bytes: u64, is_uploaded: bool) -> Result<f64> {
        let (main, host) = (&*node.main().name, Machine::HOST_MEMORY);
        let sent = (u128::from(bytes) * u128::from(2 * (ranks - 1))).div_ceil(ranks.into());
        let sent = Bytes(sent.try_into().unwrap_or(u64::MAX));
        let mut ring = Vec::new();
        if node.peers() > 1 {
            ring.push(node.route_to_peer(sent)?);
            let notice = "ranks of one node are priced at the link between their devices, but Tefra reduces in the host's \
                          memory, which may be slower";
            self.notices.push(notice.into());
        }
        if ranks > node.peers() {
            let lacking = |error| {
                invalid(format_args!("{ranks} ranks need a network, beyond the node's {}: {error}", node.peers()))
            };
            ring.push(node.route(main, REMOTE, sent).map_err(lacking)?);
        }
        let mut copies = vec![node.route(main, host, Bytes(bytes))?];
        copies.extend((!is_uploaded).then(|| node.route(host, main, Bytes(bytes))).transpose()?);

        self.notices
            .push("links have no latency or contention here, and no rank is late, so a real job is slower".into());
        self.unverified.extend(ring.iter().chain(&copies).flat_map(|route| route.unverified.iter().cloned()));
        self.unverified.sort();
        self.unverified.dedup();
        let ring = ring.iter().map(slowest_hop).collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);
        Ok(ring + copies.iter().map(slowest_hop).sum::<Result<f64>>()?)
    }
}
