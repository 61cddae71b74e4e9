// The inputs that one row of a depthwise kernel meets at PIXELS neighbouring pixels of a row, for WIDTH channels.
//
// Images are dense with channels last, and pairs are height, then width. The input's gradient is a convolution with the
// kernel flipped, over the output's gradient with its pixels STRIDE apart and zeros between them.

#define STEP (INPUT_GRAD ? uvec2(1u) : STRIDE)
#define SPACING (INPUT_GRAD ? STRIDE : uvec2(1u))
#define REACH ((KERNEL - 1u) * DILATION)

float window[SPAN][WIDTH];

// Loads the window of a row of taps, from a pixel `(image, y, x)` on. Says whether that row lies within the image.
bool load_window(uvec3 pixel, uint tap_row, uint channel) {
    uvec2 corner = pixel.yz * STEP + (INPUT_GRAD ? PADDING - REACH : -PADDING);
    uint y = corner.x + (INPUT_GRAD ? KERNEL.x - 1u - tap_row : tap_row) * DILATION.x;
    if (y >= IMAGE.x * SPACING.x || y % SPACING.x != 0u) return false;
    uint row = (pixel.x * IMAGE.x + y / SPACING.x) * IMAGE.y;
    UNROLLED(i, SPAN) {
        uint x = corner.y + i;
        bool inside = x < IMAGE.y * SPACING.y && x % SPACING.y == 0u;
        // Padding loads some other pixel and ignores it, so that no branch stands between the loads.
        float values[WIDTH] = load_image(uvec3((row + (inside ? x / SPACING.y : 0u)) * CHANNELS + channel, 0u, 0u));
        UNROLLED(e, WIDTH) window[i][e] = inside ? values[e] : 0.0;
    }
    return true;
}

// What a tap of the row meets at one of the pixels.
float met(uint pixel, uint tap, uint e) {
    return window[pixel * STEP.y + (INPUT_GRAD ? KERNEL.y - 1u - tap : tap) * DILATION.y][e];
}
