// A sparse matrix times a dense one of DENSE_ROWS by COLUMNS.
//
// Tiling: a thread takes one element of the result, and IN_FLIGHT entries of its row at a time.
// Contract: a row's entries lie between two offsets, or else are a column of TAPS by ROWS. They are added in their
// order, but for those whose index is out of range.

#if HAS_OFFSETS
uint row_start(uint row) { return uint(clamp(offsets(row), 0, int(ENTRIES))); }
uint entry_at(uint row, uint number) { return number; }
#else
uint row_start(uint row) { return row * TAPS; }
uint entry_at(uint row, uint number) { return (number - row * TAPS) * ROWS + row; }
#endif

void main() {
    uint item = workgroup() * INVOCATIONS + invocation(), row = item / COLUMNS, column = item % COLUMNS;
    if (workgroup() >= WORKGROUPS || row >= ROWS) return;
    precise float sum = hidden_zero();
    for (uint first = row_start(row), end = row_start(row + 1u); first < end; first += IN_FLIGHT) {
        UNROLLED(i, IN_FLIGHT) {
            uint entry = entry_at(row, min(first + i, end - 1u)), index = uint(indices(entry));
            float term = dense(min(index, DENSE_ROWS - 1u) * COLUMNS + column);
            sum = choose(first + i < end && index < DENSE_ROWS, fma(factors(entry), term, sum), sum);
        }
    }
    result(item) = sum;
}
