// One operand of the GEMM on tensor cores, from global memory through registers into shared memory.
//
// The hooks are those of `include/gemm_operand.glsl`. The shared-memory tile keeps the operand's layout, K-major or
// not, and matrices are loaded from it row-major or column-major to match. A vector of padding after each row spreads
// the rows over the banks. A thread moves vectors of eight elements, each in PIECES loads of VECTOR.

#define K_MAJOR $kmajor
#define VECTOR $vector
#define PIECES (8u / VECTOR)
#define ROWS (K_MAJOR ? $tilemn : TILE_K)
#define VECTORS ((K_MAJOR ? TILE_K : $tilemn) / 8u)
#define ROW_STEP (INVOCATIONS / VECTORS)
#define LOADS ((ROWS + ROW_STEP - 1u) / ROW_STEP)

const uint $name_pitch = VECTORS + 1u;
const int $name_layout = K_MAJOR == $isa ? ROW_MAJOR : COLUMN_MAJOR;

uvec3 $name_bases[K_MAJOR ? LOADS : PIECES];
// Pieces are packed only on their way to shared memory, so that nothing waits for a load before the MMAs.
uvec4 $name_staged[LOADS * PIECES];

// The vector of `smem` where an element begins.
uint $name_slot(uint stage, uint mn, uint k) {
    return stage * STAGE + $base + (K_MAJOR ? mn : k) * $name_pitch + (K_MAJOR ? k : mn) / 8u;
}

// The `mn` and `k`, within the tile, of one piece of one of this thread's loads.
uvec2 $name_tile_coord(uint load, uint piece) {
    uvec2 local = uvec2(invocation() / VECTORS + load * ROW_STEP, invocation() % VECTORS * 8u + piece * VECTOR);
    return K_MAJOR ? local : local.yx;
}

bool $name_has() { return ROW_STEP <= ROWS || invocation() / VECTORS < ROWS; }

// Rows or columns beyond the last are clamped to it, and their results are never stored.
void $name_start(uint batch, uint origin) {
    UNROLLED(i, K_MAJOR ? LOADS : PIECES) {
        uint mn = origin + (K_MAJOR ? $name_tile_coord(i, 0u) : $name_tile_coord(0u, i)).x;
        $name_bases[i] = $bymn(batch, $mnsize % $tilemn == 0u ? mn : min(mn, $mnsize - (K_MAJOR ? 1u : VECTOR)));
    }
}

void $name_fetch(uint k, uint end) {
    UNROLLED(i, LOADS) UNROLLED(piece, PIECES) {
        uint global_k = k + $name_tile_coord(i, piece).y, index;
        bool present = $locate($name_bases[K_MAJOR ? i : piece] + $byk(global_k), index);
        uvec4 bits = uvec4(0u);
        if (all(bvec3($name_has(), present, EVEN_K || global_k < end))) {
#if VECTOR == 8
            bits = Quads($buffer).at[index / 8u];
#elif VECTOR == 4
            bits.xy = Pairs($buffer).at[index / 4u];
#else
            bits.x = uint(Elements($buffer).at[index]);
#endif
        }
        $name_staged[i * PIECES + piece] = bits;
    }
}

void $name_to_shared(uint stage) {
    if ($name_has()) UNROLLED(i, LOADS) {
#if VECTOR == 8
        uvec4 bits = $name_staged[i];
#elif VECTOR == 4
        uvec4 bits = uvec4($name_staged[2u * i].xy, $name_staged[2u * i + 1u].xy);
#else
        uvec4 bits;
        UNROLLED(e, 4u) bits[e] = $name_staged[8u * i + 2u * e].x | $name_staged[8u * i + 2u * e + 1u].x << 16;
#endif
        uvec2 local = $name_tile_coord(i, 0u);
        smem[$name_slot(stage, local.x, local.y)] = bits;
    }
}

#undef K_MAJOR
#undef VECTOR
#undef PIECES
#undef ROWS
#undef VECTORS
#undef ROW_STEP
#undef LOADS
