//! Machine files on devices: admission, placement, dry runs and predictions.

use tefra::decisions::Topic;
use tefra::kernel::{Kernel, glsl};
use tefra::machine::{self, Bound, Machine};
use tefra::prelude::*;
use tefra::trace::{Recorder, Trace};
use tefra::{ErrorKind, profile};
use tefra_datasets::{FashionMnist, Loader};
use tefra_models::{Bench, Llama, LlamaConfig, Recipe, Scale, Workload};
use tefra_tests::{alone, device, floats};

/// A GPU with these fields in its main and its shared memory. `Far` can be reached, but not left.
pub fn card(main: &str, shared: &str) -> Machine {
    let text = format!(
        "Memory Main {{ {main} bandwidth: 100 GB/s }}
         Memory Shared {{ within: Memory::Main, scope: sm, replicas: 2, {shared} }}
         Memory Far {{ capacity: 4 KiB, granule: 1 KiB }}
         Topology Card {{
           memory: Memory::Main, transfer Memory::Main -> Memory::Far : 1 GB/s
           transfer Memory::CPU_DRAM -> Memory::Main : 1 GB/s, transfer Memory::Main -> Memory::CPU_DRAM : 2 GB/s
         }}
         Compute Cores {{ f32: 1 TFLOP/s }}"
    );
    Machine::parse("card.vx", &text).unwrap()
}

fn edited(machine: &Machine, old: &str, new: &str) -> Machine {
    assert!(machine.to_string().contains(old));
    Machine::parse("card.vx", &machine.to_string().replace(old, new)).unwrap()
}

fn decisions(device: &Device, topic: Topic) -> Vec<String> {
    let all = device.decisions().decisions().into_iter();
    all.filter(|decision| decision.topic == topic).map(|decision| decision.to_string()).collect()
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in\n{text}");
}

#[test]
fn a_plan_that_does_not_fit_is_refused_before_it_allocates() {
    alone(&[], || {
        let device = device();
        device.set_machine(Some(&card("capacity: 8 KiB, granule: 4 KiB", ""))).unwrap();
        let two = || [(); 2].map(|()| Tensor::randn(3, &device));
        let kept = two();
        device.synchronize().expect("equality fits");
        drop(kept);

        let allocations = device.counters().allocations;
        let (line, _kept) = (line!(), (Tensor::randn([32, 32], &device), two()));
        let error = device.synchronize().unwrap_err();
        assert_eq!((error.kind(), device.counters().allocations), (ErrorKind::OutOfMemory, allocations));
        let largest = format!("f32[32, 32], at {}:{line}", file!());
        assert_says(error, &["Main requires 12.0 KiB", "8.00 KiB (8192 bytes) available", "(-4096 bytes)", &largest]);
        assert_says(Tensor::from_slice(&[0_u8; 8193], 8193, &device).to_bytes().unwrap_err(), &["(-4096 bytes)"]);

        device.set_machine(Some(&card("capacity: 1 KiB, overcommit", ""))).unwrap();
        assert_eq!(floats(&Tensor::randn(1000, &device)).len(), 1000);
        // A declared capacity does not widen the device's own limit.
        device.set_machine(Some(&card("capacity: 1 PiB", ""))).unwrap();
        device.set_memory_limit(Some(1000));
        assert_eq!(Tensor::randn(1000, &device).to_bytes().unwrap_err().kind(), ErrorKind::OutOfMemory);
    });
}

#[test]
fn a_model_too_large_for_the_machine_is_refused_before_any_allocation() {
    alone(&[], || {
        let device = device();
        device.set_machine(Some(&card("capacity: 1 MiB", ""))).unwrap();
        for error in [Recipe::new("mlp").start(&device).unwrap_err(), Bench::new(Workload::Mlp, &device).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert_says(error, &["1.00 MiB (1048576 bytes) available: the margin is -", "mlp.rs:"]);
        }
        assert_eq!(device.counters().allocations, 0);
    });
}

