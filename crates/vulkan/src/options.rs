//! What the environment asks of this back end.

use std::path::PathBuf;
use std::time::Duration;

use tefra_plan::settings;

use crate::Result;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Starting a dispatch counts for half as much.
const MIN_GFLOP: f64 = 0.002;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Holds devices to the least that the specification allows.
    pub min_spec: bool,
    /// Hides cooperative matrices.
    pub no_tensor_cores: bool,
    /// Uses them even where the device's class speaks against it.
    pub any_tensor_cores: bool,
    /// Hides only `VK_NV_cooperative_matrix2`.
    pub no_matrix2: bool,
    /// Hides PTX kernels.
    pub no_native: bool,
    /// Runs under the Khronos validation layer.
    pub validate: bool,
    /// Asks the driver to keep its compiler's figures.
    pub statistics: bool,
    /// Where SPIR-V and the driver's binaries are kept.
    pub cache: Option<PathBuf>,
    /// The most work in one submission, in place of the figure for the device's class.
    pub submission_flops: Option<u64>,
    /// How long a wait may go on with no submission finishing. `None` waits for ever.
    pub timeout: Option<Duration>,
}

impl Options {
    pub fn from_environment() -> Result<Self> {
        let gflop = settings::number("TEFRA_SUBMISSION_GFLOP", "a number, or 0 for the device's own")?;
        let seconds = settings::number("TEFRA_DEVICE_TIMEOUT", "a number of seconds, or 0 to wait for ever")?;
        Ok(Self {
            submission_flops: gflop.filter(|&gflop| gflop > 0.0).map(|gflop| (gflop.max(MIN_GFLOP) * 1e9) as u64),
            timeout: Some(seconds.map_or(DEFAULT_TIMEOUT, Duration::from_secs_f64)).filter(|time| !time.is_zero()),
            min_spec: settings::switch("TEFRA_MIN_SPEC", false)?,
            no_tensor_cores: !settings::switch("TEFRA_TENSOR_CORES", true)?,
            any_tensor_cores: settings::switch("TEFRA_TENSOR_CORES", false)?,
            no_matrix2: !settings::switch("TEFRA_MATRIX2", true)?,
            no_native: !settings::switch("TEFRA_NATIVE", true)?,
            validate: settings::switch("TEFRA_VALIDATE", false)?,
            statistics: settings::switch("TEFRA_PIPELINE_STATISTICS", true)?,
            cache: settings::cache_dir().map(|folder| folder.join("shaders")),
        })
    }
}
