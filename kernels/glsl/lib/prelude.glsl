// The start of every kernel: extensions, the parameter block, and the kernel's constants.
//
// A name that begins with a dollar sign is a hook, which the printer fills. A size in capitals is either a literal or a
// field of the parameter block, so no array may be as long as one; widths and tiles are always literals.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require

$constants

#if PRESERVES_SPECIAL_FLOATS
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4466], 4461, 32); // SignedZeroInfNanPreserve
#endif
#if STORAGE8
#extension GL_EXT_shader_8bit_storage : require
#endif
#if STORAGE16
#extension GL_EXT_shader_16bit_storage : require
#endif
#if SUBGROUP > 1
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

layout(local_size_x = INVOCATIONS) in;

#if SLICED
#define SLICE_FIELD uint first_workgroup;
#else
#define SLICE_FIELD
#endif

#if IN_TABLE
layout(buffer_reference, scalar, buffer_reference_align = 16) restrict readonly buffer Parameters {
    $parameters
};
layout(push_constant, scalar) uniform Table { Parameters parameters; SLICE_FIELD };
#define FIRST_WORKGROUP first_workgroup
#else
layout(push_constant, scalar) uniform Parameters {
    $parameters
    SLICE_FIELD
} parameters;
#define FIRST_WORKGROUP parameters.first_workgroup
#endif

// Workgroups are numbered in one line, folded into the grid or cut into slices. Those from WORKGROUPS on must do nothing.
uint workgroup() {
#if SLICED
    return FIRST_WORKGROUP + gl_WorkGroupID.x;
#else
    return (gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y) * gl_NumWorkGroups.x + gl_WorkGroupID.x;
#endif
}

// The thread's number in its workgroup. Where kernels shuffle, each SUBGROUP consecutive numbers are one subgroup.
uint invocation() {
#if SUBGROUP > 1
    return gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
#else
    return gl_LocalInvocationID.x;
#endif
}

#define UNROLLED(counter, count) [[unroll]] for (uint counter = 0u; counter < (count); ++counter)
#define ROLLED(counter, count) [[dont_unroll]] for (uint counter = 0u; counter < (count); ++counter)

// The zero that a sum starts from, which no compiler can know. Some drop the addition of a literal zero where sizes let
// them unroll a loop, and so turn a sum of negative zeros from 0 into -0.
float hidden_zero() { return uintBitsToFloat(gl_NumWorkGroups.z >> 31); }

// The marks around a region of a kernel, such as `load`. They are nothing unless `timers.glsl` follows.
#define TIMER_START(region)
#define TIMER_STOP(region)
