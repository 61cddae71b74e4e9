//! Training under `mpirun`. The ignored tests need Open MPI and a build with the feature: `tests/run-mpi` runs them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::{expect_error, expect_status, has_vulkan, json, stripes, tefra};

/// A program of the build with MPI.
fn built(program: &str) -> PathBuf {
    Path::new(&std::env::var_os("TEFRA_MPI_BUILD").expect("tests/run-mpi sets TEFRA_MPI_BUILD")).join(program)
}

/// These words, the first of which is a program of that build, on several ranks. A job that hangs is ended.
fn mpirun(ranks: usize, words: &str) -> Command {
    let (mut command, mut words) = (Command::new("mpirun"), words.split_whitespace());
    command.args(["--oversubscribe", "--bind-to", "none", "--timeout", "900", "-n", &ranks.to_string()]);
    command.arg(built(words.next().unwrap())).args(words).env("TEFRA_THREADS", "1").stdin(Stdio::null());
    command
}

fn number(result: &Value, key: &str) -> f64 {
    result[key].as_f64().unwrap_or_else(|| panic!("no {key} in {result}"))
}

#[test]
fn a_build_without_mpi_does_not_train_copies_under_a_launcher() {
    let data = stripes(4, 4);
    let under = |variable: &str, value: &str| {
        let mut command = tefra("train mlp --data . --device cpu --steps 1");
        command.current_dir(data.path()).env(variable, value);
        command
    };
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"] {
        expect_error(1, &mut under(variable, "4"), &[variable, "built without MPI", "--features mpi"]);
    }
    assert_eq!(json(&mut under("OMPI_COMM_WORLD_SIZE", "1"))["ranks"], 1);
    assert_eq!(json(under("SLURM_STEP_NUM_TASKS", "4").env("TEFRA_ALONE", "1"))["ranks"], 1);
}

#[test]
fn a_recorded_step_is_predicted_on_up_to_1024_ranks() {
    let data = stripes(8, 8);
    let here = |words: &str| {
        let mut command = tefra(words);
        command.current_dir(data.path());
        command
    };
    json(&mut here("train cnn --data . --device cpu --steps 3 --record run.trace"));
    let fit = |flags: &str| here(&format!("machine fit run.trace --machine h100-x8 {flags}"));
    let [alone, node, most, halved] =
        ["", "--ranks 8", "--ranks 1024", "--ranks 1024 --reduce-as bf16"].map(|flags| json(&mut fit(flags)));
    assert!(most["prediction"] == true && most["ranks"] == 1024 && most["nodes"] == 128, "{most}");
    // Three convolutions, and a layer for three classes.
    assert_eq!(most["gradient_bytes"], 4 * (320 + 18_496 + 73_856 + 387));
    assert!([&alone, &node, &halved, &most].map(|fit| number(fit, "step_ms")).is_sorted_by(|a, b| a < b));
    assert!(
        expect_status(0, &mut fit("--ranks 64"))
            .stdout
            .contains("64 on 8 nodes, each with this batch. This is a prediction")
    );
    let recipe = json(&mut here("machine fit resnet18 --data . --machine h100-x2 --ranks 2"));
    assert!(recipe["ranks"] == 2 && recipe["largest_batch"] == 20, "{recipe}");
    expect_error(2, &mut fit("--ranks 1025"), &["1..=1024"]);
    expect_error(2, &mut fit("--reduce-as bf16"), &["only with --ranks"]);
    expect_error(1, &mut here("machine fit run.trace --machine h100 --ranks 2"), &["2 ranks need a network"]);
}

fn follows_one_process(device: &str, is_small: bool) {
    for ranks in [2, 4] {
        let printed = expect_status(
            0,
            mpirun(ranks, if is_small { "follow small" } else { "follow" }).env("TEFRA_DEVICE", device),
        );
        print!("{device}: {}", printed.stdout);
        let result: Value = serde_json::from_str(&printed.stdout).unwrap();
        assert!(result["ranks"] == ranks && result["identical"] == true);
        assert!(number(&result, "gradients") <= 1e-5);
        assert!(is_small || (1e-4..2.0 / 256.0).contains(&number(&result, "bf16_gradients")));
        assert!((number(&result, "loss") - number(&result, "loss_alone")).abs() <= 1e-3);
    }
}

