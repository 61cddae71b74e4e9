//! Errors from files, memory, devices and other ranks. Misuse panics instead.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tefra_plan::BackendError;

/// The result of anything that touches files, memory or a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file or a download could not be read or written.
    Io,
    /// A file or a setting does not hold what it should.
    Invalid,
    /// The device that was asked for is missing or cannot be used.
    Unavailable,
    /// The device lacks a feature or a size that is needed.
    Unsupported,
    /// There is too little memory. The device still works.
    OutOfMemory,
    /// The device is gone.
    DeviceLost,
    /// A kernel met an index out of range, or an integer division by zero.
    Fault,
    /// One of a job's ranks has failed or left, or they disagree. The job cannot go on.
    Ranks,
    /// A driver failed, or Tefra has a bug.
    Internal,
    /// Something that is still alive needs what was to be switched off, or taken over.
    InUse,
}

/// An error, with a message that names its cause. `Debug` prints the message too, so that `main` can return it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    /// An error with this message.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// A file that could not be read or written.
    pub fn io(path: impl AsRef<Path>, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format_args!("{}: {cause}", path.as_ref().display()))
    }

    /// A file that does not hold what it should.
    pub fn invalid_file(path: impl AsRef<Path>, cause: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Invalid, ..Self::io(path, cause) }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

#[doc(hidden)]
impl From<BackendError> for Error {
    fn from(error: BackendError) -> Self {
        let kind = match error {
            BackendError::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            BackendError::Lost(_) => ErrorKind::DeviceLost,
            BackendError::Unsupported(_) => ErrorKind::Unsupported,
            BackendError::Invalid(_) => ErrorKind::Invalid,
            BackendError::Driver(_) => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}
