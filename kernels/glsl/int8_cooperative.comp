// A batched int8 GEMM on cooperative matrices of MATRIX_M by MATRIX_N by MATRIX_K, with a fused epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results in K steps of TILE_K, out of one padded shared-memory tile,
// while the next K step is prefetched into registers. A warp tile is MATRICES_M by MATRICES_N matrices, which reach the
// epilogue through shared memory one at a time.
// Contract: TILE_K divides GROUP. WIDTH is 1. Both operands have the signedness of `b`. Where `a` has the other, its
// top bits are flipped, which shifts it by 128; the column sums of `b`, found by multiplying with ones, undo that.

#define Signed ACCUMULATOR_OF(int)
#define Floats ACCUMULATOR_OF(float)

#define WARPS_N (TILE_N / MATRIX_N / MATRICES_N)
#define K_VECTORS (TILE_K / 16u)
// Words from one row of a shared-memory tile to the next.
#define PITCH (TILE_K / 4u + 4u)
#define A_LOADS ((K_VECTORS * TILE_M + INVOCATIONS - 1u) / INVOCATIONS)
#define B_LOADS ((K_VECTORS * TILE_N + INVOCATIONS - 1u) / INVOCATIONS)

shared uint a_tile[TILE_M * PITCH], b_tile[TILE_N * PITCH];
#if SCALED
#define RESULT float
shared float a_scales[TILE_M], b_scales[TILE_N], staging[INVOCATIONS / SUBGROUP * MATRIX_M * MATRIX_N];
#else
#define RESULT int
shared ACCUMULATOR_TYPE staging[INVOCATIONS / SUBGROUP * MATRIX_M * MATRIX_N];
#endif
uint a_bases[A_LOADS], b_bases[B_LOADS];
uvec4 a_staged[A_LOADS], b_staged[B_LOADS];

uint mn_of(uint load) { return (invocation() + load * INVOCATIONS) / K_VECTORS; }

void prefetch(uint k) {
    k += invocation() % K_VECTORS * 16u;
    UNROLLED(i, A_LOADS) if (mn_of(i) < TILE_M) a_staged[i] = a_load16(a_bases[i], k);
    UNROLLED(i, B_LOADS) if (mn_of(i) < TILE_N) b_staged[i] = b_load16(b_bases[i], k);
}

void to_shared() {
    uint word = invocation() % K_VECTORS * 4u, flip = A_SIGNED != B_SIGNED ? 0x80808080u : 0u;
    UNROLLED(i, A_LOADS) if (mn_of(i) < TILE_M) UNROLLED(e, 4u) {
        a_tile[mn_of(i) * PITCH + word + e] = a_staged[i][e] ^ flip;
    }
    UNROLLED(i, B_LOADS) if (mn_of(i) < TILE_N) UNROLLED(e, 4u) b_tile[mn_of(i) * PITCH + word + e] = b_staged[i][e];
}

Accumulator acc[MATRICES_M][MATRICES_N], column_sums[MATRICES_N];

void clear() {
    UNROLLED(j, MATRICES_N) {
        column_sums[j] = Accumulator(0);
        UNROLLED(i, MATRICES_M) acc[i][j] = Accumulator(0);
    }
}

Accumulator exact(uint i, uint j) {
    return A_SIGNED == B_SIGNED ? acc[i][j] : acc[i][j] + column_sums[j] * ACCUMULATOR_TYPE(B_SIGNED ? 128 : -128);
}

