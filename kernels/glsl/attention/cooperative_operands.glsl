// One pair of operands of `cooperative.comp`: Q and K, or V and the output's gradient. The head dim is padded with
// zeros to whole matrices.

#define PADDED $padded
#define PITCH (PADDED / 8u + 1u)
#define LOADS ((BLOCK_N * PADDED / 8u + INVOCATIONS - 1u) / INVOCATIONS)
#define PIECES ((PADDED + BLOCK_N - 1u) / BLOCK_N)

FragmentA $name_resident[PADDED / MATRIX_K];
Accumulator $name_acc[PADDED / MATRIX_N];
uvec4 $name_staged[LOADS];
shared uvec4 $name_tile[BLOCK_N * PITCH];

void $name_clear() { UNROLLED(c, PADDED / MATRIX_N) $name_acc[c] = Accumulator(0.0); }

// Loads the resident rows, which stay in registers.
void $name_load_resident() {
    UNROLLED(piece, PIECES) {
        subgroup_barrier();
        LOOP(i, THREAD_ROWS) LOOP(o, VEC8S) {
            uint row = first_row + tile_row(i), column = piece * BLOCK_N + tile_column(2u * o, 0u);
            weight_tile[weight_slot(i, o)] = $resident_vec8(resident_head, row, column, row < VALID_ROWS);
        }
        subgroup_barrier();
        UNROLLED(step, PADDED / MATRIX_K) {
            if (step / (BLOCK_N / MATRIX_K) == piece) $name_resident[step] = load_fragment(step % (BLOCK_N / MATRIX_K));
        }
    }
}

// The row, and the group of eight columns, of one of this thread's loads.
uvec2 $name_load_coord(uint load) {
    uint number = invocation() + load * INVOCATIONS;
    return uvec2(number / (PADDED / 8u), number % (PADDED / 8u));
}

void $name_fetch(uvec2 streamed, bool wanted) {
    UNROLLED(load, LOADS) {
        uvec2 coord = $name_load_coord(load);
        uint row = streamed.y + coord.x;
        $name_staged[load] =
            $streamed_vec8(streamed.x, row, coord.y * 8u, all(bvec3(wanted, coord.x < BLOCK_N, row < stream_end)));
    }
}

void $name_to_shared() {
    UNROLLED(load, LOADS) {
        uvec2 coord = $name_load_coord(load);
        if (coord.x < BLOCK_N) $name_tile[coord.x * PITCH + coord.y] = $name_staged[load];
    }
}

// The dot products of the subgroup's resident rows with MATRIX_N streamed ones.
Accumulator $name_dot(uint strip) {
    Accumulator sums = Accumulator(0.0);
    UNROLLED(step, PADDED / MATRIX_K) {
        FragmentB right;
        coopMatLoad(right, $name_tile, strip * MATRIX_N * PITCH + step * (MATRIX_K / 8u), PITCH, COLUMN_MAJOR);
        sums = coopMatMulAdd($name_resident[step], right, sums);
    }
    return sums;
}

// Accumulates these weights times MATRIX_K streamed rows.
void $name_add(FragmentA weights, uint strip) {
    UNROLLED(c, PADDED / MATRIX_N) {
        FragmentB right;
        coopMatLoad(right, $name_tile, strip * MATRIX_K * PITCH + c * (MATRIX_N / 8u), PITCH, ROW_MAJOR);
        $name_acc[c] = coopMatMulAdd(weights, right, $name_acc[c]);
    }
}

// The dot products at this thread's rows and columns of the score tile.
void $name_dots(out vec4 dots[THREAD_ROWS][VEC4S]) {
    TIMER_START(multiply);
    LOOP(c, BLOCK_N / MATRIX_N) {
        coopMatStore($name_dot(c), score_tile, subgroup_row() * SCORE_PITCH + c * (MATRIX_N / 4u), SCORE_PITCH,
            ROW_MAJOR);
    }
    subgroup_barrier();
    UNROLLED(i, THREAD_ROWS) UNROLLED(j, VEC4S) dots[i][j] = score_tile[score_slot(i, j)];
    subgroup_barrier();
    TIMER_STOP(multiply);
}

// Accumulates these weights times the streamed block.
void $name_accumulate(vec4 weights[THREAD_ROWS][VEC4S]) {
    TIMER_START(multiply);
    subgroup_barrier();
    UNROLLED(i, THREAD_ROWS) UNROLLED(o, VEC8S) {
        weight_tile[weight_slot(i, o)] = uvec4(pack4(weights[i][2u * o]), pack4(weights[i][2u * o + 1u]));
    }
    subgroup_barrier();
    LOOP(step, BLOCK_N / MATRIX_K) $name_add(load_fragment(step), step);
    TIMER_STOP(multiply);
}

#if $stored
void $name_store(float factors[THREAD_ROWS]) {
    UNROLLED(piece, PIECES) {
        UNROLLED(c, PADDED / MATRIX_N) if (c / (BLOCK_N / MATRIX_N) == piece) {
            uint first = subgroup_row() * SCORE_PITCH + c % (BLOCK_N / MATRIX_N) * (MATRIX_N / 4u);
            coopMatStore($name_acc[c], score_tile, first, SCORE_PITCH, ROW_MAJOR);
        }
        subgroup_barrier();
        LOOP(i, THREAD_ROWS) if (first_row + tile_row(i) < RESIDENT_ROWS) LOOP(j, VEC4S) {
            vec4 results = times(score_tile[score_slot(i, j)], factors[i]);
            store_$name(resident_head, first_row + tile_row(i), piece * BLOCK_N + tile_column(j, 0u), results);
        }
        subgroup_barrier();
    }
}
#endif

#undef PADDED
#undef PITCH
#undef LOADS
#undef PIECES
