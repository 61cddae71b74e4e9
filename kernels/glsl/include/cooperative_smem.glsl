// The shared memory of the GEMM on tensor cores.

// It holds the tiles of both operands, and later strips of results. Matrices go in and out as raw bits.
shared uvec4 smem[SMEM_VECTORS];

layout(buffer_reference, scalar, buffer_reference_align = 2) readonly buffer Elements { uint16_t at[]; };
