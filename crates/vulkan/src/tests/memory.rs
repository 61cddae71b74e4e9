//! The pool, and copies in and out.

use tefra_plan::{ALIGNMENT, Backend, Buffer};

use super::rig::{self, Job, Stall, on_both};
use crate::backend::Vulkan;
use crate::pool::{MIN_POOL_BYTES, class};
use crate::transfer::CHUNK_BYTES;

fn address(vulkan: &Vulkan, buffer: &Buffer) -> u64 {
    vulkan.pool.recognize(&**buffer).unwrap().address
}

#[test]
fn a_size_class_holds_its_sizes_and_wastes_at_most_an_eighth() {
    let edges = (8..32).flat_map(|power| (8..16).flat_map(move |step| [0, 1].map(|more| (step << power) / 8 + more)));
    for bytes in (0..20_000).chain(edges) {
        let (index, size) = class(bytes);
        assert!(
            size >= bytes && size <= bytes + (bytes / 8).max(ALIGNMENT) && size % ALIGNMENT == 0,
            "{bytes}: {size}"
        );
        assert_eq!((class(size), class(size + 1).0), ((index, size), index + 1));
    }
}

#[test]
fn bytes_of_any_length_come_back_from_any_offset() {
    on_both(|vulkan| {
        for length in [0, 1, 255, 257, 70_001, CHUNK_BYTES + 13] {
            let bytes: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            let buffer = vulkan.upload(&bytes).unwrap();
            for offset in [0, length.min(3), length] {
                let mut back = vec![255; length - offset];
                vulkan.download(&*buffer, offset, &mut back).unwrap();
                assert!(back == bytes[offset..], "{length} bytes from {offset}");
            }
        }
        assert_eq!(vulkan.counters.submissions.get(), 0);
    });
}

#[test]
fn a_read_past_the_end_and_a_buffer_past_the_limit_are_refused_with_their_sizes() {
    on_both(|vulkan| {
        let buffer = vulkan.allocate(10).unwrap();
        let error = vulkan.download(&*buffer, 8, &mut [0; 3]).unwrap_err().to_string();
        assert_eq!(error, "cannot read 3 bytes at offset 8 from a buffer of 10");
        assert!(vulkan.download(&*buffer, usize::MAX, &mut [0; 3]).is_err());
        let limit = vulkan.capabilities().max_buffer_bytes;
        for bytes in [limit + 1, usize::MAX] {
            let error = vulkan.allocate(bytes).err().unwrap().to_string();
            assert!(error.contains(&limit.to_string()) && error.contains(&bytes.to_string()), "{error}");
        }
    });
}

#[test]
fn a_buffer_dropped_in_flight_goes_at_once_to_a_launch_but_no_upload_disturbs_it() {
    on_both(|vulkan| {
        let job = Job::new(vulkan, rig::plan([0]), vec![rig::affine(0, 1, 2)]).unwrap();
        let (input, output) = (rig::filled(vulkan, 5).unwrap(), vulkan.allocate(256).unwrap());
        let stall = Stall::new(vulkan);
        job.launch(&[&input, &output], &[0]).unwrap();
        let first = address(vulkan, &input);
        drop(input);
        let again = vulkan.allocate(256).unwrap();
        assert_eq!(address(vulkan, &again), first);
        drop(again);
        let other = rig::filled(vulkan, 9).unwrap();
        assert_eq!(vulkan.is_ready(&*output), Ok(false));
        drop(stall);
        assert_eq!(vulkan.is_ready(&*output), Ok(true));
        assert_eq!((rig::words(vulkan, &output), rig::words(vulkan, &other)), (Ok([10; 64]), Ok([9; 64])));
    });
}

#[test]
fn a_read_waits_only_for_the_launches_that_use_its_buffer() {
    let Some(place) = rig::shared(false) else { return };
    let vulkan = &rig::open(place, &Default::default()).unwrap();
    let job = Job::chain(vulkan, &[2]).unwrap();
    let busy = rig::filled(vulkan, 1).unwrap();
    let _stall = Stall::new(vulkan);
    job.launch(&[&busy], &[0]).unwrap();
    let large = vulkan.upload(&vec![3; 2 * CHUNK_BYTES]).unwrap();
    assert_eq!(rig::words(vulkan, &large), Ok([0x0303_0303; 1024]));
    assert_eq!(vulkan.is_ready(&*busy), Ok(false));
}

#[test]
fn memory_levels_off_under_growing_shapes_and_under_a_steady_loop() {
    on_both(|vulkan| {
        let largest = 48 << 20;
        for step in 1..=400 {
            drop(vulkan.allocate(largest / 400 * step).unwrap());
            assert!(vulkan.pool.reserved() <= MIN_POOL_BYTES, "{} at {step}", vulkan.pool.reserved());
        }
        vulkan.release_memory();
        assert_eq!(vulkan.pool.reserved(), 0);
        let job = Job::new(vulkan, rig::plan([0]), vec![rig::affine(0, 1, 2)]).unwrap();
        for step in 0..200 {
            job.launch(&[&rig::filled(vulkan, step).unwrap(), &vulkan.allocate(256).unwrap()], &[0]).unwrap();
        }
        assert!(vulkan.pool.reserved() <= 20 * 256, "{}", vulkan.pool.reserved());
    });
}

#[test]
fn under_varying_shapes_the_driver_gives_at_most_a_quarter_more_than_the_peak() {
    let Some(place) = rig::shared(false) else { return };
    let (vulkan, mut peak) = (rig::open(place, &Default::default()).unwrap(), 0);
    for step in 0..300 {
        // Activations that are in proportion to a length, and a flush's scratch memory.
        let length = 37 + tefra_graph::random::bits(7, step) as usize % 145;
        let sizes = [1, 1, 3, 4, 12].repeat(6).into_iter().map(|factor| factor * length * 50_000);
        let (held, scratch) =
            (Vec::from_iter(sizes.clone().map(|bytes| vulkan.allocate(bytes).unwrap())), length * 2_000_000);
        drop((vulkan.allocate_scratch(scratch).unwrap(), held));
        peak = peak.max(sizes.sum::<usize>() + scratch);
        assert!(vulkan.pool.reserved() <= peak + peak / 5, "{} for {peak}", vulkan.pool.reserved());
    }
    let reserved = vulkan.counters.peak_reserved_bytes.get() as usize;
    assert!((peak..=peak + peak / 4).contains(&reserved), "{reserved} for {peak}");
}

#[test]
fn threads_that_upload_launch_and_read_at_once_each_get_their_own_answers() {
    on_both(|vulkan| {
        let work = |thread: u32| {
            let job = Job::new(vulkan, rig::plan([0]), vec![rig::affine(0, 1, 2)]).unwrap();
            for round in 0..25 {
                let output = vulkan.allocate(256).unwrap();
                job.launch(&[&rig::filled(vulkan, 100 * thread).unwrap(), &output], &[round.into()]).unwrap();
                assert_eq!(rig::words(vulkan, &output), Ok([200 * thread + round; 64]));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        assert_eq!(vulkan.counters.pipelines_built.get(), 1);
    });
}
