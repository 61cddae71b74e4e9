// A batch of 8-bit products through `dot4`, with the body as the epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results, 32 deep in each round. While a round is multiplied out of one
// half of shared memory, the next is on its way through registers into the other. An invocation accumulates THREAD_M
// by THREAD_N results, spread evenly over the tile.
// Contract: GROUP is a multiple of 32. WIDTH is 1.

#define DOWN (TILE_M / THREAD_M)
#define ALONG (TILE_N / THREAD_N)
#define A_LOADS ((2u * TILE_M + INVOCATIONS - 1u) / INVOCATIONS)
#define B_LOADS ((2u * TILE_N + INVOCATIONS - 1u) / INVOCATIONS)

// By stage, half of the round, and line. The padding puts the two halves of a line into different banks.
shared uvec4 a_tile[2][2][TILE_M + 4], b_tile[2][2][TILE_N + 4];
uint a_places[A_LOADS], b_places[B_LOADS];
uvec4 a_staged[A_LOADS], b_staged[B_LOADS];

uint line_of(uint load) { return (invocation() + load * INVOCATIONS) / 2u; }

void fetch_round(uint depth) {
    depth += invocation() % 2u * 16u;
    UNROLLED(i, A_LOADS) if (line_of(i) < TILE_M) a_staged[i] = a_quad(a_places[i], depth);
    UNROLLED(i, B_LOADS) if (line_of(i) < TILE_N) b_staged[i] = b_quad(b_places[i], depth);
}

void share(uint stage) {
    UNROLLED(i, A_LOADS) if (line_of(i) < TILE_M) a_tile[stage][invocation() % 2u][line_of(i)] = a_staged[i];
    UNROLLED(i, B_LOADS) if (line_of(i) < TILE_N) b_tile[stage][invocation() % 2u][line_of(i)] = b_staged[i];
    barrier();
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 tiles = (uvec2(M, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uvec2 corner = uvec2(workgroup() / tiles.y % tiles.x * TILE_M, workgroup() % tiles.y * TILE_N);
    uint product = workgroup() / tiles.y / tiles.x;
    uvec2 seat = uvec2(invocation() / ALONG, invocation() % ALONG), first = corner + seat;
    UNROLLED(i, A_LOADS) a_places[i] = a_place(product, corner.x + line_of(i));
    UNROLLED(i, B_LOADS) b_places[i] = b_place(product, corner.y + line_of(i));

    int sums[THREAD_M][THREAD_N];
    UNROLLED(i, THREAD_M) UNROLLED(j, THREAD_N) sums[i][j] = 0;
#if SCALED
#define RESULT float
    precise float results[THREAD_M][THREAD_N];
    UNROLLED(i, THREAD_M) UNROLLED(j, THREAD_N) results[i][j] = hidden_zero();
#else
#define RESULT int
#define results sums
#endif

    fetch_round(0u);
    [[dont_unroll]] for (uint depth = 0u; depth < K; depth += 32u) {
        uint stage = depth / 32u % 2u;
        TIMER_START(load);
        share(stage);
        fetch_round(depth + 32u);
        TIMER_STOP(load);
        TIMER_START(multiply);
        EACH_STEP(part, 2u) {
            uvec4 b[THREAD_N];
            UNROLLED(j, THREAD_N) b[j] = b_tile[stage][part][seat.y + j * ALONG];
            UNROLLED(i, THREAD_M) {
                uvec4 a = a_tile[stage][part][seat.x + i * DOWN];
                UNROLLED(j, THREAD_N) sums[i][j] = dot16(sums[i][j], a, b[j]);
            }
        }
        TIMER_STOP(multiply);
#if SCALED
        if ((depth + 32u) % GROUP != 0u) continue;
        float b_scales[THREAD_N];
        UNROLLED(j, THREAD_N) b_scales[j] = b_scale(product, first.y + j * ALONG, depth / GROUP);
        UNROLLED(i, THREAD_M) {
            float scale = a_scale(product, first.x + i * DOWN, depth / GROUP);
            UNROLLED(j, THREAD_N) {
                results[i][j] += scaled(sums[i][j], scale, b_scales[j]);
                sums[i][j] = 0;
            }
        }
#endif
    }

    TIMER_START(epilogue);
    // The body is printed for one row only. The rest move up in turn, as registers cannot be indexed.
    ROLLED(row, THREAD_M) {
        UNROLLED(j, THREAD_N) {
            uvec3 at = uvec3(product, first + uvec2(row * DOWN, j * ALONG));
            if (at.y < M && at.z < N) finish(at, fetch(at), RESULT[1](results[0][j]));
        }
        UNROLLED(i, THREAD_M - 1) UNROLLED(j, THREAD_N) results[i][j] = results[i + 1u][j];
    }
    TIMER_STOP(epilogue);
}
