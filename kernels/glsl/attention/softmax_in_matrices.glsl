// The softmax of `cooperative.comp`, with the scores left in their matrices: `VK_NV_cooperative_matrix2` reduces those
// along rows, maps their elements, and converts accumulators to operands. MATRIX_N equals MATRIX_K.
//
// A matrix of row maxes repeats one number along each row; one of row sums holds partial sums. All arithmetic on
// elements goes through functions, since a matrix's own operators cannot be made `precise`.

#define MATRICES_N (BLOCK_N / MATRIX_N)
#define ELEMENT const in uint row, const in uint column, const in float value
#define MAP(matrix, function) coopMatPerElementNV(matrix, matrix, function)
#define MAP_WITH(matrix, function, argument) coopMatPerElementNV(matrix, matrix, function, argument)

// Once the resident rows are in registers, their statistics and visible ranges go in the unused weight tile.
uvec4 row_stats(uint row) { return weight_tile[(subgroup_row() + row) * WEIGHT_PITCH]; }
uvec2 row_visible(uint row) { return weight_tile[(subgroup_row() + row) * WEIGHT_PITCH + 1u].xy; }

float scale_by(ELEMENT, const in float factor) { return mul_f32(value, factor); }

float score_at(ELEMENT, const in uint head, const in uint first, const in uint strip) {
    uint resident = first_row + subgroup_row() + row;
    return score_of(value, resident, row_visible(row), uvec2(head, first), strip * MATRIX_N + column);
}

float dropout_at(ELEMENT, const in uint strip) {
    return apply_dropout(value, row_stats(row).w, stats_at(strip * MATRIX_N + column).w);
}

float round_at(ELEMENT) {
#if MANTISSA_BITS == 7
    return uintBitsToFloat(round_bits(value));
#else
    return round_f16(value);
#endif
}

FragmentA to_operand(Accumulator weights) {
    MAP(weights, round_at);
    return FragmentA(weights);
}

#if PASS == FORWARD
Accumulator row_maxes, row_sums;

float greater(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return add_f32(a, b); }
float greater_of(ELEMENT, const in float other) { return max(value, other); }
float sum_with(ELEMENT, const in float other) { return add_f32(value, other); }
float exp_shifted_at(ELEMENT, const in float row_max) { return exp_shifted(value, row_max); }

void process_scores(Accumulator scores[MATRICES_N]) {
    TIMER_START(softmax);
    // Mesa 26 misses that a reduction overwrites its result, and would serve an earlier copy of `row_maxes` from there.
    Accumulator running_max = row_maxes, new_maxes, rescales;
    UNROLLED(strip, MATRICES_N) MAP_WITH(running_max, greater_of, scores[strip]);
    coopMatReduceNV(new_maxes, running_max, gl_CooperativeMatrixReduceRowNV, greater);
    coopMatPerElementNV(rescales, row_maxes, exp_shifted_at, new_maxes);
    row_maxes = new_maxes;
    MAP_WITH(row_sums, scale_by, rescales);
    UNROLLED(c, vo_acc.length()) MAP_WITH(vo_acc[c], scale_by, rescales);
    UNROLLED(strip, MATRICES_N) {
        MAP_WITH(scores[strip], exp_shifted_at, row_maxes);
        MAP_WITH(row_sums, sum_with, scores[strip]);
        if (DROPOUT != 0) MAP_WITH(scores[strip], dropout_at, strip);
    }
    TIMER_STOP(softmax);
    TIMER_START(multiply);
    UNROLLED(strip, MATRICES_N) vo_add(to_operand(scores[strip]), strip);
    TIMER_STOP(multiply);
}

// The values of this thread's rows, from a matrix that repeats them along each row.
float[THREAD_ROWS] thread_rows(Accumulator matrix) {
    coopMatStore(matrix, score_tile, subgroup_row() * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
    subgroup_barrier();
    float values[THREAD_ROWS];
    UNROLLED(i, THREAD_ROWS) values[i] = score_tile[tile_row(i) * SCORE_PITCH].x;
    subgroup_barrier();
    return values;
}

void store_results() {
    Accumulator whole;
    coopMatReduceNV(whole, row_sums, gl_CooperativeMatrixReduceRowNV, added);
    store_output(thread_rows(row_maxes), thread_rows(whole));
}
#else
float weight_at(ELEMENT, const in uint strip) {
    return weight(value, OF_QUERY(row_stats(row), stats_at(strip * MATRIX_N + column)));
}

float d_score_at(ELEMENT, const in float prob, const in uint strip) {
    uvec4 of_row = row_stats(row), of_column = stats_at(strip * MATRIX_N + column);
    return d_score(prob, value, OF_QUERY(of_row, of_column), OF_KEY(of_row, of_column));
}

void process_scores(Accumulator scores[MATRICES_N]) {
    UNROLLED(strip, MATRICES_N) {
        TIMER_START(multiply);
        Accumulator probs = scores[strip], d_scores = vo_dot(strip);
        TIMER_STOP(multiply);
        TIMER_START(softmax);
        MAP_WITH(probs, weight_at, strip);
        coopMatPerElementNV(d_scores, d_scores, d_score_at, probs, strip);
        if (KEYS_RESIDENT && DROPOUT != 0) MAP_WITH(probs, dropout_at, strip);
        TIMER_STOP(softmax);
        TIMER_START(multiply);
        qk_add(to_operand(d_scores), strip);
#if KEYS_RESIDENT
        vo_add(to_operand(probs), strip);
#endif
        TIMER_STOP(multiply);
    }
}
#endif

void start_rows() {
    subgroup_barrier();
    if (lane() == 0u) UNROLLED(i, THREAD_ROWS) {
        weight_tile[tile_row(i) * WEIGHT_PITCH] = resident_stats(resident_head, first_row + tile_row(i));
        weight_tile[tile_row(i) * WEIGHT_PITCH + 1u].xy = visible_range(first_row + tile_row(i));
    }
    subgroup_barrier();
#if PASS == FORWARD
    row_maxes = Accumulator(LOWEST);
    row_sums = Accumulator(hidden_zero());
#endif
}

void process_block(uvec2 streamed, bool needs_mask) {
    Accumulator scores[MATRICES_N];
    TIMER_START(multiply);
    UNROLLED(strip, MATRICES_N) scores[strip] = qk_dot(strip);
    TIMER_STOP(multiply);
    UNROLLED(strip, MATRICES_N) MAP_WITH(scores[strip], scale_by, SCALE);
    if (needs_mask) UNROLLED(strip, MATRICES_N) {
        coopMatPerElementNV(scores[strip], scores[strip], score_at, streamed.x, streamed.y, strip);
    }
    process_scores(scores);
}
