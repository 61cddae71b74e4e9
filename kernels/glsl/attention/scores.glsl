// What every attention kernel knows: which keys a query sees, and the way from a dot product to a weight and back.

// Where a peak starts. It is finite, so that a hidden key's distance below it is never NaN.
#define LOWEST uintBitsToFloat(0xff7fffffu)

uint valid_keys() { return uint(clamp(VALID, 0, int(KEYS))); }

// The keys that the first query would see under CAUSAL, if all were valid.
int first_sees() { return COUNTED ? int(valid_keys()) + 1 - int(QUERIES) : 1; }

// The number of leading keys that a query sees, but for the mask.
uint keys_seen_by(uint query) {
    return CAUSAL ? uint(clamp(int(query) + first_sees(), 0, int(valid_keys()))) : valid_keys();
}

// The first query that sees a key, but for the mask; QUERIES if none does.
uint first_to_see(uint key) {
    if (key >= valid_keys()) return QUERIES;
    return CAUSAL ? uint(clamp(int(key) + 1 - first_sees(), 0, int(QUERIES))) : 0u;
}

// A scaled dot product as a score. The mask is read only where the key would otherwise be seen.
float masked(float scaled, bool seen, uvec3 head_query_key) {
#if MASK == BOOLS
    if (seen) seen = load_mask(head_query_key)[0];
#elif MASK == ADDENDS
    if (seen) scaled = add_f32(scaled, load_mask(head_query_key)[0]);
#endif
    return choose(seen, scaled, -INFINITY);
}

// The error of `exp2` grows with its argument, but so fast does its result shrink that no weight is off by much.
precise float power(float score, float peak) { return exp2((score - peak) * 1.442695040889); }

float reciprocal(float total) { return eq_f32(total, 0.0) ? 0.0 : div_f32(1.0, total); }

// The facts of a query are the bits of its peak, of the reciprocal of its total, of its delta and of its seed. Of a key,
// and in the forward pass, there is only the seed.
uvec4 query_facts(uint head, uint query) {
    uvec4 facts = uvec4(0u);
    if (query < QUERIES) {
        uvec3 at = uvec3(head * QUERIES + query, 0u, 0u);
#if PASS != FORWARD
        facts.xyz = floatBitsToUint(vec3(load_peak(at)[0], reciprocal(load_total(at)[0]), load_delta(at)[0]));
#endif
#if DROPOUT
        facts.w = uint(load_seed(at)[0]);
#endif
    }
    return facts;
}

uvec4 key_facts(uint head, uint key) {
    uvec4 facts = uvec4(0u);
#if DROPOUT
    if (key < KEYS) facts.w = uint(load_seed(uvec3(HEADS * QUERIES + key, 0u, 0u))[0]);
#endif
    return facts;
}

// What dropout leaves of a number, before the boost.
float kept(float value, uint seed, uint other_seed) {
#if DROPOUT
    return int(seed * other_seed) >= THRESHOLD ? value : 0.0;
#else
    return value;
#endif
}

precise float weight(float score, uvec4 of_query) {
    return power(score, uintBitsToFloat(of_query.x)) * uintBitsToFloat(of_query.y);
}

// The gradient of a score, given the dot product of the key's value with the gradient of the query's output.
precise float slope(float weight, float along_value, uvec4 of_query, uvec4 of_key) {
#ifndef FRACTION
    // A key that has all the weight gave the output, so the difference below is of two roundings of one sum. Beside the
    // rounding of weights to a half type, that would not show.
    if (weight == 1.0) weight = hidden_zero();
#endif
    return fma(kept(along_value, of_query.w, of_key.w), BOOST, -uintBitsToFloat(of_query.z)) * weight;
}

precise vec4 times(vec4 values, float factor) { return values * factor; }
