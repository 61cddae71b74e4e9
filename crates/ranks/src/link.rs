//! The protocol between ranks.
//!
//! Collectives that do not match would hang, or mix unrelated bytes. So every exchange opens with a meeting, whose
//! message has one size whatever it is for: each rank states its purpose, and all go on only if the purposes agree. A
//! rank that fails or leaves says so at a meeting too, which is how the others learn the cause.

use tefra_graph::Site;
use tefra_profiler::HostActivity;
use tefra_runtime::{Error, ErrorKind, Result};
use tefra_tensor::{Device, bf16};
use xxhash_rust::xxh3::xxh3_64;

use crate::Transport;

/// The most bytes in one call of the transport, whose counts are 32-bit.
const CHUNK_BYTES: usize = 1 << 28;
/// A note of up to this size travels with the purpose, and needs no second round.
const INLINE_BYTES: usize = 48;
const FAILED: &str = "failed: ";
const LEAVING: &str = "leaving the job";

/// What each rank brings to a meeting: the hash of its purpose, the length of its note, and the note if it is short.
type Card = [u64; 2 + INLINE_BYTES / 8];

/// One rank's end of the job. It lives on the thread that makes the collectives.
pub struct Link {
    transport: Box<dyn Transport>,
    ranks: usize,
    /// What ended the job. All ranks learn it at the same meeting, and hold no other.
    ended: Option<Error>,
    /// The device on whose timeline the next collectives show, and the line that asked for them.
    pub shown: Option<(Device, Site)>,
}

impl Link {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self { ranks: transport.place().ranks, transport, ended: None, shown: None }
    }

    fn timed(&mut self, collective: impl FnOnce(&mut dyn Transport)) {
        let call = || collective(&mut *self.transport);
        match self.shown {
            Some((device, site)) => device.profiler().host(HostActivity::Collective, site, call),
            None => call(),
        }
    }

    /// Every rank's bytes, whose lengths all know.
    fn gather_uneven(&mut self, own: &[u8], lengths: &[usize]) -> Vec<Vec<u8>> {
        let longest = lengths.iter().copied().fold(1, usize::max);
        let (mut padded, mut all) = (own.to_vec(), vec![0; longest * self.ranks]);
        padded.resize(longest, 0);
        self.timed(|transport| transport.gather(&padded, &mut all));
        all.chunks(longest).zip(lengths).map(|(bytes, &length)| bytes[..length].to_vec()).collect()
    }

    /// Whether all ranks have given the same hash, and their notes.
    fn show_cards(&mut self, hash: u64, note: &[u8]) -> (bool, Vec<Vec<u8>>) {
        let (mut card, mut cards) = (Card::default(), vec![Card::default(); self.ranks]);
        (card[0], card[1]) = (hash, note.len() as u64);
        let inline = note.len().min(INLINE_BYTES);
        bytemuck::cast_slice_mut(&mut card[2..])[..inline].copy_from_slice(&note[..inline]);
        self.timed(|transport| transport.gather(bytemuck::bytes_of(&card), bytemuck::cast_slice_mut(&mut cards)));
        let lengths: Vec<_> = cards.iter().map(|card| card[1] as usize).collect();
        let notes = match lengths.iter().all(|&length| length <= INLINE_BYTES) {
            true => cards.iter().map(|card| bytemuck::cast_slice(&card[2..])[..card[1] as usize].to_vec()).collect(),
            false => self.gather_uneven(note, &lengths),
        };
        (cards.iter().all(|card| card[0] == hash), notes)
    }

    /// Waits for all ranks, and returns their notes. The purpose's first line says what for; any others are facts that
    /// must be the same everywhere.
    pub fn meet(&mut self, purpose: &str, note: &[u8]) -> Result<Vec<Vec<u8>>> {
        if let Some(error) = &self.ended {
            return Err(error.clone());
        }
        let (agreed, notes) = self.show_cards(xxh3_64(purpose.as_bytes()), note);
        if agreed && !purpose.starts_with(FAILED) {
            return Ok(notes);
        }
        let (_, purposes) = self.show_cards(0, purpose.as_bytes());
        let purposes: Vec<_> = purposes.iter().map(|purpose| String::from_utf8_lossy(purpose)).collect();
        let purposes: Vec<&str> = purposes.iter().map(|purpose| &**purpose).collect();
        Err(self.ended.insert(Error::new(ErrorKind::Ranks, disagreement(&purposes))).clone())
    }

    /// Ends the job, and returns the error that all ranks now have.
    pub fn fail(&mut self, cause: &str) -> Error {
        self.meet(&format!("{FAILED}{cause}"), &[]).expect_err("no meeting goes on after a failure")
    }

    /// Waits until the others leave too. Any that wanted something else are told.
    pub fn leave(mut self) {
        self.shown = None;
        // Another rank may have hours of its own work left.
        self.transport.wait_without_limit();
        drop(self.meet(LEAVING, &[]));
    }

    /// Replaces the bytes with those of rank 0. A meeting must have settled their length, as for the sums below.
    pub fn broadcast(&mut self, bytes: &mut [u8]) {
        bytes.chunks_mut(CHUNK_BYTES).for_each(|chunk| self.timed(|transport| transport.broadcast(chunk)));
    }

    pub fn sum(&mut self, own: &[f32]) -> Vec<f32> {
        let mut total = vec![0.0; own.len()];
        for (own, total) in own.chunks(CHUNK_BYTES / 4).zip(total.chunks_mut(CHUNK_BYTES / 4)) {
            self.timed(|transport| transport.sum(own, total));
        }
        total
    }

    /// Each rank adds up one piece in `f32`, and hands it round. That moves as many bytes as a ring would, but rounds the
    /// sum once, where a ring would round at every rank.
    pub fn sum_halves(&mut self, own: &[bf16]) -> Vec<bf16> {
        use bytemuck::{cast_slice, cast_slice_mut};
        let mut total = Vec::with_capacity(own.len());
        for chunk in own.chunks(CHUNK_BYTES / 2) {
            let piece = chunk.len().div_ceil(self.ranks);
            let (mut buffer, mut incoming) = (chunk.to_vec(), vec![bf16::ZERO; piece * self.ranks]);
            buffer.resize(incoming.len(), bf16::ZERO);
            self.timed(|transport| transport.exchange(cast_slice(&buffer), cast_slice_mut(&mut incoming)));
            let mut sums = vec![0.0; piece];
            for terms in incoming.chunks(piece) {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term.to_f32());
            }
            let sums: Vec<_> = sums.into_iter().map(bf16::from_f32).collect();
            self.timed(|transport| transport.gather(cast_slice(&sums), cast_slice_mut(&mut buffer)));
            total.extend(&buffer[..chunk.len()]);
        }
        total
    }
}

/// Why a meeting with these purposes, one for each rank, cannot go on.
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
