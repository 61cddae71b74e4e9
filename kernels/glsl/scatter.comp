// Scatter as a gather: each result finds its own sources, so nothing is combined atomically.
//
// Tiling: a thread takes WIDTH columns of one row of the result, and searches the sorted index for that row. It loads
// IN_FLIGHT terms at a time. Where BLOCK is set, the results are instead those of each BLOCK sorted sources.
// Contract: `order` is the stable ascending argsort of the SOURCES indices. A row's sources combine in their own order,
// except that whole blocks of FAN_IN come from the next of the LEVELS, after what lies on both sides of them.

uint source_ranked(uint rank) { return uint(load_order(uvec3(rank, 0u, 0u))[0]); }
int destination(uint rank) { return load_index(uvec3(source_ranked(rank), 0u, 0u))[0]; }

// The first rank, from `low` on, whose destination is not before a row.
uint first_rank(uint low, uint row) {
    uint high = SOURCES;
    while (low < high) {
        uint middle = low + (high - low) / 2u;
        if (destination(middle) < int(row)) low = middle + 1u;
        else high = middle;
    }
    return low;
}

$type[WIDTH] load_term(uint level, uint number, uint column) {
    $levels
    return load_source(uvec3(source_ranked(number), column, 0u));
}

$type results[WIDTH];

void combine(uint level, uint begin, uint end, uint column) {
    for (uint first = begin; first < end; first += IN_FLIGHT) {
        $type terms[IN_FLIGHT][WIDTH];
        UNROLLED(i, IN_FLIGHT) terms[i] = load_term(level, min(first + i, end - 1u), column);
        UNROLLED(i, IN_FLIGHT) if (first + i < end) UNROLLED(e, WIDTH) results[e] = $combine(results[e], terms[i][e]);
    }
}

$type[WIDTH] compute_output(uvec3 at) {
    UNROLLED(e, WIDTH) results[e] = $identity;
#if BLOCK
    // No row reads a block whose sources go to several.
    if (destination(at.x * BLOCK) != destination(at.x * BLOCK + BLOCK - 1u)) return results;
    combine(LEVELS, at.x * FAN_IN, (at.x + 1u) * FAN_IN, at.y);
#else
    uint begin = first_rank(0u, at.x);
    if (begin == SOURCES || destination(begin) != int(at.x)) return results;

    uint end = first_rank(begin + 1u, at.x + 1u);
    UNROLLED(level, LEVELS + 1u) {
        uint first_block = (begin + FAN_IN - 1u) / FAN_IN, last_block = end / FAN_IN;
        bool climbs = level < LEVELS && first_block < last_block;
        combine(level, begin, climbs ? first_block * FAN_IN : end, at.y);
        if (!climbs) break;
        combine(level, last_block * FAN_IN, end, at.y);
        begin = first_block;
        end = last_block;
    }
#endif
    return results;
}
