// The gradient of max pooling: rows are input pixels, and columns channels.
//
// Tiling: a thread takes WIDTH channels of one input, and recomputes the argmax of each output whose window spans it.
// So no indices are kept from the forward pass, and nothing is added atomically.
// Contract: the gradients of the outputs that chose the input are added in row-major order.

float[WIDTH] compute_output(uvec3 at) {
    uvec3 coord = pixel_coord(at.x, INPUT);
    uvec2 padded = coord.yz + PADDING, reach = (KERNEL - 1u) * DILATION;
    uvec2 first = (max(padded, reach) - reach + STRIDE - 1u) / STRIDE;
    uvec2 last = min(padded / STRIDE, OUTPUT - 1u);
    uvec2 most = reach / STRIDE + 1u;

    float sums[WIDTH];
    UNROLLED(e, WIDTH) sums[e] = hidden_zero();
    for (uint i = 0u; i < most.x * most.y; ++i) {
        uvec2 target = first + uvec2(i / most.y, i % most.y);
        if (all(lessThanEqual(target, last))) {
            uint pixel = (coord.x * OUTPUT.x + target.x) * OUTPUT.y + target.y;
            float gradients[WIDTH] = load_values(uvec3(pixel * COLUMNS + at.y, 0u, 0u));
            int chosen[WIDTH];
            float largest[WIDTH];
            find_largest(coord.x, target, at.y, chosen, largest);
            UNROLLED(e, WIDTH) sums[e] = chosen[e] == int(at.x) ? add_f32(sums[e], gradients[e]) : sums[e];
        }
    }
    return sums;
}
