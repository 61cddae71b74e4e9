// Attention and its gradients in f32 arithmetic, at any width.
//
// Tiling: see `sweep.glsl`. A round is a few small products, whose operands pass through shared memory DEPTH columns at a
// time, so its size does not depend on the width. Results wider than a workgroup's registers hold are cut into SLICES,
// and each computes the scores again.
// Contract: a dot product is one chain of `fma` in ascending depth, so every pass finds the same scores.

#define EACH_SCORE UNROLLED(i, HELD) UNROLLED(j, QUADS) UNROLLED(e, 4u)

// Shows each seat the numbers of all the seats of its rows.
void publish(float numbers[HELD]) {
    UNROLLED(i, HELD) exchange[own_place(i) * 2u + along() / 4u][along() % 4u] = numbers[i];
    barrier();
}

float published_max(uint i) {
    vec4 four = max(exchange[own_place(i) * 2u], exchange[own_place(i) * 2u + 1u]);
    return max(max(four.x, four.y), max(four.z, four.w));
}

precise float published_sum(uint i) {
    precise vec4 four = exchange[own_place(i) * 2u] + exchange[own_place(i) * 2u + 1u];
    return (four.x + four.z) + (four.y + four.w);
}

#if PASS == FORWARD
// Each seat's total is that of its own share of the keys.
float peaks[HELD], totals[HELD];

void take_in(uvec2 others, vec4 scores[HELD][QUADS], uvec4 facts[HELD]) {
    TIMER_START(softmax);
    float highest[HELD] = peaks;
    EACH_SCORE highest[i] = max(highest[i], scores[i][j][e]);
    publish(highest);
    UNROLLED(i, HELD) {
        float peak = published_max(i), shrink = power(peaks[i], peak);
        peaks[i] = peak;
        totals[i] = mul_f32(totals[i], shrink);
        UNROLLED(chunk, value_side_sums.length()) value_side_sums[chunk][i] = times(value_side_sums[chunk][i], shrink);
    }
    EACH_SCORE {
        float share = power(scores[i][j][e], peaks[i]);
        totals[i] = add_f32(totals[i], share);
        scores[i][j][e] = kept(share, facts[i].w, facts_at(other_place(j, e)).w);
    }
    TIMER_STOP(softmax);
    value_side_accumulate(others, scores);
}

void store_results() {
    publish(totals);
    UNROLLED(i, HELD) {
        float total = published_sum(i);
        value_side_store(i, mul_f32(reciprocal(total), BOOST));
        uint row = corner + own_place(i);
        if (row < QUERIES && along() == 0u && slice_start == 0u) store_found(own_head * QUERIES + row, peaks[i], total);
    }
}
#else
// A key with most of a query's weight has a slope that is the difference of two nearly equal dot products, and so carries
// their rounding. A query's slopes add up to zero: what is left of their sum is that rounding, and is taken off that key.
// In a half type it would not show. Each seat has its share of the sum, and the key if it met it, or else -1.
#define CORRECTS_RESIDUAL (PASS == QUERY_GRAD && IN_F32 != 0)
float residuals[HELD], dominant_keys[HELD];

void take_off_residuals() {
    publish(dominant_keys);
    UNROLLED(i, HELD) dominant_keys[i] = published_max(i);
    barrier();
    publish(residuals);
    UNROLLED(i, HELD) {
        if (dominant_keys[i] >= 0.0) key_side_add(i, own_head / GROUP, uint(dominant_keys[i]), -published_sum(i));
    }
}

void take_in(uvec2 others, vec4 scores[HELD][QUADS], uvec4 facts[HELD]) {
    vec4 slopes[HELD][QUADS];
    value_side_dots(others, slopes);
    TIMER_START(softmax);
    EACH_SCORE {
        uvec4 other = facts_at(other_place(j, e));
        float share = weight(scores[i][j][e], OF_QUERY(facts[i], other));
        slopes[i][j][e] = slope(share, slopes[i][j][e], OF_QUERY(facts[i], other), OF_KEY(facts[i], other));
        scores[i][j][e] = kept(share, facts[i].w, other.w);
#if CORRECTS_RESIDUAL
        residuals[i] = add_f32(residuals[i], slopes[i][j][e]);
        if (share > 0.5) dominant_keys[i] = float(others.y + other_place(j, e));
#endif
    }
    TIMER_STOP(softmax);
    key_side_accumulate(others, slopes);
#if OWNS_KEYS
    barrier();
    value_side_accumulate(others, scores);
#endif
}

void store_results() {
    if (CORRECTS_RESIDUAL) take_off_residuals();
    UNROLLED(i, HELD) key_side_store(i, SCALE);
#if OWNS_KEYS
    UNROLLED(i, HELD) value_side_store(i, BOOST);
#endif
}
#endif

void main() {
    if (workgroup() >= WORKGROUPS) return;
    plan_sweep(workgroup() / SLICES);
    slice_start = workgroup() % SLICES * WIDEST;
    uvec4 facts[HELD];
    uvec2 reaches[HELD];
    UNROLLED(i, HELD) {
        facts[i] = own_facts(own_head, corner + own_place(i));
        reaches[i] = reach_of(corner + own_place(i));
#if PASS == FORWARD
        peaks[i] = LOWEST;
        totals[i] = hidden_zero();
#else
        residuals[i] = hidden_zero();
        dominant_keys[i] = -1.0;
#endif
    }
    key_side_clear();
    value_side_clear();

    ROLLED(round, rounds) {
        uvec2 others = others_of(round);
        // Barriers stand between this and the last round's readers of facts, and before this round's.
        share_facts(others);
        vec4 scores[HELD][QUADS];
        key_side_dots(others, scores);
        EACH_SCORE {
            float scaled = mul_f32(scores[i][j][e], SCALE);
            scores[i][j][e] = score_of(scaled, corner + own_place(i), reaches[i], others, other_place(j, e));
        }
        take_in(others, scores, facts);
    }
    TIMER_START(epilogue);
    store_results();
    TIMER_STOP(epilogue);
}
