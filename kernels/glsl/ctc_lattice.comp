// The forward algorithm of CTC, in logarithms: what arrives at each state at each time, before that time's emission.
//
// Tiling: a workgroup takes one sequence through all its TIMES, and its threads share the STATES of each.
// Contract: the emissions and the result are [TIMES, BATCH, STATES]; `skips` and `initial` are [BATCH, STATES].

precise float leaving(uint index) { return result(index) + emissions(index); }

precise float log_sum_exp(float a, float b, float c) {
    // A finite shift, so that three impossible paths give negative infinity and not NaN.
    float shift = maximum_f32(maximum_f32(a, b), maximum_f32(c, -3e38));
    return log_f32(exp_f32(a - shift) + exp_f32(b - shift) + exp_f32(c - shift)) + shift;
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uint first = workgroup() * STATES, pitch = BATCH * STATES;
    for (uint state = invocation(); state < STATES; state += INVOCATIONS) result(first + state) = initial(first + state);
    for (uint time = 1u; time < TIMES; ++time) {
        publish();
        for (uint state = invocation(); state < STATES; state += INVOCATIONS) {
            uint before = (time - 1u) * pitch + first + state;
            float advanced = neg_f32(INFINITY), skipped = advanced;
            if (state >= 1u) advanced = leaving(before - 1u);
            if (state >= 2u) skipped = add_f32(leaving(before - 2u), skips(first + state));
            result(before + pitch) = log_sum_exp(leaving(before), advanced, skipped);
        }
    }
}
