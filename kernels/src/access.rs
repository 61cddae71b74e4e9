//! Prints accesses: the index at a position, and functions that load or store there.

use tefra_graph::DType;
use tefra_plan::{Access, Offset, Strides, Ty};

use crate::source::ShaderBuilder;
use crate::template::{fill, glsl};

/// The number of elements that one vector load or store moves.
pub(crate) const VECTOR: usize = 4;

/// Whether `VECTOR` neighbouring positions along an axis can move as one.
pub(crate) fn moves_as_vector(access: &Access, axis: usize) -> bool {
    access.dtype.size() < 8 && access.is_vector(axis, VECTOR)
}

/// The step from a position to the next along an axis.
pub(crate) fn unit(axis: usize) -> &'static str {
    ["uvec3(1u, 0u, 0u)", "uvec3(0u, 1u, 0u)", "uvec3(0u, 0u, 1u)"][axis]
}

/// The size of an element, as the names of loads and stores have it.
pub(crate) fn bits(dtype: DType) -> String {
    (8 * dtype.size()).to_string()
}

impl ShaderBuilder<'_> {
    /// An expression for an offset plus what each axis's strides give for its coordinate.
    pub fn offset_expr<'w>(
        &mut self,
        offset: &Offset,
        axis_strides: impl IntoIterator<Item = (&'w Strides, &'w str)>,
    ) -> String {
        let mut terms = vec![self.offset(offset)];
        for (strides, coordinate) in axis_strides {
            let mut rest = coordinate.to_owned();
            for (place, dim) in strides.dims().iter().enumerate().rev() {
                let mut index = rest.clone();
                if place > 0 {
                    let size = self.word(dim.size as isize);
                    index = format!("{rest} % {size}");
                    rest = format!("{rest} / {size}");
                }
                match dim.stride {
                    0 => {}
                    1 => terms.push(index),
                    stride => terms.push(format!("{index} * {}", self.word(stride))),
                }
            }
        }
        terms.join(" + ")
    }

    /// The name of a function from a position to its index.
    pub fn indexer(&mut self, offset: &Offset, axis_strides: &[Strides]) -> String {
        let known = self.indexers.iter().position(|other| other.0 == *offset && other.1[..] == *axis_strides);
        let name = format!("index{}", known.unwrap_or(self.indexers.len()));
        if known.is_none() {
            self.indexers.push((offset.clone(), axis_strides.iter().cloned().collect()));
            let offset_expr = self.offset_expr(offset, axis_strides.iter().zip(["at.x", "at.y", "at.z"]));
            self.push(&format!("uint {name}(uvec3 at) {{ return {offset_expr}; }}\n"));
        }
        name
    }

    /// Declares a function that loads `width` neighbouring positions along the vector axis.
    pub fn loader(&mut self, name: &str, access: &Access, width: usize) {
        self.transfer(glsl!("include/load.glsl"), name, access, width);
    }

    /// Declares a function that stores likewise.
    pub fn storer(&mut self, name: &str, access: &Access, width: usize) {
        self.transfer(glsl!("include/store.glsl"), name, access, width);
    }

    fn transfer(&mut self, template: &str, name: &str, access: &Access, width: usize) {
        let axis = self.vector_axis.unwrap_or(access.axes.len() - 1);
        let vector = width == VECTOR && moves_as_vector(access, axis);
        let indexer = self.indexer(&access.offset, &access.axes);
        let index = if vector || width == 1 || access.is_repeated(axis, width) {
            format!("{indexer}(at)")
        } else {
            format!("{indexer}(at + e * {})", unit(axis))
        };
        let buffer = self.address(access.buffer);
        let (width, vector) = (&format!("{width}u"), if vector { "1" } else { "0" });
        let hooks = [("name", name), ("width", width), ("vector", vector), ("buffer", &buffer), ("index", &index)];
        self.push(&fill_typed(template, access.dtype, &hooks));
    }
}

/// Fills a template's hooks, and those that describe a dtype: `type`, `dtype` and `bits`.
pub(crate) fn fill_typed(template: &str, dtype: DType, hooks: &[(&str, &str)]) -> String {
    let bits = bits(dtype);
    fill(template, &[hooks, &[("type", type_name(dtype.into())), ("dtype", dtype.name()), ("bits", &bits)]].concat())
}

/// The GLSL type of a register.
pub(crate) fn type_name(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "bool",
        Ty::I32 => "int",
        Ty::I64 => "uvec2",
        Ty::F32 => "float",
    }
}
