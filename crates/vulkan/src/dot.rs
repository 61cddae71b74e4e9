//! The properties of `VK_KHR_shader_integer_dot_product`.

use ash::vk;
use tefra_plan::DotProperties;

pub fn properties(given: &vk::PhysicalDeviceShaderIntegerDotProductProperties<'_>) -> DotProperties {
    type Given<'a> = vk::PhysicalDeviceShaderIntegerDotProductProperties<'a>;
    let first = std::mem::offset_of!(Given<'_>, integer_dot_product8_bit_unsigned_accelerated);
    // SAFETY: the structure has C's layout, and from that member on the specification gives it 30 booleans.
    let flags = unsafe { std::ptr::from_ref(given).byte_add(first).cast::<[vk::Bool32; 30]>().read() };
    DotProperties::new(flags.map(|flag| flag == vk::TRUE))
}

#[cfg(test)]
mod tests {
    use tefra_graph::DType;

    use super::*;

    #[test]
    fn each_flag_gets_the_name_that_the_specification_gives_it() {
        let given = vk::PhysicalDeviceShaderIntegerDotProductProperties::default()
            .integer_dot_product4x8_bit_packed_signed_accelerated(true)
            .integer_dot_product_accumulating_saturating32_bit_mixed_signedness_accelerated(true);
        let set: Vec<_> = properties(&given).iter().filter_map(|(name, holds)| holds.then_some(name)).collect();
        let last = "integerDotProductAccumulatingSaturating32BitMixedSignednessAccelerated";
        assert_eq!(set, ["integerDotProduct4x8BitPackedSignedAccelerated", last]);
        assert!(properties(&given).packed([DType::I8; 2]).1 && !properties(&given).packed([DType::U8, DType::I8]).1);
    }
}
