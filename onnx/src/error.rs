//! Errors, and the panics that stand for them.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use tefra::{Error, ErrorKind, Result};

/// Returns an error of the kind `Invalid` unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid(format_args!($($message)+)));
        }
    }};
}

pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub fn unsupported(what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("{what} is not supported"))
}

/// The same error, after the place where it arose.
pub fn within(place: impl Display, error: Error) -> Error {
    Error::new(error.kind(), format_args!("{place}: {error}"))
}

/// Turns a panic into an error, silently. Tensor operations panic at shapes that do not fit, since in a script that is a
/// bug. Here the shapes come from a file.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_CATCHING.get() {
                earlier(panic);
            }
        }));
    });
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    result.unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        Err(invalid(message.unwrap_or("an operation panicked")))
    })
}
