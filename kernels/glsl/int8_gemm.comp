// A batched int8 GEMM through `dot4`, with a fused epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results in K steps of 32. Shared memory is double-buffered: while one K
// step is multiplied, the next is prefetched through registers. A thread tile is THREAD_M by THREAD_N results, spread
// evenly over the workgroup's.
// Contract: GROUP is a multiple of 32. WIDTH is 1.

#define THREADS_M (TILE_M / THREAD_M)
#define THREADS_N (TILE_N / THREAD_N)
#define A_LOADS ((2u * TILE_M + INVOCATIONS - 1u) / INVOCATIONS)
#define B_LOADS ((2u * TILE_N + INVOCATIONS - 1u) / INVOCATIONS)

// By stage, half of the K step, and row of A or column of B. The padding puts the two halves into different banks.
shared uvec4 a_tile[2][2][TILE_M + 4], b_tile[2][2][TILE_N + 4];
uint a_bases[A_LOADS], b_bases[B_LOADS];
uvec4 a_staged[A_LOADS], b_staged[B_LOADS];

uint mn_of(uint load) { return (invocation() + load * INVOCATIONS) / 2u; }

void prefetch(uint k) {
    k += invocation() % 2u * 16u;
    UNROLLED(i, A_LOADS) if (mn_of(i) < TILE_M) a_staged[i] = a_load16(a_bases[i], k);
    UNROLLED(i, B_LOADS) if (mn_of(i) < TILE_N) b_staged[i] = b_load16(b_bases[i], k);
}

void to_shared(uint stage) {
    UNROLLED(i, A_LOADS) if (mn_of(i) < TILE_M) a_tile[stage][invocation() % 2u][mn_of(i)] = a_staged[i];
    UNROLLED(i, B_LOADS) if (mn_of(i) < TILE_N) b_tile[stage][invocation() % 2u][mn_of(i)] = b_staged[i];
    barrier();
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 tiles = (uvec2(M, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uvec2 origin = uvec2(workgroup() / tiles.y % tiles.x * TILE_M, workgroup() % tiles.y * TILE_N);
    uint batch = workgroup() / tiles.y / tiles.x;
    uvec2 thread_coord = uvec2(invocation() / THREADS_N, invocation() % THREADS_N), first = origin + thread_coord;
    UNROLLED(i, A_LOADS) a_bases[i] = a_base(batch, origin.x + mn_of(i));
    UNROLLED(i, B_LOADS) b_bases[i] = b_base(batch, origin.y + mn_of(i));

    int acc[THREAD_M][THREAD_N];
    UNROLLED(i, THREAD_M) UNROLLED(j, THREAD_N) acc[i][j] = 0;
#if SCALED
#define RESULT float
    precise float results[THREAD_M][THREAD_N];
    UNROLLED(i, THREAD_M) UNROLLED(j, THREAD_N) results[i][j] = hidden_zero();
#else
#define RESULT int
#define results acc
#endif

    prefetch(0u);
    [[dont_unroll]] for (uint k = 0u; k < K; k += 32u) {
        uint stage = k / 32u % 2u;
        TIMER_START(load);
        to_shared(stage);
        prefetch(k + 32u);
        TIMER_STOP(load);
        TIMER_START(multiply);
        EACH_STEP(k_half, 2u) {
            uvec4 b[THREAD_N];
            UNROLLED(j, THREAD_N) b[j] = b_tile[stage][k_half][thread_coord.y + j * THREADS_N];
            UNROLLED(i, THREAD_M) {
                uvec4 a = a_tile[stage][k_half][thread_coord.x + i * THREADS_M];
                UNROLLED(j, THREAD_N) acc[i][j] = dot16(acc[i][j], a, b[j]);
            }
        }
        TIMER_STOP(multiply);
#if SCALED
        if ((k + 32u) % GROUP != 0u) continue;
        float b_scales[THREAD_N];
        UNROLLED(j, THREAD_N) b_scales[j] = b_scale(batch, first.y + j * THREADS_N, k / GROUP);
        UNROLLED(i, THREAD_M) {
            float scale = a_scale(batch, first.x + i * THREADS_M, k / GROUP);
            UNROLLED(j, THREAD_N) {
                results[i][j] += scaled(acc[i][j], scale, b_scales[j]);
                acc[i][j] = 0;
            }
        }
#endif
    }

    TIMER_START(epilogue);
    // The epilogue is printed for one row only. The accumulators shift up in turn, as registers cannot be indexed.
    ROLLED(row, THREAD_M) {
        UNROLLED(j, THREAD_N) {
            uvec3 at = uvec3(batch, first + uvec2(row * THREADS_M, j * THREADS_N));
            if (at.y < M && at.z < N) evaluate(at, fetch(at), RESULT[1](results[0][j]));
        }
        UNROLLED(i, THREAD_M - 1) UNROLLED(j, THREAD_N) results[i][j] = results[i + 1u][j];
    }
    TIMER_STOP(epilogue);
}
