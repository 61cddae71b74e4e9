// An inclusive scan within each chunk of CHUNK columns of a row.
//
// Tiling: ROW_THREADS threads share a chunk, and a workgroup takes as many chunks as it has room for. In each step a
// thread sums SPAN neighbouring elements, and the threads' totals go through a Hillis-Steele scan in shared memory.
// Contract: the order of the operations follows from ROW_THREADS and SPAN, which follow from CHUNK alone.

#if LINEAR
// A run of a linear recurrence is the map `y -> factor * y + term`, and two combine by composition. A state of zero
// stays out of it, as a product of many factors may have overflowed.
#define Sum vec2
#define IDENTITY vec2(hidden(1.0), hidden_zero())
precise vec2 combine(vec2 a, vec2 b) { return vec2(a.x * b.x, choose(f32_to_bool(a.y), fma(a.y, b.x, b.y), b.y)); }
vec2 element(uvec3 at) { return vec2(load_factors(at)[0], load_source(at)[0]); }
vec2 carried(float state) { return vec2(1.0, state); }
float value_of(vec2 map) { return map.y; }
#else
#define Sum $type
#define IDENTITY $identity
#define combine $combine
#define element(at) load_source(at)[0]
#define carried(total) total
#define value_of(total) total
#endif

shared Sum totals[INVOCATIONS];

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uint self = invocation(), thread = self % ROW_THREADS;
    uint item = workgroup() * (INVOCATIONS / ROW_THREADS) + self / ROW_THREADS;
    uint row = item / CHUNKS, chunk = item % CHUNKS;
    uint begin = chunk * CHUNK, end = row < ROWS ? begin + min(CHUNK, COLUMNS - begin) : 0u;

    Sum earlier = IDENTITY;
#if CARRIES
    if (row < ROWS && chunk > 0u) earlier = carried(load_carry(uvec3(row, chunk - 1u, 0u))[0]);
#endif
    for (uint done = 0u; done < CHUNK; done += ROW_THREADS * SPAN) {
        uint first = begin + done + thread * SPAN;
        Sum sums[SPAN];
        UNROLLED(i, SPAN) sums[i] = first + i < end ? element(uvec3(row, first + i, 0u)) : IDENTITY;
        UNROLLED(i, SPAN - 1u) sums[i + 1u] = combine(sums[i], sums[i + 1u]);

        Sum before = earlier, total = sums[SPAN - 1u];
#if ROW_THREADS > 1
        totals[self] = total;
        barrier();
        for (uint gap = 1u; gap < ROW_THREADS; gap *= 2u) {
            if (thread >= gap) total = combine(totals[self - gap], total);
            barrier();
            totals[self] = total;
            barrier();
        }
        if (thread > 0u) before = combine(earlier, totals[self - 1u]);
        total = totals[self - thread + ROW_THREADS - 1u];
        barrier();
#endif
        earlier = combine(earlier, total);

        UNROLLED(i, SPAN) {
            uvec3 at = uvec3(row, first + i, 0u);
            if (at.y < end) evaluate(at, fetch(at), $type[](value_of(combine(before, sums[i]))));
        }
    }
}
