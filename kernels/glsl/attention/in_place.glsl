// The scores of `matrices.comp`, left in their matrices: `VK_NV_cooperative_matrix2` reduces those along rows, maps their
// elements, and turns sums into factors. MATRIX_N equals MATRIX_K.
//
// A matrix of peaks or totals has the same number all along a row, or a share of it. All arithmetic on elements goes
// through functions, since a matrix's own operators cannot be made `precise`.

#define STRIPS (OTHER / MATRIX_N)
#define ELEMENT const in uint row, const in uint column, const in float value
#define MAP(matrix, function) coopMatPerElementNV(matrix, matrix, function)
#define MAP_WITH(matrix, function, argument) coopMatPerElementNV(matrix, matrix, function, argument)

// Once the own rows are in registers, each keeps its facts and its reach where its weights would be.
uvec4 facts_of_own(uint row) { return weight_tile[(subgroup_place() + row) * WEIGHT_PITCH]; }
uvec2 reach_of_own(uint row) { return weight_tile[(subgroup_place() + row) * WEIGHT_PITCH + 1u].xy; }

float product_with(ELEMENT, const in float factor) { return mul_f32(value, factor); }

float score_at(ELEMENT, const in uint head, const in uint first, const in uint strip) {
    uint own = corner + subgroup_place() + row;
    return score_of(value, own, reach_of_own(row), uvec2(head, first), strip * MATRIX_N + column);
}

float kept_at(ELEMENT, const in uint strip) {
    return kept(value, facts_of_own(row).w, facts_at(strip * MATRIX_N + column).w);
}

float nearest_at(ELEMENT) {
#if FRACTION == 7
    return uintBitsToFloat(nearest(value));
#else
    return nearest_f16(value);
#endif
}

Left as_factors(Sums weights) {
    MAP(weights, nearest_at);
    return Left(weights);
}

#if PASS == FORWARD
Sums peaks, totals;

float greater(const in float a, const in float b) { return max(a, b); }
float added(const in float a, const in float b) { return add_f32(a, b); }
float greater_of(ELEMENT, const in float other) { return max(value, other); }
float sum_with(ELEMENT, const in float other) { return add_f32(value, other); }
float power_below(ELEMENT, const in float peak) { return power(value, peak); }

void take_in(Sums scores[STRIPS]) {
    TIMER_START(softmax);
    // Mesa 26 misses that a reduction overwrites its result, and would serve an earlier copy of `peaks` from there.
    Sums highest = peaks, risen, shrinks;
    UNROLLED(strip, STRIPS) MAP_WITH(highest, greater_of, scores[strip]);
    coopMatReduceNV(risen, highest, gl_CooperativeMatrixReduceRowNV, greater);
    coopMatPerElementNV(shrinks, peaks, power_below, risen);
    peaks = risen;
    MAP_WITH(totals, product_with, shrinks);
    UNROLLED(c, value_side_sums.length()) MAP_WITH(value_side_sums[c], product_with, shrinks);
    UNROLLED(strip, STRIPS) {
        MAP_WITH(scores[strip], power_below, peaks);
        MAP_WITH(totals, sum_with, scores[strip]);
        if (DROPOUT != 0) MAP_WITH(scores[strip], kept_at, strip);
    }
    TIMER_STOP(softmax);
    TIMER_START(multiply);
    UNROLLED(strip, STRIPS) value_side_add(as_factors(scores[strip]), strip);
    TIMER_STOP(multiply);
}

// Each seat's own rows' numbers, from a matrix that repeats them.
float[HELD] seated(Sums matrix) {
    coopMatStore(matrix, score_tile, subgroup_place() * SCORE_PITCH, SCORE_PITCH, BY_ROWS);
    subgroup_barrier();
    float values[HELD];
    UNROLLED(i, HELD) values[i] = score_tile[own_place(i) * SCORE_PITCH].x;
    subgroup_barrier();
    return values;
}

void store_results() {
    Sums whole;
    coopMatReduceNV(whole, totals, gl_CooperativeMatrixReduceRowNV, added);
    store_output(seated(peaks), seated(whole));
}
#else
float weight_at(ELEMENT, const in uint strip) {
    return weight(value, OF_QUERY(facts_of_own(row), facts_at(strip * MATRIX_N + column)));
}

float slope_at(ELEMENT, const in float share, const in uint strip) {
    uvec4 own = facts_of_own(row), other = facts_at(strip * MATRIX_N + column);
    return slope(share, value, OF_QUERY(own, other), OF_KEY(own, other));
}

void take_in(Sums scores[STRIPS]) {
    UNROLLED(strip, STRIPS) {
        TIMER_START(multiply);
        Sums shares = scores[strip], slopes = value_side_dot(strip);
        TIMER_STOP(multiply);
        TIMER_START(softmax);
        MAP_WITH(shares, weight_at, strip);
        coopMatPerElementNV(slopes, slopes, slope_at, shares, strip);
        if (OWNS_KEYS && DROPOUT != 0) MAP_WITH(shares, kept_at, strip);
        TIMER_STOP(softmax);
        TIMER_START(multiply);
        key_side_add(as_factors(slopes), strip);
#if OWNS_KEYS
        value_side_add(as_factors(shares), strip);
#endif
        TIMER_STOP(multiply);
    }
}
#endif

void start_rows() {
    subgroup_barrier();
    if (lane() == 0u) UNROLLED(i, HELD) {
        weight_tile[own_place(i) * WEIGHT_PITCH] = own_facts(own_head, corner + own_place(i));
        weight_tile[own_place(i) * WEIGHT_PITCH + 1u].xy = reach_of(corner + own_place(i));
    }
    subgroup_barrier();
#if PASS == FORWARD
    peaks = Sums(LOWEST);
    totals = Sums(hidden_zero());
#endif
}

void take_round(uvec2 others, bool may_hide) {
    Sums scores[STRIPS];
    TIMER_START(multiply);
    UNROLLED(strip, STRIPS) scores[strip] = key_side_dot(strip);
    TIMER_STOP(multiply);
    UNROLLED(strip, STRIPS) MAP_WITH(scores[strip], product_with, SCALE);
    if (may_hide) UNROLLED(strip, STRIPS) {
        coopMatPerElementNV(scores[strip], scores[strip], score_at, others.x, others.y, strip);
    }
    take_in(scores);
}
