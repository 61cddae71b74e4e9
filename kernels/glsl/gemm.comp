// A batched SIMT GEMM, with a fused epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results of one split-K partition of one GEMM, in K steps of TILE_K.
// Shared memory is double-buffered: while one K step is multiplied, the next is prefetched through registers, so a K
// step costs one barrier. A thread tile is THREAD_M by THREAD_N results, in blocks of up to four by four that are
// spread over the workgroup's tile. With sliced-K, SLICES threads share a thread tile and take the `k` in turns of
// four; each then adds up, and finishes, its share of the rows.
// Contract: each slice is one chain of `fma` in ascending K, and slices are added in ascending order, whatever the
// tile. WIDTH divides N and THREAD_N.
// FETCHES_EARLY, for an IN_FLIGHT of all the rows, starts the epilogue's loads before the main loop.

#define THREADS_M (TILE_M / THREAD_M)
#define THREADS_N (TILE_N / THREAD_N)
#define SLICE_THREADS (THREADS_M * THREADS_N)
#define OWN_ROWS (THREAD_M / SLICES)

uint slice() { return SLICES == 1u ? 0u : invocation() / SLICE_THREADS; }
uint thread_in_slice() { return SLICES == 1u ? invocation() : invocation() % SLICE_THREADS; }

// The thread's row and column among THREADS_M by THREADS_N. Where they fit, 32 threads make a patch of 4 by 8 in which
// each 4 make a square: pairs that read one address let shared memory serve twice as many at once.
uvec2 thread_coord() {
    uint self = thread_in_slice();
#if THREADS_M % 4 == 0 && THREADS_N % 8 == 0
    uvec2 origin = uvec2(self / 32u / (THREADS_N / 8u) * 4u, self / 32u % (THREADS_N / 8u) * 8u);
    return origin + uvec2(self & 1u | self >> 3 & 2u, self >> 1 & 7u);
#else
    return uvec2(self / THREADS_N, self % THREADS_N);
#endif
}

float[THREAD_M] a_at(uint stage, uint k) { return a_fragment(stage, k, thread_coord().x, slice()); }
float[THREAD_N] b_at(uint stage, uint k) { return b_fragment(stage, k, thread_coord().y, slice()); }

void to_shared(uint stage) {
    a_to_shared(stage);
    b_to_shared(stage);
    barrier();
}

float acc[THREAD_M][THREAD_N];

// One outer product, in serpentine order so that each `fma` shares an operand with the last. Then the next fragments.
void advance(inout float a[THREAD_M], inout float b[THREAD_N], float a_next[THREAD_M], float b_next[THREAD_N]) {
    UNROLLED(j, THREAD_N) UNROLLED(row, THREAD_M) {
        uint i = j % 2u == 0u ? row : THREAD_M - 1u - row;
        acc[i][j] = fma(a[i], b[j], acc[i][j]);
    }
    a = a_next;
    b = b_next;
}

#if SLICES > 1
uint sum_slot(uint slice, uint row, uint quad) {
    return ((slice * THREAD_M + row) * (THREAD_N / 4u) + quad) * SLICE_THREADS + thread_in_slice();
}

// Leaves the totals of the thread's own rows in its first accumulators.
void add_slices() {
    barrier();
    UNROLLED(i, THREAD_M) UNROLLED(quad, THREAD_N / 4u) {
        vec4 sums;
        UNROLLED(e, 4u) sums[e] = acc[i][4u * quad + e];
        tiles[sum_slot(slice(), i, quad)] = sums;
    }
    barrier();
    UNROLLED(i, OWN_ROWS) UNROLLED(quad, THREAD_N / 4u) {
        uint row = slice() * OWN_ROWS + i;
        precise vec4 total = tiles[sum_slot(0u, row, quad)];
        UNROLLED(other, SLICES - 1u) total += tiles[sum_slot(other + 1u, row, quad)];
        UNROLLED(e, 4u) acc[i][4u * quad + e] = total[e];
    }
}
#else
void add_slices() {}
#endif

