// The weight's gradient of a depthwise convolution: rows are the taps of each partition, and columns channels.
//
// Tiling: a thread takes WIDTH channels of one row of taps, and goes through a partition PIXELS neighbours at a time.
// Contract: each result is one chain of `fma` over the CHUNK pixels of its partition, in ascending order.

void main() {
    uint item = workgroup() * INVOCATIONS + invocation(), pixels = IMAGES * SLID.x * SLID.y;
    uint channel = item % (CHANNELS / WIDTH) * WIDTH, row = item / (CHANNELS / WIDTH), split = row / KERNEL.x;
    if (workgroup() >= WORKGROUPS || split >= (pixels + CHUNK - 1u) / CHUNK) return;

    float sums[KERNEL.y][WIDTH];
    UNROLLED(tap, KERNEL.y) UNROLLED(e, WIDTH) sums[tap][e] = hidden_zero();
    uint next = split * CHUNK, end = next + min(CHUNK, pixels - next);
    [[dont_unroll]] while (next < end) {
        uvec3 first = uvec3(next / SLID.y / SLID.x, next / SLID.y % SLID.x, next % SLID.y);
        uint count = min(min(PIXELS, SLID.y - first.z), end - next);
        if (load_window(first, row % KERNEL.x, channel)) {
            float gradients[PIXELS][WIDTH];
            UNROLLED(p, PIXELS) {
                gradients[p] = load_factors(uvec3((next + min(p, count - 1u)) * CHANNELS + channel, 0u, 0u));
            }
            UNROLLED(p, PIXELS) if (p < count) UNROLLED(tap, KERNEL.y) UNROLLED(e, WIDTH) {
                sums[tap][e] = fma(met(p, tap, e), gradients[p][e], sums[tap][e]);
            }
        }
        next += count;
    }
    UNROLLED(tap, KERNEL.y) {
        uvec3 at = uvec3(row * KERNEL.y + tap, channel, 0u);
        evaluate(at, fetch(at), sums[tap]);
    }
}
