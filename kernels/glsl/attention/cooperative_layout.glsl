// The thread layout and the shared memory of `cooperative.comp`.
//
// A subgroup has MATRIX_M resident rows. Which thread holds which element of a matrix is opaque, so rows enter and
// leave matrices through the subgroup's part of shared memory. There ROW_THREADS threads share a row. Each has
// THREAD_ROWS rows, and in each of them VEC8S groups of eight score columns.

#define SUBGROUP_ROWS (SUBGROUP / ROW_THREADS)
#define THREAD_ROWS (MATRIX_M / SUBGROUP_ROWS)
#define VEC8S (BLOCK_N / 8u / ROW_THREADS)
// Rows are one vector longer than their contents, which spreads them over the banks.
#define SCORE_PITCH (BLOCK_N / 4u + 1u)
#define WEIGHT_PITCH (BLOCK_N / 8u + 1u)

shared vec4 score_tile[BLOCK_M * SCORE_PITCH];
shared uvec4 weight_tile[BLOCK_M * WEIGHT_PITCH];

uint lane() { return gl_SubgroupInvocationID / SUBGROUP_ROWS; }
uint subgroup_row() { return gl_SubgroupID * MATRIX_M; }
uint tile_row(uint i) { return subgroup_row() + gl_SubgroupInvocationID % SUBGROUP_ROWS + i * SUBGROUP_ROWS; }

// Each thread holds its score columns as vec4s, two for each group of eight.
#define VEC4S (2u * VEC8S)
uint vec4_column(uint j) { return (lane() + j / 2u * ROW_THREADS) * 2u + j % 2u; }
uint tile_column(uint j, uint e) { return vec4_column(j) * 4u + e; }

uint score_slot(uint i, uint j) { return tile_row(i) * SCORE_PITCH + vec4_column(j); }
uint weight_slot(uint i, uint o) { return tile_row(i) * WEIGHT_PITCH + lane() + o * ROW_THREADS; }

// Loads an A fragment that the subgroup has written to the tile of weights.
FragmentA load_fragment(uint step) {
    FragmentA left;
    coopMatLoad(left, weight_tile, subgroup_row() * WEIGHT_PITCH + step * (MATRIX_K / 8u), WEIGHT_PITCH, ROW_MAJOR);
    return left;
}

// The nearest number that has MANTISSA_BITS bits after its leading one, with ties away from zero. A driver's own
// conversion may round toward zero, which would shrink every weight, and hide an overflow from a loss scaler.
precise uint round_bits(float value) {
    float leading = uintBitsToFloat(floatBitsToUint(value) & 0xff800000u);
    return floatBitsToUint(fma(leading, 1.0 / (2 << MANTISSA_BITS), value)) & ~0u << 23 - MANTISSA_BITS;
}

#if MANTISSA_BITS == 7
uint pack2(vec2 pair) { return round_bits(pair.x) >> 16 | round_bits(pair.y); }
#else
float round_f16(float value) {
    uint bits = round_bits(value);
    return uintBitsToFloat(abs(uintBitsToFloat(bits)) >= 65536.0 ? bits & SIGN | 0x7f800000u : bits);
}

uint pack2(vec2 pair) { return packFloat2x16(f16vec2(round_f16(pair.x), round_f16(pair.y))); }
#endif

uvec2 pack4(vec4 values) { return uvec2(pack2(values.xy), pack2(values.zw)); }
