//! Custom kernels that ask for more than the device was opened with.

use super::rig::{self, Job};
use crate::Result;
use crate::backend::Vulkan;
use crate::options::Options;

/// Builds a custom kernel that stores an expression, after some extensions and a declaration.
fn build(vulkan: &Vulkan, extensions: &[&str], declaration: &str, value: &str) -> Result<()> {
    let extensions: String = extensions.iter().map(|name| format!("#extension GL_{name} : require\n")).collect();
    let text = format!(
        "// Written in mine.comp.\n#line 1 1\n{extensions}{declaration}
        layout(push_constant) uniform Block {{ Words to; }};
        void main() {{ to.at[0] = uint({value}); }}\n#line 1 2\n"
    );
    Job::new(vulkan, rig::plan([0]), vec![rig::shader(&text, Vec::new())]).map(drop)
}

#[test]
fn what_the_device_lacks_is_named_and_never_reaches_the_driver() {
    let Some(place) = rig::shared(true) else { return };
    let vulkan = rig::open(place, &Options::default()).unwrap();
    let narrow = |bits| format!("layout(buffer_reference, scalar) buffer Narrow {{ uint{bits}_t at[]; }};");
    for (extensions, declaration, value, expected) in [
        (&["KHR_shader_subgroup_arithmetic"][..], "", "subgroupAdd(to.at[1])", "subgroup_arithmetic"),
        (&["KHR_shader_subgroup_quad"], "", "subgroupQuadSwapVertical(to.at[1])", "subgroup_quad"),
        (&["EXT_shader_8bit_storage"], &*narrow(8), "Narrow(to).at[9]", "8-bit storage"),
        (&["EXT_shader_16bit_storage"], &*narrow(16), "Narrow(to).at[9]", "16-bit storage"),
        (&["ARB_shader_clock"], "", "clock2x32ARB().x", "the subgroup's clock"),
        (&["EXT_shader_realtime_clock"], "", "clockRealtime2x32EXT().x", "the device's clock"),
        (&[], "layout(local_size_y = 1024) in;", "1", "a second axis"),
        (&[], "shared uvec3 points[1100];", "points[to.at[1]].x", "needs 17600 bytes of shared memory"),
    ] {
        let error = build(&vulkan, extensions, declaration, value).unwrap_err().to_string();
        assert!(error.contains("mine.comp") && error.contains(expected), "{error}");
    }
    build(&vulkan, &["KHR_shader_subgroup_basic"], "", "gl_SubgroupSize").unwrap();
}

#[test]
fn subgroups_may_add_64_bit_integers_where_the_device_has_all_that_it_takes() {
    let Some(place) = rig::shared(false) else { return };
    let vulkan = rig::open(place, &Options::default()).unwrap();
    let optional = &vulkan.device.physical.optional;
    let adds = optional.subgroup_operations.contains(ash::vk::SubgroupFeatureFlags::ARITHMETIC);
    let extensions = [
        "EXT_shader_explicit_arithmetic_types_int64",
        "EXT_shader_subgroup_extended_types_int64",
        "KHR_shader_subgroup_arithmetic",
    ];
    let built = build(&vulkan, &extensions, "", "subgroupAdd(uint64_t(to.at[1])) >> 8");
    assert_eq!(built.is_ok(), adds && optional.int64, "{built:?}");
}
