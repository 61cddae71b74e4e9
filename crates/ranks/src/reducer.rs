//! The bucketed all-reduce of gradients, which overlaps the backward pass, as in PyTorch's `DistributedDataParallel`.
//!
//! The script's thread concatenates each bucket's gradients and flushes. The communication thread waits for that tensor
//! alone, downloads it, all-reduces it and uploads the result. So neither the host nor the device waits before the pass
//! has ended.

use std::fmt::Write;
use std::ops::Range;

use crossbeam::channel::{Receiver, Sender, unbounded};
use rustc_hash::FxHashMap;
use tefra_graph::Site;
use tefra_nn::nn::Param;
use tefra_runtime::{Error, ErrorKind, Result};
use tefra_tensor::internal::{FlushReason, SiteGuard, current_site, export, flush_because, gradient_map, leaf_id};
use tefra_tensor::{DType, Device, Gradients, Tensor};

use crate::World;
use crate::communicator::Communicator;
use crate::world::AsyncWork;

/// A trainable parameter.
struct BucketParam {
    id: u64,
    shape: Vec<usize>,
    /// Its gradient, from when that is complete until its bucket is sent.
    gradient: Option<Tensor>,
}

impl BucketParam {
    fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone)]
struct Bucket {
    entries: Range<usize>,
    elements: usize,
    device: Device,
}

/// The communication thread's result for one step.
struct Reduced {
    buckets: Vec<Tensor>,
    items: u64,
    /// For each parameter, whether any rank had a gradient.
    present: Vec<bool>,
}

/// The channels on which the communication thread gets a step's buckets, and then which parameters had a gradient here.
struct ReducerInbox {
    buckets: Receiver<Option<Tensor>>,
    present: Receiver<Result<Vec<bool>>>,
}

/// One step's all-reduce, while it is in progress.
pub struct Reducer<'a> {
    world: &'a World,
    site: Site,
    dtype: DType,
    items: usize,
    entries: Vec<BucketParam>,
    index_of: FxHashMap<u64, usize>,
    present: Vec<bool>,
    buckets: Vec<Bucket>,
    sent: usize,
    flushed: Result<()>,
    outbox: (Sender<Option<Tensor>>, Sender<Result<Vec<bool>>>),
    reduced: AsyncWork<Reduced>,
}

impl<'a> Reducer<'a> {
    /// Lays out the buckets, and starts the handshake which checks that all ranks have the same ones.
    ///
    /// Parameters go in reverse, which is about the order in which their gradients come. That order depends on the model
    /// alone, so the ranks agree on it even if their passes differ.
    #[track_caller]
    pub fn begin(
        world: &'a World,
        params: &[(String, Param)],
        dtype: DType,
        bucket_bytes: usize,
        items: usize,
    ) -> Self {
        let (mut entries, mut buckets) = (Vec::new(), Vec::<Bucket>::new());
        let mut purpose = format!("all-reducing gradients\ngradients in {dtype}");
        for (path, param) in params.iter().rev() {
            let Some(id) = leaf_id(&param.value()) else { continue };
            let (entry, device) = (BucketParam { id, shape: param.shape(), gradient: None }, param.device());
            let has_room = |last: &Bucket| last.device == device && last.elements * dtype.size() < bucket_bytes;
            if !buckets.last().is_some_and(has_room) {
                buckets.push(Bucket { entries: entries.len()..entries.len(), elements: 0, device });
            }
            _ = write!(purpose, "\na trainable `{path}` of shape {:?} in bucket {}", entry.shape, buckets.len());
            let bucket = buckets.last_mut().expect("there is one with room");
            bucket.entries.end += 1;
            bucket.elements += entry.elements();
            entries.push(entry);
        }
        let ((bucket_sender, bucket_receiver), (present_sender, present)) = (unbounded(), unbounded());
        let (inbox, layout) = (ReducerInbox { buckets: bucket_receiver, present }, buckets.clone());
        let reduced = world.start(move |comm| {
            comm.handshake(&purpose, &[])?;
            inbox.run(comm, &layout, dtype, items)
        });
        Self {
            world,
            site: current_site(),
            dtype,
            items,
            index_of: entries.iter().enumerate().map(|(index, entry)| (entry.id, index)).collect(),
            present: vec![false; entries.len()],
            entries,
            buckets,
            sent: 0,
            flushed: Ok(()),
            outbox: (bucket_sender, present_sender),
            reduced,
        }
    }

    /// Takes a leaf's complete `f32` gradient, summed over this rank's items, and sends the buckets that are full.
    pub fn mark_ready(&mut self, id: u64, gradient: Tensor) {
        let Some(&index) = self.index_of.get(&id) else { return };
        (self.entries[index].gradient, self.present[index]) = (Some(gradient), true);
        while self.buckets.get(self.sent).is_some_and(|bucket| !self.present[bucket.entries.clone()].contains(&false)) {
            self.send_next();
        }
    }

