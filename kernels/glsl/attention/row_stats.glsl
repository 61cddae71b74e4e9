// Stores a query's row max and row sum, given its index among those of all heads.
void store_row_stats(uint row, float row_max, float row_sum) {
    uvec3 at = uvec3(row, 0u, 0u);
    $stores
}