void multiply(uvec2 warp_origin) {
    UNROLLED(step, TILE_K / MATRIX_K) {
        FragmentB b[MATRICES_N];
        UNROLLED(j, MATRICES_N) {
            coopMatLoad(b[j], b_tile, (warp_origin.y + j * MATRIX_N) * PITCH + step * MATRIX_K / 4u, PITCH,
                COLUMN_MAJOR);
            if (A_SIGNED != B_SIGNED) column_sums[j] = coopMatMulAdd(FragmentA(1), b[j], column_sums[j]);
        }
        UNROLLED(i, MATRICES_M) {
            FragmentA a;
            coopMatLoad(a, a_tile, (warp_origin.x + i * MATRIX_M) * PITCH + step * MATRIX_K / 4u, PITCH, ROW_MAJOR);
            UNROLLED(j, MATRICES_N) acc[i][j] = coopMatMulAdd(a, b[j], acc[i][j]);
        }
    }
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 tiles = (uvec2(M, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uvec2 origin = uvec2(workgroup() / tiles.y % tiles.x * TILE_M, workgroup() % tiles.y * TILE_N);
    uint batch = workgroup() / tiles.y / tiles.x;
    uvec2 warp_origin = uvec2(gl_SubgroupID / WARPS_N * MATRICES_M * MATRIX_M,
        gl_SubgroupID % WARPS_N * MATRICES_N * MATRIX_N);
    UNROLLED(i, A_LOADS) a_bases[i] = a_base(batch, origin.x + mn_of(i));
    UNROLLED(i, B_LOADS) b_bases[i] = b_base(batch, origin.y + mn_of(i));
    clear();
#if SCALED
    Floats totals[MATRICES_M][MATRICES_N];
    UNROLLED(i, MATRICES_M) UNROLLED(j, MATRICES_N) totals[i][j] = Floats(hidden_zero());
#endif

    prefetch(0u);
    [[dont_unroll]] for (uint k = 0u; k < K; k += TILE_K) {
        TIMER_START(load);
        to_shared();
#if SCALED
        for (uint at = invocation(); at < TILE_M; at += INVOCATIONS) {
            a_scales[at] = a_scale(batch, origin.x + at, k / GROUP);
        }
        for (uint at = invocation(); at < TILE_N; at += INVOCATIONS) {
            b_scales[at] = b_scale(batch, origin.y + at, k / GROUP);
        }
#endif
        barrier();
        prefetch(k + TILE_K);
        TIMER_STOP(load);
        TIMER_START(multiply);
        multiply(warp_origin);
        TIMER_STOP(multiply);
#if SCALED
        if ((k + TILE_K) % GROUP == 0u) {
            UNROLLED(i, MATRICES_M) UNROLLED(j, MATRICES_N) {
                // A stride of zero broadcasts the scales. Matrices of one type all have the same layout over threads.
                Floats a, b;
                coopMatLoad(a, a_scales, warp_origin.x + i * MATRIX_M, 0u, COLUMN_MAJOR);
                coopMatLoad(b, b_scales, warp_origin.y + j * MATRIX_N, 0u, ROW_MAJOR);
                Floats whole = Floats(Signed(exact(i, j)));
                UNROLLED(e, whole.length()) {
                    precise float total = totals[i][j][e] + whole[e] * (a[e] * b[e]);
                    totals[i][j][e] = total;
                }
            }
            clear();
        }
#endif
        barrier();
    }

    TIMER_START(epilogue);
    uint base = gl_SubgroupID * MATRIX_M * MATRIX_N;
    // The epilogue is printed once, so a comparison picks each matrix in turn: registers cannot be indexed.
    ROLLED(matrix, MATRICES_M * MATRICES_N) {
        UNROLLED(i, MATRICES_M) UNROLLED(j, MATRICES_N) if (matrix == i * MATRICES_N + j) {
#if SCALED
            coopMatStore(totals[i][j], staging, base, MATRIX_N, ROW_MAJOR);
#else
            coopMatStore(exact(i, j), staging, base, MATRIX_N, ROW_MAJOR);
#endif
        }
        subgroup_barrier();
        uvec2 first = origin + warp_origin + uvec2(matrix / MATRICES_N * MATRIX_M, matrix % MATRICES_N * MATRIX_N);
        [[dont_unroll]] for (uint e = gl_SubgroupInvocationID; e < MATRIX_M * MATRIX_N; e += SUBGROUP) {
            uvec3 at = uvec3(batch, first + uvec2(e / MATRIX_N, e % MATRIX_N));
            if (at.y < M && at.z < N) evaluate(at, fetch(at), RESULT[1](RESULT(staging[base + e])));
        }
        subgroup_barrier();
    }
    TIMER_STOP(epilogue);
}
