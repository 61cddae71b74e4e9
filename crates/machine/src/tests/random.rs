use super::machine;
use crate::*;

struct Dice(u64);

impl Dice {
    /// SplitMix64.
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u64) as usize]
    }

    /// Any size of number, often a round one.
    fn figure(&mut self) -> u64 {
        let bits = self.below(30);
        (self.below(1 << bits) + 1) * self.pick(&[1, 1000, 1024, 125_000, 1 << 30])
    }

    fn maybe(&mut self, make: impl FnOnce(&mut Self) -> String) -> String {
        if self.below(2) == 0 { String::new() } else { make(self) + self.pick(&[" ", ", ", "\n", " // note\n"]) }
    }
}

/// A coherent file, and the capacity of each of its spaces.
fn draw(dice: &mut Dice) -> (String, Vec<Option<Bytes>>) {
    let (count, mut text, mut capacities) = (dice.below(7) + 1, String::new(), Vec::new());
    let mut bounds: Vec<(u64, u64, u64)> = Vec::new();
    for space in 0..count {
        let parent = Some(dice.below(space + 1)).filter(|&parent| parent < space);
        let (mut most, mut scope, root) = parent.map_or((u64::MAX, 0, space), |parent| bounds[parent as usize]);
        capacities.push(None);
        let mut fields = [
            parent.map_or(String::new(), |parent| format!("within: Memory::M{parent} ")),
            dice.maybe(|dice| {
                most = most.min(dice.figure());
                capacities[space as usize] = Some(Bytes(most));
                format!("capacity: {most} B")
            }),
            dice.maybe(|dice| {
                scope += dice.below(4 - scope);
                format!("scope: {}", Scope::WORDS[scope as usize].0)
            }),
            dice.maybe(|dice| format!("granule: {} B alignment: {}B", dice.figure(), dice.figure())),
            dice.maybe(|dice| format!("bandwidth: {} B/{}", dice.figure(), dice.pick(&["s", "cyc"]))),
            dice.maybe(|dice| format!("clock: {} Hz", dice.figure())),
            dice.maybe(|dice| format!("replicas: {}", dice.below(200) + 1)),
            dice.maybe(|dice| format!("node: {} managed: {}", dice.below(3), dice.pick(&["cached", "explicit"]))),
            dice.maybe(|_| "crossing: streamed".into()),
            dice.maybe(|_| "overcommit".into()),
        ];
        fields.rotate_left(dice.below(10) as usize);
        text += &format!("Memory M{space} {{ {} }}\n", fields.concat());
        bounds.push((most, scope, root));
    }
    text += "Topology T { memory: Memory::M0 ";
    text += &dice.maybe(|_| "dtypes: [f32 i8], chip: \"a \\\" b\" levels: [a(b: 1, c: Memory::M0), d]".into());
    for (from, to) in (0..count * count).map(|pair| (pair / count, pair % count)).filter(|(from, to)| from != to) {
        text += &dice.maybe(|dice| {
            let costs = [format!(": {} B/s", dice.figure()), format!(": {}", dice.below(500)), ": shared".into()];
            let is_apart = bounds[from as usize].2 != bounds[to as usize].2;
            let cost = costs.get(dice.below(4) as usize).filter(|_| is_apart).map_or("", String::as_str);
            format!(
                "transfer Memory::M{from} -> Memory::M{to} {cost} {}",
                dice.pick(&["", "sync", "relaxed copy_engine"])
            )
        });
    }
    text += "}\n";
    text += &dice.maybe(|dice| {
        let [rate, time, measured] = [(); 3].map(|()| dice.figure());
        format!(
            "Compute C {{ f32: {rate} FLOP/s dispatch: {time} ps }}
             Evidence {{ source [C.f32]: \"\\\\ \\\"é\\\"\" measured C.dispatch: {measured} ps \"// }}\" }} //"
        )
    });
    (text, capacities)
}

fn ask_everything(machine: &Machine) {
    for from in machine.spaces() {
        drop(machine.admit(&from.name, [Bytes(1), Bytes(1 << 62)]).map(|admission| admission.to_string()));
        drop(machine.route(&from.name, &machine.main().name, Bytes(1 << 20)).map(|route| route.to_string()));
    }
    machine.as_measured().price(Work {
        kernel: Kernel::Product,
        dtype: "f32",
        flops: u64::MAX,
        epilogue: u64::MAX,
        bytes: u64::MAX,
    });
}

#[test]
fn random_machines_read_back_as_they_were_printed() {
    for seed in 0..300 {
        let (text, capacities) = draw(&mut Dice(seed));
        let first = machine(&text);
        assert_eq!(first.spaces().iter().map(|space| space.capacity).collect::<Vec<_>>(), capacities, "seed {seed}");
        assert_eq!(machine(&first.to_string()), first, "seed {seed}");
        ask_everything(&first);
    }
}

#[test]
fn mutated_files_load_or_are_refused_with_a_place() {
    let pieces = ["{", "}", "[", "(", "\"", "\\", ":", "0", ".", "-", "é", "\0", "\r", "//", "99999999999", "Memory::"];
    let (mut loaded, mut refused) = (0, 0);
    for seed in 0..2000 {
        let dice = &mut Dice(seed);
        let text = if seed % 2 == 0 { draw(dice).0 } else { dice.pick(tefra_fleet::MACHINES).1.into() };
        let mut text: Vec<_> = text.chars().collect();
        for _ in 0..=dice.below(2) {
            let [at, from] = [(); 2].map(|()| dice.below(text.len() as u64 + 1) as usize);
            let inserted: Vec<_> = match dice.below(3) {
                0 => dice.pick(&pieces).chars().collect(),
                1 => text[from..].iter().copied().take(dice.below(40) as usize).collect(),
                _ => Vec::new(),
            };
            text.splice(at..text.len().min(at + dice.pick(&[0, 1, 5, 5000])), inserted);
        }
        match Machine::parse("mutant", &text.into_iter().collect::<String>()) {
            Ok(mutant) => {
                assert_eq!(machine(&mutant.to_string()), mutant, "seed {seed}");
                ask_everything(&mutant);
                loaded += 1;
            }
            Err(error) => {
                assert!(error.location().is_some(), "seed {seed}: {error}");
                refused += 1;
            }
        }
    }
    assert!(loaded > 100 && refused > 100, "{loaded} and {refused}");
}
