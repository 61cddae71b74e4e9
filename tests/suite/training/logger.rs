//! The logger in a plain loop.

use std::fs::{self, File};
use std::io::Write;

use tefra::prelude::*;
use tefra_models::Logger;
use tefra_tests::{device, panic_of, tensor};

use super::{events, logged, read};

#[test]
fn numbers_and_tensors_are_logged_in_order_and_a_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Logger::create(&folder).unwrap();
    log.scalar(1, "loss", tensor(&[0.05, 0.15], 2).with_grad().mean(..)).unwrap();
    log.scalar(1, "a \"b\"\n", 0.1).unwrap();
    log.scalar(2, "tokens", 3_usize).unwrap();
    log.scalar(300, "norm", f64::INFINITY).unwrap();
    drop(log);
    let lines = [r#"1,"loss":0.1"#, r#"1,"a \"b\"\n":0.1"#, r#"2,"tokens":3"#, r#"300,"norm":null"#];
    let expected = lines.map(|line| format!("{{\"step\":{line}}}\n")).concat();
    assert_eq!(String::from_utf8(read(&folder, "metrics.jsonl")).unwrap(), expected);
    assert_eq!(events(&folder)[4].1, b"\x10\xac\x02\x2a\x0d\x0a\x0b\x0a\x04norm\x15\x00\x00\x80\x7f");
}

#[test]
fn an_image_is_an_event_with_its_size_and_its_png() {
    let folder = tempfile::tempdir().unwrap();
    Logger::create(&folder).unwrap().image(7, "x", &Tensor::ones([2, 3, 4, 5], &device())).unwrap();
    let (_, event) = events(&folder).remove(1);
    let start = event.windows(4).position(|bytes| bytes == b"\x89PNG").unwrap();
    let image = image::load_from_memory(&event[start..]).unwrap().into_rgb8();
    assert_eq!((image.dimensions(), image[(0, 0)].0, image[(2, 2)].0), ((16, 8), [0; 3], [255; 3]));
    assert!(event[..start].windows(7).any(|fields| fields == [0x18, 3, 0x08, 8, 0x10, 16, 0x22]));
}

#[test]
fn resuming_keeps_what_came_up_to_the_checkpoint_and_drops_a_torn_end() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Logger::create(&folder).unwrap();
    for step in [100, 200, 300] {
        log.scalar(step, "loss", 1.0).unwrap();
        log.image(step, "x", &Tensor::ones([2, 2], &device())).unwrap();
    }
    drop(log);
    let before = events(&folder);
    for name in ["metrics.jsonl", "events.out.tfevents.tefra"] {
        File::options().append(true).open(folder.path().join(name)).unwrap().write_all(b"{\"step\":1,\"lo").unwrap();
    }
    Logger::resume(&folder, 200).unwrap().scalar(300, "loss", 2.0).unwrap();
    assert_eq!(logged(&folder, "loss"), [(100, 1.0), (200, 1.0), (300, 2.0)]);
    assert!(events(&folder).len() == 6 && events(&folder)[..5] == before[..5]);
}

#[test]
fn no_log_is_lost_unless_that_is_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let refused = |opened: tefra::Result<Logger>, cause| assert!(opened.unwrap_err().to_string().contains(cause));
    refused(Logger::resume(&folder, 1), "no log to resume");
    let mut log = Logger::create(&folder).unwrap();
    log.scalar(1, "loss", 1.0).unwrap();
    refused(Logger::overwrite(&folder), "another run is writing there");
    assert!(panic_of(|| log.scalar(1, "loss", Tensor::ones(2, &device()))).unwrap().0.contains("one element"));
    drop(log);
    refused(Logger::create(&folder), "Logger::resume");
    assert_eq!(logged(&folder, "loss"), [(1, 1.0)]);

    fs::write(folder.path().join("metrics.jsonl"), "{\"step\":1}\nnotes\n").unwrap();
    refused(Logger::resume(&folder, 1), "line 2");
    Logger::overwrite(&folder).unwrap();
    assert!(read(&folder, "metrics.jsonl").is_empty());
    fs::write(folder.path().join("run.json"), "{}").unwrap();
    refused(Logger::overwrite(&folder), "a trainer's run");
}
