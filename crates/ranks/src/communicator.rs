//! The protocol between ranks.
//!
//! Mismatched collectives would hang, or mix unrelated bytes. So every exchange opens with a fixed-size handshake: each
//! rank states its purpose, and all continue only if the purposes agree. A rank that fails or leaves says so in a
//! handshake too, which is how the others learn the cause.

use tefra_graph::Site;
use tefra_profiler::HostActivity;
use tefra_runtime::{Error, ErrorKind, Result};
use tefra_tensor::{Device, bf16};
use xxhash_rust::xxh3::xxh3_64;

use crate::Transport;

/// The most bytes in one call of the transport, whose counts are 32-bit.
const CHUNK_BYTES: usize = 1 << 28;
/// A payload of up to this size travels in the header, and needs no second round.
const INLINE_BYTES: usize = 48;
const FAILED: &str = "failed: ";
const LEAVING: &str = "leaving the job";

/// A rank's handshake message: the hash of its purpose, the length of its payload, and the payload if it is short.
type Handshake = [u64; 2 + INLINE_BYTES / 8];

/// One rank's endpoint. It lives on the communication thread.
pub struct Communicator {
    transport: Box<dyn Transport>,
    ranks: usize,
    /// What ended the job. All ranks learn it in the same handshake, which is their last.
    ended: Option<Error>,
    /// The device on whose timeline the next collectives show, and the line that asked for them.
    pub profiled_on: Option<(Device, Site)>,
}

impl Communicator {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self { ranks: transport.rank_info().ranks, transport, ended: None, profiled_on: None }
    }

    fn timed(&mut self, collective: impl FnOnce(&mut dyn Transport)) {
        let call = || collective(&mut *self.transport);
        match self.profiled_on {
            Some((device, site)) => device.profiler().host(HostActivity::Collective, site, call),
            None => call(),
        }
    }

    /// Every rank's bytes, whose lengths all know.
    fn all_gather_uneven(&mut self, own: &[u8], lengths: &[usize]) -> Vec<Vec<u8>> {
        let longest = lengths.iter().copied().fold(1, usize::max);
        let (mut padded, mut all) = (own.to_vec(), vec![0; longest * self.ranks]);
        padded.resize(longest, 0);
        self.timed(|transport| transport.all_gather(&padded, &mut all));
        all.chunks(longest).zip(lengths).map(|(bytes, &length)| bytes[..length].to_vec()).collect()
    }

    /// Whether all ranks have given the same hash, and their payloads.
    fn exchange_headers(&mut self, hash: u64, payload: &[u8]) -> (bool, Vec<Vec<u8>>) {
        let (mut header, mut headers) = (Handshake::default(), vec![Handshake::default(); self.ranks]);
        (header[0], header[1]) = (hash, payload.len() as u64);
        let inline = payload.len().min(INLINE_BYTES);
        bytemuck::cast_slice_mut(&mut header[2..])[..inline].copy_from_slice(&payload[..inline]);
        self.timed(|transport| {
            transport.all_gather(bytemuck::bytes_of(&header), bytemuck::cast_slice_mut(&mut headers))
        });
        let lengths: Vec<_> = headers.iter().map(|header| header[1] as usize).collect();
        let inlined = |header: &Handshake| bytemuck::cast_slice(&header[2..])[..header[1] as usize].to_vec();
        let payloads = match lengths.iter().all(|&length| length <= INLINE_BYTES) {
            true => headers.iter().map(inlined).collect(),
            false => self.all_gather_uneven(payload, &lengths),
        };
        (headers.iter().all(|header| header[0] == hash), payloads)
    }

    /// Waits for all ranks, and returns their payloads. The purpose's first line names the collective; any others are
    /// facts that must be the same on every rank.
    pub fn handshake(&mut self, purpose: &str, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        if let Some(error) = &self.ended {
            return Err(error.clone());
        }
        let (agreed, payloads) = self.exchange_headers(xxh3_64(purpose.as_bytes()), payload);
        if agreed && !purpose.starts_with(FAILED) {
            return Ok(payloads);
        }
        let (_, purposes) = self.exchange_headers(0, purpose.as_bytes());
        let purposes: Vec<_> = purposes.iter().map(|purpose| String::from_utf8_lossy(purpose)).collect();
        let purposes: Vec<&str> = purposes.iter().map(|purpose| &**purpose).collect();
        Err(self.ended.insert(Error::new(ErrorKind::Ranks, disagreement(&purposes))).clone())
    }

    /// Ends the job, and returns the error that all ranks now have.
    pub fn fail(&mut self, cause: &str) -> Error {
        self.handshake(&format!("{FAILED}{cause}"), &[]).expect_err("no handshake succeeds after a failure")
    }

    /// Waits until the others leave too. Any that wanted something else are told.
    pub fn leave(mut self) {
        self.profiled_on = None;
        // Another rank may have hours of its own work left.
        self.transport.disable_timeout();
        drop(self.handshake(LEAVING, &[]));
    }

    /// Replaces the bytes with those of rank 0. As for an all-reduce, a handshake must have agreed on their length.
    pub fn broadcast(&mut self, bytes: &mut [u8]) {
        bytes.chunks_mut(CHUNK_BYTES).for_each(|chunk| self.timed(|transport| transport.broadcast(chunk)));
    }

    pub fn all_reduce(&mut self, own: &[f32]) -> Vec<f32> {
        let mut total = vec![0.0; own.len()];
        for (own, total) in own.chunks(CHUNK_BYTES / 4).zip(total.chunks_mut(CHUNK_BYTES / 4)) {
            self.timed(|transport| transport.all_reduce(own, total));
        }
        total
    }

    /// A reduce-scatter in `f32`, then an all-gather. That moves as many bytes as a ring all-reduce, but rounds the sum
    /// once, where a ring would round at every rank.
    pub fn all_reduce_bf16(&mut self, own: &[bf16]) -> Vec<bf16> {
        use bytemuck::{cast_slice, cast_slice_mut};
        let mut total = Vec::with_capacity(own.len());
        for chunk in own.chunks(CHUNK_BYTES / 2) {
            let piece = chunk.len().div_ceil(self.ranks);
            let (mut buffer, mut incoming) = (chunk.to_vec(), vec![bf16::ZERO; piece * self.ranks]);
            buffer.resize(incoming.len(), bf16::ZERO);
            self.timed(|transport| transport.all_to_all(cast_slice(&buffer), cast_slice_mut(&mut incoming)));
            let mut sums = vec![0.0; piece];
            for terms in incoming.chunks(piece) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term.to_f32());
            }
            let sums: Vec<_> = sums.into_iter().map(bf16::from_f32).collect();
            self.timed(|transport| transport.all_gather(cast_slice(&sums), cast_slice_mut(&mut buffer)));
            total.extend(&buffer[..chunk.len()]);
        }
        total
    }
}

