// One pass over the row. IN_FLIGHT is a multiple of VECTORS, so each partial sum still adds in ascending order.
void pass$suffix() {
    $starts
    if (NO_EDGES || begin < end) UNROLLED(e, THREAD_ROWS) {
        uvec3 at = uvec3(row + e, 0u, 0u);
        $constants
    }
    TIMER_START(pass);
#if $reads
    // The threads of a row run the same iterations, so that they can meet at barriers.
    for (uint first = 0u; first < (ROW_IN_REGISTERS != 0 ? 1u : end - min(begin, end)); first += IN_FLIGHT * SPAN) {
#if !ROW_IN_REGISTERS
        Loaded$suffix cached[IN_FLIGHT];
        UNROLLED(i, IN_FLIGHT) cached[i] = fetch$suffix(clamped_position(i, start + first));
#endif
        UNROLLED(i, IN_FLIGHT) {
            uvec3 at = position(i, start + first);
            if (NO_EDGES || at.y < end) evaluate$suffix(at, cached[i], i % VECTORS);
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
