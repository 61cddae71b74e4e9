// Scatter as a gather: each result finds its own sources, so nothing is combined atomically.
//
// Tiling: a thread takes WIDTH columns of one row of the result, and searches the sorted index for that row. It loads
// IN_FLIGHT sources at a time.
// Contract: `order` is the stable ascending argsort of the SOURCES indices. Sources combine in their own order.

uint source_ranked(uint rank) { return uint(load_order(uvec3(rank, 0u, 0u))[0]); }
int destination(uint source) { return load_index(uvec3(source, 0u, 0u))[0]; }

// The first rank, from `low` on, whose destination is not before a row.
uint first_rank(uint low, uint row) {
    uint high = SOURCES;
    while (low < high) {
        uint middle = low + (high - low) / 2u;
        if (destination(source_ranked(middle)) < int(row)) low = middle + 1u;
        else high = middle;
    }
    return low;
}

$type[WIDTH] compute_output(uvec3 at) {
    $type results[WIDTH];
    UNROLLED(e, WIDTH) results[e] = $identity;
    uint begin = first_rank(0u, at.x);
    if (begin == SOURCES || destination(source_ranked(begin)) != int(at.x)) return results;

    uint end = first_rank(begin + 1u, at.x + 1u);
    for (uint rank = begin; rank < end; rank += IN_FLIGHT) {
        $type values[IN_FLIGHT][WIDTH];
        UNROLLED(i, IN_FLIGHT) values[i] = load_source(uvec3(source_ranked(min(rank + i, end - 1u)), at.y, 0u));
        UNROLLED(i, IN_FLIGHT) if (rank + i < end) UNROLLED(e, WIDTH) results[e] = $combine(results[e], values[i][e]);
    }
    return results;
}
