// Flash attention and its gradients in f32 SIMT arithmetic, at any head dim.
//
// Tiling: see `mainloop.glsl`. Each block takes a few small GEMMs, whose operands pass through shared memory BLOCK_K
// columns at a time, so its size does not depend on the head dim. Results wider than a workgroup's registers hold are
// cut into SLICES, and each recomputes the scores.
// Contract: a dot product is one chain of `fma` in ascending order, so every pass computes the same scores.

#define EACH_SCORE UNROLLED(i, THREAD_ROWS) UNROLLED(j, VEC4S) UNROLLED(e, 4u)

// Shares each thread's values with the other threads of its rows.
void exchange_rows(float values[THREAD_ROWS]) {
    UNROLLED(i, THREAD_ROWS) row_exchange[tile_row(i) * 2u + thread_n() / 4u][thread_n() % 4u] = values[i];
    barrier();
}

float exchanged_max(uint i) {
    vec4 four = max(row_exchange[tile_row(i) * 2u], row_exchange[tile_row(i) * 2u + 1u]);
    return max(max(four.x, four.y), max(four.z, four.w));
}

precise float exchanged_sum(uint i) {
    precise vec4 four = row_exchange[tile_row(i) * 2u] + row_exchange[tile_row(i) * 2u + 1u];
    return (four.x + four.z) + (four.y + four.w);
}

#if PASS == FORWARD
// Each thread's row sums cover only its own columns.
float row_maxes[THREAD_ROWS], row_sums[THREAD_ROWS];

void process_scores(uvec2 streamed, vec4 scores[THREAD_ROWS][VEC4S], uvec4 stats[THREAD_ROWS]) {
    TIMER_START(softmax);
    float running_max[THREAD_ROWS] = row_maxes;
    EACH_SCORE running_max[i] = max(running_max[i], scores[i][j][e]);
    exchange_rows(running_max);
    UNROLLED(i, THREAD_ROWS) {
        float row_max = exchanged_max(i), rescale = exp_shifted(row_maxes[i], row_max);
        row_maxes[i] = row_max;
        row_sums[i] = mul_f32(row_sums[i], rescale);
        UNROLLED(chunk, vo_acc.length()) vo_acc[chunk][i] = times(vo_acc[chunk][i], rescale);
    }
    EACH_SCORE {
        float prob = exp_shifted(scores[i][j][e], row_maxes[i]);
        row_sums[i] = add_f32(row_sums[i], prob);
        scores[i][j][e] = apply_dropout(prob, stats[i].w, stats_at(tile_column(j, e)).w);
    }
    TIMER_STOP(softmax);
    vo_accumulate(streamed, scores);
}

void store_results() {
    exchange_rows(row_sums);
    UNROLLED(i, THREAD_ROWS) {
        float row_sum = exchanged_sum(i);
        vo_store(i, mul_f32(reciprocal(row_sum), KEEP_SCALE));
        uint row = first_row + tile_row(i);
        if (row < QUERIES && thread_n() == 0u && slice_start == 0u) {
            store_row_stats(resident_head * QUERIES + row, row_maxes[i], row_sum);
        }
    }
}
#else
// For a key with most of a query's weight, dS is the difference of two nearly equal dot products, and so carries their
// rounding error. A row of dS sums to zero in exact arithmetic, so the residual of that sum is the error, and is
// subtracted from that key. In a half type it would not show. Each thread has its part of the residual, and the
// dominant key if it is among its columns, or else -1.
#define CORRECTS_RESIDUAL (PASS == QUERY_GRAD && IN_F32 != 0)
float residuals[THREAD_ROWS], dominant_keys[THREAD_ROWS];

void subtract_residuals() {
    exchange_rows(dominant_keys);
    UNROLLED(i, THREAD_ROWS) dominant_keys[i] = exchanged_max(i);
    barrier();
    exchange_rows(residuals);
    UNROLLED(i, THREAD_ROWS) {
        if (dominant_keys[i] >= 0.0) qk_add(i, resident_head / GROUP, uint(dominant_keys[i]), -exchanged_sum(i));
    }
}

void process_scores(uvec2 streamed, vec4 scores[THREAD_ROWS][VEC4S], uvec4 stats[THREAD_ROWS]) {
    vec4 d_scores[THREAD_ROWS][VEC4S];
    vo_dots(streamed, d_scores);
    TIMER_START(softmax);
    EACH_SCORE {
        uvec4 of_column = stats_at(tile_column(j, e));
        float prob = weight(scores[i][j][e], OF_QUERY(stats[i], of_column));
        d_scores[i][j][e] =
            d_score(prob, d_scores[i][j][e], OF_QUERY(stats[i], of_column), OF_KEY(stats[i], of_column));
        scores[i][j][e] = apply_dropout(prob, stats[i].w, of_column.w);
#if CORRECTS_RESIDUAL
        residuals[i] = add_f32(residuals[i], d_scores[i][j][e]);
        if (prob > 0.5) dominant_keys[i] = float(streamed.y + tile_column(j, e));
#endif
    }
    TIMER_STOP(softmax);
    qk_accumulate(streamed, d_scores);
#if KEYS_RESIDENT
    barrier();
    vo_accumulate(streamed, scores);
#endif
}

void store_results() {
    if (CORRECTS_RESIDUAL) subtract_residuals();
    UNROLLED(i, THREAD_ROWS) qk_store(i, SCALE);
#if KEYS_RESIDENT
    UNROLLED(i, THREAD_ROWS) vo_store(i, KEEP_SCALE);
#endif
}
#endif

void main() {
    if (workgroup() >= WORKGROUPS) return;
    plan_mainloop(workgroup() / SLICES);
    slice_start = workgroup() % SLICES * MAX_SLICE;
    uvec4 stats[THREAD_ROWS];
    uvec2 visible_ranges[THREAD_ROWS];
    UNROLLED(i, THREAD_ROWS) {
        stats[i] = resident_stats(resident_head, first_row + tile_row(i));
        visible_ranges[i] = visible_range(first_row + tile_row(i));
#if PASS == FORWARD
        row_maxes[i] = LOWEST;
        row_sums[i] = hidden_zero();
#else
        residuals[i] = hidden_zero();
        dominant_keys[i] = -1.0;
#endif
    }
    qk_clear();
    vo_clear();

    ROLLED(n_block, n_blocks) {
        uvec2 streamed = block_at(n_block);
        // Barriers separate this write from the readers of the previous block's statistics, and from this block's.
        stats_to_shared(streamed);
        vec4 scores[THREAD_ROWS][VEC4S];
        qk_dots(streamed, scores);
        EACH_SCORE {
            float scaled = mul_f32(scores[i][j][e], SCALE);
            scores[i][j][e] = score_of(scaled, first_row + tile_row(i), visible_ranges[i], streamed, tile_column(j, e));
        }
        process_scores(streamed, scores, stats);
    }
    TIMER_START(epilogue);
    store_results();
    TIMER_STOP(epilogue);
}
