// Merges sorted halves into runs of RUN.
//
// Tiling: a thread finds one result, by a binary search for how many of those before it come from the first half.
// Contract: `halves` sorts each half of each run; a row's last run may be short. On ties, the first half goes first.

int index_at(uint row, uint column) { return load_halves(uvec3(row, column, 0u))[0]; }
uvec2 sorted_key(uint row, uint column) { return key_at(row, uint(index_at(row, column))); }

int[1] compute_output(uvec3 at) {
    uint row = at.x, rank = at.y % RUN, left = at.y - rank;
    uint end = left + min(RUN, COLUMNS - left), right = min(left + RUN / 2u, end);

    uint low = rank - min(rank, end - right), high = min(rank, right - left);
    while (low < high) {
        uint middle = low + (high - low) / 2u;
        if (lt_u64(sorted_key(row, right + rank - middle - 1u), sorted_key(row, left + middle))) high = middle;
        else low = middle + 1u;
    }

    uint from_left = left + low, from_right = right + rank - low;
    bool take_right = from_left == right
        || from_right < end && lt_u64(sorted_key(row, from_right), sorted_key(row, from_left));
    return int[](index_at(row, take_right ? from_right : from_left));
}
