// Right-looking LU factorization of a panel of ROWS by COLUMNS, in place in the result.
//
// Tiling: a workgroup takes one panel, and its threads share the rows.
// Contract: each row of the result has two more columns: the row that it came from, and -1 if its step swapped rows.
// With PIVOTS, the pivot is the first of the largest magnitudes. A column under a zero pivot is left as it is.

shared uint pivot_magnitude;
shared uint pivot_row;

#define entry(row, column) result((workgroup() * ROWS + (row)) * (COLUMNS + 2u) + (column))

// Brings the pivot's row up. A maximum and a minimum do not depend on the order of the atomics.
void swap_rows(uint step) {
    if (invocation() == 0u) {
        pivot_magnitude = 0u;
        pivot_row = ROWS;
    }
    barrier();
    uint largest = 0u, chosen = ROWS;
    for (uint row = step + invocation(); row < ROWS; row += INVOCATIONS) {
        uint magnitude = magnitude_bits(entry(row, step));
        if (magnitude > largest || chosen == ROWS) {
            largest = magnitude;
            chosen = row;
        }
    }
    atomicMax(pivot_magnitude, largest);
    barrier();
    if (largest == pivot_magnitude) atomicMin(pivot_row, chosen);
    barrier();
    uint other = pivot_row;
    for (uint column = invocation(); column <= COLUMNS; column += INVOCATIONS) {
        float above = entry(step, column);
        entry(step, column) = entry(other, column);
        entry(other, column) = above;
    }
    if (invocation() == 0u && other != step) entry(step, COLUMNS + 1u) = -1.0;
    publish();
}

void main() {
    if (workgroup() >= WORKGROUPS) return;
    for (uint row = invocation(); row < ROWS; row += INVOCATIONS) {
        uint first = (workgroup() * ROWS + row) * COLUMNS;
        for (uint column = 0u; column < COLUMNS; ++column) entry(row, column) = matrix(first + column);
        entry(row, COLUMNS) = float(row);
        entry(row, COLUMNS + 1u) = 1.0;
    }
    for (uint step = 0u; step < COLUMNS; ++step) {
        publish();
#if PIVOTS
        swap_rows(step);
#endif
        float pivot = entry(step, step);
        for (uint row = step + 1u + invocation(); row < ROWS && f32_to_bool(pivot); row += INVOCATIONS) {
            float multiplier = div_f32(entry(row, step), pivot);
            entry(row, step) = multiplier;
            for (uint column = step + 1u; column < COLUMNS; ++column) {
                precise float rest = fma(-multiplier, entry(step, column), entry(row, column));
                entry(row, column) = rest;
            }
        }
    }
}
