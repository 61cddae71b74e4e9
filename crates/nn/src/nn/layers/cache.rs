//! The key-value cache of one attention layer.

use tefra_tensor::Tensor;
use tefra_tensor::internal::SiteGuard;

/// The keys and values that one attention layer has seen, for generating token by token.
///
/// It grows in blocks and is written in place, so that all the tokens of a block share one plan. If a pass through it
/// fails, every later one fails with the same error until [`KvCache::clear`]: it never goes on with a gap.
#[derive(Clone, Debug)]
pub struct KvCache {
    // Not committed: a commit that fell back to the old tensors would leave `length` ahead of them, with no error.
    stored: Option<(Tensor, Tensor)>,
    length: usize,
    block: usize,
}

impl Default for KvCache {
    fn default() -> Self {
        Self::new()
    }
}

impl KvCache {
    /// An empty cache that grows by 256 positions.
    pub fn new() -> Self {
        Self::with_block(256)
    }

    /// An empty cache that grows by this many positions.
    #[track_caller]
    pub fn with_block(block: usize) -> Self {
        assert!(block > 0, "KvCache: expected a block of at least one position");
        Self { stored: None, length: 0, block }
    }

    /// The number of positions so far, which is the position of the next token.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has seen nothing.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Forgets everything.
    pub fn clear(&mut self) {
        *self = Self::with_block(self.block);
    }

    /// Keeps only the first positions, as when a draft of several tokens is rejected.
    ///
    /// # Panics
    /// If it has fewer.
    #[track_caller]
    pub fn truncate(&mut self, length: usize) {
        assert!(length <= self.length, "truncate: the cache has {} positions, fewer than {length}", self.length);
        let (_site, capacity) = (SiteGuard::here(), length.next_multiple_of(self.block));
        let is_cut = |stored: &Tensor| Tensor::arange(capacity, &stored.device()).ge(length).unsqueeze(1);
        self.change(|stored| stored.narrow(2, 0, capacity).masked_fill(&is_cut(stored), 0));
        self.length = length;
    }

    /// Replaces the batch by these of its rows, which may repeat: to follow beams, or to drop sequences that have ended.
    #[track_caller]
    pub fn reorder(&mut self, rows: &Tensor) {
        let _site = SiteGuard::here();
        self.change(|stored| stored.index_select(0, rows));
    }

    fn change(&mut self, change: impl Fn(&Tensor) -> Tensor) {
        self.stored = self.stored.take().map(|(keys, values)| (change(&keys), change(&values)));
    }

    /// Adds keys and values `[batch, heads, time, width]`, and returns all so far. Those are padded with zeros to whole
    /// blocks, so attend to them with `valid_keys(cache.len())`, or under [`KvCache::mask`].
    #[track_caller]
    pub fn append(&mut self, keys: &Tensor, values: &Tensor) -> (Tensor, Tensor) {
        assert!(
            keys.rank() == 4 && values.rank() == 4 && keys.shape()[..3] == values.shape()[..3],
            "KvCache: expected keys and values [batch, heads, time, width], but got {keys:?} and {values:?}"
        );
        let (old_keys, old_values) = self.stored.clone().unzip();
        let all = (self.extended(old_keys, keys), self.extended(old_values, values));
        self.length += keys.size(2);
        self.stored.insert(all).clone()
    }

    #[track_caller]
    fn extended(&self, old: Option<Tensor>, new: &Tensor) -> Tensor {
        let [batch, heads, time, width] = new.dims();
        let capacity = (self.length + time).next_multiple_of(self.block);
        if let Some(old) = &old {
            assert!(
                (&old.shape()[..2], old.size(3), old.dtype()) == (&new.shape()[..2], width, new.dtype()),
                "KvCache: it holds {old:?}, which {new:?} cannot continue; clear it, and give each layer its own"
            );
        }
        let zeros = || Tensor::zeros([batch, heads, capacity, width], &new.device()).to_dtype(new.dtype());
        let room = match old {
            Some(old) if old.size(2) == capacity => old,
            Some(old) => zeros().slice_scatter(2, 0, &old),
            None => zeros(),
        };
        room.slice_scatter(2, self.length, new)
    }

    /// After an [`append`](KvCache::append), which of its keys the latest `queries` positions may see: bools
    /// `[queries, padded length]` for `scaled_dot_product_attention`. If `causal`, none sees a later one.
    #[track_caller]
    pub fn mask(&self, queries: usize, causal: bool) -> Tensor {
        let Some((keys, _)) = self.stored.as_ref().filter(|_| queries <= self.length) else {
            panic!("mask: the cache has {} positions, too few for {queries} queries; append first", self.length)
        };
        let columns = Tensor::arange(keys.size(2), &keys.device());
        match causal {
            true => columns.le(Tensor::arange(queries, &keys.device()).unsqueeze(1) + (self.length - queries)),
            false => columns.lt(self.length).expand([queries, keys.size(2)]),
        }
    }
}
