// A depthwise convolution, or its input's gradient: rows are the pixels of the result, and columns channels.
//
// Tiling: a thread takes WIDTH channels of PIXELS neighbouring pixels, which share their loads.
// Contract: each result is one chain of `fma` over the taps in row-major order. Rows of taps that miss are left out.

void main() {
    uint item = workgroup() * INVOCATIONS + invocation(), strips = (SLID.y + PIXELS - 1u) / PIXELS;
    uint channel = item % (CHANNELS / WIDTH) * WIDTH, strip = item / (CHANNELS / WIDTH), row = strip / strips;
    if (workgroup() >= WORKGROUPS || row >= IMAGES * SLID.x) return;
    uvec3 first = uvec3(row / SLID.x, row % SLID.x, strip % strips * PIXELS);

    float sums[PIXELS][WIDTH];
    UNROLLED(p, PIXELS) UNROLLED(e, WIDTH) sums[p][e] = hidden_zero();
    ROLLED(tap_row, KERNEL.x) {
        if (!load_window(first, tap_row, channel)) continue;
        UNROLLED(tap, KERNEL.y) {
            float weights[WIDTH] = load_factors(uvec3((tap_row * KERNEL.y + tap) * CHANNELS + channel, 0u, 0u));
            UNROLLED(p, PIXELS) UNROLLED(e, WIDTH) sums[p][e] = fma(met(p, tap, e), weights[e], sums[p][e]);
        }
    }
    UNROLLED(p, PIXELS) {
        uvec3 at = uvec3(row * SLID.y + first.z + p, channel, 0u);
        if (first.z + p < SLID.y) evaluate(at, fetch(at), sums[p]);
    }
}