    fn send_next(&mut self) {
        let _site = SiteGuard::at(self.site);
        let Bucket { entries, elements, device } = self.buckets[self.sent].clone();
        self.sent += 1;
        let flat = |entry: &mut BucketParam| match entry.gradient.take() {
            Some(gradient) => gradient.reshape(entry.elements()),
            None => Tensor::zeros(entry.elements(), &device),
        };
        let count = entries.len();
        let flat_bucket = (self.items > 0).then(|| {
            let pieces: Vec<_> = self.entries[entries].iter_mut().map(flat).collect();
            Tensor::cat(pieces, 0).to_dtype(self.dtype)
        });
        self.flushed = self.flushed.clone().and(flush_because(FlushReason::Bucket));
        drop(self.outbox.0.send(flat_bucket));

        let (ranks, bytes, dtype) = (self.world.ranks(), elements * self.dtype.size(), self.dtype);
        let (number, all) = (self.sent, self.buckets.len());
        let chosen = format!("all-reduce bucket {number} of {all} over {ranks} ranks: {bytes} bytes of {dtype}");
        let because = format!("its {count} gradient{} been recorded", if count == 1 { " has" } else { "s have" });
        self.world.log_decision(chosen, "waiting for more gradients", because);
    }

    /// Sends what is left, and waits for the means over the items of all ranks.
    pub fn finish(mut self) -> Result<Gradients> {
        let _site = SiteGuard::at(self.site);
        while self.sent < self.buckets.len() {
            self.send_next();
        }
        drop(self.outbox.1.send(self.flushed.map(|()| self.present)));
        let reduced = self.reduced.wait()?;
        if reduced.items == 0 {
            return Err(no_items());
        }
        let mut gradients = Gradients::default();
        for (bucket, sum) in self.buckets.iter().zip(&reduced.buckets) {
            let mut start = 0;
            for index in bucket.entries.clone() {
                let entry = &self.entries[index];
                if reduced.present[index] {
                    let piece = sum.narrow(0, start, entry.elements()).reshape(&entry.shape[..]);
                    gradient_map(&mut gradients).insert(entry.id, piece.to_dtype(DType::F32) / reduced.items as f64);
                }
                start += entry.elements();
            }
        }
        Ok(gradients)
    }
}

pub fn no_items() -> Error {
    Error::new(ErrorKind::Invalid, "backward: the step has no item on any rank, so there is no mean to differentiate")
}

impl ReducerInbox {
    /// Joins every all-reduce, with zeros if this rank has failed, since the others are already committed to them. The
    /// handshake that follows reports the failure.
    fn run(self, comm: &mut Communicator, layout: &[Bucket], dtype: DType, items: usize) -> Result<Reduced> {
        let (mut buckets, mut read) = (Vec::new(), Ok(()));
        for &Bucket { elements, device, .. } in layout {
            let own = self.buckets.recv().ok().flatten();
            let mut fill = |bytes: &mut [u8]| {
                read = read.clone().and(own.as_ref().map_or(Ok(()), |own| export(own, bytes)));
            };
            buckets.push(if dtype == DType::BF16 {
                let mut halves = bytemuck::zeroed_vec(elements);
                fill(bytemuck::cast_slice_mut(&mut halves));
                Tensor::from_slice(&comm.all_reduce_bf16(&halves), elements, &device)
            } else {
                let mut floats = vec![0.0; elements];
                fill(bytemuck::cast_slice_mut(&mut floats));
                Tensor::from_slice(&comm.all_reduce(&floats), elements, &device)
            });
        }
        let present = self.present.recv().map_err(|_| comm.fail("its backward pass panicked, and has printed why"))?;
        let present =
            present.and_then(|present| read.map(|()| present)).map_err(|error| comm.fail(&error.to_string()))?;

        let packed = |flags: &[bool]| flags.iter().rev().fold(0, |byte, &flag| byte << 1 | u8::from(flag));
        let payload: Vec<u8> = (items as u64).to_le_bytes().into_iter().chain(present.chunks(8).map(packed)).collect();
        let payloads = comm.handshake("counting the items of a step", &payload)?;
        let is_present = |entry: usize| payloads.iter().any(|payload| payload[8 + entry / 8] >> (entry % 8) & 1 == 1);
        Ok(Reduced {
            buckets,
            items: payloads.iter().map(|payload| bytemuck::pod_read_unaligned::<u64>(&payload[..8])).sum(),
            present: (0..present.len()).map(is_present).collect(),
        })
    }
}
