// The seats and the shared memory of `matrices.comp`.
//
// A subgroup has MATRIX_M own rows. Which invocation holds which element of a matrix is the driver's secret, so
// rows enter and leave matrices through the subgroup's part of shared memory. There LANES invocations share a row. Each
// has HELD rows, and in each of them OCTETS runs of eight others.

#define SEATS (SUBGROUP / LANES)
#define HELD (MATRIX_M / SEATS)
#define OCTETS (OTHER / 8u / LANES)
// Rows are one vector longer than their contents, which spreads them over the banks.
#define SCORE_PITCH (OTHER / 4u + 1u)
#define WEIGHT_PITCH (OTHER / 8u + 1u)

shared vec4 score_tile[OWN * SCORE_PITCH];
shared uvec4 weight_tile[OWN * WEIGHT_PITCH];

uint lane() { return gl_SubgroupInvocationID / SEATS; }
uint subgroup_place() { return gl_SubgroupID * MATRIX_M; }
uint own_place(uint i) { return subgroup_place() + gl_SubgroupInvocationID % SEATS + i * SEATS; }

// A seat's others come in runs of four, two to an octet.
#define QUADS (2u * OCTETS)
uint quad_place(uint j) { return (lane() + j / 2u * LANES) * 2u + j % 2u; }
uint other_place(uint j, uint e) { return quad_place(j) * 4u + e; }

uint score_slot(uint i, uint j) { return own_place(i) * SCORE_PITCH + quad_place(j); }
uint weight_slot(uint i, uint o) { return own_place(i) * WEIGHT_PITCH + lane() + o * LANES; }

// One of the left matrices that the subgroup has put among the weights.
Left offered(uint step) {
    Left left;
    coopMatLoad(left, weight_tile, subgroup_place() * WEIGHT_PITCH + step * (MATRIX_K / 8u), WEIGHT_PITCH, BY_ROWS);
    return left;
}

// The nearest number that has FRACTION bits after its leading one, with ties away from zero. A driver's own conversion
// may round toward zero, which would shrink every weight, and hide an overflow from a loss scaler.
precise uint nearest(float value) {
    float leading = uintBitsToFloat(floatBitsToUint(value) & 0xff800000u);
    return floatBitsToUint(fma(leading, 1.0 / (2 << FRACTION), value)) & ~0u << 23 - FRACTION;
}

#if FRACTION == 7
uint joined(vec2 pair) { return nearest(pair.x) >> 16 | nearest(pair.y); }
#else
float nearest_f16(float value) {
    uint bits = nearest(value);
    return uintBitsToFloat(abs(uintBitsToFloat(bits)) >= 65536.0 ? bits & SIGN | 0x7f800000u : bits);
}

uint joined(vec2 pair) { return packFloat2x16(f16vec2(nearest_f16(pair.x), nearest_f16(pair.y))); }
#endif

uvec2 halved(vec4 values) { return uvec2(joined(values.xy), joined(values.zw)); }
