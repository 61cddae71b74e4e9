// Faults. The first thread to raise one fills the cell's mirror, which the host can read without waiting.
//
// No fence orders the mirror's words, because lavapipe takes one for a `barrier`, which must not diverge. Instead the
// first word counts those that are not zero, so the host can tell when all have come.

layout(buffer_reference, scalar, buffer_reference_align = 4) coherent buffer Mirror {
    uint written;
    uint tag;
    uint serial;
    uvec2 index;
    uint size;
};

layout(buffer_reference, scalar, buffer_reference_align = 8) buffer FaultCell {
    uint raised;
    uint unused;
    uvec2 mirror;
};

bool healthy(uvec2 cell) { return FaultCell(cell).raised == 0u; }

int check(uvec2 index, uint size, uint tag, uvec2 cell, uint serial) {
    if (index.y == 0u && index.x < size) return int(index.x);
    if (atomicCompSwap(FaultCell(cell).raised, 0u, 1u) == 0u) {
        Mirror mirror = Mirror(FaultCell(cell).mirror);
        mirror.tag = tag;
        mirror.serial = serial;
        mirror.index = index;
        mirror.size = size;
        uvec4 nonzero = min(uvec4(tag, serial, index), 1u);
        mirror.written = 1u + nonzero.x + nonzero.y + nonzero.z + nonzero.w + min(size, 1u);
    }
    return -1;
}
