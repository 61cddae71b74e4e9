// One pass over the row. BATCH is a multiple of HELD, so each lane still meets its elements in ascending order.
void pass$suffix() {
    $starts
    if (NO_EDGES || begin < end) UNROLLED(e, ABREAST) {
        uvec3 at = uvec3(row + e, 0u, 0u);
        $constants
    }
    TIMER_START(pass);
#if $walks
    // The invocations of a team take the same turns, so that they can meet at barriers.
    for (uint first = 0u; first < (KEEPS != 0 ? 1u : end - min(begin, end)); first += BATCH * SPAN) {
#if !KEEPS
        Loaded$suffix kept[BATCH];
        UNROLLED(i, BATCH) kept[i] = fetch$suffix(place_within(i, start + first));
#endif
        UNROLLED(i, BATCH) {
            uvec3 at = place(i, start + first);
            if (NO_EDGES || at.y < end) finish$suffix(at, kept[i], i % HELD);
#if $sumscolumns
            sum_columns(first + i * SPAN);
#endif
        }
    }
#endif
    TIMER_STOP(pass);
    TIMER_START(reduce);
    $ends
    TIMER_STOP(reduce);
}
