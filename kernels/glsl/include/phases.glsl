// The polyphase form of a strided convolution's input gradient, and its hooks. Any other GEMM has one phase.
//
// Input pixels with one remainder modulo the stride make a phase. They use only every STRIDE-th tap, so each phase is a
// GEMM of its own, over those taps alone. Its rows are the cells of STRIDE pixels that cover the images.

#if PHASED
#define PHASES (STRIDE.x * STRIDE.y)
#define CELLS ((INPUT + STRIDE - 1u) / STRIDE)

uvec2 phase, first_tap, taps;

// Returns the phase's K, which may be zero.
uint enter_phase(uint number) {
    phase = split(number, STRIDE);
    first_tap = (phase + PADDING) % STRIDE;
    taps = (KERNEL + STRIDE - 1u - first_tap) / STRIDE;
    return taps.x * taps.y * GROUP_OUT;
}

// The row of the result that a row of the phase stands for, or M if its pixel lies beyond the image.
uint row_of(uint mn) {
    uvec2 pixel = split(mn, CELLS) * STRIDE + phase;
    uint row = (mn / (CELLS.x * CELLS.y) * INPUT.x + pixel.x) * INPUT.y + pixel.y;
    return all(bvec3(lessThan(pixel, INPUT), mn < PHASE_ROWS)) ? row : M;
}

// How many strides lie between the first tap and the tap of `k`.
uvec2 tap_steps(uint k) {
    uint number = k / GROUP_OUT, across = max(taps.y, 1u);
    return uvec2(number / across, number % across);
}

uvec3 y_cell(uint group, uint mn) {
    uint image = mn / (CELLS.x * CELLS.y);
    uvec2 hw = split(mn, CELLS) + (phase + PADDING) / STRIDE;
    return y_channel(group, 0u) + uvec3(((image * OUTPUT.x + hw.x) * OUTPUT.y + hw.y) * CHANNELS_OUT, hw);
}

uvec3 y_phase_tap(uint k) {
    uvec2 back = -tap_steps(k);
    return uvec3((back.x * OUTPUT.y + back.y) * CHANNELS_OUT + k % GROUP_OUT, back);
}

bool y_phase_locate(uvec3 coord, out uint index) {
    index = coord.x;
    return all(lessThan(coord.yz, OUTPUT));
}

uvec3 w_phase_tap(uint k) {
    uvec2 tap = first_tap + tap_steps(k) * STRIDE;
    return w_tap((tap.x * KERNEL.y + tap.y) * GROUP_OUT + k % GROUP_OUT);
}
#else
#define PHASES 1u

uint enter_phase(uint number) { return K; }
uint row_of(uint mn) { return mn; }
#endif
