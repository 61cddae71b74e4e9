//! Properties of random machine files, and of mutations of them.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

use super::machine;
use crate::*;

const MAX_SPACES: usize = 7;

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    })
}

/// A positive number of any magnitude, often a round one.
fn figure() -> impl Strategy<Value = u64> {
    (0..30_u32, any::<u64>(), select(&[1, 1000, 1024, 125_000, 1 << 30][..]))
        .prop_map(|(bits, number, unit)| (number % (1 << bits) + 1) * unit)
}

/// Nothing, or the text with a separator after it.
fn maybe(text: impl Strategy<Value = String> + 'static) -> BoxedStrategy<String> {
    let separated = option::of((text, select(&[" ", ", ", "\n", " // note\n"][..])));
    separated.prop_map(|text| text.map_or(String::new(), |(text, separator)| text + separator)).boxed()
}

/// A space, before its capacity and its scope are limited to its parent's.
#[derive(Clone, Debug)]
struct SpaceSpec {
    parent: Index,
    capacity: Option<u64>,
    scope: Option<Index>,
    other_fields: Vec<String>,
    first_field: Index,
}

fn space() -> impl Strategy<Value = SpaceSpec> {
    let other_fields = vec![
        maybe(
            (figure(), figure())
                .prop_map(|(granule, alignment)| format!("granule: {granule} B alignment: {alignment}B")),
        ),
        maybe((figure(), select(&["s", "cyc"][..])).prop_map(|(bytes, per)| format!("bandwidth: {bytes} B/{per}"))),
        maybe(figure().prop_map(|hertz| format!("clock: {hertz} Hz"))),
        maybe((1..=200).prop_map(|count| format!("replicas: {count}"))),
        maybe((0..3, select(&["cached", "explicit"][..])).prop_map(|(node, by)| format!("node: {node} managed: {by}"))),
        maybe(Just("crossing: streamed".into())),
        maybe(Just("overcommit".into())),
    ];
    (any::<Index>(), option::of(figure()), any::<Option<Index>>(), other_fields, any::<Index>()).prop_map(
        |(parent, capacity, scope, other_fields, first_field)| SpaceSpec {
            parent,
            capacity,
            scope,
            other_fields,
            first_field,
        },
    )
}

/// The cost and the flags of a transfer, if there is one.
fn link() -> impl Strategy<Value = Option<(String, String)>> {
    let cost = prop_oneof![
        Just(String::new()),
        figure().prop_map(|rate| format!(": {rate} B/s")),
        (0..500).prop_map(|weight| format!(": {weight}")),
        Just(": shared".into()),
    ];
    option::of((cost, maybe(select(&["", "sync", "relaxed copy_engine"][..]).prop_map(String::from))))
}

