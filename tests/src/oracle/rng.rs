//! Seeded choices.

/// Sizes on both sides of vector widths, tiles, workgroups and splits.
const SIZES: [usize; 24] = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 31, 33, 64, 65, 129, 257, 1030, 9001];

/// SplitMix64.
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.next() % count as u64) as usize
    }

    /// An `f32` in `(-1, 1)`.
    pub fn signed(&mut self) -> f64 {
        f64::from(((self.next() >> 11) as f64 / (1_u64 << 52) as f64 - 1.0) as f32)
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn size(&mut self, most: usize) -> usize {
        self.pick(&SIZES[..SIZES.partition_point(|&size| size <= most.max(1))])
    }

    pub fn shuffled<T>(&mut self, mut items: Vec<T>) -> Vec<T> {
        (1..items.len()).for_each(|at| items.swap(at, self.below(at + 1)));
        items
    }

    pub fn shape(&mut self, rank: usize) -> Vec<usize> {
        let mut room = 20_000;
        let sizes = (0..rank).map(|_| {
            let size = self.size(if rank > 2 { room.min(65) } else { room });
            room /= size;
            size
        });
        let sizes = sizes.collect();
        self.shuffled(sizes)
    }
}
