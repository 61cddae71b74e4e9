// Flash attention and its gradients on cooperative matrices, of any shape and subgroup width.
//
// Tiling: see `mainloop.glsl`. The resident rows and the accumulators stay in registers, as matrices. While one
// streamed block is multiplied out of shared memory, the next is prefetched into registers. A block costs two workgroup
// barriers. `softmax_per_thread.glsl` or `softmax_in_matrices.glsl` fills the hook for the scores.
// Contract: scores, row statistics and accumulators are f32. Weights and the gradients of scores are rounded to the
// nearest OPERAND_TYPE.

#if PASS == FORWARD
// Given the row max and the complete row sum of each of this thread's rows.
void store_output(float row_maxes[THREAD_ROWS], float row_sums[THREAD_ROWS]) {
    float factors[THREAD_ROWS];
    UNROLLED(i, THREAD_ROWS) {
        factors[i] = mul_f32(reciprocal(row_sums[i]), KEEP_SCALE);
        uint row = first_row + tile_row(i);
        if (row < QUERIES && lane() == 0u) store_row_stats(resident_head * QUERIES + row, row_maxes[i], row_sums[i]);
    }
    vo_store(factors);
}
#else
void store_results() {
    float factors[THREAD_ROWS];
    UNROLLED(i, THREAD_ROWS) factors[i] = SCALE;
    qk_store(factors);
#if KEYS_RESIDENT
    UNROLLED(i, THREAD_ROWS) factors[i] = KEEP_SCALE;
    vo_store(factors);
#endif
}
#endif

$scores

void prefetch_block(uint n_block) {
    // With no block at all, `block_at` would divide by zero.
    uvec2 streamed = n_block < n_blocks ? block_at(n_block) : uvec2(0u);
    qk_fetch(streamed, n_block < n_blocks);
    vo_fetch(streamed, n_block < n_blocks);
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    plan_mainloop(workgroup());
    prefetch_block(0u);
    qk_load_resident();
#if PASS != FORWARD
    vo_load_resident();
#endif
    qk_clear();
    vo_clear();
    start_rows();

    // Between these columns nothing is masked, except by an explicit mask.
    uvec2 first_visible = visible_range(first_row), last_visible = visible_range(first_row + BLOCK_M - 1u);
    uint unmasked_begin = last_visible.x;
    uint unmasked_end = min(first_visible.x + first_visible.y, last_visible.x + last_visible.y);

    ROLLED(n_block, n_blocks) {
        uvec2 streamed = block_at(n_block);
        TIMER_START(load);
        stats_to_shared(streamed);
        qk_to_shared();
        vo_to_shared();
        barrier();
        prefetch_block(n_block + 1u);
        TIMER_STOP(load);

        process_block(streamed, MASK != 0 || streamed.y < unmasked_begin || streamed.y + BLOCK_N > unmasked_end);
        barrier();
    }
    TIMER_START(epilogue);
    store_results();
    TIMER_STOP(epilogue);
}
