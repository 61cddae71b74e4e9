// A batched GEMM of half operands on tensor cores, with a fused epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results of one split-K partition of one GEMM, in K steps of TILE_K.
// While one K step is multiplied out of shared memory, the next is prefetched into registers, and it is stored before
// the step's last MMAs. With two STAGES a K step costs one barrier, and with one it costs two. A warp tile is WARP_M by
// WARP_N results, as cooperative matrices of MATRIX_M by MATRIX_N. Their layout over threads is opaque, so they reach
// the epilogue through shared memory, a strip of MATRIX_M rows at a time.
// Contract: each result is one chain of MMAs of MATRIX_K, in ascending K from the start of its partition, whatever the
// tile. WIDTH divides N. Each GEMM is PHASES smaller ones, of PHASE_ROWS rows; see `include/phases.glsl`.

#define MATRICES_M (WARP_M / MATRIX_M)
#define MATRICES_N (WARP_N / MATRIX_N)

// Threadblock swizzling: workgroups go down groups of this many tiles, so that those that run together find both
// operands in the L2 cache.
#define GROUP_M 8u

uvec2 tile_origin(uint number, uvec2 tiles) {
    uint top = number / (GROUP_M * tiles.y) * GROUP_M, within = number % (GROUP_M * tiles.y);
    uint height = min(GROUP_M, tiles.x - top);
    return uvec2(top + within % height, within / height) * uvec2(TILE_M, TILE_N);
}

// The origin of the warp tile within the workgroup's.
uvec2 warp_origin() {
    const uint WARPS_N = TILE_N / WARP_N;
    return uvec2(gl_SubgroupID / WARPS_N * WARP_M, gl_SubgroupID % WARPS_N * WARP_N);
}

Accumulator acc[MATRICES_M * MATRICES_N];

// Stores the prefetched K step to shared memory, and starts to load the one at `k`.
void advance(uint stage, uint k, uint end) {
    a_to_shared(stage);
    b_to_shared(stage);
    if (k < end) {
        a_fetch(k, end);
        b_fetch(k, end);
    }
}

// Multiplies one K step. Its last fragments wait in registers while the next K step overwrites shared memory.
void multiply(uint stage, uint after_next, uint end) {
    EACH_STEP(step, TILE_K / MATRIX_K) {
        FragmentB b[MATRICES_N];
        FragmentA a[MATRICES_M];
        UNROLLED(j, MATRICES_N) {
            coopMatLoad(b[j], smem, b_slot(stage, warp_origin().y + j * MATRIX_N, step * MATRIX_K), b_pitch, b_layout);
        }
        UNROLLED(i, MATRICES_M) {
            coopMatLoad(a[i], smem, a_slot(stage, warp_origin().x + i * MATRIX_M, step * MATRIX_K), a_pitch, a_layout);
        }
        if (step == TILE_K / MATRIX_K - 1u) {
            TIMER_STOP(multiply);
            TIMER_START(load);
            if (STAGES == 1) barrier();
            advance((stage + 1u) % STAGES, after_next, end);
            TIMER_STOP(load);
            TIMER_START(multiply);
        }
        UNROLLED(i, MATRICES_M) UNROLLED(j, MATRICES_N) {
            acc[i * MATRICES_N + j] = coopMatMulAdd(a[i], b[j], acc[i * MATRICES_N + j]);
        }
    }
}

#define STRIP_PITCH (WARP_N / 4u + 1u)
#define STRIP (gl_SubgroupID * MATRIX_M * STRIP_PITCH)
#define GROUPS (MATRIX_M * WARP_N / WIDTH)

// The row and column, within a strip, of one of this thread's groups of WIDTH results.
uvec2 strip_coord(uint pass) {
    uint group = pass * SUBGROUP + gl_SubgroupInvocationID;
    return uvec2(group / (WARP_N / WIDTH), group % (WARP_N / WIDTH) * WIDTH);
}

// Runs the epilogue on the strip in shared memory, with the loads of IN_FLIGHT groups in flight.
void strip_epilogue(uint batch_split, uvec2 origin) {
    ROLLED(pass, (GROUPS + IN_FLIGHT * SUBGROUP - 1u) / (IN_FLIGHT * SUBGROUP)) {
        uvec3 coords[IN_FLIGHT];
        bool inside[IN_FLIGHT];
        Loaded loaded[IN_FLIGHT];
        UNROLLED(g, IN_FLIGHT) {
            uvec2 local = strip_coord(pass * IN_FLIGHT + g);
            coords[g] = uvec3(batch_split, row_of(origin.x + local.x), origin.y + local.y);
            inside[g] = EVEN_MN || all(lessThan(uvec3(local.x, coords[g].yz), uvec3(MATRIX_M, M, N)));
            // Out of bounds it loads the first results: behind branches, each load would wait for the one before.
            loaded[g] = fetch(inside[g] ? coords[g] : uvec3(batch_split, 0u, 0u));
        }
        UNROLLED(g, IN_FLIGHT) if (inside[g]) {
            uvec2 local = strip_coord(pass * IN_FLIGHT + g);
            uvec4 four = smem[STRIP + local.x * STRIP_PITCH + local.y / 4u];
            float results[WIDTH];
            // A longer K step adds more padding, which could show only in the sign of a zero. This makes that positive.
            UNROLLED(e, WIDTH) results[e] = add_f32(decode_f32(four[WIDTH == 4 ? e : local.y % 4u]), hidden_zero());
            evaluate(coords[g], loaded[g], results);
        }
    }
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 tiles = (uvec2(PHASE_ROWS, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uint rest = workgroup() / PHASES, batch_split = rest / (tiles.x * tiles.y);
    uvec2 origin = tile_origin(rest % (tiles.x * tiles.y), tiles);
    uint phase_k = enter_phase(workgroup() % PHASES);
    uint begin = CHUNK == K ? 0u : batch_split / BATCH_COUNT * CHUNK, end = min(begin + CHUNK, phase_k);

    UNROLLED(i, MATRICES_M * MATRICES_N) acc[i] = Accumulator(0.0);
    TIMER_START(load);
    a_start(batch_split % BATCH_COUNT, origin.x);
    b_start(batch_split % BATCH_COUNT, origin.y);
    if (begin < end) {
        a_fetch(begin, end);
        b_fetch(begin, end);
        advance(0u, begin + TILE_K, end);
    }
    barrier();
    TIMER_STOP(load);
    uint stage = 0u;
    [[dont_unroll]] for (uint k = begin; k < end; k += TILE_K) {
        TIMER_START(multiply);
        multiply(stage, k + 2u * TILE_K, end);
        barrier();
        stage = (stage + 1u) % STAGES;
        TIMER_STOP(multiply);
    }

    // The epilogue is printed once. Registers cannot be indexed, so each iteration selects its matrices by comparison.
    TIMER_START(epilogue);
    ROLLED(strip, MATRICES_M) {
        UNROLLED(i, MATRICES_M) if (i == strip) UNROLLED(j, MATRICES_N) {
            coopMatStore(acc[i * MATRICES_N + j], smem, STRIP + j * MATRIX_N / 4u, STRIP_PITCH, ROW_MAJOR);
        }
        subgroup_barrier();
        strip_epilogue(batch_split, origin + warp_origin() + uvec2(strip * MATRIX_M, 0u));
        subgroup_barrier();
    }
    TIMER_STOP(epilogue);
}