#[test]
#[ignore = "needs MPI"]
fn two_and_four_ranks_follow_one_process_on_the_cpu() {
    follows_one_process("cpu", false);
}

#[test]
#[ignore = "needs MPI"]
fn two_and_four_ranks_follow_one_process_on_vulkan() {
    if has_vulkan() {
        follows_one_process("vulkan", std::env::var_os("TEFRA_LONG").is_none());
    }
}

#[test]
#[ignore = "needs MPI"]
fn the_command_prints_one_result_which_is_that_of_one_process() {
    let data = stripes(8, 8);
    fs::write(data.path().join("poem.txt"), "the rain in spain stays mainly in the plain\n".repeat(20)).unwrap();
    let runs = [
        ("train cnn --data . --batch-size 7 --steps 20", "accuracy"),
        ("train gpt-tiny --data poem.txt --context 8 --batch-size 4 --steps 3", "val_loss"),
    ];
    for (words, metric) in runs {
        let alone = json(tefra(words).current_dir(data.path()));
        let printed = expect_status(0, mpirun(3, &format!("tefra {words} --json")).current_dir(data.path()));
        let shared: Value = serde_json::from_str(&printed.stdout).unwrap();
        assert!(shared["ranks"] == 3 && printed.stderr.matches("shared among 3 ranks").count() == 1);
        for key in ["loss", metric] {
            assert!((number(&shared, key) - number(&alone, key)).abs() <= 1e-3, "{shared}\n{alone}");
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn ranks_that_disagree_or_fail_end_the_job_with_the_cause() {
    let mut plain = Command::new("mpirun");
    plain.args(["--oversubscribe", "-n", "2"]).arg(tefra("").get_program()).args(["train", "mlp"]);
    expect_error(1, plain.stdin(Stdio::null()), &["one of 2 (OMPI_COMM_WORLD_SIZE is set)", "built without MPI"]);

    let shapes = "rank 0 has `out.weight` as f32[10, 1152], and rank 1 has `out.weight` as f32[11, 1152]";
    expect_error(1, &mut mpirun(2, "follow misshapen"), &[shapes]);

    let (ours, theirs) = (stripes(4, 4), stripes(4, 5));
    let beside = |data: &Path| {
        let mut command = mpirun(1, "tefra train mlp --data");
        command.arg(ours.path()).args([":", "-n", "1"]).arg(built("tefra")).args(["train", "mlp", "--data"]).arg(data);
        command
    };
    expect_error(1, &mut beside(theirs.path()), &["the ranks disagree", "rank 1 has data_checksum"]);
    expect_error(1, &mut beside(&ours.path().join("absent")), &["error: rank 1 failed: ", "absent"]);
    expect_error(
        1,
        &mut mpirun(2, "tefra train mlp --batch-size 1"),
        &["error: the batch size is 1; expected at least 2"],
    );
}

/// The process of a rank, among the children of `mpirun`.
#[cfg(target_os = "linux")]
fn process_of(launcher: u32, rank: usize) -> String {
    let is_it = |process: &String| {
        let read = |file| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{process}/{file}")).unwrap_or_default()).into_owned()
        };
        read("status").contains(&format!("PPid:\t{launcher}\n"))
            && read("environ").contains(&format!("OMPI_COMM_WORLD_RANK={rank}\0"))
    };
    let mut processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().display().to_string());
    processes.find(is_it).expect("the rank is running")
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs MPI"]
fn a_killed_rank_ends_the_job_and_the_run_resumes_under_another_number_of_ranks() {
    use std::time::{Duration, Instant};

    use tefra::nn::StateDict;

    const RUN: &str =
        "train mlp --data . --batch-size 6 --steps 100000000 --learning-rate 1e-4 --save-every 1 --out run";
    let data = stripes(6, 6);
    let checkpoint = data.path().join("run/checkpoint.safetensors");
    let saved_step = || {
        let state = StateDict::load(&checkpoint, &tefra::Device::cpu().unwrap()).unwrap();
        state.metadata("step").unwrap().parse::<usize>().unwrap()
    };
    // Signals a rank once the run has got on, and returns what the job printed.
    let stop = |ranks: usize, words: &str, rank: usize, signal: &str| {
        let goal = if checkpoint.exists() { saved_step() + 3 } else { 3 };
        let mut command = mpirun(ranks, words);
        let mut job = command.current_dir(data.path()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while !(checkpoint.exists() && saved_step() >= goal) {
            assert!(job.try_wait().unwrap().is_none(), "{:?}", job.wait_with_output());
            std::thread::sleep(Duration::from_millis(20));
        }
        let (kill, start) = (format!("kill -{signal} {}", process_of(job.id(), rank)), Instant::now());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let output = job.wait_with_output().unwrap();
        println!("the job ended {:.1?} after SIG{signal} to rank {rank} of {ranks}", start.elapsed());
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    // The second victim is the one that writes the checkpoints.
    for (ranks, words, rank) in [(2, &*format!("tefra {RUN}"), 1), (3, "tefra train --resume run", 0)] {
        let (status, said) = stop(ranks, words, rank, "KILL");
        assert!(status == Some(137) && said.contains(&format!("rank {rank} ")) && said.contains("signal 9"), "{said}");
    }
    let before = saved_step();
    let (status, said) = stop(2, "tefra train --resume run", 1, "TERM");
    assert!(status == Some(130) && said.contains(&format!("after step {before}\n")), "{said}");
    assert!(said.contains(&format!("after step {} of 100000000; continue with", saved_step())), "{said}");
}

#[test]
#[ignore = "needs MPI"]
fn the_traces_merge_to_show_the_straggler_and_one_replays_alone() {
    let folder = tempfile::tempdir().unwrap();
    let here = |words: &str| {
        let mut command = tefra(words);
        command.current_dir(folder.path());
        command
    };
    expect_status(0, mpirun(3, "follow slow").env("TEFRA_RECORD", "run.trace").current_dir(folder.path()));
    let merged =
        json(&mut here("trace merge run.rank2.trace run.rank0.trace run.rank1.trace --steps 2- --out all.json"));
    assert!(merged["straggler"] == 2 && merged["ranks"][0]["steps"] == 3, "{merged}");

    let timeline: Value = serde_json::from_slice(&fs::read(folder.path().join("all.json")).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let named = |name: &str| events.iter().filter(|event| event["args"]["name"] == name).count();
    assert_eq!([named("Rank 0: Host"), named("Rank 2, the straggler: Host"), named("collectives")], [1, 1, 3]);

    assert_eq!(json(&mut here("trace show run.rank1.trace"))["rank"], 1);
    assert_eq!(json(&mut here("trace replay run.rank1.trace --check"))["passed"], true);
    let report = json(&mut here("trace report run.rank1.trace --steps 2"));
    let is_sum = |decision: &&Value| decision["chosen"].as_str().unwrap().starts_with("all-reduce bucket");
    assert_eq!(report["decisions"].as_array().unwrap().iter().filter(is_sum).count(), 2, "{}", report["decisions"]);
    assert!(report["host"].as_array().unwrap().iter().any(|row| row["activity"] == "ranks"));

    expect_status(
        0,
        mpirun(2, "tefra train mlp --steps 2 --reduce-as bf16 --record other.trace").current_dir(folder.path()),
    );
    assert!(json(&mut here("trace report other.rank0.trace"))["decisions"].to_string().contains("bytes of bf16"));
    json(&mut here("train mlp --steps 2 --record alone.trace"));
    let refusals = [
        (1, "other.rank1.trace", "another job"),
        (1, "run.rank0.trace", "it is of rank 0, and so is"),
        (1, "alone.trace", "not recorded by one of several ranks"),
        (1, "run.rank1.trace --steps 9", "not step 9"),
        (2, "run.rank1.trace --out run.rank1.trace", "would overwrite"),
    ];
    for (status, words, message) in refusals {
        expect_error(status, &mut here(&format!("trace merge run.rank0.trace {words}")), &[message]);
    }
    let partial = json(&mut here("trace merge run.rank0.trace run.rank1.trace"));
    assert!(partial["notices"][0].as_str().unwrap().starts_with("Only 2 of 3 ranks"));
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_hangs_is_named_and_ends_the_job() {
    let printed = expect_status(1, mpirun(3, "follow hangs").env("TEFRA_RANK_TIMEOUT", "10"));
    assert_eq!(printed.stderr.matches("error: rank 2 did not come").count(), 1, "{}", printed.stderr);
}
