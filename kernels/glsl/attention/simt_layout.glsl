// The thread layout and the shared memory of `simt.comp`.
//
// The threads form a grid of THREADS_M by THREADS_N. Each has THREAD_ROWS rows of the score tile, THREADS_M apart, and
// VEC4S groups of four columns, THREADS_N groups apart.

#define THREADS_M 16u
#define THREADS_N 8u
#define THREAD_ROWS (BLOCK_M / THREADS_M)
#define VEC4S (BLOCK_N / 4u / THREADS_N)
#define BLOCK_K (4u * THREADS_N)
// Rows are one vector longer than their contents, which spreads them over the banks.
#define PITCH (THREADS_N + 1u)
#define WEIGHT_PITCH (BLOCK_N / 4u + 1u)

shared vec4 resident_tile[BLOCK_M * PITCH];
shared vec4 streamed_tile[BLOCK_N * PITCH];
shared vec4 weight_tile[BLOCK_M * WEIGHT_PITCH];
shared vec4 row_exchange[BLOCK_M * THREADS_N / 4u];

uint thread_m() { return invocation() / THREADS_N; }
uint thread_n() { return invocation() % THREADS_N; }
uint tile_row(uint i) { return thread_m() + i * THREADS_M; }
uint tile_column(uint j, uint e) { return (thread_n() + j * THREADS_N) * 4u + e; }

// The streamed rows that neighbouring threads read at once are adjacent here.
uint streamed_slot(uint column_index) { return (column_index % 4u * (BLOCK_N / 4u) + column_index / 4u) * PITCH; }

// The first column of the results that this workgroup computes.
uint slice_start;
