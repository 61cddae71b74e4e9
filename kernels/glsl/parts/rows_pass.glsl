// One pass over the row. BATCH is a multiple of HELD, so each lane still meets its elements in ascending order.
void pass$suffix() {
    $starts
    if (NO_EDGES || begin < end) UNROLLED(e, ABREAST) {
        uvec3 at = uvec3(row + e, 0u, 0u);
        $constants
    }
    TIMER_START(pass);
#if $walks && KEEPS
    FOR_BATCH(i, start) finish$suffix(place(i, start), kept[i], i % HELD);
#elif $walks
    for (uint first = start; first < end; first += BATCH * SPAN) {
        Loaded$suffix loaded[BATCH];
        FOR_BATCH(i, first) loaded[i] = fetch$suffix(place(i, first));
        FOR_BATCH(i, first) finish$suffix(place(i, first), loaded[i], i % HELD);
    }
#endif
    TIMER_STOP(pass);
    TIMER_START(reduce);
    $ends
    TIMER_STOP(reduce);
}
