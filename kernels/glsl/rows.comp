// Reductions along rows, and whatever is computed from them.
//
// Tiling: THREADS invocations share one part of a row, and a workgroup takes TEAMS parts. An invocation stands for HELD
// groups of WIDTH neighbouring lanes, so lane `(held * THREADS + thread) * WIDTH + e` is its own. With ACROSS,
// neighbouring invocations take neighbouring rows instead of neighbouring lanes, and the WIDTH is one of rows too: an
// invocation has the lanes `held * THREADS + thread` of each.
// Reductions that do not depend on each other share a pass over the row, and a last pass stores. With KEEPS a row is
// short enough to be loaded once, into registers; otherwise each pass reads it anew, from the cache.
// Contract: the order of `tefra_plan::Rows`, whatever THREADS, HELD, WIDTH and SUBGROUP are. WIDTH divides CHUNK and
// COLUMNS, or with ACROSS it divides ROWS.
// With column sums a workgroup takes one group of rows; see `parts/column_sums.glsl`.
// NO_EDGES says that every team has a part, and every part whole batches.

// The rows that an invocation takes side by side, and the lanes of each. What is constant along a row is an array of the
// former, behind a macro that picks the element `e`.
#define ABREAST (ACROSS ? WIDTH : 1u)
#define ALONG (WIDTH / ABREAST)
#define SPAN (THREADS * ALONG)
#define TEAMS (INVOCATIONS / THREADS)
// The distance between the invocations of one team.
#define SPACING (ACROSS ? TEAMS : 1u)

uint row, part, thread;
// The part's columns, of which a team beyond the last row has none, and this invocation's first.
uint begin, end, start;

// The groups of columns that an invocation loads together.
uvec3 place(uint i, uint first) { return uvec3(row, first + i * SPAN, 0u); }
// Beyond the end, the part's first group is loaded in vain: behind branches, each load would wait for the one before.
uvec3 place_within(uint i, uint first) { return NO_EDGES || place(i, first).y < end ? place(i, first) : place(0u, begin); }

#if KEEPS
Loaded kept[BATCH];
#endif

$declarations

$passes

void main() {
    if (workgroup() >= WORKGROUPS) return;
    thread = invocation() / SPACING % THREADS;
    uint item = workgroup() * TEAMS + (ACROSS ? invocation() % TEAMS : invocation() / THREADS);
    row = ACROSS ? item % (ROWS / ABREAST) * ABREAST : item / PARTS;
    part = ACROSS ? item / (ROWS / ABREAST) : item % PARTS;
    begin = part * CHUNK;
    end = item < ROWS / ABREAST * PARTS ? begin + min(CHUNK, COLUMNS - begin) : 0u;
    start = begin + thread * ALONG;

#if KEEPS
    TIMER_START(load);
    if (NO_EDGES || begin < end) UNROLLED(i, BATCH) kept[i] = fetch(place_within(i, start));
    TIMER_STOP(load);
#endif
    $calls
    TIMER_START(epilogue);
    if (begin < end && thread == 0u) UNROLLED(e, ABREAST) {
        uvec3 at = uvec3(row + e, part, 0u);
        $stores
    }
    TIMER_STOP(epilogue);
}
