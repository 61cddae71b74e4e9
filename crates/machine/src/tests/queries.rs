use super::machine;
use crate::*;

const CARD: &str = "
    Memory Main { capacity: 80 GiB, bandwidth: 3.35 TB/s }
    Memory Cache { within: Memory::Main, capacity: 50 MiB, bandwidth: 12 TB/s, managed: cached }
    Memory Scratch { within: Memory::Cache, capacity: 228 KiB, bandwidth: 128 B/cyc, clock: 1.98 GHz,
                     replicas: 132, granule: 1 KiB, scope: sm }
    Topology Card { memory: Memory::Main, transfer Memory::CPU_DRAM -> Memory::Main : 63 GB/s,
                    transfer Memory::Main -> Memory::Cache, transfer Memory::Cache -> Memory::Scratch sync copy_engine }";

fn cost(machine: &Machine, from: &str, to: &str, bytes: u64) -> Option<u64> {
    machine.route(from, to, Bytes(bytes)).unwrap().picoseconds.map(|time| time.0)
}

#[test]
fn costs_are_exact_to_the_picosecond() {
    let card = machine(CARD);
    let costs = [("CPU_DRAM", "Main", 16_644_064), ("Main", "Cache", 400_390), ("Cache", "Scratch", 15_671_711)];
    costs.iter().for_each(|&(from, to, time)| assert_eq!(cost(&card, from, to, 1 << 20), Some(time)));
    assert_eq!(cost(&card, "CPU_DRAM", "Memory::Scratch", 1 << 20), Some(costs.iter().map(|cost| cost.2).sum()));
    // One byte takes a whole cycle, 506 ps, after 12 at the cache.
    assert_eq!(cost(&card, "Cache", "Scratch", 1), Some(518));
    assert_eq!(cost(&card, "Main", "Main", 5), Some(0));
    let streamed = machine(&CARD.replace("scope: sm", "scope: sm, crossing: streamed"));
    assert_eq!(cost(&streamed, "Cache", "Scratch", 1 << 20), Some(11_534_337));
    assert!(card.route("CPU_DRAM", "Main", Bytes(u64::MAX)).unwrap_err().to_string().contains("takes over"));
}

#[test]
fn an_ancestor_is_charged_only_if_it_is_an_end() {
    let machine = machine(
        "Memory Top { bandwidth: 1 B/s } Memory A { within: Memory::Top, bandwidth: 1 TB/s }
         Memory B { within: Memory::Top, bandwidth: 500 GB/s }
         Topology T { memory: Memory::Top transfer Memory::A -> Memory::B transfer Memory::B -> Memory::Top }",
    );
    assert_eq!(cost(&machine, "A", "B", 1), Some(3));
    assert_eq!(cost(&machine, "B", "Top", 1), Some(1_000_000_000_002));
}

#[test]
fn a_route_is_the_cheapest_priced_one_or_else_the_lightest() {
    let with = |links: &[(&str, &str, &str)]| {
        let links = links.iter().map(|(from, to, cost)| format!("transfer Memory::{from} -> Memory::{to} {cost}\n"));
        let links: String = links.collect();
        machine(&format!("Memory A {{}} Memory B {{}} Memory C {{}} Topology T {{ {links} memory: Memory::A }}"))
    };
    let hops = |machine: Machine| machine.route("A", "C", Bytes(1000)).unwrap().hops.len();
    assert_eq!(hops(with(&[("A", "C", ": 1 GB/s"), ("A", "B", ": 3 GB/s"), ("B", "C", ": 3 GB/s")])), 2);
    assert_eq!(hops(with(&[("A", "C", ": 2 GB/s"), ("A", "B", ": 3 GB/s"), ("B", "C", ": 3 GB/s")])), 1);
    assert_eq!(hops(with(&[("A", "C", ": 1"), ("A", "B", ": 1 B/s"), ("B", "C", ": shared")])), 2);
    assert_eq!(hops(with(&[("A", "C", ": 300 sync"), ("A", "B", ": 100"), ("B", "C", ": 100")])), 2);
    assert_eq!(hops(with(&[("A", "C", ": 150"), ("A", "B", ": 100"), ("B", "C", ": 100")])), 1);

    let unpriced = with(&[("A", "C", "")]);
    let route = unpriced.route("A", "C", Bytes(1)).unwrap();
    assert!(route.picoseconds.is_none() && route.to_string().contains("no space contains both A and C"));
    assert!(unpriced.route("C", "A", Bytes(1)).unwrap_err().to_string().contains("no route from C to A"));
    let clockless = machine(&CARD.replace("clock: 1.98 GHz,", ""));
    assert!(clockless.route("Main", "Scratch", Bytes(1)).unwrap().to_string().contains("Scratch has no clock"));
}

