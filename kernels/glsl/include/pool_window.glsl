// The window of max pooling. Images are dense with channels last, and pairs are height, then width.

// The image, and the place in it, of a pixel's number.
uvec3 pixel_coord(uint pixel, uvec2 size) {
    return uvec3(pixel / size.y / size.x, pixel / size.y % size.x, pixel % size.y);
}

// For WIDTH channels of one output: the number of the pixel where `x` is largest, or -1 if every tap misses the image.
// Of equals the first wins, and of NaNs the last.
void find_largest(uint image, uvec2 coord, uint channel, out int chosen[WIDTH], out float largest[WIDTH]) {
    UNROLLED(e, WIDTH) {
        chosen[e] = -1;
        largest[e] = neg_f32(INFINITY);
    }
    for (uint tap = 0u; tap < KERNEL.x * KERNEL.y; ++tap) {
        uvec2 source = coord * STRIDE - PADDING + uvec2(tap / KERNEL.y, tap % KERNEL.y) * DILATION;
        bool inside = all(lessThan(source, INPUT));
        // A tap that misses loads some other pixel and ignores it, so that no branch stands between the loads.
        uint pixel = inside ? (image * INPUT.x + source.x) * INPUT.y + source.y : 0u;
        float candidates[WIDTH] = load_x(uvec3(pixel * COLUMNS + channel, 0u, 0u));
        UNROLLED(e, WIDTH) {
            bool better = any(bvec3(chosen[e] < 0, lt_f32(largest[e], candidates[e]), is_nan(candidates[e])));
            chosen[e] = inside && better ? int(pixel) : chosen[e];
            largest[e] = choose(inside && better, candidates[e], largest[e]);
        }
    }
}
