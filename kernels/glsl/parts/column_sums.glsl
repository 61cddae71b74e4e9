// Sums over the workgroup's rows, of which there are TEAMS, for each column.
//
// The terms of one SPAN of columns meet in shared memory. There an invocation adds up one column of one sum, from the
// first row to the last, as a kernel of its own would.

// The padding puts the columns that neighbouring invocations add up in different banks.
#define TERM_PITCH (THREADS + 8u)
shared float terms[COLUMN_SUMS * TEAMS * WIDTH * TERM_PITCH];

uint term_slot(uint sum, uint team, uint column) {
    return ((sum * TEAMS + team) * WIDTH + column % WIDTH) * TERM_PITCH + column / WIDTH;
}

float take_term(uint sum, uint e, float term) {
    terms[term_slot(sum, invocation() / THREADS, thread * WIDTH + e)] = term;
    return term;
}

void sum_columns(uint first) {
    barrier();
    uint sum = invocation() / SPAN, column = invocation() % SPAN;
    if (sum < COLUMN_SUMS && first + column < COLUMNS) {
        float total[1] = float[](hidden_zero());
        UNROLLED(team, TEAMS) total[0] = add_f32(total[0], terms[term_slot(sum, team, column)]);
        uvec3 at = uvec3(workgroup(), first + column, 0u);
        $stores
    }
    barrier();
}