#[test]
fn admission_rounds_each_tensor_and_counts_one_replica() {
    let card = machine(CARD);
    let full = card.admit("Scratch", vec![Bytes(1); 228]).unwrap();
    assert!(full.fits && full.margin == Some(0));
    let over = card.admit("Scratch", vec![Bytes(1); 229]).unwrap();
    assert_eq!((over.admitted, over.required, over.available), (false, Bytes(229 << 10), Some(Bytes(228 << 10))));
    assert!(over.margin == Some(-1024) && over.to_string().contains("the margin is -1.00 KiB (-1024 bytes)"));
    assert!(card.admit("CPU_DRAM", [Bytes(u64::MAX)]).unwrap().fits);
    assert!(card.admit("Scratch", [Bytes(u64::MAX)]).is_err());
    let lenient = machine("Memory A { capacity: 1 B overcommit }").admit("A", [Bytes(2)]).unwrap();
    assert!(lenient.admitted && !lenient.fits);
}

#[test]
fn a_kernel_takes_the_longer_of_its_arithmetic_and_its_memory_and_a_gemm_both() {
    let card = machine(&format!("{CARD} Compute Cores {{ f32: 1 TFLOP/s, bf16: 4 TFLOP/s, product: 1 ns }}"));
    let price = |machine: &Machine, kernel, dtype, flops, bytes| {
        let Price { start, time, bound, gaps, .. } = machine.price(Work { kernel, dtype, flops, epilogue: 0, bytes });
        ((start + time).0, bound, gaps.concat())
    };
    assert_eq!(price(&card, Kernel::Gemm, "bf16", 40_000, 12), (11_001, Bound::Arithmetic, String::new()));
    assert_eq!(price(&card, Kernel::Gemm, "f32", 10, 12), (1011, Bound::Arithmetic, String::new()));
    assert_eq!(price(&card, Kernel::Other, "f32", 10, 12_000), (1000, Bound::Bandwidth, String::new()));
    assert_eq!(price(&card, Kernel::Other, "f32", 10, 335_000_000).0, 100_000_000);
    assert!(price(&card, Kernel::Gemm, "i8", 1, 1).2.contains("no rate for i8"));
    let (time, _, gaps) = price(&machine(CARD), Kernel::Gemm, "f32", 1 << 40, 12_000);
    assert!(time == 1000 && gaps.contains("memory only"));
}

#[test]
fn a_half_gemm_on_hopper_takes_the_longest_of_its_arithmetic_its_epilogue_and_its_memory() {
    let hopper = machine(
        "Memory HBM { capacity: 1 GiB, bandwidth: 1 TB/s }
         Memory SMEM { within: Memory::HBM, scope: sm, capacity: 48 KiB, replicas: 132 }
         Topology Device { memory: Memory::HBM }
         Compute Cores { f32: 1 TFLOP/s, bf16: 500 TFLOP/s }",
    );
    let time = |dtype, epilogue, bytes| {
        hopper.price(Work { kernel: Kernel::Gemm, dtype, flops: 50_000, epilogue, bytes }).time.0
    };
    assert_eq!([time("bf16", 20, 30), time("bf16", 200, 30), time("bf16", 20, 300)], [100, 200, 300]);
    assert_eq!(time("f32", 20, 30), 50_050);
}

#[test]
fn each_kind_of_arithmetic_goes_at_its_own_rate() {
    let rates =
        "f32: 1 TFLOP/s, bf16: 8 TFLOP/s, bf16_attention: 2 TFLOP/s, convolution: 4 TFLOP/s, elementwise: 500 GFLOP/s";
    let card = machine(&format!("{CARD} Compute Cores {{ {rates} }}"));
    let time = |kernel, dtype, epilogue| card.price(Work { kernel, dtype, flops: 8000, epilogue, bytes: 0 }).time.0;
    assert_eq!([time(Kernel::Attention, "bf16", 0), time(Kernel::Attention, "f32", 0)], [4000, 8000]);
    assert_eq!([time(Kernel::Convolution, "bf16", 0), time(Kernel::Convolution, "f32", 0)], [1000, 2000]);
    assert_eq!(time(Kernel::Gemm, "bf16", 100), 1200);
}

#[test]
fn of_equally_cheap_routes_the_one_with_fewest_hops_wins_and_then_the_first_declared() {
    let hops = |links: &[&str]| {
        let transfer = |link: &&str| format!("transfer Memory::{} -> Memory::{} : shared ", &link[..1], &link[1..]);
        let links: String = links.iter().map(transfer).collect();
        let text = format!(
            "Memory A {{}} Memory B {{}} Memory C {{}} Memory D {{}} Topology T {{ memory: Memory::A {links} }}"
        );
        machine(&text).route("A", "D", Bytes(1)).unwrap().hops.into_iter().map(|hop| hop.to).collect::<String>()
    };
    assert_eq!(hops(&["AB", "BD", "AD"]), "D");
    assert_eq!(hops(&["AB", "AC", "CD", "BD"]), "CD");
    assert_eq!(hops(&["AB", "AC", "BD", "CD"]), "BD");
}
