//! Random hardware and random requests, against a reference that shares no code with the grouping.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Probe;

/// Each counter takes some of the registers of each of three blocks, and a block has four.
#[derive(Debug)]
struct Hardware(Vec<[u32; 3]>);

impl Hardware {
    fn passes(&self, counters: &[u32]) -> u32 {
        let needs = |block: usize| counters.iter().map(|&index| self.0[index as usize][block]).sum::<u32>();
        (0..3).map(|block| needs(block).div_ceil(4)).max().unwrap()
    }

    fn conflicts(&self, metrics: &[&Metric]) -> bool {
        let any = |names: &[&str]| metrics.iter().any(|metric| names.iter().any(|name| metric.name.starts_with(name)));
        let index = |metric: &&Metric| if let Probe::Counter(index) = metric.probe { Some(index) } else { None };
        let counters: Vec<_> = metrics.iter().filter_map(index).collect();
        let (long, short): (Vec<u32>, Vec<u32>) = counters.iter().partition(|&&index| self.passes(&[index]) > 1);
        let ways = [
            any(&["time.overlapped"]),
            any(&["time.isolated", "rate."]),
            any(&["timers.", "pipeline."]),
            !long.is_empty(),
            !short.is_empty(),
        ];
        ways.iter().filter(|&&needed| needed).count() > 1 || self.passes(&short) > 1
    }

    /// By trying every subset.
    fn fewest(&self, lists: &[&[Metric]]) -> usize {
        let fits = |subset: usize| {
            let members = (0..lists.len()).filter(|at| subset >> at & 1 == 1).flat_map(|at| lists[at]);
            !self.conflicts(&members.collect::<Vec<_>>())
        };
        let fits: Vec<_> = (0..1 << lists.len()).map(fits).collect();
        let mut fewest = vec![0];
        for all in 1..fits.len() {
            let parts = std::iter::successors(Some(all), |part| Some((part - 1) & all).filter(|&part| part > 0));
            fewest.push(parts.filter(|&part| fits[part]).map(|part| fewest[all ^ part] + 1).min().unwrap());
        }
        fewest[fits.len() - 1]
    }
}

/// One counter in ten needs more registers than a block has.
fn hardware(counters: usize) -> impl Strategy<Value = Hardware> {
    let extra = prop_oneof![9 => Just(1), 1 => Just(5)];
    let counter = ([0..4_u32, 0..4, 0..4], 0..3_usize, extra).prop_map(|(registers, block, extra)| {
        let mut registers = registers.map(|count| count.saturating_sub(1));
        registers[block] += extra;
        registers
    });
    vec(counter, counters).prop_map(Hardware)
}

/// Some of the standard metrics and of those of a driver with this many counters, in any order.
fn requests(counters: u32, count: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Metric>> {
    use Probe::*;
    let standard = [Isolated, Overlapped, Invocations, Ticks, Imbalance, Tail, Flops, Bytes, FlopRate, ByteRate];
    let mut offered = standard.map(Metric::standard).to_vec();
    Metric::add_from_driver(&mut offered, Compiler("Registers".into()), ["Registers", "", ""], false);
    for index in 0..counters {
        Metric::add_from_driver(&mut offered, Counter(index), ["Busy (%)", "", ""], true);
    }
    subsequence(offered, count).prop_shuffle()
}

/// Every metric lands in one set, no set has a conflict, and up to nine metrics need the fewest replays possible.
fn check_grouping(hardware: &Hardware, metrics: &[Metric], list_length: usize) {
    enable();
    let (guard, passes) = (CollectionGuard::take().unwrap(), &|counters: &[u32]| hardware.passes(counters));
    // Groups from one list, and from several, which only sets can bring together.
    for length in [metrics.len().max(1), list_length] {
        let groups: Vec<_> = metrics.chunks(length).flat_map(|list| groups(list, "g", "", passes, &guard)).collect();
        let sets: Vec<_> = sets(&groups, passes).iter().map(Set::metrics).collect();
        for metric in metrics {
            assert_eq!(sets.iter().flatten().filter(|other| other.name == metric.name).count(), 1);
        }
        assert_eq!(sets.iter().flatten().count(), metrics.len());
        assert!(!sets.iter().any(|set| hardware.conflicts(&Vec::from_iter(set))), "{sets:?}");
        if metrics.len() < 10 {
            let lists: Vec<_> = match length == metrics.len() {
                true => metrics.chunks(1).collect(),
                false => groups.iter().map(Group::metrics).collect(),
            };
            assert_eq!(sets.len(), hardware.fewest(&lists));
        }
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() }
}

#[test]
fn a_few_metrics_are_collected_without_conflicts_in_the_fewest_replays() {
    proptest!(seeded(300), |(hardware in hardware(10), metrics in requests(10, 0..10), length in 1..4_usize)| {
        check_grouping(&hardware, &metrics, length);
    });
}

#[test]
fn many_metrics_are_each_collected_once_without_conflicts() {
    proptest!(seeded(3), |(hardware in hardware(60), metrics in requests(60, 64..71), length in 1..4_usize)| {
        check_grouping(&hardware, &metrics, length);
    });
}

#[test]
fn the_search_beats_first_fit() {
    let sizes = [2, 2, 3, 3];
    let parts = partition::partition(4, |part| part.iter().map(|&item| sizes[item]).sum::<u32>() <= 5);
    assert_eq!(parts, [[0, 2], [1, 3]]);
}
