//! The sizes at which a model is captured and checked, and inputs of those sizes.

use std::fmt;

use tefra::{Result, Tensor};

/// The steps by which each dynamic axis differs from its example, in each capture. No row follows from others by a sum or a
/// product, so a number that is a formula of one is not taken for that of another.
const OFFSETS: [[usize; 4]; 4] = [[0, 1, 3, 2], [0, 3, 1, 4], [1, 0, 4, 3], [4, 1, 0, 2]];

#[derive(Clone, Debug)]
pub struct Example {
    pub name: String,
    pub tensor: Tensor,
    /// The dynamic ones, with their names.
    pub axes: Vec<(usize, String)>,
}

/// The size of each dynamic axis.
#[derive(Clone)]
pub struct Sizes<'a>(Vec<(&'a str, usize)>);

impl fmt::Display for Sizes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = Vec::from_iter(self.0.iter().map(|(name, size)| format!("{name} = {size}")));
        write!(f, "with {}", if sizes.is_empty() { "its example".into() } else { sizes.join(" and ") })
    }
}

pub struct Probes<'a> {
    examples: &'a [Example],
    given: Sizes<'a>,
}

impl<'a> Probes<'a> {
    pub fn new(examples: &'a [Example]) -> Result<Self> {
        ensure!(!examples.is_empty(), "it has no inputs");
        let mut given: Vec<(&str, usize)> = Vec::new();
        for Example { name: input, tensor, axes } in examples {
            for (axis, name) in axes {
                let size = tensor.shape().get(*axis).copied().unwrap_or(0);
                ensure!(size > 0, "the example of {input} is {tensor:?}, which has nothing along axis {axis}");
                match given.iter().find(|known| known.0 == name) {
                    Some(&(_, other)) => {
                        ensure!(size == other, "{name} is {size} in the example of {input}, and {other} in another")
                    }
                    None => given.push((name, size)),
                }
            }
        }
        ensure!(
            given.len() <= OFFSETS.len(),
            "it has {} dynamic axes, and the limit is {}",
            given.len(),
            OFFSETS.len()
        );
        Ok(Self { examples, given: Sizes(given) })
    }

    fn sizes(&self, size: impl Fn(usize, usize) -> usize) -> Sizes<'a> {
        Sizes(self.given.0.iter().enumerate().map(|(number, &(name, given))| (name, size(number, given))).collect())
    }

    /// None is 1, with which operations are skipped or broadcast. They are below the example's where there is room, since
    /// that may be the most that the model takes.
    pub fn to_capture(&self) -> Vec<Sizes<'a>> {
        let size = |offset: usize, given: usize| {
            if given >= 6 { given - offset * ((given / 8) | 1) } else { given.max(2) + offset }
        };
        let count = if self.given.0.is_empty() { 2 } else { OFFSETS[0].len() };
        (0..count).map(|probe| self.sizes(|number, given| size(OFFSETS[number][probe], given))).collect()
    }

    /// Each with whether the model must take it.
    pub fn to_check(&self) -> Vec<(Sizes<'a>, bool)> {
        let others = [
            self.sizes(|number, given| if number == 0 { 1 } else { given.div_ceil(2) + number }),
            self.sizes(|number, given| if number == 0 { given + 5 } else { 1 }),
            self.sizes(|number, given| if number == 0 && self.given.0.len() > 1 { 2 } else { 2 * given + 7 }),
        ];
        let others = others.into_iter().filter(|_| !self.given.0.is_empty()).map(|sizes| (sizes, false));
        [(self.given.clone(), true)].into_iter().chain(others).collect()
    }

    /// The examples, cut short or repeated, so that they hold only values that the model takes.
    pub fn inputs(&self, sizes: &Sizes<'_>) -> Result<Vec<Tensor>> {
        let resize = |tensor: Tensor, (axis, name): &(usize, String)| {
            let size = sizes.0.iter().find(|size| size.0 == name).expect("each name has a size").1;
            tensor.index_select(*axis, &Tensor::arange(size, &tensor.device()).remainder(tensor.size(*axis)))
        };
        let input = |example: &Example| {
            let tensor = example.axes.iter().fold(example.tensor.clone(), resize);
            Ok(Tensor::from_bytes(&tensor.to_bytes()?, tensor.dtype(), tensor.shape(), &tensor.device()))
        };
        self.examples.iter().map(input).collect()
    }
}
