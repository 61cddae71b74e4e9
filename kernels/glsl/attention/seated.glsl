// The scores of `matrices.comp`, taken through shared memory to the seats of `matrices_shared.glsl` and back.

#define EACH_SCORE UNROLLED(i, HELD) UNROLLED(j, QUADS) UNROLLED(e, 4u)

uvec4 facts[HELD];
uvec2 reaches[HELD];

#if PASS == FORWARD
// Each seat's total is that of its own share of the keys.
float peaks[HELD], totals[HELD];

void take_in(vec4 scores[HELD][QUADS]) {
    TIMER_START(softmax);
    float highest[HELD] = peaks;
    EACH_SCORE highest[i] = max(highest[i], scores[i][j][e]);
    UNROLLED(i, HELD) {
        UNROLLED(level, findMSB(LANES)) highest[i] = max(highest[i], subgroupShuffleXor(highest[i], SEATS << level));
        float shrink = power(peaks[i], highest[i]);
        totals[i] = mul_f32(totals[i], shrink);
        // A matrix can be scaled row by row only with another.
        UNROLLED(j, MATRIX_N / 4u / LANES) score_tile[own_place(i) * SCORE_PITCH + lane() + j * LANES] = vec4(shrink);
    }
    peaks = highest;
    subgroup_barrier();
    Sums shrinks;
    coopMatLoad(shrinks, score_tile, subgroup_place() * SCORE_PITCH, SCORE_PITCH, BY_ROWS);
    UNROLLED(c, value_side_sums.length()) value_side_sums[c] = value_side_sums[c] * shrinks;
    EACH_SCORE {
        float share = power(scores[i][j][e], peaks[i]);
        totals[i] = add_f32(totals[i], share);
        scores[i][j][e] = kept(share, facts[i].w, facts_at(other_place(j, e)).w);
    }
    TIMER_STOP(softmax);
    value_side_accumulate(scores);
}

void store_results() {
    UNROLLED(i, HELD) UNROLLED(level, findMSB(LANES)) {
        totals[i] = add_f32(totals[i], subgroupShuffleXor(totals[i], SEATS << level));
    }
    store_output(peaks, totals);
}
#else
void take_in(vec4 scores[HELD][QUADS]) {
    vec4 slopes[HELD][QUADS];
    value_side_dots(slopes);
    TIMER_START(softmax);
    EACH_SCORE {
        uvec4 other = facts_at(other_place(j, e));
        float share = weight(scores[i][j][e], OF_QUERY(facts[i], other));
        slopes[i][j][e] = slope(share, slopes[i][j][e], OF_QUERY(facts[i], other), OF_KEY(facts[i], other));
        scores[i][j][e] = kept(share, facts[i].w, other.w);
    }
    TIMER_STOP(softmax);
    key_side_accumulate(slopes);
#if OWNS_KEYS
    value_side_accumulate(scores);
#endif
}
#endif

void start_rows() {
    UNROLLED(i, HELD) {
        facts[i] = own_facts(own_head, corner + own_place(i));
        reaches[i] = reach_of(corner + own_place(i));
#if PASS == FORWARD
        peaks[i] = LOWEST;
        totals[i] = hidden_zero();
#endif
    }
}

void take_round(uvec2 others, bool may_hide) {
    vec4 scores[HELD][QUADS];
    key_side_dots(scores);
    EACH_SCORE scores[i][j][e] = mul_f32(scores[i][j][e], SCALE);
    if (may_hide) EACH_SCORE {
        scores[i][j][e] = score_of(scores[i][j][e], corner + own_place(i), reaches[i], others, other_place(j, e));
    }
    take_in(scores);
}
