// Attention and its gradients on cooperative matrices, of any shape and subgroup width.
//
// Tiling: see `sweep.glsl`. The own rows and the sums stay in registers, as matrices. While a round's others are
// multiplied out of shared memory, the next are on their way into registers. A round costs two barriers of the workgroup.
// The scores are the business of `seated.glsl` or of `in_place.glsl`, one of which fills the hook.
// Contract: scores, peaks, totals and sums are f32. Weights and the gradients of scores are rounded to the nearest FACTOR.

#if PASS == FORWARD
// Given the peak and the whole total of each of this seat's rows.
void store_output(float peaks[HELD], float totals[HELD]) {
    float factors[HELD];
    UNROLLED(i, HELD) {
        factors[i] = mul_f32(reciprocal(totals[i]), BOOST);
        uint row = corner + own_place(i);
        if (row < QUERIES && lane() == 0u) store_found(own_head * QUERIES + row, peaks[i], totals[i]);
    }
    value_side_store(factors);
}
#else
void store_results() {
    float factors[HELD];
    UNROLLED(i, HELD) factors[i] = SCALE;
    key_side_store(factors);
#if OWNS_KEYS
    UNROLLED(i, HELD) factors[i] = BOOST;
    value_side_store(factors);
#endif
}
#endif

$scores

void fetch_round(uint round) {
    // With no round at all, there is no such thing as its others.
    uvec2 others = round < rounds ? others_of(round) : uvec2(0u);
    key_side_fetch(others, round < rounds);
    value_side_fetch(others, round < rounds);
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    plan_sweep(workgroup());
    fetch_round(0u);
    key_side_hold();
#if PASS != FORWARD
    value_side_hold();
#endif
    key_side_clear();
    value_side_clear();
    start_rows();

    // Between these, every own row has a score with every other, so only a mask could hide one.
    uvec2 first_reach = reach_of(corner), last_reach = reach_of(corner + OWN - 1u);
    uint plain_begin = last_reach.x, plain_end = min(first_reach.x + first_reach.y, last_reach.x + last_reach.y);

    ROLLED(round, rounds) {
        uvec2 others = others_of(round);
        TIMER_START(load);
        share_facts(others);
        key_side_share();
        value_side_share();
        barrier();
        fetch_round(round + 1u);
        TIMER_STOP(load);

        take_round(others, MASK != 0 || others.y < plain_begin || others.y + OTHER > plain_end);
        barrier();
    }
    TIMER_START(epilogue);
    store_results();
    TIMER_STOP(epilogue);
}
