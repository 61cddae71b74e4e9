// One side of `tiles.comp`: the queries and keys, or the values and the output's gradient.

// Puts DEPTH columns of a round's others into shared memory, and with them, perhaps, those of the own rows.
void $name_stage(uvec2 others, uint column, const bool with_own) {
    column += 4u * along();
    // Each caller is in the midst of multiplying.
    TIMER_STOP(multiply);
    TIMER_START(load);
    barrier();
    if (with_own) LOOP(i, HELD) {
        uint row = corner + own_place(i);
        own_tile[own_place(i) * PITCH + along()] = $own_quad(own_head, row, column, row < READABLE);
    }
    LOOP(i, OTHER / DOWN) {
        uint row = others.y + own_place(i);
        other_tile[other_slot(own_place(i)) + along()] = $other_quad(others.x, row, column, row < sweep_end);
    }
    barrier();
    TIMER_STOP(load);
    TIMER_START(multiply);
}

// The dot products of this seat's own rows with its others.
void $name_dots(uvec2 others, out vec4 dots[HELD][QUADS]) {
    TIMER_START(multiply);
    UNROLLED(i, HELD) UNROLLED(j, QUADS) dots[i][j] = vec4(hidden_zero());
    ROLLED(chunk, ($width + DEPTH - 1u) / DEPTH) {
        $name_stage(others, chunk * DEPTH, true);
        DEEP(quad, ALONG) {
            vec4 own[HELD];
            UNROLLED(i, HELD) own[i] = own_tile[own_place(i) * PITCH + quad];
            UNROLLED(j, QUADS) UNROLLED(e, 4u) {
                vec4 other = other_tile[other_slot(other_place(j, e)) + quad];
                UNROLLED(i, HELD) UNROLLED(d, 4u) dots[i][j][e] = fma(own[i][d], other[d], dots[i][j][e]);
            }
        }
    }
    TIMER_STOP(multiply);
}

vec4 $name_sums[$chunks][HELD];

void $name_clear() { UNROLLED(chunk, $chunks) UNROLLED(i, HELD) $name_sums[chunk][i] = vec4(hidden_zero()); }

// Adds the others, times these weights, to the sums. A barrier must stand between this and the last such call.
void $name_accumulate(uvec2 others, vec4 weights[HELD][QUADS]) {
    TIMER_START(multiply);
    UNROLLED(i, HELD) UNROLLED(j, QUADS) weight_tile[own_place(i) * WEIGHT_PITCH + along() + j * ALONG] = weights[i][j];
    // The sums move up in turn, as registers cannot be indexed.
    LOOP(chunk, $chunks) {
        $name_stage(others, slice_start + chunk * DEPTH, false);
        vec4 sums[HELD] = $name_sums[0];
        DEEP(quad, OTHER / 4u) {
            vec4 factors[HELD];
            UNROLLED(i, HELD) factors[i] = weight_tile[own_place(i) * WEIGHT_PITCH + quad];
            UNROLLED(e, 4u) {
                vec4 other = other_tile[other_slot(quad * 4u + e) + along()];
                UNROLLED(i, HELD) sums[i] = fma(vec4(factors[i][e]), other, sums[i]);
            }
        }
        UNROLLED(next, $chunks - 1u) $name_sums[next] = $name_sums[min(next + 1u, $chunks - 1u)];
        $name_sums[$chunks - 1u] = sums;
    }
    TIMER_STOP(multiply);
}

#if $stored
// Adds one of the others, times a factor, to an own row's sums.
void $name_add(uint i, uint head, uint row, float factor) {
    UNROLLED(chunk, $chunks) {
        vec4 other = $other_quad(head, row, slice_start + chunk * DEPTH + 4u * along(), row < sweep_end);
        $name_sums[chunk][i] = fma(vec4(factor), other, $name_sums[chunk][i]);
    }
}

void $name_store(uint i, float factor) {
    uint row = corner + own_place(i);
    if (row < OWNED) LOOP(chunk, $chunks) {
        // An index that is not a constant would move all the sums out of registers.
        vec4 sums = $name_sums[0][i];
        UNROLLED(held, $chunks) if (held == chunk) sums = $name_sums[held][i];
        store_$name(own_head, row, slice_start + chunk * DEPTH + 4u * along(), times(sums, factor));
    }
}
#endif
