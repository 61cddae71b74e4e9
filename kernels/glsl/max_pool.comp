// Max pooling: rows are output pixels, and columns channels.
//
// Tiling: a thread takes WIDTH channels of one output.
// Contract: the result is the element of `values` where `x` is largest, or negative infinity under an empty window.

float[WIDTH] compute_output(uvec3 at) {
    uvec3 coord = pixel_coord(at.x, OUTPUT);
    int chosen[WIDTH];
    float result[WIDTH];
    find_largest(coord.x, coord.yz, at.y, chosen, result);
#if !VALUES_ARE_X
    UNROLLED(e, WIDTH) {
        if (chosen[e] >= 0) result[e] = load_values(uvec3(uint(chosen[e]) * COLUMNS + at.y, 0u, 0u))[e];
    }
#endif
    return result;
}
