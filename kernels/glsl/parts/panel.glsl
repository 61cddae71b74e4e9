// One half operand of a product on tensor cores, on its way from memory through registers into shared memory.
//
// Lines and hooks are those of `parts/operand.glsl`. A panel is one round of the operand. It lies in shared memory as
// it does in memory, in rows along the depth if DEEP and otherwise along the lines, and the matrices are loaded by rows
// or by columns to match. A vector of padding after each row spreads the rows over the banks. An invocation moves
// vectors of eight elements, each in PIECES loads of RUN.

#define DEEP $deep
#define RUN $run
#define PIECES (8u / RUN)
#define ROWS (DEEP ? $side : TILE_K)
#define VECTORS ((DEEP ? TILE_K : $side) / 8u)
#define APART (INVOCATIONS / VECTORS)
#define LOADS ((ROWS + APART - 1u) / APART)

const uint $name_pitch = VECTORS + 1u;
const int $name_layout = DEEP == $rowsaredeep ? BY_ROWS : BY_COLUMNS;

uvec3 $name_places[DEEP ? LOADS : PIECES];
// Pieces are joined only when they are shared, so that nothing waits for a load before the multiplications.
uvec4 $name_staged[LOADS * PIECES];

// The vector of the pool where an element begins.
uint $name_slot(uint stage, uint line, uint depth) {
    return stage * STAGE + $base + (DEEP ? line : depth) * $name_pitch + (DEEP ? depth : line) / 8u;
}

// The line and the depth, within the tile, of one piece of one of this invocation's loads.
uvec2 $name_spot(uint load, uint piece) {
    uvec2 spot = uvec2(invocation() / VECTORS + load * APART, invocation() % VECTORS * 8u + piece * RUN);
    return DEEP ? spot : spot.yx;
}

bool $name_has() { return APART <= ROWS || invocation() / VECTORS < ROWS; }

// Lines beyond the last repeat it, and their results are never stored.
void $name_start(uint product, uint corner) {
    UNROLLED(i, DEEP ? LOADS : PIECES) {
        uint line = corner + (DEEP ? $name_spot(i, 0u) : $name_spot(0u, i)).x;
        $name_places[i] = $byline(product, $lines % $side == 0u ? line : min(line, $lines - (DEEP ? 1u : RUN)));
    }
}

void $name_fetch(uint depth, uint end) {
    UNROLLED(i, LOADS) UNROLLED(piece, PIECES) {
        uint own = depth + $name_spot(i, piece).y, index;
        bool present = $locate($name_places[DEEP ? i : piece] + $bydepth(own), index);
        uvec4 bits = uvec4(0u);
        if (all(bvec3($name_has(), present, WHOLE_ROUNDS || own < end))) {
#if RUN == 8
            bits = Quads($buffer).at[index / 8u];
#elif RUN == 4
            bits.xy = Pairs($buffer).at[index / 4u];
#else
            bits.x = uint(Elements($buffer).at[index]);
#endif
        }
        $name_staged[i * PIECES + piece] = bits;
    }
}

void $name_share(uint stage) {
    if ($name_has()) UNROLLED(i, LOADS) {
#if RUN == 8
        uvec4 bits = $name_staged[i];
#elif RUN == 4
        uvec4 bits = uvec4($name_staged[2u * i].xy, $name_staged[2u * i + 1u].xy);
#else
        uvec4 bits;
        UNROLLED(e, 4u) bits[e] = $name_staged[8u * i + 2u * e].x | $name_staged[8u * i + 2u * e + 1u].x << 16;
#endif
        uvec2 spot = $name_spot(i, 0u);
        pool[$name_slot(stage, spot.x, spot.y)] = bits;
    }
}

#undef DEEP
#undef RUN
#undef PIECES
#undef ROWS
#undef VECTORS
#undef APART
#undef LOADS
