use std::io::Write;
use std::path::PathBuf;

use super::machine;
use crate::*;

/// The error is expected at `^`, which is not part of the file.
#[track_caller]
fn refused(marked: &str, parts: &[&str]) {
    let error = Machine::parse("test.vx", &marked.replace('^', "")).expect_err(marked);
    let before = &marked[..marked.find('^').unwrap()];
    let place = (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap().chars().count() + 1);
    assert_eq!(error.location().map(|at| (at.line, at.column)), Some(place), "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "expected {parts:?} in {error}");
}

#[test]
fn other_peoples_files_load_unchanged_and_give_the_worked_costs() {
    let Some(folder) = std::env::var_os("TEFRA_TEST_DATA").filter(|folder| !folder.is_empty()) else {
        return drop(writeln!(std::io::stderr(), "skipped: the test needs `machine-samples` in TEFRA_TEST_DATA"));
    };
    let folder = PathBuf::from(folder).join("machine-samples");
    let paths = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let machines: Vec<_> =
        paths.filter(|path| path.extension() == Some("vx".as_ref())).map(|path| Machine::load(path).unwrap()).collect();
    assert!(machines.len() >= 7);
    machines.iter().for_each(|sample| assert_eq!(machine(&sample.to_string()), *sample));

    let h100 = Machine::load(folder.join("h100-sxm.vx")).unwrap();
    for (from, to, cost) in [("CPU_DRAM", "HBM", 16_644_064), ("HBM", "L2", 400_390), ("L2", "SMEM", 15_671_711)] {
        assert_eq!(h100.route(from, to, Bytes(1 << 20)).unwrap().picoseconds, Some(Picoseconds(cost)));
    }
    assert_eq!(Machine::load(folder.join("node-8gpu.vx")).unwrap().peers(), 8);
}

#[test]
fn every_figure_of_the_fleet_has_a_source_or_was_measured() {
    for name in Machine::fleet() {
        let machine = Machine::load(name).unwrap();
        assert!(machine.title().is_some() && !machine.figures().is_empty());
        for figure in machine.figures() {
            assert!(figure.source.is_some() || figure.is_verified(), "{name}: {figure}");
        }
        if !name.starts_with("host") {
            let hosted = machine.with_host(&Machine::load("host-two-socket").unwrap()).unwrap();
            assert!(hosted.route("NODE1", &machine.main().name, Bytes(1)).unwrap().picoseconds.is_some(), "{name}");
            assert!(hosted.multiprocessors().is_some(), "{name}");
        }
    }
    assert_eq!(["h100", "h100-x2", "h100-x8"].map(|name| Machine::load(name).unwrap().peers()), [1, 2, 8]);
    assert!(Machine::load("h10").unwrap_err().to_string().contains("did you mean `h100`?"));
}

#[test]
fn a_measurement_is_kept_beside_the_declared_value() {
    let h100 = Machine::load("h100").unwrap();
    let route = |machine: &Machine| machine.route("CPU_DRAM", "HBM", Bytes(46 * 63_000)).unwrap();
    assert_eq!(route(&h100).picoseconds, Some(Picoseconds(46_000_000)));
    assert_eq!(route(&h100).unverified, ["CPU_DRAM -> HBM 63 GB/s (measured: 46 GB/s)"]);
    let measured = h100.as_measured().with_host(&Machine::load("host-desktop").unwrap()).unwrap();
    assert_eq!(route(&measured).picoseconds, Some(Picoseconds(63_000_000)));
    assert!(route(&measured).unverified.is_empty());
}

#[test]
fn units_are_exact() {
    for (text, bytes) in [
        ("1.5 KiB", 1536),
        ("1.1kB", 1100),
        ("3.35 TB", 3_350_000_000_000),
        ("9007.199254740993 TB", (1 << 53) + 1),
        ("0.0009765625 KiB", 1),
        ("1.000000000000000000000000000000000000000000 B", 1),
        ("18446744073709551615", u64::MAX),
    ] {
        assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
    }
    refused("Memory A { capacity: ^1.1 KiB }", &["not a whole number of B", "smaller unit"]);
    refused("Memory A { capacity: ^1e9 B }", &["exponent"]);
    refused("Memory A { capacity: ^-1 B }", &["negative"]);
    refused("Memory A { capacity: ^16384 PiB }", &["too large"]);
    refused("Memory A { capacity: ^80 gib }", &["case-sensitive", "GiB"]);
    refused("Memory A { capacity: ^80 scope: sm }", &["no unit"]);
    refused("Memory A { bandwidth: ^1,008 GB/s }", &["comma"]);
    refused("Memory A { bandwidth: 8 GB^}", &["`/s` or `/cyc`"]);
}

#[test]
fn errors_give_their_location_and_a_fix() {
    refused("// é\nMemory A {\n\t^capcity: 1 B }", &["did you mean `capacity`?", "test.vx:3:2"]);
    refused("^Memroy A {}", &["did you mean `Memory`?"]);
    refused("Memory A { scope: ^block }", &["expected one of device, sm, cta, thread"]);
    refused("Memory A { node: 0 ^node: 1 }", &["twice"]);
    refused("Memory A { node: 0\n^Memory B {}", &["`}` to close `A`"]);
    refused("Memory A { node: 0^", &["ends early"]);
    refused("Memory A { within: ^B }", &["Memory::"]);
    refused("Topology ^T { arch: x }", &["add `memory:"]);
    refused("// nothing^", &["declares no memory"]);
    refused("Memory A {} Evidence { source [^A.capacity]: \"x\" }", &["not declared"]);
}

#[test]
fn each_validation_rule_has_a_file_that_breaks_it() {
    refused("Memory A { ^within: Memory::B } Memory B { within: Memory::A }", &["cycle: A in B in A"]);
    refused("Memory HBM {} Memory A { within: Memory::^HMB }", &["not declared", "`HBM`"]);
    refused("Topology T { memory: Memory::^Main }", &["not declared"]);
    let outer = "Memory A { capacity: 1 KiB, scope: sm, bandwidth: 1 GB/s } Memory B { within: Memory::A }";
    refused(&format!("{outer} Memory C {{ within: Memory::B, ^capacity: 1025 B }}"), &["more than the 1 KiB of `A`"]);
    refused(&format!("{outer} Memory C {{ within: Memory::B, ^scope: device }}"), &["wider"]);
    for field in ["capacity: ^0 B", "granule: ^0 B", "bandwidth: ^0.0 GB/s", "clock: ^0 Hz", "replicas: ^0"] {
        refused(&format!("Memory A {{ {field} }}"), &["zero"]);
    }
    let topology =
        format!("{outer} Memory C {{ within: Memory::A, bandwidth: 2 GB/s }} Topology T {{ memory: Memory::A");
    refused(&format!("{topology} transfer Memory::CPU_DRAM -> Memory::A : ^0 B/s }}"), &["zero"]);
    refused(&format!("{topology} ^visible: [Memory::B] }}"), &["add `Memory::A`"]);
    for cost in ["1 GB/s", "300", "shared"] {
        refused(&format!("{topology} ^transfer Memory::A -> Memory::C : {cost} }}"), &["two costs"]);
        machine(&format!("{topology} transfer Memory::A -> Memory::B : {cost} }}"));
    }
    refused(&format!("{topology} transfer Memory::A -> Memory::B ^transfer Memory::A -> Memory::B }}"), &["twice"]);
    refused("Memory A {}\nMemory ^A {}", &["twice, first at test.vx:1:8"]);

    let host = Machine::parse("host.vx", "\nMemory A {}").unwrap();
    let error = machine("Memory A {}").with_host(&host).unwrap_err().to_string();
    assert!(error.starts_with("host.vx:2:8: `Memory A` is declared twice, first at test.vx:1:8"), "{error}");
}

#[test]
fn scope_and_visibility_are_inherited() {
    let machine = machine(
        "Memory C { within: Memory::B } Memory B { within: Memory::A scope: sm } Memory A {} Memory D {}
         Topology T { levels: [ a( b : 1 ) , c ] memory: Memory::A }",
    );
    assert_eq!(machine.space("Memory::C").unwrap().scope, Scope::Sm);
    assert_eq!(machine.topologies()[0].visible, ["C", "B", "A"]);
    assert_eq!(machine.topologies()[0].kept["levels"], "[a(b: 1), c]");
    assert!(machine.allows("f64"));
}

#[test]
fn a_byte_order_mark_and_any_line_endings_are_accepted() {
    let text = "// a comment\nMemory A {\n capacity: 1 KiB // another\n}\n";
    for ending in ["\r\n", "\r"] {
        assert_eq!(machine(&format!("\u{feff}{}", text.replace('\n', ending))), machine(text));
    }
    refused("Memory A {\r\n  ^size: 1 B }", &[]);
}

#[test]
fn size_and_nesting_have_limits() {
    let error = |text: String| Machine::parse("test.vx", &text).unwrap_err().to_string();
    assert!(error(" ".repeat(MAX_FILE_BYTES + 1)).contains("over 1048576 bytes"));
    assert!(error(format!("Topology T {{ levels: {}", "[".repeat(10_000))).contains("over 16 deep"));
    assert!(error((0..=MAX_BLOCKS).map(|n| format!("Memory M{n} {{}}")).collect()).contains("over 256 blocks"));
    let links = "transfer Memory::A -> Memory::B ".repeat(MAX_TRANSFERS + 1);
    assert!(error(format!("Topology T {{ {links} }}")).contains("over 4096 transfers"));
    let chain = |depth| {
        (1..depth).fold("Memory M0 {}".into(), |text: String, n| {
            format!("{text} Memory M{n} {{ within: Memory::M{} }}", n - 1)
        })
    };
    machine(&chain(MAX_DEPTH));
    assert!(error(chain(MAX_DEPTH + 1)).contains("over 16 deep"));
}

#[test]
fn a_built_machine_equals_its_file_and_is_validated_like_one() {
    let build = |shared_bytes| {
        let mut builder = MachineBuilder::default();
        builder.space("Main").capacity = Some(Bytes(4096));
        let shared = builder.space("Shared");
        (shared.within, shared.scope, shared.capacity) = (Some("Main".into()), Scope::Sm, Some(Bytes(shared_bytes)));
        builder.link("CPU_DRAM", "Main", Cost::Rate(Bytes(1000)));
        builder.measured("Main.capacity", Quantity::Size(Bytes(4096)), "by a test");
        builder.build("built", Some("Card"))
    };
    let file = machine(
        "Memory Main { capacity: 4 KiB } Memory Shared { within: Memory::Main, scope: sm, capacity: 1 KiB }
         Topology Card { memory: Memory::Main, transfer Memory::CPU_DRAM -> Memory::Main : 1 kB/s }
         Evidence { measured Main.capacity: 4 KiB \"by a test\" }",
    );
    let (built, host) = (build(1024).unwrap(), Machine::load("host-desktop").unwrap());
    assert_eq!(built, file);
    assert_eq!(built.with_host(&host).unwrap(), file.with_host(&host).unwrap());
    assert!(build(8192).unwrap_err().to_string().contains("more than the 4 KiB of `Main`"));
}
