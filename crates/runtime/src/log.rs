//! Printing Tefra's `tracing` events on standard error, once someone asks for that.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use tefra_plan::settings;
use tracing::Metadata;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::SubscriberExt;

use crate::{Error, ErrorKind, Result};

/// How much is logged. Each level includes those before it. It displays and parses as its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// Nothing.
    #[default]
    Off,
    /// Failures that no `Result` can carry.
    Error,
    /// What went wrong without stopping the work.
    Warn,
    /// Which device was opened, and why.
    Info,
    /// Each new plan, and why the cache did not have it.
    Debug,
    /// Each flush and each dispatch.
    Trace,
}

const LEVELS: [(Level, &str, LevelFilter); 6] = [
    (Level::Off, "off", LevelFilter::OFF),
    (Level::Error, "error", LevelFilter::ERROR),
    (Level::Warn, "warn", LevelFilter::WARN),
    (Level::Info, "info", LevelFilter::INFO),
    (Level::Debug, "debug", LevelFilter::DEBUG),
    (Level::Trace, "trace", LevelFilter::TRACE),
];

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(LEVELS[*self as usize].1)
    }
}

impl FromStr for Level {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = LEVELS.iter().find(|(_, name, _)| name.eq_ignore_ascii_case(text));
        found.map(|&(level, ..)| level).ok_or_else(|| {
            let message = format!("`{text}` is not a log level; expected off, error, warn, info, debug or trace");
            Error::new(ErrorKind::Invalid, message)
        })
    }
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);
static DISPATCH_DEBUG: AtomicBool = AtomicBool::new(false);

fn is_wanted(event: &Metadata<'_>) -> bool {
    let (_, _, filter) = LEVELS[usize::from(LEVEL.load(Ordering::Relaxed))];
    (event.target() == "tefra::dispatch" && DISPATCH_DEBUG.load(Ordering::Relaxed))
        || (event.target().starts_with("tefra") && *event.level() <= filter)
}

/// Installs the subscriber, unless the program has its own.
fn install() -> Result<()> {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    let installed = INSTALLED.get_or_init(|| {
        // Reporting a failed write would panic on the same closed pipe.
        let printer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
        let printer = printer.with_timer(tracing_subscriber::fmt::time::uptime());
        let subscriber =
            tracing_subscriber::registry().with(printer).with(dynamic_filter_fn(|event, _| is_wanted(event)));
        tracing::subscriber::set_global_default(subscriber).is_ok()
    });
    let message = "the program has its own `tracing` subscriber, which gets Tefra's events; set the level there";
    installed.then_some(()).ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
}

/// Applies `TEFRA_LOG` and `TEFRA_DEBUG_DISPATCH`, the first time that it is called.
pub(crate) fn read_variables() -> Result<()> {
    static READ: OnceLock<Result<()>> = OnceLock::new();
    let read = || {
        let level = settings::text("TEFRA_LOG").map_or(Ok(Level::Off), |text| text.parse());
        let level = level.map_err(|error| Error::new(ErrorKind::Invalid, format_args!("TEFRA_LOG: {error}")))?;
        let dispatch_debug = crate::environment::switch("TEFRA_DEBUG_DISPATCH")?;
        // A program with a subscriber of its own has chosen where events go, and that is no reason to stop it.
        if (level > Level::Off || dispatch_debug) && install().is_ok() {
            LEVEL.store(level as u8, Ordering::Relaxed);
            DISPATCH_DEBUG.store(dispatch_debug, Ordering::Relaxed);
        }
        Ok(())
    };
    READ.get_or_init(read).clone()
}

fn prepare(prints: bool) -> Result<()> {
    read_variables()?;
    if prints { install() } else { Ok(()) }
}

/// Prints events up to this level on standard error, in place of `TEFRA_LOG`. Any level but [`Level::Off`] installs a
/// global `tracing` subscriber, and fails if the program has its own.
pub fn set_level(level: Level) -> Result<()> {
    prepare(level > Level::Off).map(|()| LEVEL.store(level as u8, Ordering::Relaxed))
}

/// The level up to which Tefra prints events. It fails if one of the variables has a bad value.
pub fn level() -> Result<Level> {
    read_variables().map(|()| LEVELS[usize::from(LEVEL.load(Ordering::Relaxed))].0)
}

/// Prints each dispatch with its shape and grid whatever the level, in place of `TEFRA_DEBUG_DISPATCH`. Turning it on
/// installs a subscriber as [`set_level`] does.
pub fn set_dispatch_debug(on: bool) -> Result<()> {
    prepare(on).map(|()| DISPATCH_DEBUG.store(on, Ordering::Relaxed))
}
