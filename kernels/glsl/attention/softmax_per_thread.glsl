// The softmax of `cooperative.comp` in each thread's registers. Scores get there and back through shared memory; see
// `cooperative_layout.glsl`.

#define EACH_SCORE UNROLLED(i, THREAD_ROWS) UNROLLED(j, VEC4S) UNROLLED(e, 4u)

uvec4 stats[THREAD_ROWS];
uvec2 visible_ranges[THREAD_ROWS];

#if PASS == FORWARD
// Each thread's row sums cover only its own columns.
float row_maxes[THREAD_ROWS], row_sums[THREAD_ROWS];

void process_scores(vec4 scores[THREAD_ROWS][VEC4S]) {
    TIMER_START(softmax);
    float running_max[THREAD_ROWS] = row_maxes;
    EACH_SCORE running_max[i] = max(running_max[i], scores[i][j][e]);
    UNROLLED(i, THREAD_ROWS) {
        UNROLLED(level, findMSB(ROW_THREADS)) {
            running_max[i] = max(running_max[i], subgroupShuffleXor(running_max[i], SUBGROUP_ROWS << level));
        }
        float rescale = exp_shifted(row_maxes[i], running_max[i]);
        row_sums[i] = mul_f32(row_sums[i], rescale);
        // A matrix can be scaled row by row only with another.
        UNROLLED(j, MATRIX_N / 4u / ROW_THREADS) {
            score_tile[tile_row(i) * SCORE_PITCH + lane() + j * ROW_THREADS] = vec4(rescale);
        }
    }
    row_maxes = running_max;
    subgroup_barrier();
    Accumulator rescales;
    coopMatLoad(rescales, score_tile, subgroup_row() * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
    UNROLLED(c, vo_acc.length()) vo_acc[c] = vo_acc[c] * rescales;
    EACH_SCORE {
        float prob = exp_shifted(scores[i][j][e], row_maxes[i]);
        row_sums[i] = add_f32(row_sums[i], prob);
        scores[i][j][e] = apply_dropout(prob, stats[i].w, stats_at(tile_column(j, e)).w);
    }
    TIMER_STOP(softmax);
    vo_accumulate(scores);
}

void store_results() {
    UNROLLED(i, THREAD_ROWS) UNROLLED(level, findMSB(ROW_THREADS)) {
        row_sums[i] = add_f32(row_sums[i], subgroupShuffleXor(row_sums[i], SUBGROUP_ROWS << level));
    }
    store_output(row_maxes, row_sums);
}
#else
void process_scores(vec4 scores[THREAD_ROWS][VEC4S]) {
    vec4 d_scores[THREAD_ROWS][VEC4S];
    vo_dots(d_scores);
    TIMER_START(softmax);
    EACH_SCORE {
        uvec4 of_column = stats_at(tile_column(j, e));
        float prob = weight(scores[i][j][e], OF_QUERY(stats[i], of_column));
        d_scores[i][j][e] =
            d_score(prob, d_scores[i][j][e], OF_QUERY(stats[i], of_column), OF_KEY(stats[i], of_column));
        scores[i][j][e] = apply_dropout(prob, stats[i].w, of_column.w);
    }
    TIMER_STOP(softmax);
    qk_accumulate(d_scores);
#if KEYS_RESIDENT
    vo_accumulate(scores);
#endif
}
#endif

void start_rows() {
    UNROLLED(i, THREAD_ROWS) {
        stats[i] = resident_stats(resident_head, first_row + tile_row(i));
        visible_ranges[i] = visible_range(first_row + tile_row(i));
#if PASS == FORWARD
        row_maxes[i] = LOWEST;
        row_sums[i] = hidden_zero();
#endif
    }
}

void process_block(uvec2 streamed, bool needs_mask) {
    vec4 scores[THREAD_ROWS][VEC4S];
    qk_dots(scores);
    EACH_SCORE scores[i][j][e] = mul_f32(scores[i][j][e], SCALE);
    if (needs_mask) EACH_SCORE {
        scores[i][j][e] =
            score_of(scores[i][j][e], first_row + tile_row(i), visible_ranges[i], streamed, tile_column(j, e));
    }
    process_scores(scores);
}
