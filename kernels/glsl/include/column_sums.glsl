// Sums over the workgroup's rows, of which there are BLOCK_ROWS, for each column.
//
// The terms of one SPAN of columns are staged in shared memory. There a thread adds up one column of one sum, from the
// first row to the last, as a kernel of its own would.

// The padding puts the columns that neighbouring threads add up in different banks.
#define TERM_PITCH (ROW_THREADS + 8u)
shared float terms[COLUMN_SUMS * BLOCK_ROWS * WIDTH * TERM_PITCH];

uint term_slot(uint sum, uint row_index, uint column) {
    return ((sum * BLOCK_ROWS + row_index) * WIDTH + column % WIDTH) * TERM_PITCH + column / WIDTH;
}

float stage_term(uint sum, uint e, float term) {
    terms[term_slot(sum, invocation() / ROW_THREADS, thread * WIDTH + e)] = term;
    return term;
}

void sum_columns(uint first) {
    barrier();
    uint sum = invocation() / SPAN, column = invocation() % SPAN;
    if (sum < COLUMN_SUMS && first + column < COLUMNS) {
        float total[1] = float[](hidden_zero());
        UNROLLED(row_index, BLOCK_ROWS) total[0] = add_f32(total[0], terms[term_slot(sum, row_index, column)]);
        uvec3 at = uvec3(workgroup(), first + column, 0u);
        $stores
    }
    barrier();
}
