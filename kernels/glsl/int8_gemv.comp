// A batched int8 GEMM with few rows or few columns, which like a GEMV is bound by reading the larger operand.
//
// Tiling: ROW_THREADS neighbouring threads share one result. In each K step each sums the next SLICE terms, which with
// scales are one quantization group, and the first thread adds up their sums.
// Contract: terms are added in ascending K. WIDTH is 1.

#if SCALED
#define TERM float
#else
#define TERM int
#endif

shared TERM terms[INVOCATIONS];

void main() {
    if (workgroup() >= WORKGROUPS) return;
    uint number = workgroup() * (INVOCATIONS / ROW_THREADS) + invocation() / ROW_THREADS;
    uint member = invocation() % ROW_THREADS;
    uint result = min(number, BATCH_COUNT * M * N - 1u);
    // The rows come first, so that one workgroup reads a column for all of them.
    uvec3 at = uvec3(result / M / N, result % M, result / M % N);
    uint a = a_base(at.x, at.y), b = b_base(at.x, at.z);

#if SCALED
    precise float total = hidden_zero();
#else
    int total = 0;
#endif
    [[dont_unroll]] for (uint first = 0u; first < K; first += ROW_THREADS * SLICE) {
        uint begin = first + member * SLICE;
        int sum = 0;
        ROLLED(v, SLICE / 16u) sum = dot16(sum, a_load16(a, begin + 16u * v), b_load16(b, begin + 16u * v));
#if SCALED
        uint group = min(begin, K - 1u) / SLICE;
        terms[invocation()] = scaled(sum, a_scale(at.x, at.y, group), b_scale(at.x, at.z, group));
#else
        terms[invocation()] = sum;
#endif
        barrier();
        if (member == 0u) UNROLLED(i, ROW_THREADS) if (first + i * SLICE < K) total += terms[invocation() + i];
        barrier();
    }
    if (member == 0u && number == result) evaluate(at, fetch(at), TERM[1](total));
}
