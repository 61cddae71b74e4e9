//! Recordings that environment variables start, with no change to the script.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use tefra_files::{OutputKind, check_output, unused_name};
use tefra_plan::settings;
use tefra_runtime::{Error, ErrorKind, Rank, Result, path_of_rank};

use super::flight::{Flight, FlightRecorder};
use super::print_notice;
use super::recorder::{Recorder, Recording};

static STARTED: OnceLock<Result<(Option<Recording>, Option<Flight>)>> = OnceLock::new();
static IS_DATA_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// Does what `TEFRA_RECORD_STRUCTURE_ONLY=1` does, for the recorders that start from now on.
pub fn forbid_data() {
    IS_DATA_FORBIDDEN.store(true, Ordering::Relaxed);
}

pub fn is_data_forbidden() -> Result<bool> {
    Ok(settings::switch("TEFRA_RECORD_STRUCTURE_ONLY", false)? || IS_DATA_FORBIDDEN.load(Ordering::Relaxed))
}

/// Starts what `TEFRA_RECORD` and `TEFRA_FLIGHT_RECORDER` ask for, the first time that it is called.
pub fn record_from_environment() -> Result<()> {
    STARTED.get_or_init(start).as_ref().map(drop).map_err(Clone::clone)
}

/// Makes [`record_from_environment`] do nothing, for a tool that reads traces.
pub fn ignore_environment() {
    STARTED.get_or_init(|| Ok((None, None)));
}

/// Reads a range of steps: `30`, `30-40`, `30-` or `-40`. Both ends are included.
pub fn parse_steps(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let end = |text: &str, open: u64| if text.trim().is_empty() { Some(open) } else { text.trim().parse().ok() };
    let range = end(first, 1).zip(end(last, u64::MAX)).map(|(first, last)| first..=last);
    range
        .filter(|range| !range.is_empty() && *range.start() > 0 && !text.trim().is_empty())
        .ok_or_else(|| "expected a step or a range of them, counted from 1: 30, 30-40, 30- or -40".into())
}

fn parsed<T>(name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
    let read = |text: String| {
        parse(&text).map_err(|why| Error::new(ErrorKind::Invalid, format_args!("{name} is `{text}`; {why}")))
    };
    settings::text(name).map(read).transpose()
}

/// The path that a variable names. A variable often stays set across runs, so an earlier trace is kept and the new one
/// is numbered.
fn path(name: &str) -> Result<Option<PathBuf>> {
    let Some(path) = std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from) else { return Ok(None) };
    let path = Rank::current().map_or_else(|| path.clone(), |rank| path_of_rank(&path, rank.rank, rank.ranks));
    let refused = |cause| Error::new(ErrorKind::Io, format_args!("{name}: {}: {cause}", path.display()));
    check_output(&path, OutputKind::Trace).map_err(refused)?;
    let unused = unused_name(&path);
    if unused != path {
        let (old, new) = (path.display(), unused.display());
        print_notice(format_args!("{name}: {old} holds an earlier trace, so this one is {new}"));
    }
    Ok(Some(unused))
}

fn start() -> Result<(Option<Recording>, Option<Flight>)> {
    let with_variable =
        |name: &'static str| move |error: Error| Error::new(error.kind(), format_args!("{name}: {error}"));
    let record = |path| {
        let mut recorder = Recorder::new(path);
        recorder.print_errors = true;
        let steps = parsed("TEFRA_RECORD_STEPS", parse_steps)?;
        steps.into_iter().fold(recorder, Recorder::steps).start().map_err(with_variable("TEFRA_RECORD"))
    };
    let arm = |path| {
        let steps = parsed("TEFRA_FLIGHT_STEPS", |text| text.parse().map_err(|_| "expected a number of steps".into()))?;
        let recorder = steps.into_iter().fold(FlightRecorder::new(path), FlightRecorder::steps);
        recorder.start().map_err(with_variable("TEFRA_FLIGHT_RECORDER"))
    };
    let flight = path("TEFRA_FLIGHT_RECORDER")?.map(arm).transpose()?;
    Ok((path("TEFRA_RECORD")?.map(record).transpose()?, flight))
}

#[cfg(test)]
mod tests {
    use super::parse_steps;

    #[test]
    fn ranges_of_steps_include_both_ends() {
        assert_eq!(parse_steps("30"), Ok(30..=30));
        assert_eq!(parse_steps("30-40"), Ok(30..=40));
        assert_eq!(parse_steps("30-"), Ok(30..=u64::MAX));
        assert_eq!(parse_steps("-40"), Ok(1..=40));
        for bad in ["", "0", "40-30", "3..4", "1-2-3", "x"] {
            assert!(parse_steps(bad).is_err(), "{bad}");
        }
    }
}
