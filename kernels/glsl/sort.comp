// Sorts short runs by rank: each element counts those of its run that come before it.
//
// Tiling: a workgroup holds as many whole runs as fit in CAPACITY keys of shared memory.
// Contract: RUN is at most CAPACITY, and a row's last run may be shorter. Equal keys keep their order.

shared uvec2 keys[CAPACITY];
shared int sorted[CAPACITY];

// Finds the position of a slot of shared memory, and says whether it has one.
bool locate(uint slot, out uvec3 at) {
    uint runs_per_row = (COLUMNS + RUN - 1u) / RUN;
    uint run = workgroup() * (CAPACITY / RUN) + slot / RUN;
    at = uvec3(run / runs_per_row, run % runs_per_row * RUN + slot % RUN, 0u);
    return slot / RUN < CAPACITY / RUN && at.x < ROWS && at.y < COLUMNS;
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec3 at;
    for (uint slot = invocation(); slot < CAPACITY; slot += INVOCATIONS) {
        if (locate(slot, at)) keys[slot] = key_at(at.x, at.y);
    }
    barrier();
    for (uint slot = invocation(); slot < CAPACITY; slot += INVOCATIONS) {
        if (!locate(slot, at)) continue;
        uint first = slot - slot % RUN, end = first + min(RUN, COLUMNS - (at.y - slot % RUN));
        uvec2 key = keys[slot];
        uint rank = 0u;
        for (uint other = first; other < end; ++other) {
            rank += uint(keys[other] == key ? other < slot : lt_u64(keys[other], key));
        }
        sorted[first + rank] = int(at.y);
    }
    barrier();
    for (uint slot = invocation(); slot < CAPACITY; slot += INVOCATIONS) {
        if (locate(slot, at)) evaluate(at, fetch(at), int[](sorted[slot]));
    }
}
