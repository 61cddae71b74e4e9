//! The values that every kernel's hooks are made of: parameters, sizes, divisors and accesses.

use std::sync::Arc;

use minijinja::{Value, context};
use tefra_plan::{Access, Offset, SizeMode, Strides};

use super::TensorMap;
use crate::Parameter;
use crate::shader::intern;

/// What one kernel takes at its launch.
pub(super) struct Hooks {
    sizes: SizeMode,
    /// See [`tefra_plan::Step::stable_sizes`].
    pub stable_sizes: Option<Arc<[usize]>>,
    parameters: Vec<Parameter>,
    maps: Vec<TensorMap>,
}

impl Hooks {
    pub fn new(sizes: SizeMode) -> Self {
        Self { sizes, stable_sizes: None, parameters: vec![Parameter::TensorMaps], maps: Vec::new() }
    }

    /// The register that holds a parameter.
    pub fn parameter(&mut self, parameter: Parameter) -> Value {
        format!("parameter{}", intern(&mut self.parameters, parameter)).into()
    }

    /// An operand for a stride or a size, modulo 2^32.
    pub fn word(&mut self, value: isize) -> Value {
        self.number(value as u32, self.knows(value.unsigned_abs()))
    }

    /// Whether a size is compiled in.
    pub fn knows(&self, size: usize) -> bool {
        self.sizes == SizeMode::Specialized && self.stable_sizes.as_ref().is_none_or(|stable| stable.contains(&size))
    }

    fn number(&mut self, value: u32, is_known: bool) -> Value {
        if is_known { value.to_string().into() } else { self.parameter(Parameter::Word(value)) }
    }

    pub fn size(&mut self, value: usize) -> Value {
        self.word(value as isize)
    }

    /// What `divide` in `lib/common.ptx` needs in order to divide by a size.
    pub fn divisor(&mut self, size: usize) -> Value {
        let (magic, shift) = reciprocal(size);
        let [size, magic, shift] = [size, magic, shift].map(|number| self.number(number as u32, self.knows(size)));
        context! { size, magic, shift }
    }

    pub fn axis(&mut self, strides: &Strides) -> Value {
        let outermost = strides.dims().len().saturating_sub(1);
        let dimension = |(place, dim): (usize, &tefra_plan::Dim)| {
            let stride = match dim.stride {
                0 => None,
                1 => Some("1".into()),
                stride => Some(self.word(stride)),
            };
            context! { stride, size => (place < outermost).then(|| self.divisor(dim.size)) }
        };
        strides.dims().iter().rev().enumerate().map(dimension).collect()
    }

    /// A map from positions to indices.
    pub fn indices(&mut self, offset: &Offset, axes: &[Strides]) -> Value {
        let offset = match (offset.fixed, offset.moving.is_empty()) {
            (0, true) => "0".into(),
            (fixed, true) => self.word(fixed),
            _ => self.parameter(Parameter::Offset(offset.clone())),
        };
        context! { offset, axes => axes.iter().map(|strides| self.axis(strides)).collect::<Value>() }
    }

    /// An access of `width` neighbours along its last axis, as `lib/memory.ptx` takes it.
    pub fn access(&mut self, access: &Access, width: usize) -> Value {
        let last = access.axes.len() - 1;
        let vector = width > 1 && access.is_vector(last, width);
        context! {
            buffer => self.parameter(Parameter::Address(access.buffer)),
            dtype => access.dtype.name(),
            bytes => access.dtype.size(),
            vector,
            words => words(access, width),
            ..self.indices(&access.offset, &access.axes)
        }
    }

    /// The number of a new tensor map.
    pub fn map(&mut self, map: TensorMap) -> usize {
        self.maps.push(map);
        self.maps.len() - 1
    }

    /// The hooks of the kernel's entry, and the parameter block.
    pub fn finish(self) -> (Value, Vec<Parameter>, Vec<TensorMap>) {
        // Pairs go first, so that each is aligned.
        let mut fields: Vec<_> = self.parameters.into_iter().enumerate().collect();
        fields.sort_by_key(|(_, parameter)| std::cmp::Reverse(parameter.bytes()));
        let mut parameter_bytes = 0;
        let declare = |(number, parameter): &(usize, Parameter)| {
            let offset = parameter_bytes;
            parameter_bytes += parameter.bytes();
            context! { name => format!("parameter{number}"), bits => 8 * parameter.bytes(), offset }
        };
        let parameters: Value = fields.iter().map(declare).collect();
        let hooks = context! {
            parameters,
            parameter_bytes,
            maps => "parameter0",
            map_count => self.maps.len(),
            map_bytes => TensorMap::BYTES,
        };
        (hooks, fields.into_iter().map(|(_, parameter)| parameter).collect(), self.maps)
    }
}

/// The registers that hold `width` neighbours along an access's last axis.
pub(super) fn words(access: &Access, width: usize) -> usize {
    let last = access.axes.len() - 1;
    if width > 1 && access.is_vector(last, width) {
        width * access.dtype.size() / 4
    } else if access.is_repeated(last, width) {
        1
    } else {
        width
    }
}

/// A factor below 2^32 and a shift, by which any number below 2^31 is divided exactly.
fn reciprocal(divisor: usize) -> (usize, usize) {
    let shift = 31 + divisor.next_power_of_two().ilog2() as usize;
    ((1_u64 << shift).div_ceil(divisor as u64) as usize, shift)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly_up_to_the_largest_index() {
        const LARGEST: usize = i32::MAX as usize;
        for divisor in (1..2000).chain([50_257, 65_537, (1 << 30) + 1, LARGEST]) {
            let (magic, shift) = super::reciprocal(divisor);
            assert!(u32::try_from(magic).is_ok(), "{divisor}");
            let last_multiple = LARGEST / divisor * divisor;
            for number in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, LARGEST] {
                assert_eq!((number * magic) >> shift, number / divisor, "{number} / {divisor}");
            }
        }
    }
}
