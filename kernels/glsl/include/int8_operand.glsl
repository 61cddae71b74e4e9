// One operand of an int8 GEMM. `mn` is a row of `a` or a column of `b`, and a load takes VECTOR bytes along K.

#define VECTOR $vector

// Rows or columns beyond the last are clamped to it, and their results are never stored.
uint $name_base(uint batch, uint mn) {
    mn = min(mn, $mnsize - 1u);
    return $bymn;
}

uint $name_by_k(uint k) { return $byk; }

// The sixteen bytes from a `k` that is a multiple of sixteen, with zeros beyond K.
uvec4 $name_load16(uint coord, uint k) {
    uvec4 words = uvec4(0u);
#if VECTOR == 16
    if (k < K) words = Quads($buffer).at[(coord + $name_by_k(k)) / 16u];
#elif VECTOR == 4
    UNROLLED(i, 4u) {
        uint word = load32($buffer, (coord + $name_by_k(min(k + 4u * i, K - 4u))) / 4u);
        words[i] = k + 4u * i < K ? word : 0u;
    }
#else
    // Each byte enters at the top. Unrolled, this would be most of a kernel's time to compile.
    ROLLED(i, 16u) {
        uint bits = load8($buffer, coord + $name_by_k(min(k + i, K - 1u)));
        words = words >> 8 | uvec4(words.yzw, k + i < K ? bits : 0u) << 24;
    }
#endif
    return words;
}

#if SCALED
float $name_scale(uint batch, uint mn, uint group) {
    mn = min(mn, $mnsize - 1u);
    return uintBitsToFloat(load32($scales, $scale));
}
#endif

#undef VECTOR
