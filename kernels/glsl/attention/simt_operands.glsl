// One pair of operands of `simt.comp`: Q and K, or V and the output's gradient.

// Loads BLOCK_K columns of a streamed block into shared memory, and optionally those of the resident rows.
void $name_load_tiles(uvec2 streamed, uint column, const bool with_resident) {
    column += 4u * thread_n();
    // Every caller is inside the `multiply` region.
    TIMER_STOP(multiply);
    TIMER_START(load);
    barrier();
    if (with_resident) LOOP(i, THREAD_ROWS) {
        uint row = first_row + tile_row(i);
        resident_tile[tile_row(i) * PITCH + thread_n()] = $resident_vec4(resident_head, row, column, row < VALID_ROWS);
    }
    LOOP(i, BLOCK_N / THREADS_M) {
        uint row = streamed.y + tile_row(i);
        streamed_tile[streamed_slot(tile_row(i)) + thread_n()] =
            $streamed_vec4(streamed.x, row, column, row < stream_end);
    }
    barrier();
    TIMER_STOP(load);
    TIMER_START(multiply);
}

// The dot products at this thread's rows and columns of the score tile.
void $name_dots(uvec2 streamed, out vec4 dots[THREAD_ROWS][VEC4S]) {
    TIMER_START(multiply);
    UNROLLED(i, THREAD_ROWS) UNROLLED(j, VEC4S) dots[i][j] = vec4(hidden_zero());
    ROLLED(chunk, ($headdim + BLOCK_K - 1u) / BLOCK_K) {
        $name_load_tiles(streamed, chunk * BLOCK_K, true);
        K_LOOP(vector, THREADS_N) {
            vec4 resident[THREAD_ROWS];
            UNROLLED(i, THREAD_ROWS) resident[i] = resident_tile[tile_row(i) * PITCH + vector];
            UNROLLED(j, VEC4S) UNROLLED(e, 4u) {
                vec4 operand = streamed_tile[streamed_slot(tile_column(j, e)) + vector];
                UNROLLED(i, THREAD_ROWS) UNROLLED(d, 4u) dots[i][j][e] = fma(resident[i][d], operand[d], dots[i][j][e]);
            }
        }
    }
    TIMER_STOP(multiply);
}

vec4 $name_acc[$chunks][THREAD_ROWS];

void $name_clear() { UNROLLED(chunk, $chunks) UNROLLED(i, THREAD_ROWS) $name_acc[chunk][i] = vec4(hidden_zero()); }

// Accumulates these weights times the streamed block. A barrier must separate this from the previous call.
void $name_accumulate(uvec2 streamed, vec4 weights[THREAD_ROWS][VEC4S]) {
    TIMER_START(multiply);
    UNROLLED(i, THREAD_ROWS) UNROLLED(j, VEC4S) {
        weight_tile[tile_row(i) * WEIGHT_PITCH + thread_n() + j * THREADS_N] = weights[i][j];
    }
    // The accumulators rotate, as registers cannot be indexed.
    LOOP(chunk, $chunks) {
        $name_load_tiles(streamed, slice_start + chunk * BLOCK_K, false);
        vec4 sums[THREAD_ROWS] = $name_acc[0];
        K_LOOP(vector, BLOCK_N / 4u) {
            vec4 factors[THREAD_ROWS];
            UNROLLED(i, THREAD_ROWS) factors[i] = weight_tile[tile_row(i) * WEIGHT_PITCH + vector];
            UNROLLED(e, 4u) {
                vec4 operand = streamed_tile[streamed_slot(vector * 4u + e) + thread_n()];
                UNROLLED(i, THREAD_ROWS) sums[i] = fma(vec4(factors[i][e]), operand, sums[i]);
            }
        }
        UNROLLED(next, $chunks - 1u) $name_acc[next] = $name_acc[min(next + 1u, $chunks - 1u)];
        $name_acc[$chunks - 1u] = sums;
    }
    TIMER_STOP(multiply);
}

#if $stored
// Accumulates one streamed row, times a factor, into a resident row.
void $name_add(uint i, uint head, uint row, float factor) {
    UNROLLED(chunk, $chunks) {
        vec4 operand = $streamed_vec4(head, row, slice_start + chunk * BLOCK_K + 4u * thread_n(), row < stream_end);
        $name_acc[chunk][i] = fma(vec4(factor), operand, $name_acc[chunk][i]);
    }
}

void $name_store(uint i, float factor) {
    uint row = first_row + tile_row(i);
    if (row < RESIDENT_ROWS) LOOP(chunk, $chunks) {
        // An index that is not a constant would move all the accumulators out of registers.
        vec4 sums = $name_acc[0][i];
        UNROLLED(slot, $chunks) if (slot == chunk) sums = $name_acc[slot][i];
        store_$name(resident_head, row, slice_start + chunk * BLOCK_K + 4u * thread_n(), times(sums, factor));
    }
}
#endif
