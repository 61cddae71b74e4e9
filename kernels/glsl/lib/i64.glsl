// Signed 64-bit integers as `uvec2(low, high)`. They need no optional feature, and GPUs work on halves in any case.

bool is_negative(uvec2 x) { return x.y >= SIGN; }
bool lt_u64(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }

bool eq_i64(uvec2 a, uvec2 b) { return a == b; }
bool ne_i64(uvec2 a, uvec2 b) { return a != b; }
bool lt_i64(uvec2 a, uvec2 b) { return lt_u64(a ^ uvec2(0u, SIGN), b ^ uvec2(0u, SIGN)); }
bool le_i64(uvec2 a, uvec2 b) { return !lt_i64(b, a); }

uvec2 add_i64(uvec2 a, uvec2 b) { return a + b + uvec2(0u, a.x + b.x < a.x); }
uvec2 sub_i64(uvec2 a, uvec2 b) { return a - b - uvec2(0u, a.x < b.x); }
uvec2 neg_i64(uvec2 x) { return sub_i64(uvec2(0u), x); }
uvec2 abs_i64(uvec2 x) { return is_negative(x) ? neg_i64(x) : x; }
uvec2 bitwise_and_i64(uvec2 a, uvec2 b) { return a & b; }
uvec2 bitwise_or_i64(uvec2 a, uvec2 b) { return a | b; }
uvec2 bitwise_xor_i64(uvec2 a, uvec2 b) { return a ^ b; }
uvec2 maximum_i64(uvec2 a, uvec2 b) { return lt_i64(b, a) ? a : b; }
uvec2 minimum_i64(uvec2 a, uvec2 b) { return lt_i64(a, b) ? a : b; }

uvec2 mul_i64(uvec2 a, uvec2 b) {
    return uvec2(a.x * b.x, mul_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

// By fewer than 32 bits.
uvec2 shift_left(uvec2 x, uint count) { return uvec2(x.x << count, x.y << count | x.x >> 1 >> 31u - count); }

uvec2 div_u64(uvec2 a, uvec2 b) {
    if ((a.y | b.y) == 0u) return uvec2(a.x / b.x, 0u);
    // Long division: the quotient's bits enter `a` from below as the dividend's leave it.
    uvec2 remainder = uvec2(0u);
    [[dont_unroll]] for (uint bit = 0u; bit < 64u; ++bit) {
        remainder = shift_left(remainder, 1u) | uvec2(a.y >> 31, 0u);
        a = shift_left(a, 1u);
        if (!lt_u64(remainder, b)) {
            remainder = sub_i64(remainder, b);
            a.x |= 1u;
        }
    }
    return a;
}

uvec2 div_i64(uvec2 a, uvec2 b) {
    if (b == uvec2(0u)) return b;
    uvec2 quotient = div_u64(abs_i64(a), abs_i64(b));
    return is_negative(a ^ b) ? neg_i64(quotient) : quotient;
}
uvec2 rem_i64(uvec2 a, uvec2 b) { return b == uvec2(0u) ? b : sub_i64(a, mul_i64(div_i64(a, b), b)); }

uvec2 bool_to_i64(bool x) { return uvec2(x, 0u); }
uvec2 i32_to_i64(int x) { return uvec2(x, x >> 31); }
bool i64_to_bool(uvec2 x) { return x != uvec2(0u); }
int i64_to_i32(uvec2 x) { return int(x.x); }

precise float i64_to_f32(uvec2 x) {
    uvec2 magnitude = abs_i64(x);
    // The leading 32 bits, the last of them set if any after it is, round as the whole number does.
    int dropped = findMSB(magnitude.y) + 1;
    uvec2 aligned = shift_left(magnitude, uint(32 - dropped) % 32u);
    uint leading = dropped == 0 ? magnitude.x : aligned.y | uint(aligned.x != 0u);
    return hidden(with_sign(float(leading) * power_of_two(dropped), uintBitsToFloat(x.y & SIGN)));
}

uvec2 f32_to_i64(float x) {
    uint bits = magnitude_bits(x);
    if (bits < 0x4f000000u) return i32_to_i64(int(x));
    if (is_nan(x)) return uvec2(0u);
    if (bits >= 0x5f000000u) return has_sign(x) ? uvec2(0u, SIGN) : uvec2(~0u, ~SIGN);
    uvec2 magnitude = shift_left(uvec2(bits << 8 | SIGN, 0u), (bits >> 23) - 158u);
    return has_sign(x) ? neg_i64(magnitude) : magnitude;
}
