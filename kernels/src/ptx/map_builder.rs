//! The kernel that builds TMA's tensor maps on the device.

use std::sync::{Arc, LazyLock};

use minijinja::context;
use tefra_plan::SizeMode;

use super::{Hooks, KernelSpec, finish};

/// A launch of the kernel that builds tensor maps from their descriptions.
pub struct MapBuilder {
    /// The blocks of its grid.
    pub blocks: u32,
    /// Its parameter block.
    pub parameters: [u8; 12],
}

impl MapBuilder {
    /// The threads of a block.
    pub const THREADS: u32 = 32;

    /// The kernel's PTX.
    pub fn source() -> &'static str {
        static SOURCE: LazyLock<Arc<str>> = LazyLock::new(|| {
            let (mut hooks, threads) = (Hooks::new(SizeMode::RunTime), MapBuilder::THREADS as usize);
            let own = context! { threads, count => hooks.size(0) };
            let spec = KernelSpec { file: "tensor_maps.ptx", hooks: own, blocks: 0, threads, shared_bytes: 0 };
            finish(hooks, spec).source
        });
        &SOURCE
    }

    /// The launch for so many maps, which lie in a row from a device address.
    pub fn new(first: u64, count: usize) -> Self {
        let mut parameters = [0; 12];
        parameters[..8].copy_from_slice(&first.to_le_bytes());
        parameters[8..].copy_from_slice(&(count as u32).to_le_bytes());
        Self { blocks: (count as u32).div_ceil(Self::THREADS), parameters }
    }
}
