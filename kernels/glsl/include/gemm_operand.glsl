// One operand of the SIMT GEMM, from global memory through registers and shared memory to fragments.
//
// `mn` is a row of `a` or a column of `b`. The hooks `by_mn` and `by_k` each give part of an element's coordinate, and
// `locate` turns their sum into an index, or says that the element is padding. A load takes VECTOR contiguous elements:
// along K if K_MAJOR, and otherwise along M or N.

#define TILE_MN $tilemn
#define THREAD_MN $threadmn
#define VECTOR $vector
#define K_MAJOR $kmajor
#define TILE_VECTORS (TILE_MN * TILE_K / VECTOR)
#define LOADS ((TILE_VECTORS + INVOCATIONS - 1u) / INVOCATIONS)
// The shared-memory tile is MN-major. Every four `k` are shifted by SKEW vectors, which spreads the stores of a K_MAJOR
// operand over the banks.
#define SKEW (K_MAJOR ? (TILE_K < 32u ? 32u / TILE_K : 1u) : 0u)
#define STAGE (TILE_K * TILE_MN / 4u + (TILE_K / 4u - 1u) * SKEW)

uvec3 $name_bases[LOADS];
uvec4 $name_staged[LOADS];

// An index into the shared `tiles`, in which this operand has two stages.
uint $name_slot(uint stage, uint k, uint mn) {
    return $first + stage * STAGE + k * (TILE_MN / 4u) + k / 4u * SKEW + mn / 4u;
}

// The `mn` and `k`, within the tile, of one of this thread's loads.
uvec2 $name_tile_coord(uint load) {
    const uint INNER = (K_MAJOR ? TILE_K : TILE_MN) / VECTOR;
    uvec2 local = INVOCATIONS % INNER == 0u
        ? uvec2(invocation() / INNER + load * (INVOCATIONS / INNER), invocation() % INNER * VECTOR)
        : uvec2((invocation() + load * INVOCATIONS) / INNER, (invocation() + load * INVOCATIONS) % INNER * VECTOR);
    return K_MAJOR ? local : local.yx;
}

bool $name_has(uint load) {
    return (load + 1u) * INVOCATIONS <= TILE_VECTORS || invocation() + load * INVOCATIONS < TILE_VECTORS;
}

// Rows or columns beyond the last are clamped to it, and their results are never stored.
void $name_start(uint batch, uint origin) {
    UNROLLED(i, LOADS) {
        $name_bases[i] = $bymn(batch, min(origin + $name_tile_coord(i).x, $mnsize - (K_MAJOR ? 1u : VECTOR)));
    }
}

void $name_fetch(uint k, uint end) {
    UNROLLED(i, LOADS) {
        uint global_k = k + $name_tile_coord(i).y, index;
        bool present = $locate($name_bases[i] + $byk(global_k), index);
        $name_staged[i] = uvec4($padding);
        if (all(bvec3($name_has(i), present, EVEN_K || global_k < end))) {
#if VECTOR == 4
            $name_staged[i] = load4x$bits($buffer, index);
#else
            $name_staged[i].x = load$bits($buffer, index);
#endif
        }
    }
}

void $name_to_shared(uint stage) {
    UNROLLED(i, LOADS) if ($name_has(i)) {
        uvec2 local = $name_tile_coord(i);
        uint slot = $name_slot(stage, local.y, local.x);
        vec4 values;
        UNROLLED(e, VECTOR) values[e] = decode_$dtype($name_staged[i][e]);
        if (VECTOR == 4u && !K_MAJOR) tiles[slot] = values;
        else UNROLLED(e, VECTOR) tiles[slot + e * (TILE_MN / 4u)][local.x % 4u] = values[e];
    }
}

// The `mn` within the tile of each of a thread's THREAD_MN accumulators.
uint $name_mn(uint thread, uint i) {
    return THREAD_MN < 4u ? thread * THREAD_MN + i : (i / 4u * (TILE_MN / THREAD_MN) + thread) * 4u + i % 4u;
}

// A thread's fragment at the `k` of its slice that has this number.
float[THREAD_MN] $name_fragment(uint stage, uint number, uint thread, uint slice) {
    uint first = $name_slot(stage, number / 4u * 4u * SLICES + number % 4u, 0u) + slice * (TILE_MN + SKEW)
        + (THREAD_MN < 4u ? thread * THREAD_MN / 4u : thread);
    float values[THREAD_MN];
#if THREAD_MN < 4
    UNROLLED(i, THREAD_MN) values[i] = tiles[first][thread * THREAD_MN % 4u + i];
#else
    UNROLLED(i, THREAD_MN / 4u) {
        vec4 four = tiles[first + i * (TILE_MN / THREAD_MN)];
        UNROLLED(e, 4u) values[i * 4u + e] = four[e];
    }
#endif
    return values;
}

#undef TILE_MN
#undef THREAD_MN
#undef VECTOR
#undef K_MAJOR
