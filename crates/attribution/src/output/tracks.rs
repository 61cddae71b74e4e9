//! The timeline as tracks, in each of which slices follow one another without overlap.

use tefra_profiler::HostActivity;

use crate::Report;
use crate::catalog::WorkOrigin;
use crate::host::ACTIVITIES;
use crate::intervals::TimeRange;
use crate::timeline::{DeviceEvent, HostEvent};

#[derive(Clone, Copy)]
pub enum SliceContent<'a> {
    /// With the description of its activity.
    Host(&'a HostEvent, &'static str),
    Submission,
    Device(&'a DeviceEvent),
}

type Slice<'a> = (TimeRange, SliceContent<'a>);

pub struct Track<'a> {
    pub name: &'static str,
    pub on_host: bool,
    /// In the order of time.
    pub slices: Vec<Slice<'a>>,
}

/// As many tracks of one name as its slices need.
fn spread<'a>(name: &'static str, on_host: bool, mut slices: Vec<Slice<'a>>) -> Vec<Track<'a>> {
    slices.sort_by_key(|(range, _)| range.start);
    let mut tracks = Vec::<Track<'_>>::new();
    for slice in slices {
        let is_free = |track: &Track<'_>| track.slices.last().is_none_or(|(last, _)| last.end <= slice.0.start);
        let lane = tracks.iter().position(is_free).unwrap_or(tracks.len());
        if lane == tracks.len() {
            tracks.push(Track { name, on_host, slices: Vec::new() });
        }
        tracks[lane].slices.push(slice);
    }
    tracks
}

pub fn of(report: &Report) -> Vec<Track<'_>> {
    let (timeline, works) = (&report.detail.timeline, &report.detail.works);
    let track_of = |span: &HostEvent| match span.activity {
        HostActivity::Upload => "uploads",
        HostActivity::Collective => "collectives",
        _ => "calls",
    };
    let spans = |name: &str| {
        let spans = timeline.spans.iter().filter(|span| track_of(span) == name);
        let described = spans.filter_map(|span| {
            let (_, _, description) = ACTIVITIES.iter().find(|(activity, ..)| *activity == span.activity)?;
            Some((span.range.clone(), SliceContent::Host(span, description)))
        });
        described.collect()
    };
    let events = |copies: bool| {
        let events =
            timeline.events.iter().filter(|event| matches!(works[event.work].origin, WorkOrigin::Copy) == copies);
        events.map(|event| (event.range.clone(), SliceContent::Device(event))).collect()
    };
    let on_host = ["calls", "uploads", "collectives"].into_iter();
    let mut tracks: Vec<_> = on_host.flat_map(|name| spread(name, true, spans(name))).collect();
    if report.timed {
        let submissions = timeline.submissions.iter().filter(|submission| submission.computes);
        let submissions = submissions.map(|submission| (submission.range.clone(), SliceContent::Submission));
        tracks.extend(spread("copies", false, events(true)));
        tracks.extend(spread("submissions", false, submissions.collect()));
        tracks.extend(spread("dispatches", false, events(false)));
    }
    tracks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_that_overlap_get_different_tracks() {
        let slices = [0..10, 0..10, 10..12, 5..11, 11..13].map(|range| (range, SliceContent::Submission));
        let starts = |track: &Track<'_>| Vec::from_iter(track.slices.iter().map(|(range, _)| range.start));
        assert_eq!(Vec::from_iter(spread("", false, slices.into()).iter().map(starts)), [&[0, 10][..], &[0, 11], &[5]]);
    }
}
