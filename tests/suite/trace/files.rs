//! Files that are old, cut, damaged or made up. These tests know the framing from the book alone.

use std::ops::Range;
use std::path::PathBuf;

use tefra::prelude::*;
use tefra::profile::Format;
use tefra::trace::Trace;
use tefra_graph::random::threefry;
use tefra_tests::device;

use super::wrong::wrong_device;
use super::{Scratch, on_cpu, record};

const PREAMBLE: usize = 16;
const HEADER: usize = 20;
const GRAPH: u32 = 4;
const TENSOR: u32 = 8;

/// Three steps of a tiny model that uses most operations, from a device that no computer has.
fn version_1() -> Option<PathBuf> {
    let folder = std::env::var_os("CARGO_MANIFEST_DIR");
    if folder.is_none() {
        eprintln!("skipped: outside cargo, the committed traces cannot be found");
    }
    folder.map(|folder| PathBuf::from(folder).join("data/version-1.trace"))
}

/// The kind and the payload of each frame.
type Frames = Vec<(u32, Vec<u8>)>;

fn extents(file: &[u8]) -> Vec<Range<usize>> {
    let frame_at = |at: usize| {
        let length = u64::from_le_bytes(file.get(at + 4..at + 12)?.try_into().unwrap());
        Some(at..at + HEADER + length as usize)
    };
    std::iter::successors(frame_at(PREAMBLE), |last| frame_at(last.end)).collect()
}

fn split(file: &[u8]) -> Frames {
    let kind = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap());
    extents(file).into_iter().map(|frame| (kind(frame.start), file[frame.start + HEADER..frame.end].to_vec())).collect()
}