#define GROUPS (THREAD_N / WIDTH)
uvec3 coords[IN_FLIGHT * GROUPS];
Loaded loaded[IN_FLIGHT * GROUPS];

bool inside(uvec3 coord) { return all(lessThan(coord.yz, uvec2(M, N))); }

// The epilogue's loads for IN_FLIGHT of the thread's own rows.
void fetch_rows(uvec3 origin, uint first) {
    UNROLLED(g, IN_FLIGHT * GROUPS) {
        uint row = slice() * OWN_ROWS + first + g / GROUPS;
        coords[g] = origin + uvec3(0u, a_mn(thread_coord().x, row), b_mn(thread_coord().y, g % GROUPS * WIDTH));
        if (inside(coords[g])) loaded[g] = fetch(coords[g]);
    }
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 grid = (uvec2(M, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uvec2 origin = uvec2(workgroup() / grid.y % grid.x * TILE_M, workgroup() % grid.y * TILE_N);
    uint batch_split = workgroup() / grid.y / grid.x;
    uint begin = CHUNK == K ? 0u : batch_split / BATCH_COUNT * CHUNK, end = min(begin + CHUNK, K);

    UNROLLED(i, THREAD_M) UNROLLED(j, THREAD_N) acc[i][j] = hidden_zero();

    TIMER_START(load);
    a_start(batch_split % BATCH_COUNT, origin.x);
    b_start(batch_split % BATCH_COUNT, origin.y);
    a_fetch(begin, end);
    b_fetch(begin, end);
    if (FETCHES_EARLY) fetch_rows(uvec3(batch_split, origin), 0u);
    uint stage = 0u, next = begin;
    to_shared(stage);
    TIMER_STOP(load);
    float a[THREAD_M] = a_at(stage, 0u), b[THREAD_N] = b_at(stage, 0u);
    // RADV peels off every turn whose exit it can work out, whatever the hint, and takes minutes over a long K.
    uint hidden_end = end + floatBitsToUint(hidden_zero());
    [[dont_unroll]] do {
        // The last K step prefetches too, needlessly: a branch would keep the compiler from spreading the loads.
        next += TILE_K;
        uint ahead = EVEN_K ? min(next, end - TILE_K) : next;
        if (!ONE_K_STEP) {
            TIMER_START(load);
            a_fetch(ahead, end);
            b_fetch(ahead, end);
            TIMER_STOP(load);
        }
        // The fragments of each k are read before the previous ones are multiplied, even across the barrier.
        TIMER_START(multiply);
        UNROLL_K for (uint k = 1u; k < TILE_K / SLICES; ++k) advance(a, b, a_at(stage, k), b_at(stage, k));
        TIMER_STOP(multiply);
        stage ^= 1u;
        TIMER_START(load);
        if (!ONE_K_STEP) to_shared(stage);
        TIMER_STOP(load);
        TIMER_START(multiply);
        advance(a, b, a_at(stage, 0u), b_at(stage, 0u));
        TIMER_STOP(multiply);
    } while (!ONE_K_STEP && next < hidden_end);

    // The epilogue is printed for IN_FLIGHT rows only. The accumulators shift up, as registers cannot be indexed.
    TIMER_START(epilogue);
    add_slices();
    ROLLED(pass, OWN_ROWS / IN_FLIGHT) {
        if (!FETCHES_EARLY) fetch_rows(uvec3(batch_split, origin), pass * IN_FLIGHT);
        UNROLLED(g, IN_FLIGHT * GROUPS) {
            float results[WIDTH];
            UNROLLED(e, WIDTH) results[e] = acc[g / GROUPS][g % GROUPS * WIDTH + e];
            if (inside(coords[g])) evaluate(coords[g], loaded[g], results);
        }
#if IN_FLIGHT < OWN_ROWS
        UNROLLED(i, OWN_ROWS - IN_FLIGHT) UNROLLED(j, THREAD_N) acc[i][j] = acc[i + IN_FLIGHT][j];
#endif
    }
    TIMER_STOP(epilogue);
}
