//! Exact arithmetic on MoltenVK, in a form that Metal can optimize.
//!
//! MoltenVK translates SPIR-V with SPIRV-Cross, which turns each `NoContraction` add and multiply into a call of a
//! function marked `optnone`. SPIRV-Cross's users have measured that at twenty times slower. So the instance
//! turns off Metal's fast math instead. The one liberty that Metal then keeps is to fuse a product with a sum in the same
//! expression, and it finds none if each product is written as `fma(a, b, -0)`, which has the same bits.

use std::ffi::c_void;

use ash::vk;
use rustc_hash::FxHashMap;
use spirv::{Decoration, GlslStd450Op, Op};

use crate::spirv::instructions;

/// The setting of `VK_EXT_layer_settings` that turns off fast math. It overrides MoltenVK's environment variable.
pub fn fast_math_off() -> vk::LayerSettingEXT<'static> {
    static NEVER: i32 = 0;
    let setting = vk::LayerSettingEXT::default().layer_name(c"MoltenVK").setting_name(c"MVK_CONFIG_FAST_MATH_ENABLED");
    let p_values = (&raw const NEVER).cast::<c_void>();
    vk::LayerSettingEXT { value_count: 1, p_values, ..setting.ty(vk::LayerSettingTypeEXT::INT32) }
}

/// The place in a module's header of the number that is above all its ids.
const BOUND: usize = 3;

/// A module as it is written.
struct Writer(Vec<u32>);

impl Writer {
    fn push(&mut self, opcode: u32, operands: &[u32]) {
        self.0.push((operands.len() as u32 + 1) << 16 | opcode);
        self.0.extend(operands);
    }

    /// Writes an instruction whose result has a type and a new id, and returns that id.
    fn define(&mut self, op: Op, ty: u32, operands: &[u32]) -> u32 {
        let id = self.0[BOUND];
        self.0[BOUND] += 1;
        self.push(op as u32, &[&[ty, id], operands].concat());
        id
    }
}

/// A module of glslang's with no `NoContraction`, and with each product of `f32` scalars or vectors as an `fma`.
pub fn without_precise_calls(words: &[u32]) -> Vec<u32> {
    const NO_CONTRACTION: u32 = Decoration::NoContraction as u32;
    let mut module = Writer(words[..5].to_vec());
    // For each float type, its negative zero and its number of lanes.
    let (mut zeros, mut glsl_functions) = (FxHashMap::default(), None);
    for (_, opcode, operands) in instructions(words) {
        let op = Op::from_u32(opcode);
        match (op, operands) {
            (Some(Op::Decorate), [_, NO_CONTRACTION]) => {}
            (Some(Op::FMul | Op::VectorTimesScalar), &[ty, result, a, mut b]) if zeros.contains_key(&ty) => {
                let (zero, lanes) = zeros[&ty];
                if op == Some(Op::VectorTimesScalar) {
                    b = module.define(Op::CompositeConstruct, ty, &vec![b; lanes]);
                }
                let functions = glsl_functions.expect("glslang imports GLSL's functions before all else");
                module.push(Op::ExtInst as u32, &[ty, result, functions, GlslStd450Op::Fma as u32, a, b, zero]);
            }
            _ => module.push(opcode, operands),
        }
        match (op, operands) {
            (Some(Op::ExtInstImport), &[id, ..]) => glsl_functions = glsl_functions.or(Some(id)),
            (Some(Op::TypeFloat), &[ty, 32]) => {
                zeros.insert(ty, (module.define(Op::Constant, ty, &[(-0.0_f32).to_bits()]), 1));
            }
            (Some(Op::TypeVector), &[ty, element, lanes]) if zeros.contains_key(&element) => {
                let lanes = lanes as usize;
                zeros.insert(ty, (module.define(Op::ConstantComposite, ty, &vec![zeros[&element].0; lanes]), lanes));
            }
            _ => {}
        }
    }
    module.0
}
