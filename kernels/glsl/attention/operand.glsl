// Reads the queries, the keys, the values or the output's gradient. What is absent, or beyond the head dim, is zero.

// The bits of four elements, from a column that is a multiple of four.
uvec4 $name_bits(uint head, uint row, uint column, bool present) {
    uvec4 bits = uvec4(0u);
#if $vector >= 4
    if (present && column < $headdim) bits = load4x$bits($buffer, $index(uvec3(head, row, column)));
#else
    LOOP(e, 4u) {
        if (present && column + e < $headdim) bits[e] = load$bits($buffer, $index(uvec3(head, row, column + e)));
    }
#endif
    return bits;
}

vec4 $name_vec4(uint head, uint row, uint column, bool present) {
    uvec4 bits = $name_bits(head, row, column, present);
    return vec4(decode_$dtype(bits.x), decode_$dtype(bits.y), decode_$dtype(bits.z), decode_$dtype(bits.w));
}

#if $bits == 16
// Eight elements as they lie in memory, from a column that is a multiple of eight.
uvec4 $name_vec8(uint head, uint row, uint column, bool present) {
#if $vector == 8
    uvec4 bits8 = uvec4(0u);
    if (present && column < $headdim) bits8 = Quads($buffer).at[$index(uvec3(head, row, column)) / 8u];
    return bits8;
#else
    uvec4 low = $name_bits(head, row, column, present), high = $name_bits(head, row, column + 4u, present);
    return uvec4(low.xz, high.xz) | uvec4(low.yw, high.yw) << 16;
#endif
}
#endif
