//! Putting the traces of one job's ranks side by side.

use std::ops::RangeInclusive;
use std::time::Duration;

use tefra_attribution::Merged;
use tefra_runtime::{Error, ErrorKind, Result};

use crate::Trace;
use crate::display::describe_steps;
use crate::format::Rank;

fn rank_of(trace: &Trace) -> Result<&Rank> {
    trace.catalog.rank.as_ref().ok_or_else(|| trace.error("it was not recorded by one of several ranks"))
}

/// The view of those of `steps` that all the traces have.
pub fn merge(traces: &[&Trace], steps: RangeInclusive<u64>) -> Result<Merged> {
    let mut ranked = traces.iter().map(|&trace| Ok((rank_of(trace)?, trace))).collect::<Result<Vec<_>>>()?;
    ranked.sort_by_key(|(rank, _)| rank.rank);
    let [(job, _), _, ..] = ranked[..] else {
        return Err(Error::new(ErrorKind::Invalid, "a merge takes the traces of at least two ranks"));
    };
    for pair in ranked.windows(2) {
        let ((before, other), (rank, trace)) = (pair[0], pair[1]);
        if (rank.job, rank.ranks) != (before.job, before.ranks) {
            return Err(trace.error(format_args!("it is of another job than {}", other.path.display())));
        }
        if rank.rank == before.rank {
            return Err(trace.error(format_args!("it is of rank {}, and so is {}", rank.rank, other.path.display())));
        }
    }

    let (mut first, mut last) = (*steps.start(), *steps.end());
    for (_, trace) in &ranked {
        let summary = &trace.summary;
        let (from, to) = summary.first_step.zip(summary.last_step).ok_or_else(|| trace.missing_steps(&steps))?;
        if from > last || to < first {
            return Err(trace.missing_steps(&(first..=last)));
        }
        if summary.submissions == 0 {
            return Err(trace.error("it was recorded without intervals, and a merge needs its times"));
        }
        (first, last) = (first.max(from), last.min(to));
    }

    let mut notices = Vec::new();
    if (ranked.len() as u64) < job.ranks {
        notices.push(format!("Only {} of {} ranks are here; the straggler may be another.", ranked.len(), job.ranks));
    }
    for (rank, _) in ranked.iter().filter(|(_, trace)| !trace.summary.complete) {
        let shown = describe_steps(&(first..=last));
        notices.push(format!("The trace of rank {} was cut short. All ranks are shown over {shown}.", rank.rank));
    }
    let report = |&(rank, trace): &(&Rank, &Trace)| {
        Ok((rank.rank as usize, trace.report(first..=last, None)?, Duration::from_nanos(rank.joined)))
    };
    Ok(Merged::new(ranked.iter().map(report).collect::<Result<_>>()?, notices))
}
