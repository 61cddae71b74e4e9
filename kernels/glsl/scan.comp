// Inclusive sums within each chunk of CHUNK columns of a row.
//
// Tiling: ROW_THREADS threads share a chunk, and a workgroup takes as many chunks as it has room for. In each step a
// thread sums SPAN neighbouring elements, and the threads' totals go through a Hillis-Steele scan in shared memory.
// Contract: the order of the additions follows from ROW_THREADS and SPAN, which follow from CHUNK alone.

shared $type totals[INVOCATIONS];

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uint self = invocation(), thread = self % ROW_THREADS;
    uint item = workgroup() * (INVOCATIONS / ROW_THREADS) + self / ROW_THREADS;
    uint row = item / CHUNKS, chunk = item % CHUNKS;
    uint begin = chunk * CHUNK, end = row < ROWS ? begin + min(CHUNK, COLUMNS - begin) : 0u;

    $type earlier = $zero;
#if CARRIES
    if (row < ROWS && chunk > 0u) earlier = load_carry(uvec3(row, chunk - 1u, 0u))[0];
#endif
    for (uint done = 0u; done < CHUNK; done += ROW_THREADS * SPAN) {
        uint first = begin + done + thread * SPAN;
        $type sums[SPAN];
        UNROLLED(i, SPAN) sums[i] = first + i < end ? load_source(uvec3(row, first + i, 0u))[0] : $zero;
        UNROLLED(i, SPAN - 1u) sums[i + 1u] = $add(sums[i], sums[i + 1u]);

        $type before = earlier, total = sums[SPAN - 1u];
#if ROW_THREADS > 1
        totals[self] = total;
        barrier();
        for (uint gap = 1u; gap < ROW_THREADS; gap *= 2u) {
            if (thread >= gap) total = $add(totals[self - gap], total);
            barrier();
            totals[self] = total;
            barrier();
        }
        if (thread > 0u) before = $add(earlier, totals[self - 1u]);
        total = totals[self - thread + ROW_THREADS - 1u];
        barrier();
#endif
        earlier = $add(earlier, total);

        UNROLLED(i, SPAN) {
            uvec3 at = uvec3(row, first + i, 0u);
            if (at.y < end) evaluate(at, fetch(at), $type[]($add(before, sums[i])));
        }
    }
}