/// A valid file, and the capacity of each of its spaces.
fn valid_file() -> impl Strategy<Value = (String, Vec<Option<Bytes>>)> {
    let extras = maybe(Just("dtypes: [f32 i8], chip: \"a \\\" b\" levels: [a(b: 1, c: Memory::M0), d]".into()));
    let compute = maybe([figure(), figure(), figure()].prop_map(|[rate, time, measured]| {
        format!(
            "Compute C {{ f32: {rate} FLOP/s dispatch: {time} ps }}
             Evidence {{ source [C.f32]: \"\\\\ \\\"é\\\"\" measured C.dispatch: {measured} ps \"// }}\" }} //"
        )
    }));
    let links = vec(link(), MAX_SPACES * MAX_SPACES);
    (vec(space(), 1..=MAX_SPACES), links, extras, compute).prop_map(|(spaces, links, extras, compute)| {
        let (mut text, mut capacities) = (String::new(), Vec::new());
        // Each space's largest capacity, its scope, and its outermost ancestor.
        let mut bounds: Vec<(u64, usize, usize)> = Vec::new();
        for (number, spec) in spaces.iter().enumerate() {
            let parent = Some(spec.parent.index(number + 1)).filter(|&parent| parent < number);
            let (limit, widest, root) = parent.map_or((u64::MAX, 0, number), |parent| bounds[parent]);
            let capacity = spec.capacity.map(|capacity| capacity.min(limit));
            let scope = spec.scope.map(|scope| widest + scope.index(Scope::WORDS.len() - widest));
            let mut fields = spec.other_fields.clone();
            fields.extend(parent.map(|parent| format!("within: Memory::M{parent} ")));
            fields.extend(capacity.map(|capacity| format!("capacity: {capacity} B, ")));
            fields.extend(scope.map(|scope| format!("scope: {}\n", Scope::WORDS[scope].0)));
            let first = spec.first_field.index(fields.len());
            fields.rotate_left(first);
            text += &format!("Memory M{number} {{ {} }}\n", fields.concat());
            capacities.push(capacity.map(Bytes));
            bounds.push((capacity.unwrap_or(limit), scope.unwrap_or(widest), root));
        }
        text += &format!("Topology T {{ memory: Memory::M0 {extras}");
        let pairs = (0..spaces.len()).flat_map(|from| (0..spaces.len()).map(move |to| (from, to)));
        for ((from, to), link) in pairs.zip(links).filter(|((from, to), _)| from != to) {
            let Some((cost, flags)) = link else { continue };
            // Within one tree, the spaces' bandwidths are the cost.
            let cost = if bounds[from].2 == bounds[to].2 { "" } else { &cost };
            text += &format!("transfer Memory::M{from} -> Memory::M{to} {cost} {flags}");
        }
        (format!("{text}}}\n{compute}"), capacities)
    })
}

/// A valid file in which one or two ranges are replaced: by a fragment, by a copy of other text, or by nothing.
fn mutated_file() -> impl Strategy<Value = String> {
    const FRAGMENTS: &[&str] =
        &["{", "}", "[", "(", "\"", "\\", ":", "0", ".", "-", "é", "\0", "\r", "//", "99999999999", "Memory::"];
    let original = prop_oneof![
        select(tefra_fleet::MACHINES).prop_map(|(_, text)| text.to_owned()),
        valid_file().prop_map(|(text, _)| text),
    ];
    let inserted = prop_oneof![Just(("", 0)), (select(FRAGMENTS), Just(0)), (Just(""), 0..40_usize)];
    let edit = (any::<[Index; 2]>(), select(&[0, 1, 5, 5000][..]), inserted);
    (original, vec(edit, 1..=2)).prop_map(|(text, edits)| {
        let mut text: Vec<_> = text.chars().collect();
        for (positions, removed, (fragment, copied)) in edits {
            let [at, from] = positions.map(|position| position.index(text.len() + 1));
            let inserted: Vec<_> = fragment.chars().chain(text[from..].iter().copied().take(copied)).collect();
            text.splice(at..text.len().min(at + removed), inserted);
        }
        text.into_iter().collect()
    })
}

/// No query may panic, however extreme its sizes.
fn run_every_query(machine: &Machine) {
    for from in machine.spaces() {
        drop(machine.admit(&from.name, [Bytes(1), Bytes(1 << 62)]).map(|admission| admission.to_string()));
        drop(machine.route(&from.name, &machine.main().name, Bytes(1 << 20)).map(|route| route.to_string()));
    }
    let (flops, epilogue, bytes) = (u64::MAX, u64::MAX, u64::MAX);
    machine.as_measured().price(Work { kernel: Kernel::Gemm, dtype: "f32", flops, epilogue, bytes });
}

#[test]
fn random_machines_read_back_as_they_were_printed() {
    let property = |(text, capacities): (String, Vec<_>)| {
        let first = machine(&text);
        prop_assert_eq!(Vec::from_iter(first.spaces().iter().map(|space| space.capacity)), capacities);
        prop_assert_eq!(&machine(&first.to_string()), &first);
        run_every_query(&first);
        Ok(())
    };
    runner(300).run(&valid_file(), property).unwrap();
}

#[test]
fn mutated_files_load_or_are_refused_with_a_location() {
    let (loaded, refused) = (Cell::new(0), Cell::new(0));
    let property = |text: String| {
        match Machine::parse("mutant", &text) {
            Ok(mutant) => {
                prop_assert_eq!(&machine(&mutant.to_string()), &mutant);
                run_every_query(&mutant);
                loaded.set(loaded.get() + 1);
            }
            Err(error) => {
                prop_assert!(error.location().is_some(), "{}", error);
                refused.set(refused.get() + 1);
            }
        }
        Ok(())
    };
    runner(2000).run(&mutated_file(), property).unwrap();
    assert!(loaded.get() > 100 && refused.get() > 100, "{loaded:?} and {refused:?}");
}
