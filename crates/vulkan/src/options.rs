//! What the environment asks of this back end.

use std::path::PathBuf;

use tefra_plan::settings;

use crate::Result;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Holds devices to the least that the specification allows.
    pub min_spec: bool,
    /// Hides cooperative matrices.
    pub no_tensor_cores: bool,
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
}

impl Options {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            min_spec: settings::switch("TEFRA_MIN_SPEC", false)?,
            no_tensor_cores: !settings::switch("TEFRA_TENSOR_CORES", true)?,
            no_matrix2: !settings::switch("TEFRA_MATRIX2", true)?,
            no_native: !settings::switch("TEFRA_NATIVE", true)?,
            validate: settings::switch("TEFRA_VALIDATE", false)?,
            statistics: settings::switch("TEFRA_PIPELINE_STATISTICS", true)?,
            cache: settings::cache_dir().map(|folder| folder.join("shaders")),
        })
    }
}
