// One side of `matrices.comp`: the queries and keys, or the values and the output's gradient. Its width is padded with
// zeros to whole matrices.

#define PADDED $padded
#define PITCH (PADDED / 8u + 1u)
#define LOADS ((OTHER * PADDED / 8u + INVOCATIONS - 1u) / INVOCATIONS)
#define PIECES ((PADDED + OTHER - 1u) / OTHER)

Left $name_own[PADDED / MATRIX_K];
Sums $name_sums[PADDED / MATRIX_N];
uvec4 $name_staged[LOADS];
shared uvec4 $name_tile[OTHER * PITCH];

void $name_clear() { UNROLLED(c, PADDED / MATRIX_N) $name_sums[c] = Sums(0.0); }

// Loads the own rows, which stay in registers.
void $name_hold() {
    UNROLLED(piece, PIECES) {
        subgroup_barrier();
        LOOP(i, HELD) LOOP(o, OCTETS) {
            uint row = corner + own_place(i), column = piece * OTHER + other_place(2u * o, 0u);
            weight_tile[weight_slot(i, o)] = $own_octet(own_head, row, column, row < READABLE);
        }
        subgroup_barrier();
        UNROLLED(step, PADDED / MATRIX_K) {
            if (step / (OTHER / MATRIX_K) == piece) $name_own[step] = offered(step % (OTHER / MATRIX_K));
        }
    }
}

// The row and the octet of one of this invocation's loads.
uvec2 $name_spot(uint load) {
    uint number = invocation() + load * INVOCATIONS;
    return uvec2(number / (PADDED / 8u), number % (PADDED / 8u));
}

void $name_fetch(uvec2 others, bool wanted) {
    UNROLLED(load, LOADS) {
        uvec2 spot = $name_spot(load);
        uint row = others.y + spot.x;
        $name_staged[load] = $other_octet(others.x, row, spot.y * 8u, all(bvec3(wanted, spot.x < OTHER, row < sweep_end)));
    }
}

void $name_share() {
    UNROLLED(load, LOADS) {
        uvec2 spot = $name_spot(load);
        if (spot.x < OTHER) $name_tile[spot.x * PITCH + spot.y] = $name_staged[load];
    }
}

// The dot products of the subgroup's own rows with one strip of MATRIX_N others.
Sums $name_dot(uint strip) {
    Sums sums = Sums(0.0);
    UNROLLED(step, PADDED / MATRIX_K) {
        Right right;
        coopMatLoad(right, $name_tile, strip * MATRIX_N * PITCH + step * (MATRIX_K / 8u), PITCH, BY_COLUMNS);
        sums = coopMatMulAdd($name_own[step], right, sums);
    }
    return sums;
}

// Adds one strip of MATRIX_K others, times these weights, to the sums.
void $name_add(Left weights, uint strip) {
    UNROLLED(c, PADDED / MATRIX_N) {
        Right right;
        coopMatLoad(right, $name_tile, strip * MATRIX_K * PITCH + c * (MATRIX_N / 8u), PITCH, BY_ROWS);
        $name_sums[c] = coopMatMulAdd(weights, right, $name_sums[c]);
    }
}

// The dot products of this seat's own rows with its others.
void $name_dots(out vec4 dots[HELD][QUADS]) {
    TIMER_START(multiply);
    LOOP(c, OTHER / MATRIX_N) {
        coopMatStore($name_dot(c), score_tile, subgroup_place() * SCORE_PITCH + c * (MATRIX_N / 4u), SCORE_PITCH, BY_ROWS);
    }
    subgroup_barrier();
    UNROLLED(i, HELD) UNROLLED(j, QUADS) dots[i][j] = score_tile[score_slot(i, j)];
    subgroup_barrier();
    TIMER_STOP(multiply);
}

// Adds the others, times these weights, to the sums.
void $name_accumulate(vec4 weights[HELD][QUADS]) {
    TIMER_START(multiply);
    subgroup_barrier();
    UNROLLED(i, HELD) UNROLLED(o, OCTETS) {
        weight_tile[weight_slot(i, o)] = uvec4(halved(weights[i][2u * o]), halved(weights[i][2u * o + 1u]));
    }
    subgroup_barrier();
    LOOP(step, OTHER / MATRIX_K) $name_add(offered(step), step);
    TIMER_STOP(multiply);
}

#if $stored
void $name_store(float factors[HELD]) {
    UNROLLED(piece, PIECES) {
        UNROLLED(c, PADDED / MATRIX_N) if (c / (OTHER / MATRIX_N) == piece) {
            uint first = subgroup_place() * SCORE_PITCH + c % (OTHER / MATRIX_N) * (MATRIX_N / 4u);
            coopMatStore($name_sums[c], score_tile, first, SCORE_PITCH, BY_ROWS);
        }
        subgroup_barrier();
        LOOP(i, HELD) if (corner + own_place(i) < OWNED) LOOP(j, QUADS) {
            vec4 results = times(score_tile[score_slot(i, j)], factors[i]);
            store_$name(own_head, corner + own_place(i), piece * OTHER + other_place(j, 0u), results);
        }
        subgroup_barrier();
    }
}
#endif

#undef PADDED
#undef PITCH
#undef LOADS
#undef PIECES
