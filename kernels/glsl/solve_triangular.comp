// Forward substitution, or with UPPER back substitution, for BATCH matrices of SIZE by SIZE.
//
// Tiling: a thread takes one of the COLUMNS of one right-hand side, and reads back only what it wrote itself.
// Contract: only the triangle is read, and with UNIT not its diagonal.

// The row that is solved at a step.
uint row_at(uint step) { return UPPER != 0u ? SIZE - 1u - step : step; }

void main() {
    uint item = workgroup() * INVOCATIONS + invocation(), first_row = item / COLUMNS * SIZE, column = item % COLUMNS;
    if (workgroup() >= WORKGROUPS || item >= BATCH * COLUMNS) return;
    for (uint step = 0u; step < SIZE; ++step) {
        uint row = first_row + row_at(step);
        precise float rest = sides(row * COLUMNS + column);
        for (uint earlier = 0u; earlier < step; ++earlier) {
            uint solved = row_at(earlier);
            rest = fma(-matrix(row * SIZE + solved), result((first_row + solved) * COLUMNS + column), rest);
        }
        if (UNIT == 0u) rest = div_f32(rest, matrix(row * SIZE + row_at(step)));
        result(row * COLUMNS + column) = rest;
    }
}
