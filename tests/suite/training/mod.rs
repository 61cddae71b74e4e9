//! Training runs with a model of a script's own.

mod accumulation;
mod logger;
mod steering;
mod streams;
mod trainer;

use std::fs;
use std::path::Path;

use serde_json::Value;

fn read(folder: impl AsRef<Path>, name: &str) -> Vec<u8> {
    fs::read(folder.as_ref().join(name)).unwrap()
}

/// Each value of a name in a folder's log, with its step.
fn logged(folder: impl AsRef<Path>, name: &str) -> Vec<(u64, f64)> {
    let text = String::from_utf8(read(folder, "metrics.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|line| line["step"].as_u64().zip(line[name].as_f64())).collect()
}

/// The time of each of TensorBoard's events, and its other fields.
fn events(folder: impl AsRef<Path>) -> Vec<(f64, Vec<u8>)> {
    let (file, mut events) = (read(folder, "events.out.tfevents.tefra"), Vec::new());
    let mut rest = &file[..];
    while let Some((length, after)) = rest.split_first_chunk() {
        let (event, after) = after[4..].split_at(u64::from_le_bytes(*length) as usize);
        assert_eq!(event[0], 9, "the key of `wall_time`");
        events.push((f64::from_le_bytes(event[1..9].try_into().unwrap()), event[9..].into()));
        rest = &after[4..];
    }
    events
}
