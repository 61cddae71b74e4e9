// The main loop of a workgroup. It keeps BLOCK_M rows of one head resident, computes their results, and streams the
// other operand past them in blocks of BLOCK_N. For dK and dV the keys are resident, and the queries of every head in
// their group are streamed. Otherwise the queries are resident and the keys streamed. Blocks that are wholly masked, by
// causality or by the count of valid keys, are skipped.

#define KEYS_RESIDENT (PASS == KEY_VALUE_GRAD)
#if KEYS_RESIDENT
#define RESIDENT_ROWS KEYS
#define VALID_ROWS valid_keys()
#define resident_stats key_stats
#define streamed_stats query_stats
#define OF_QUERY(resident, streamed) (streamed)
#define OF_KEY(resident, streamed) (resident)
#else
#define RESIDENT_ROWS QUERIES
#define VALID_ROWS QUERIES
#define resident_stats query_stats
#define streamed_stats key_stats
#define OF_QUERY(resident, streamed) (resident)
#define OF_KEY(resident, streamed) (streamed)
#endif

uint resident_head, first_row, stream_begin, stream_end, blocks_per_head, n_blocks;

// Given the workgroup's index among the row blocks of all heads. Within each HEAD_GROUP of heads, the workgroups with
// the longest loops come first, so that the last to start are short.
void plan_mainloop(uint number) {
    uint blocks = (RESIDENT_ROWS + BLOCK_M - 1u) / BLOCK_M;
    uint first = number / (HEAD_GROUP * blocks) * HEAD_GROUP, within = number % (HEAD_GROUP * blocks);
    uint heads = min(HEAD_GROUP, (KEYS_RESIDENT ? HEADS / GROUP : HEADS) - first), rank = within / heads;
    resident_head = first + within % heads;
    first_row = (KEYS_RESIDENT ? rank : blocks - 1u - rank) * BLOCK_M;
    stream_begin = KEYS_RESIDENT ? first_query(first_row) : 0u;
    stream_end = KEYS_RESIDENT ? QUERIES : visible_keys(min(first_row + BLOCK_M, QUERIES) - 1u);
    blocks_per_head = (stream_end - stream_begin + BLOCK_N - 1u) / BLOCK_N;
    n_blocks = KEYS_RESIDENT ? GROUP * blocks_per_head : blocks_per_head;
}

// The head and the first row of a streamed block.
uvec2 block_at(uint n_block) {
    if (!KEYS_RESIDENT) return uvec2(resident_head / GROUP, n_block * BLOCK_N);
    return uvec2(resident_head * GROUP + n_block / blocks_per_head, stream_begin + n_block % blocks_per_head * BLOCK_N);
}

// The first streamed row that a resident row has an unmasked score with, and how many there are.
uvec2 visible_range(uint row) {
    if (KEYS_RESIDENT) return uvec2(first_query(row), QUERIES - first_query(row));
    return uvec2(0u, row < QUERIES ? visible_keys(row) : 0u);
}

// The masked score of a resident row, which has this visible range, with one row of a streamed block.
float score_of(float scaled, uint row, uvec2 visible, uvec2 streamed, uint column_index) {
    uint column = streamed.y + column_index;
    uvec3 at = uvec3(OF_QUERY(resident_head, streamed.x), OF_QUERY(row, column), OF_KEY(row, column));
    return masked(scaled, column - visible.x < visible.y, at);
}

shared uvec4 column_stats[BLOCK_N];

void stats_to_shared(uvec2 streamed) {
#if KEYS_RESIDENT || DROPOUT
    UNROLLED(i, (BLOCK_N + INVOCATIONS - 1u) / INVOCATIONS) {
        uint column_index = invocation() + i * INVOCATIONS;
        if (column_index < BLOCK_N) column_stats[column_index] = streamed_stats(streamed.x, streamed.y + column_index);
    }
#endif
}

uvec4 stats_at(uint column_index) { return KEYS_RESIDENT || DROPOUT != 0 ? column_stats[column_index] : uvec4(0u); }
