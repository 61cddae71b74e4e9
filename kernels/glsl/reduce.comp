// Reductions along rows, and whatever is computed from them.
//
// Tiling: ROW_THREADS threads share one chunk of a row, and a workgroup takes BLOCK_ROWS chunks. A thread holds VECTORS
// groups of WIDTH neighbouring partial sums, numbered `(vector * ROW_THREADS + thread) * WIDTH + e`. With ACROSS,
// neighbouring threads take neighbouring rows instead, and WIDTH counts rows too: a thread has the partial sums `vector
// * ROW_THREADS + thread` of each.
// Reductions that do not depend on each other share a pass over the row, and a last pass stores. With ROW_IN_REGISTERS
// a row is short enough to be loaded once; otherwise each pass reads it again, from the cache.
// Contract: the order of `tefra_plan::RowReduction`, whatever ROW_THREADS, VECTORS, WIDTH and SUBGROUP are. WIDTH
// divides CHUNK and COLUMNS, or with ACROSS it divides ROWS. With column sums a workgroup takes one group of rows; see
// `include/column_sums.glsl`. NO_EDGES says that no thread and no load is out of bounds.

// The rows that a thread takes side by side, and its columns in each. What is constant along a row is an array of the
// former, behind a macro that picks the element `e`.
#define THREAD_ROWS (ACROSS ? WIDTH : 1u)
#define THREAD_COLUMNS (WIDTH / THREAD_ROWS)
#define SPAN (ROW_THREADS * THREAD_COLUMNS)
#define BLOCK_ROWS (INVOCATIONS / ROW_THREADS)
// The stride between the threads of one row.
#define SPACING (ACROSS ? BLOCK_ROWS : 1u)

uint row, chunk, thread;
// The chunk's columns, which are empty beyond the last row, and this thread's first.
uint begin, end, start;

// The groups of columns that a thread loads together.
uvec3 position(uint i, uint first) { return uvec3(row, first + i * SPAN, 0u); }
// Out of bounds, the chunk's first group is loaded instead: behind branches, each load would wait for the one before.
uvec3 clamped_position(uint i, uint first) {
    return NO_EDGES || position(i, first).y < end ? position(i, first) : position(0u, begin);
}

#if ROW_IN_REGISTERS
Loaded cached[IN_FLIGHT];
#endif

$declarations

$passes

void main() {
    if (workgroup() >= WORKGROUPS) return;
    thread = invocation() / SPACING % ROW_THREADS;
    uint item = workgroup() * BLOCK_ROWS + (ACROSS ? invocation() % BLOCK_ROWS : invocation() / ROW_THREADS);
    row = ACROSS ? item % (ROWS / THREAD_ROWS) * THREAD_ROWS : item / CHUNKS;
    chunk = ACROSS ? item / (ROWS / THREAD_ROWS) : item % CHUNKS;
    begin = chunk * CHUNK;
    end = item < ROWS / THREAD_ROWS * CHUNKS ? begin + min(CHUNK, COLUMNS - begin) : 0u;
    start = begin + thread * THREAD_COLUMNS;

#if ROW_IN_REGISTERS
    TIMER_START(load);
    if (NO_EDGES || begin < end) UNROLLED(i, IN_FLIGHT) cached[i] = fetch(clamped_position(i, start));
    TIMER_STOP(load);
#endif
    $calls
    TIMER_START(epilogue);
    if (begin < end && thread == 0u) UNROLLED(e, THREAD_ROWS) {
        uvec3 at = uvec3(row + e, chunk, 0u);
        $stores
    }
    TIMER_STOP(epilogue);
}