/// Why a handshake with these purposes, one for each rank, has failed.
fn disagreement(purposes: &[&str]) -> String {
    let headline = |rank: usize| purposes[rank].lines().next().unwrap_or_default();
    let failure = |(rank, purpose): (usize, &&str)| Some((rank, purpose.strip_prefix(FAILED)?.to_owned()));
    if let Some((rank, cause)) = purposes.iter().enumerate().find_map(failure) {
        let is_common = purposes.iter().all(|purpose| *purpose == purposes[rank]);
        return if is_common { cause } else { format!("rank {rank} failed: {cause}") };
    }
    let other = purposes.iter().position(|purpose| *purpose != purposes[0]).unwrap_or(0);
    if let Some(gone) = purposes.iter().position(|purpose| *purpose == LEAVING) {
        let waiting = if gone == 0 { other } else { 0 };
        return format!("rank {gone} left the job while rank {waiting} was {}; see its own output", headline(waiting));
    }
    if headline(0) != headline(other) {
        return format!(
            "the ranks are out of step: rank 0 is {}, and rank {other} is {}; all must make the same calls in the same order",
            headline(0),
            headline(other)
        );
    }
    let facts = |rank: usize| purposes[rank].lines().map(Some).chain([None]);
    let (ours, theirs) = facts(0).zip(facts(other)).find(|(ours, theirs)| ours != theirs).unwrap_or_default();
    let [ours, theirs] = [ours, theirs].map(|fact| fact.unwrap_or("nothing more"));
    format!("the ranks disagree while {}: rank 0 has {ours}, and rank {other} has {theirs}", headline(0))
}
