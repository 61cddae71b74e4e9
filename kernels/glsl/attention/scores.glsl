// What all attention kernels share: masking, dropout, and the softmax and its gradient for one score.

// The initial row max. It is finite, so that a masked score minus it is never NaN.
#define LOWEST uintBitsToFloat(0xff7fffffu)

uint valid_keys() { return uint(clamp(VALID, 0, int(KEYS))); }

// The keys that would be visible to the first query under CAUSAL, if all were valid.
int diagonal() { return HAS_KEY_COUNT ? int(valid_keys()) + 1 - int(QUERIES) : 1; }

// The number of leading keys that are visible to a query, ignoring MASK.
uint visible_keys(uint query) {
    return CAUSAL ? uint(clamp(int(query) + diagonal(), 0, int(valid_keys()))) : valid_keys();
}

// The first query to which a key is visible, ignoring MASK; QUERIES if there is none.
uint first_query(uint key) {
    if (key >= valid_keys()) return QUERIES;
    return CAUSAL ? uint(clamp(int(key) + 1 - diagonal(), 0, int(QUERIES))) : 0u;
}

// A scaled dot product as a score. The mask is read only where the key would otherwise be visible.
float masked(float scaled, bool is_visible, uvec3 head_query_key) {
#if MASK == BOOLEAN
    if (is_visible) is_visible = load_mask(head_query_key)[0];
#elif MASK == ADDITIVE
    if (is_visible) scaled = add_f32(scaled, load_mask(head_query_key)[0]);
#endif
    return choose(is_visible, scaled, -INFINITY);
}

// The error of `exp2` grows with its argument, but its result shrinks so fast that no weight is off by much.
precise float exp_shifted(float score, float row_max) { return exp2((score - row_max) * 1.442695040889); }

float reciprocal(float row_sum) { return eq_f32(row_sum, 0.0) ? 0.0 : div_f32(1.0, row_sum); }

// A query's statistics are the bits of its row max, of the reciprocal of its row sum, of its delta and of its dropout
// seed. A key, and a query in the forward pass, has only the seed.
uvec4 query_stats(uint head, uint query) {
    uvec4 stats = uvec4(0u);
    if (query < QUERIES) {
        uvec3 at = uvec3(head * QUERIES + query, 0u, 0u);
#if PASS != FORWARD
        stats.xyz = floatBitsToUint(vec3(load_row_max(at)[0], reciprocal(load_row_sum(at)[0]), load_delta(at)[0]));
#endif
#if DROPOUT
        stats.w = uint(load_seed(at)[0]);
#endif
    }
    return stats;
}

uvec4 key_stats(uint head, uint key) {
    uvec4 stats = uvec4(0u);
#if DROPOUT
    if (key < KEYS) stats.w = uint(load_seed(uvec3(HEADS * QUERIES + key, 0u, 0u))[0]);
#endif
    return stats;
}

// Applies the dropout mask, without KEEP_SCALE.
float apply_dropout(float value, uint seed, uint other_seed) {
#if DROPOUT
    return int(seed * other_seed) >= THRESHOLD ? value : 0.0;
#else
    return value;
#endif
}

precise float weight(float score, uvec4 of_query) {
    return exp_shifted(score, uintBitsToFloat(of_query.x)) * uintBitsToFloat(of_query.y);
}

// dS from P and dP, which is the dot product of the key's value with the gradient of the query's output.
precise float d_score(float weight, float d_prob, uvec4 of_query, uvec4 of_key) {
#ifndef MANTISSA_BITS
    // Where one key has all the weight, the difference below is only between two roundings of the same sum. With
    // weights in a half type that would not show.
    if (weight == 1.0) weight = hidden_zero();
#endif
    return fma(apply_dropout(d_prob, of_query.w, of_key.w), KEEP_SCALE, -uintBitsToFloat(of_query.z)) * weight;
}

precise vec4 times(vec4 values, float factor) { return values * factor; }
