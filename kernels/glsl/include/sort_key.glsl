// Keys as unsigned 64-bit numbers whose ascending order is the order of the sort.

uvec2 ordinal(bool key) { return uvec2(key, 0u); }
uvec2 ordinal(int key) { return uvec2(uint(key) ^ SIGN, 0u); }
uvec2 ordinal(uvec2 key) { return key ^ uvec2(0u, SIGN); }

// The two zeros are equal, and every NaN is the one largest key.
uvec2 ordinal(float key) {
    uint number = has_sign(key) ? SIGN - magnitude_bits(key) : SIGN + magnitude_bits(key);
    return uvec2(is_nan(key) ? ~0u : number, 0u);
}

uvec2 key_at(uint row, uint column) {
    uvec2 key = ordinal(load_keys(uvec3(row, column, 0u))[0]);
    return DESCENDING ? ~key : key;
}