fn with_checksum(fields: &[&[u8]]) -> Vec<u8> {
    let bytes = fields.concat();
    [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
}

fn join(version: u32, frames: &Frames) -> Vec<u8> {
    let mut file = with_checksum(&[b"TEFRATRC", &version.to_le_bytes()]);
    for (kind, payload) in frames {
        let (length, checksum) = (payload.len() as u64, crc32fast::hash(payload));
        file.extend(with_checksum(&[&kind.to_le_bytes(), &length.to_le_bytes(), &checksum.to_le_bytes()]));
        file.extend(payload);
    }
    file
}

fn open(scratch: &Scratch, bytes: &[u8]) -> Result<Trace, String> {
    std::fs::write(&scratch.path, bytes).unwrap();
    Trace::open(&scratch.path).map_err(|error| error.to_string())
}

/// Two flushes: `where(flags, sqrt(x), x)`, and its sum.
fn small(cpu: &Device) -> Scratch {
    record(|| {
        let (x, flags) =
            (Tensor::from_slice(&[4.0_f32, 9.0, 16.0], 3, cpu), Tensor::from_slice(&[true, false, true], 3, cpu));
        let y = x.sqrt().masked_fill(&flags, 0.0);
        tefra::flush().unwrap();
        y.sum(..).item::<f32>().unwrap();
    })
}

#[test]
fn a_file_of_version_1_still_opens_and_checks() {
    let Some(path) = version_1() else { return };
    let trace = Trace::open(path).unwrap();
    let summary = trace.summary();
    assert_eq!((summary.format_version, summary.steps, summary.stored_steps, summary.complete), (1, 3, 3, true));
    assert!(trace.report(..).unwrap().by_module.iter().any(|row| row.name == "conv" && row.backward && row.ms > 0.0));
    if device() == Device::cpu().unwrap() {
        let checked = trace.check(&device()).unwrap();
        assert!(checked.passed && checked.steps == 3 && checked.unchecked == 0, "{checked}");
    }
}

#[test]
fn a_file_cut_anywhere_yields_its_whole_frames_with_a_warning() {
    on_cpu(|cpu| {
        let (whole, scratch) = (small(&cpu).bytes(), Scratch::new());
        let flushes: Vec<_> = extents(&whole).into_iter().filter(|frame| whole[frame.start] == 10).collect();
        for length in (0..whole.len()).step_by(7) {
            let opened = open(&scratch, &whole[..length]);
            if length < PREAMBLE {
                assert!(opened.unwrap_err().contains("not a Tefra trace"));
                continue;
            }
            let trace = opened.unwrap();
            assert!(!trace.summary().complete && trace.summary().warnings[0].contains("cut short"));
            let expected = flushes.iter().filter(|frame| frame.end <= length).count();
            assert_eq!(trace.replay(&cpu).unwrap().flushes, expected as u64, "at {length}");
            assert!(expected == 0 || trace.report(..).unwrap().truncated);
        }
    });
}

#[test]
fn a_flipped_bit_anywhere_is_an_error_with_its_offset() {
    on_cpu(|cpu| {
        let (whole, scratch) = (small(&cpu).bytes(), Scratch::new());
        let frames = [vec![0..8, 8..PREAMBLE], extents(&whole)].concat();
        for (frame, at) in frames.into_iter().flat_map(|frame| frame.clone().map(move |at| (frame.start, at))) {
            let mut damaged = whole.clone();
            damaged[at] ^= 1 << (at % 8);
            let error = open(&scratch, &damaged).unwrap_err();
            assert!(error.contains(&format!("at offset {frame} ")), "byte {at}: {error}");
        }
    });
}

#[test]
fn what_a_newer_tefra_wrote_is_refused_by_name_or_skipped_if_it_may_be() {
    on_cpu(|cpu| {
        let (frames, scratch) = (split(&small(&cpu).bytes()), Scratch::new());
        assert!(open(&scratch, &join(7, &frames)).unwrap_err().contains("version 7, but Tefra"));

        let with = |kind| join(1, &[&frames[..1], &[(kind, vec![1, 2, 3])], &frames[1..]].concat());
        assert!(open(&scratch, &with(99)).unwrap_err().contains("its kind, 99, needs a newer Tefra"));
        assert!(open(&scratch, &with(1 << 31 | 99)).unwrap().check(&cpu).unwrap().passed);

        let mut renamed = frames.clone();
        let (_, graph) = renamed.iter_mut().find(|(kind, _)| *kind == GRAPH).unwrap();
        let at = graph.windows(4).position(|name| name == b"sqrt").unwrap();
        graph[at..at + 4].copy_from_slice(b"cbrt");
        assert!(open(&scratch, &join(1, &renamed)).unwrap_err().contains("the operation `cbrt`"));
    });
}

#[test]
fn what_is_invalid_behind_good_checksums_is_refused_before_anything_runs() {
    on_cpu(|cpu| {
        let (frames, scratch) = (split(&small(&cpu).bytes()), Scratch::new());
        let refusal = |wanted: fn(&(u32, Vec<u8>)) -> bool, change: fn(&mut Vec<u8>)| {
            let mut frames = frames.clone();
            change(&mut frames.iter_mut().find(|frame| wanted(frame)).unwrap().1);
            open(&scratch, &join(1, &frames)).unwrap_err()
        };
        let is_flags = |(kind, payload): &(u32, Vec<u8>)| *kind == TENSOR && payload.len() == 8 + 3;
        assert!(refusal(is_flags, |tensor| tensor[8] = 2).contains("bytes other than 0 and 1"));
        assert!(refusal(is_flags, |tensor| tensor.push(0)).contains("has 4 bytes, but bool[3] takes 3"));
        assert!(refusal(is_flags, |tensor| tensor[7] = 1).contains("which the file does not define"));
        let is_graph = |(kind, _): &(u32, Vec<u8>)| *kind == GRAPH;
        assert!(refusal(is_graph, |graph| *graph.last_mut().unwrap() = 2).contains("(where) is invalid"));
        // A list of 2^60 nodes, and a string of 2^30 bytes.
        let many_nodes = |graph: &mut Vec<u8>| drop(graph.splice(1..2, [253, 0, 0, 0, 0, 0, 0, 0, 16]));
        assert!(refusal(is_graph, many_nodes).contains("cannot be decoded"));
        assert!(refusal(is_graph, |graph| drop(graph.splice(2..3, [252, 0, 0, 0, 64]))).contains("cannot be decoded"));

        let endless = with_checksum(&[&TENSOR.to_le_bytes(), &u64::MAX.to_le_bytes(), &[0; 4]]);
        let trace = open(&scratch, &[join(1, &frames[..1].to_vec()), endless].concat()).unwrap();
        assert!(trace.summary().warnings[0].contains("cut short"));
    });
}

/// Changes a few bytes, or drops, repeats or swaps frames.
fn mutate(frames: &mut Frames, seed: u64) {
    let mut drawn = 0;
    let mut below = |bound: usize| {
        drawn += 1;
        (threefry(seed, drawn) % bound.max(1) as u64) as usize
    };
    // Kinds are drawn first, so that the many small frames do not hide the few that matter.
    for _ in 0..=below(2) {
        let kind = [1, 2, 3, 4, 4, 4, 5, 6, 6, 7, 8, 10, 10, 11, 13, 15, 16, 17][below(18)];
        let places: Vec<_> = (0..frames.len()).filter(|&at| frames[at].0 == kind).collect();
        let Some(&at) = places.get(below(places.len())) else { continue };
        let (other, byte) = (below(frames.len()), below(frames[at].1.len()));
        let payload = &mut frames[at].1;
        match below(12) {
            0 => drop(frames.remove(at)),
            1 => frames.insert(other, frames[at].clone()),
            2 => frames.swap(at, other),
            3 | 4 => drop(payload.splice(byte..=byte, [253].into_iter().chain((u64::MAX >> below(64)).to_le_bytes()))),
            5 | 6 => payload[byte] = below(256) as u8,
            7 | 8 => payload[byte] = below(4) as u8,
            _ => payload[byte] ^= 1 << below(3),
        }
    }
}

#[test]
fn mutated_files_never_panic() {
    on_cpu(|cpu| {
        let Some(path) = version_1() else { return };
        let another = wrong_device(Some("another"), 1.0, |_, _| false);
        [cpu, another].iter().for_each(|device| device.set_memory_limit(Some(16 << 20)));
        let (scratch, mut opened) = (Scratch::new(), 0);
        let (small, large) = (split(&small(&cpu).bytes()), split(&std::fs::read(&path).unwrap()));
        let original = Trace::open(&path).unwrap();
        let seeds = std::env::var("TEFRA_TEST_MUTATIONS").map_or(600, |count| count.parse().unwrap());
        for seed in 0..seeds {
            let mut frames = if seed % 10 == 0 { large.clone() } else { small.clone() };
            mutate(&mut frames, seed);
            let Ok(trace) = open(&scratch, &join(1, &frames)) else { continue };
            opened += 1;
            println!("seed {seed}: {}", trace.summary().flushes);
            for (report, format) in
                trace.report(..).iter().flat_map(|r| [(r, Format::Text), (r, Format::Html), (r, Format::Perfetto)])
            {
                report.write(format, std::io::sink()).unwrap();
            }
            drop((trace.summary().to_string(), trace.to_dot(None), trace.diff(&original).map(|diff| diff.to_string())));
            drop((trace.replay(&cpu), trace.find_nan(&cpu), trace.check(&cpu), trace.check(&another)));
        }
        assert!(opened > seeds / 10, "only {opened} mutants got past the checks");
    });
}
