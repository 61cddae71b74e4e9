//! The errors of a back end.

/// Why a back end could not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// The device, or the host on its behalf, has too little memory. The device still works.
    #[error("out of memory: {requested} bytes were requested")]
    OutOfMemory {
        /// The size of the allocation that failed; 0 if the driver does not say.
        requested: usize,
    },
    /// The device is gone, and every later call fails in the same way.
    #[error("the device was lost: {0}")]
    Lost(String),
    /// The request needs a feature or a size that the device lacks, which the text names.
    #[error("{0}")]
    Unsupported(String),
    /// A custom kernel is wrong in a way that the text describes.
    #[error("{0}")]
    Invalid(String),
    /// Anything else that the driver or the shader compiler reports.
    #[error("{0}")]
    Driver(String),
}
