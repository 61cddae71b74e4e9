// The gradient of max pooling: rows are input pixels, and columns channels.
//
// Tiling: a thread takes WIDTH channels of a block of BLOCK by BLOCK pixels of the padded input, and recomputes the
// argmax of each output whose window meets it. So no indices are kept from the forward pass, and nothing is added
// atomically.
// Contract: the gradients of the outputs that chose an input are added in row-major order.

void main() {
    uint item = workgroup() * INVOCATIONS + invocation(), channel = item % (COLUMNS / WIDTH) * WIDTH;
    uvec3 block = pixel_coord(item / (COLUMNS / WIDTH), (INPUT + PADDING % BLOCK + BLOCK - 1u) / BLOCK);
    if (workgroup() >= WORKGROUPS || block.x >= IMAGES) return;
    uvec2 padded = (block.yz + PADDING / BLOCK) * BLOCK, reach = (KERNEL - 1u) * DILATION;
    uvec2 first = (max(padded, reach) - reach + STRIDE - 1u) / STRIDE;
    uvec2 last = min((padded + BLOCK - 1u) / STRIDE, OUTPUT - 1u);
    uvec2 most = (reach + BLOCK - 1u) / STRIDE + 1u;

    // The number of each pixel, or -2 for padding, which no output chooses.
    int pixels[BLOCK * BLOCK];
    float sums[BLOCK * BLOCK][WIDTH];
    UNROLLED(p, BLOCK * BLOCK) {
        uvec2 coord = padded + uvec2(p / BLOCK, p % BLOCK) - PADDING;
        pixels[p] = all(lessThan(coord, INPUT)) ? int((block.x * INPUT.x + coord.x) * INPUT.y + coord.y) : -2;
        UNROLLED(e, WIDTH) sums[p][e] = hidden_zero();
    }
    for (uint i = 0u; i < most.x * most.y; ++i) {
        uvec2 target = first + uvec2(i / most.y, i % most.y);
        if (all(lessThanEqual(target, last))) {
            uint pixel = (block.x * OUTPUT.x + target.x) * OUTPUT.y + target.y;
            float gradients[WIDTH] = load_values(uvec3(pixel * COLUMNS + channel, 0u, 0u));
            int chosen[WIDTH];
            float largest[WIDTH];
            find_largest(block.x, target, channel, chosen, largest);
            UNROLLED(p, BLOCK * BLOCK) UNROLLED(e, WIDTH) {
                sums[p][e] = chosen[e] == pixels[p] ? add_f32(sums[p][e], gradients[e]) : sums[p][e];
            }
        }
    }
    Loaded loaded[BLOCK * BLOCK];
    UNROLLED(p, BLOCK * BLOCK) loaded[p] = fetch(uvec3(max(pixels[p], 0), channel, 0u));
    UNROLLED(p, BLOCK * BLOCK) if (pixels[p] >= 0) evaluate(uvec3(pixels[p], channel, 0u), loaded[p], sums[p]);
}
