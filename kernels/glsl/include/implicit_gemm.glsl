// Implicit GEMM: the hooks that read a convolution's operands without an im2col in memory.
//
// A coordinate is an element index, then a height and a width by which padding is detected. Pairs are height, then
// width. Each GEMM of the batch is one group, with GROUP_IN of the CHANNELS_IN channels of `x` and GROUP_OUT of the
// CHANNELS_OUT of `y`.

#define TAPS (KERNEL.x * KERNEL.y)

uvec2 split(uint number, uvec2 size) { return uvec2(number / size.y % size.x, number % size.y); }
uvec2 tap_offset(uint tap) { return uvec2(tap / KERNEL.y, tap % KERNEL.y) * DILATION; }

bool dense(uvec3 coord, out uint index) {
    index = coord.x;
    return true;
}

// `x`, by the corner of an output's window and by a tap and channel within the window.
uvec3 x_coord(uint image, uvec2 hw, uint channel) {
    return uvec3(((image * INPUT.x + hw.x) * INPUT.y + hw.y) * CHANNELS_IN + channel, hw);
}
uvec3 x_window(uint pixel) {
    return x_coord(pixel / (OUTPUT.x * OUTPUT.y), split(pixel, OUTPUT) * STRIDE - PADDING, X_OFFSET);
}
uvec3 x_tap(uint number) { return x_coord(0u, tap_offset(number / GROUP_IN), number % GROUP_IN); }
uvec3 x_group_window(uint group, uint pixel) { return x_window(pixel) + uvec3(group * GROUP_IN, 0u, 0u); }
uvec3 x_group_tap(uint group, uint number) { return x_tap(number) + uvec3(group * GROUP_IN, 0u, 0u); }

bool x_locate(uvec3 coord, out uint index) {
    index = coord.x;
    return all(lessThan(coord.yz, INPUT));
}

// `w` going forward: by output channel, and by tap and input channel.
uvec3 w_filter(uint group, uint channel) {
    return uvec3(W_OFFSET + (group * GROUP_OUT + channel) * TAPS * GROUP_IN, 0u, 0u);
}
uvec3 w_within_filter(uint number) { return uvec3(number, 0u, 0u); }

// `w` going backward: by input channel, and by tap and output channel.
uvec3 w_channel(uint group, uint channel) { return w_filter(group, 0u) + uvec3(channel, 0u, 0u); }
uvec3 w_tap(uint number) { return uvec3((number % GROUP_OUT * TAPS + number / GROUP_OUT) * GROUP_IN, 0u, 0u); }

// `y` for the weight's gradient: by channel, and by pixel.
uvec3 y_channel(uint group, uint channel) { return uvec3(Y_OFFSET + group * GROUP_OUT + channel, 0u, 0u); }
uvec3 y_pixel(uint pixel) { return uvec3(pixel * CHANNELS_OUT, 0u, 0u); }

// `y` for the input's gradient: by input pixel, and by tap and channel. Their sum is the corner of a window, and only
// corners at multiples of the stride have an output.
uvec3 y_reader(uint group, uint pixel) {
    uint image = pixel / (INPUT.x * INPUT.y);
    return y_channel(group, 0u) + uvec3(image * OUTPUT.x * OUTPUT.y * CHANNELS_OUT, split(pixel, INPUT) + PADDING);
}
uvec3 y_tap(uint number) { return uvec3(number % GROUP_OUT, -tap_offset(number / GROUP_OUT)); }

bool y_locate(uvec3 coord, out uint index) {
    uvec2 hw = coord.yz / STRIDE;
    index = coord.x + (hw.x * OUTPUT.y + hw.y) * CHANNELS_OUT;
    return all(bvec4(lessThan(coord.yz, OUTPUT * STRIDE), equal(hw * STRIDE, coord.yz)));
}