#[test]
fn a_ragged_workload_is_predicted_at_its_longest_batch() {
    let host = machine::host("default").unwrap();
    let peak = |workload: Workload| workload.fit(DType::F32, &host).unwrap().peak_bytes;
    // Its lengths reach 91, though the first few stay under the other's 64.
    assert!(peak(Workload::BertRagged(Scale::Small)) > peak(Workload::Bert(Scale::Small)));
}

#[test]
fn without_a_file_the_machine_is_derived_from_the_devices_report() {
    alone(&[], || {
        let device = device();
        device.decisions().set_capacity(4);
        floats(&Tensor::randn(250, &device));
        let heap = device.report().heaps.iter().filter(|heap| heap.device_local).map(|heap| heap.bytes).max().unwrap();
        assert_eq!((device.machine().main().capacity.unwrap().0, device.declared_machine()), (heap, None));
        assert_says(&decisions(&device, Topic::Admission)[0], &[&format!("required 1000, available {heap}")]);
    });
}

#[test]
fn a_machine_changes_tiles_and_submissions_but_no_bit() {
    alone(&[], || {
        let device = device();
        let is_gpu = device.report().index.is_some();
        let [a, b] = [[128, 300], [300, 128]].map(|shape| Tensor::randn(shape, &device));
        device.synchronize().unwrap();
        device.decisions().set_capacity(1);
        let run = |machine: Option<Machine>| -> tefra::Result<_> {
            device.set_machine(machine.as_ref()).unwrap();
            let before = device.counters().submissions;
            let result = a.matmul(&b).matmul(&a).to_bytes()?;
            Ok((result, device.counters().submissions - before, decisions(&device, Topic::Kernel).remove(0)))
        };
        let plain = run(None).unwrap();
        let slow = run(Some(edited(&card("", "capacity: 4 KiB"), "1 TFLOP/s", "50 MFLOP/s"))).unwrap();
        assert!(plain.0 == slow.0);
        if is_gpu {
            assert_eq!((plain.1, slow.1), (1, 2));
            assert_ne!(plain.2.split(", instead").next(), slow.2.split(", instead").next());
            assert_says(&slow.2, &["fit 4 KiB of shared memory", "card.vx predicts 197 ms, bound by arithmetic"]);
            assert_says(&decisions(&device, Topic::Batch)[0], &["card.vx predicts 393 ms for the whole"]);
            assert_says(run(Some(card("", "capacity: 100 B"))).unwrap_err(), &["Shared requires", "matmul", file!()]);
        }
        let halves = edited(&card("", ""), "  memory:", "dtypes: [f16] memory:");
        assert_says(run(Some(halves)).unwrap_err(), &["does not list f32", file!()]);
    });
}

#[test]
fn a_custom_kernel_is_limited_to_the_declared_shared_memory_on_a_device_and_in_a_dry_run() {
    alone(&[], || {
        let code = glsl!("shared float held[1500]; void main() { held[invocation()] = x(0); store(0, held[0]); }");
        let kernel = Kernel::new("roomy", ["x"], code).invocations(1);
        let run = |device: &Device| kernel.call([&Tensor::ones(1, device)]).to_vec::<f32>();
        let [enough, too_little] = ["capacity: 6000 B", "capacity: 5999 B"].map(|shared| card("", shared));
        let refusal = ["roomy", "Shared requires", "6000 bytes", "5999 bytes", file!()];

        let rehearse = |machine| {
            machine::rehearse(machine, |device| {
                let _kept = kernel.call([&Tensor::ones(1, device)]);
                tefra::flush()
            })
        };
        rehearse(&enough).unwrap().require().unwrap();
        assert_says(rehearse(&too_little).unwrap_err(), &refusal);

        let device = device();
        if device.report().device_type != tefra::device::DeviceType::Cpu {
            device.set_machine(Some(&too_little)).unwrap();
            assert_says(run(&device).unwrap_err(), &refusal);
            device.set_machine(Some(&enough)).unwrap();
            assert_eq!(run(&device).unwrap(), [1.0]);
        }
    });
}

