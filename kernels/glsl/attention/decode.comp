// Flash-decoding: attention for a single query in each head, which is bound by reading K and V once.
//
// Tiling: a workgroup takes one split of one head's keys, in blocks of INVOCATIONS, and stops at the last valid one.
// First each thread scores one key. Then ROW_THREADS threads share each row of V, and each accumulates four columns. A
// wider result is cut into SLICES.
// Contract: a dot product is the same chain of `fma` as in `simt.comp`.

#define VALUE_ROWS (INVOCATIONS / ROW_THREADS)

shared float scratch[INVOCATIONS];
shared float partial[INVOCATIONS / 16u];
shared vec4 partial_sums[INVOCATIONS];

// The max, or the sum, of one number from every thread. It leaves `scratch` free.
float block_reduce(float number, const bool adds) {
    scratch[invocation()] = number;
    barrier();
    if (invocation() < INVOCATIONS / 16u) {
        LOOP(i, 15u) {
            float next = scratch[invocation() + (i + 1u) * (INVOCATIONS / 16u)];
            number = adds ? add_f32(number, next) : max(number, next);
        }
        partial[invocation()] = number;
    }
    barrier();
    number = partial[0];
    LOOP(i, INVOCATIONS / 16u - 1u) number = adds ? add_f32(number, partial[i + 1u]) : max(number, partial[i + 1u]);
    return number;
}

float dot_with(uint head, uint key) {
    float sum = hidden_zero();
    ROLLED(chunk, (HEAD_DIM_QK + 63u) / 64u) LOOP(vector, 16u) {
        uint column = chunk * 64u + vector * 4u;
        vec4 q = query_vec4(head, 0u, column, true), k = key_vec4(head / GROUP, key, column, true);
        UNROLLED(d, 4u) sum = fma(q[d], k[d], sum);
    }
    return sum;
}

// The rows of V that a thread has in flight. Beyond the end it loads the last, so that no load is behind a branch.
#define BATCH 16u
vec4 values[BATCH];

void load_values(uint head, uint first, uint end, uint column) {
    LOOP(i, BATCH) values[i] = value_vec4(head / GROUP, min(first + i * VALUE_ROWS, end - 1u), column, true);
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uint split_head = workgroup() / SLICES, head = split_head % HEADS;
    uint begin = split_head / HEADS * CHUNK, end = max(begin, min(begin + CHUNK, visible_keys(0u)));
    uint value_row = invocation() / ROW_THREADS;
    uint column = (workgroup() % SLICES * ROW_THREADS + invocation() % ROW_THREADS) * 4u;
    uint seed = query_stats(head, 0u).w;
    float row_max = LOWEST, row_sum = hidden_zero();
    vec4 sums = vec4(hidden_zero());

    ROLLED(n_block, (end - begin + INVOCATIONS - 1u) / INVOCATIONS) {
        uint first = begin + n_block * INVOCATIONS, key = first + invocation();
        TIMER_START(multiply);
        load_values(head, first + value_row, end, column);
        float score = masked(mul_f32(dot_with(head, min(key, end - 1u)), SCALE), key < end, uvec3(head, 0u, key));
        TIMER_STOP(multiply);

        TIMER_START(softmax);
        float new_max = block_reduce(max(row_max, score), false);
        float rescale = exp_shifted(row_max, new_max), prob = exp_shifted(score, new_max);
        row_max = new_max;
        row_sum = fma(row_sum, rescale, prob);
        sums = times(sums, rescale);
        scratch[invocation()] = apply_dropout(prob, seed, key_stats(0u, key).w);
        barrier();
        TIMER_STOP(softmax);

        TIMER_START(multiply);
        LOOP(batch, ROW_THREADS / BATCH) {
            uint first_slot = batch * BATCH * VALUE_ROWS + value_row;
            if (batch > 0u) load_values(head, first + first_slot, end, column);
            LOOP(i, BATCH) {
                uint slot = first_slot + i * VALUE_ROWS;
                sums = fma(vec4(scratch[slot]), first + slot < end ? values[i] : vec4(0.0), sums);
            }
        }
        barrier();
        TIMER_STOP(multiply);
    }

    TIMER_START(epilogue);
    partial_sums[invocation()] = sums;
    row_sum = block_reduce(row_sum, true);
    if (value_row == 0u) {
        precise vec4 total = sums;
        LOOP(other, VALUE_ROWS - 1u) total += partial_sums[invocation() + (other + 1u) * ROW_THREADS];
        store_vo(split_head, 0u, column, times(total, mul_f32(reciprocal(row_sum), KEEP_SCALE)));
        if (column == 0u) store_row_stats(split_head, row_max, row_sum);
    }
    TIMER_STOP(epilogue);
}
