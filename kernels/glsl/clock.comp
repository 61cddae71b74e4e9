// Reads a shader clock over and over, so that its ticks can be held against the timestamps around the dispatch.
//
// Tiling: one thread. Contract: writes the ticks that passed (low, high), and whether the clock ever went back, as one
// does that is narrower than 64 bits. The iterations are few enough for drivers that bound a loop.

#extension GL_EXT_buffer_reference : require
#extension $extension : require

layout(local_size_x = 1) in;
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(push_constant) uniform Parameters { Words result; };

void main() {
    uvec2 first = $clock(), last = first;
    bool went_back = false;
    for (uint turn = 0u; turn < 60000u; ++turn) {
        uvec2 now = $clock();
        went_back = went_back || now.y < last.y || (now.y == last.y && now.x < last.x);
        last = now;
    }
    uint borrow;
    result.at[0] = usubBorrow(last.x, first.x, borrow);
    result.at[1] = last.y - first.y - borrow;
    result.at[2] = uint(went_back);
}