#[test]
fn an_integer_gemm_is_tiled_for_the_declared_shared_memory_or_refused() {
    alone(&[], || {
        let device = device();
        let bytes = Tensor::randint(-128, 128, [96, 96], &device).to_dtype(DType::I8);
        let expected = bytes.matmul_int8(&bytes).to_bytes().unwrap();
        device.force_int8_path(Some(tefra::device::Int8Path::Plain)).unwrap();
        device.decisions().set_capacity(1);
        let within = |capacity| {
            device.set_machine(Some(&card("", capacity))).unwrap();
            bytes.matmul_int8(&bytes).to_bytes()
        };
        assert!(within("capacity: 7 KiB").unwrap() == expected);
        if device.report().index.is_some() {
            assert_says(decisions(&device, Topic::Kernel).concat(), &["on 32x64x32 tiles"]);
            assert_says(within("capacity: 6 KiB").unwrap_err(), &["matmul_int8", "margin is -512 bytes"]);
        }
    });
}

#[test]
fn placements_are_admitted_and_their_transfers_routed() {
    alone(&[], || {
        let device = device();
        let machine = card("capacity: 1 MiB", "");
        device.set_machine(Some(&machine)).unwrap();
        device.decisions().set_capacity(16);
        let x = Tensor::from_slice(&[3.0_f32; 250], 250, &device).with_grad();
        let on_host = x.place("Memory::CPU_DRAM").unwrap();
        assert_eq!([x.space(), on_host.space()], ["Main", "CPU_DRAM"]);
        assert_eq!(floats(on_host.square().sum(..).backward().get(&x).unwrap()), [6.0; 250]);
        let moves = decisions(&device, Topic::Transfer).concat();
        assert_says(moves, &["Main -> CPU_DRAM in 500 ns", "CPU_DRAM -> Main in 1.00 µs", "unverified"]);

        let far: Vec<_> = (0..4).map(|_| x.place("Far").unwrap()).collect();
        assert_says(x.place("Far").unwrap_err(), &["Far requires 5.00 KiB", "(-1024 bytes)", file!()]);
        assert_eq!(floats(&far[0]), [3.0; 250], "reading back needs no route");
        assert_says((&far[0] + 1.0).to_bytes().unwrap_err(), &["no route from Far to Main"]);
        assert_says(x.place("Shared").unwrap_err(), &["no route from Main to Shared"]);
        assert_says(x.place("Fra").unwrap_err(), &["did you mean `Far`?"]);
        drop(far);
        assert_eq!(floats(&Tensor::full(2, 7.0, &device).place("Far").unwrap()), [7.0; 2]);

        device.set_machine(Some(&edited(&machine, "transfer Memory::CPU_DRAM", "transfer Memory::NIC_RAM"))).unwrap();
        let stranded = Tensor::from_slice(&[1.0_f32], 1, &device);
        assert_says(stranded.to_bytes().unwrap_err(), &["no route from CPU_DRAM to Main"]);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_on_a_numa_node_is_bound_to_it_and_a_missing_node_is_refused() {
    alone(&[("TEFRA_THREADS", "2")], || {
        let cpu = tefra_tests::cpu();
        let host = |node| Machine::parse("host.vx", &format!("Memory CPU_DRAM {{ node: {node} }}")).unwrap();
        assert_says(cpu.set_machine(Some(&host(99))).unwrap_err(), &["CPU_DRAM", "node 99 does not exist"]);
        assert_eq!(cpu.declared_machine(), None);
        if let Err(refusal) = Tensor::ones(1, &cpu).place("NODE0") {
            assert!(["mbind", "has no space"].iter().any(|why| refusal.to_string().contains(why)), "{refusal}");
            return eprintln!("skipped: {refusal}");
        }
        let bound_pages = || -> usize {
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            let fields = maps.lines().filter(|line| line.contains(" bind:0 ")).flat_map(str::split_whitespace);
            fields.filter_map(|field| field.strip_prefix("N0=")?.parse::<usize>().ok()).sum()
        };
        let x = Tensor::randn(1 << 20, &cpu);
        let (expected, before) = (floats(&x.exp()), bound_pages());
        let placed = x.place("NODE0").unwrap();
        assert!(before < 64 && bound_pages() >= before + 64, "{before}, then {}", bound_pages());
        assert!(floats(&placed.exp()) == expected);

        let before = bound_pages();
        cpu.set_machine(Some(&host(0))).unwrap();
        assert!(floats(&x.exp()) == expected && bound_pages() >= before + 64);
    });
}

#[test]
fn a_dry_run_predicts_the_peak_and_the_dispatches_of_the_cpu() {
    alone(&[], || {
        let (cpu, host) = (tefra_tests::cpu(), machine::host("default").unwrap());
        for workload in [Workload::Mlp, Workload::Cnn] {
            let fit = workload.fit(DType::F32, &host).unwrap();
            let mut bench = Bench::new(workload, &cpu).unwrap();
            bench.run(1).unwrap();
            let before = cpu.counters().dispatches;
            bench.run(1).unwrap();
            assert_eq!(
                (fit.peak_bytes, fit.dispatches),
                (cpu.counters().peak_bytes, cpu.counters().dispatches - before)
            );
            assert_says(&fit, &["count memory only"]);
        }
    });
}

#[test]
fn each_part_of_a_step_is_priced_by_what_bounds_it() {
    let step = |device: &Device| {
        let x = Tensor::from_slice(&vec![0.0_f32; 1_000_000], [1000, 1000], device);
        let _kept = (x.matmul(&x), &x + 1.0);
        tefra::flush()
    };
    let fit =
        |machine: &Machine| machine::rehearse(machine, |device| step(device).and_then(|()| step(device))).unwrap();
    let (draws, machine) = (tefra::RandomState::current(), card("capacity: 11 MB", ""));
    let plain = fit(&machine);
    let parts: Vec<_> = plain.parts.iter().map(|part| (part.bound, part.ms)).collect();
    // Each kernel moves 8 MB, and the GEMM takes that time on top of its 2 ms of arithmetic.
    assert_eq!(parts, [(Bound::Transfer, 4.0), (Bound::Arithmetic, 2.08), (Bound::Bandwidth, 0.08)]);
    assert_eq!((plain.fits, plain.admission.margin, plain.step_ms), (false, Some(-1_000_000), 6.16));
    assert_says(&plain, &["bound by transfer", "unverified figures: CPU_DRAM -> Main 1 GB/s, Cores.f32"]);

    // Both kernels are of one level, and a GPU's host works beside it.
    let waiting = fit(&edited(&machine, "Cores {", "Cores { dispatch: 1 ms, submission: 2 ms, launch: 3 ms"));
    assert_eq!((waiting.device_ms, waiting.host_ms, waiting.step_ms), (9.16, 8.0, 9.16));
    let hosted = fit(&edited(&machine, "Cores {", "Cores { launch: 5 ms"));
    assert_eq!((hosted.step_ms, hosted.bound), (10.0, Bound::Latency));
    machine::rehearse(&machine, |device| Tensor::randn(1, device).is_ready().map(drop)).unwrap();
    assert_eq!(tefra::RandomState::current(), draws);
}

#[test]
fn a_step_of_seven_billion_parameters_is_traced_without_memory() {
    alone(&[], || {
        let (dry, folder) = (Device::dry().unwrap(), tempfile::tempdir().unwrap());
        let path = folder.path().join("large.trace");
        // Few layers, so that there is little to plan.
        let mut model = Llama::new(&LlamaConfig::new(32_000, 512, 2, 128, 16_384), &dry);
        let parameters = model.parameter_count() as u64;
        assert!(parameters > 6_900_000_000, "{parameters}");
        let (mut optimizer, ids) = (optim::AdamW::new(1e-4), Tensor::randint(0, 32_000, [1, 512], &dry));
        let recording = Recorder::new(&path).structure_only(true).start().unwrap();
        for _ in 0..2 {
            let loss = model.forward(&ids).flatten(0, 1).cross_entropy(&ids.flatten(0, 1));
            optimizer.step(&mut model, loss.backward()).unwrap();
            assert_says(loss.item::<f32>().unwrap_err(), &["computes nothing"]);
        }
        recording.finish().unwrap();
        let flushes = || dry.counters().plan_hits + dry.counters().plans_built;
        let (before, loss) = (flushes(), model.forward(&ids).flatten(0, 1).cross_entropy(&ids.flatten(0, 1)));
        optimizer.step(&mut model, loss.backward()).unwrap();
        assert_eq!(flushes(), before + 1, "weights and their state do not cut a step into several plans");

        let trace = Trace::open(&path).unwrap();
        let [small, large] = ["h100", "mi300x"].map(|name| trace.fit(&Machine::load(name).unwrap()).unwrap());
        // The weights and the optimizer's two moments alone take 12 bytes a parameter.
        assert!(!small.fits && small.peak_bytes > 12 * parameters && large.fits, "{small}\n{large}");
        // A weight is in three GEMMs, each of which moves its 4 bytes and does two operations for each token. The last has
        // the update fused into it, and so moves 24 bytes in their place.
        let arithmetic = parameters as f64 * (3.0 * 2.0 * 512.0 / 66.9e9 + (4.0 + 4.0 + 24.0) / 3.35e9);
        assert!((small.ms_bound_by(Bound::Arithmetic) / arithmetic - 1.0).abs() < 0.05, "{small}");
    });
}

#[test]
fn a_dry_run_counts_a_loader_as_far_ahead_as_it_can_get() {
    let peak = |left| {
        let loader = |device: &Device| Loader::new(FashionMnist::mini().train, 64).drop_last().on(device);
        let take = |loader: Loader<_>| loader.epoch_from(0, loader.batches() - left).next().unwrap().map(drop);
        machine::rehearse(&card("", ""), |device| take(loader(device))).unwrap().peak_bytes
    };
    assert!(peak(1) > 0);
    assert_eq!([peak(2), peak(6), peak(20)], [2, 6, 6].map(|batches| batches * peak(1)));
}

#[test]
fn the_largest_batch_fits_and_one_more_does_not() {
    let fit = |size, machine: &Machine| Recipe::new("mlp").batch_size(size).fit(machine).unwrap().fit;
    let machine = card(&format!("capacity: {} B", fit(40, &card("", "")).peak_bytes), "");
    let largest = Recipe::new("mlp").largest_batch(&machine).unwrap().unwrap();
    assert!(fit(largest.size, &machine).fits && !fit(largest.size + 1, &machine).fits, "{largest:?}");
    assert_eq!(Recipe::new("mlp").largest_batch(&card("capacity: 1 KiB", "")).unwrap().unwrap().size, 0);
    assert_eq!(Recipe::new("mlp").largest_batch(&card("", "")).unwrap(), None);
}

#[test]
fn a_profile_and_a_trace_show_predictions_beside_measurements() {
    alone(&[], || {
        let (device, folder, machine) = (device(), tempfile::tempdir().unwrap(), card("", ""));
        let (path, x) = (folder.path().join("run.trace"), Tensor::randn([100, 100], &device));
        let run = || profile::run(&device, || (x.matmul(&x), &x + 1.0)).unwrap().1;
        device.synchronize().unwrap();
        let recording = Recorder::new(&path).start().unwrap();
        let plain = run();
        recording.finish().unwrap();
        assert!(plain.gaps.is_empty() && !plain.to_string().contains("predicted"));

        device.set_machine(Some(&machine)).unwrap();
        for report in [run(), Trace::open(&path).unwrap().with_machine(&machine).report(..).unwrap()] {
            let product = report.gaps.iter().find(|gap| gap.kernel.starts_with("matmul")).unwrap();
            assert_eq!((product.predicted_ms, product.bound), (0.0028, "arithmetic"));
            let row = report.by_kernel.iter().find(|row| row.name == product.kernel).unwrap();
            assert_eq!((row.predicted_ms, row.ms), (Some(0.0028), product.measured_ms));
            let sizes: Vec<_> = report.gaps.iter().map(|gap| (gap.measured_ms - gap.predicted_ms).abs()).collect();
            assert!(sizes.len() >= 2 && sizes.is_sorted_by(|a, b| a >= b));
            assert_says(report, &["Largest gaps", "predicted", "unverified figures: Cores.f32"]);
        }
    });
}
