// A batch of matrix products of half operands on tensor cores, with the body as the epilogue.
//
// Tiling: a workgroup computes TILE_M by TILE_N results of one part of one product, TILE_K deep in each round. While a
// round is multiplied out of shared memory, the next is on its way into registers, and it is stored before the round's
// last multiplications. With two STAGES a round costs one barrier, and with one it costs two. A subgroup accumulates
// SHARE_M by SHARE_N results, as cooperative matrices of MATRIX_M by MATRIX_N. Nothing may be assumed of where those
// keep an element, so they reach the body through shared memory, a strip of MATRIX_M rows at a time.
// Contract: each result is one chain of multiplications MATRIX_K deep, in ascending depth from the start of its part,
// whatever the tile. WIDTH divides N. Each product is PHASES smaller ones, of LINES rows; see `parts/phases.glsl`.

#define DOWN (SHARE_M / MATRIX_M)
#define ALONG (SHARE_N / MATRIX_N)

// Workgroups go down bands of this many tiles, so that those that run together find both operands in the cache.
#define BAND 8u

uvec2 corner_of(uint number, uvec2 tiles) {
    uint top = number / (BAND * tiles.y) * BAND, within = number % (BAND * tiles.y);
    uint height = min(BAND, tiles.x - top);
    return uvec2(top + within % height, within / height) * uvec2(TILE_M, TILE_N);
}

// The corner, within the tile, of the subgroup's share.
uvec2 seat() {
    const uint ACROSS = TILE_N / SHARE_N;
    return uvec2(gl_SubgroupID / ACROSS * SHARE_M, gl_SubgroupID % ACROSS * SHARE_N);
}

Sums sums[DOWN * ALONG];

// Moves the round that is in registers to shared memory, and starts to load the one at `depth`.
void advance(uint stage, uint depth, uint end) {
    a_share(stage);
    b_share(stage);
    if (depth < end) {
        a_fetch(depth, end);
        b_fetch(depth, end);
    }
}

// Multiplies one round. Its last matrices wait in registers while the next takes its place.
void multiply(uint stage, uint after_next, uint end) {
    EACH_STEP(step, TILE_K / MATRIX_K) {
        Right b[ALONG];
        Left a[DOWN];
        UNROLLED(j, ALONG) {
            coopMatLoad(b[j], pool, b_slot(stage, seat().y + j * MATRIX_N, step * MATRIX_K), b_pitch, b_layout);
        }
        UNROLLED(i, DOWN) {
            coopMatLoad(a[i], pool, a_slot(stage, seat().x + i * MATRIX_M, step * MATRIX_K), a_pitch, a_layout);
        }
        if (step == TILE_K / MATRIX_K - 1u) {
            TIMER_STOP(multiply);
            TIMER_START(load);
            if (STAGES == 1) barrier();
            advance((stage + 1u) % STAGES, after_next, end);
            TIMER_STOP(load);
            TIMER_START(multiply);
        }
        UNROLLED(i, DOWN) UNROLLED(j, ALONG) sums[i * ALONG + j] = coopMatMulAdd(a[i], b[j], sums[i * ALONG + j]);
    }
}

#define STRIP_PITCH (SHARE_N / 4u + 1u)
#define STRIP (gl_SubgroupID * MATRIX_M * STRIP_PITCH)
#define GROUPS (MATRIX_M * SHARE_N / WIDTH)

// The row and column, within a strip, of one of this invocation's groups of WIDTH results.
uvec2 spot_of(uint turn) {
    uint group = turn * SUBGROUP + gl_SubgroupInvocationID;
    return uvec2(group / (SHARE_N / WIDTH), group % (SHARE_N / WIDTH) * WIDTH);
}

// Runs the body on the strip in shared memory, with the loads of BATCH groups in flight.
void finish_strip(uint layer, uvec2 corner) {
    ROLLED(batch, (GROUPS + BATCH * SUBGROUP - 1u) / (BATCH * SUBGROUP)) {
        uvec3 places[BATCH];
        bool inside[BATCH];
        Loaded loaded[BATCH];
        UNROLLED(g, BATCH) {
            uvec2 spot = spot_of(batch * BATCH + g);
            places[g] = uvec3(layer, row_of(corner.x + spot.x), corner.y + spot.y);
            inside[g] = WHOLE_TILES || all(lessThan(uvec3(spot.x, places[g].yz), uvec3(MATRIX_M, M, N)));
            // Outside, the first results are loaded in vain: behind branches, each load would wait for the one before.
            loaded[g] = fetch(inside[g] ? places[g] : uvec3(layer, 0u, 0u));
        }
        UNROLLED(g, BATCH) if (inside[g]) {
            uvec2 spot = spot_of(batch * BATCH + g);
            uvec4 four = pool[STRIP + spot.x * STRIP_PITCH + spot.y / 4u];
            float results[WIDTH];
            // A deeper tile adds more padding, which could show only in the sign of a zero. This makes that positive.
            UNROLLED(e, WIDTH) results[e] = add_f32(decode_f32(four[WIDTH == 4 ? e : spot.y % 4u]), hidden_zero());
            finish(places[g], loaded[g], results);
        }
    }
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uvec2 tiles = (uvec2(LINES, N) + uvec2(TILE_M, TILE_N) - 1u) / uvec2(TILE_M, TILE_N);
    uint rest = workgroup() / PHASES, layer = rest / (tiles.x * tiles.y);
    uvec2 corner = corner_of(rest % (tiles.x * tiles.y), tiles);
    uint depth = enter_phase(workgroup() % PHASES);
    uint begin = CHUNK == K ? 0u : layer / PRODUCTS * CHUNK, end = min(begin + CHUNK, depth);

    UNROLLED(i, DOWN * ALONG) sums[i] = Sums(0.0);
    TIMER_START(load);
    a_start(layer % PRODUCTS, corner.x);
    b_start(layer % PRODUCTS, corner.y);
    if (begin < end) {
        a_fetch(begin, end);
        b_fetch(begin, end);
        advance(0u, begin + TILE_K, end);
    }
    barrier();
    TIMER_STOP(load);
    uint stage = 0u;
    [[dont_unroll]] for (uint depth = begin; depth < end; depth += TILE_K) {
        TIMER_START(multiply);
        multiply(stage, depth + 2u * TILE_K, end);
        barrier();
        stage = (stage + 1u) % STAGES;
        TIMER_STOP(multiply);
    }

    // The body is printed once. Registers cannot be indexed, so each turn looks for its own matrices.
    TIMER_START(epilogue);
    ROLLED(strip, DOWN) {
        UNROLLED(i, DOWN) if (i == strip) UNROLLED(j, ALONG) {
            coopMatStore(sums[i * ALONG + j], pool, STRIP + j * MATRIX_N / 4u, STRIP_PITCH, BY_ROWS);
        }
        subgroup_barrier();
        finish_strip(layer, corner + seat() + uvec2(strip * MATRIX_M, 0u));
        subgroup_barrier();
    }
    TIMER_STOP(epilogue);
}
