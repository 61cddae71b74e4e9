// Element-wise work: the body at each of COUNT positions.
//
// Tiling: an invocation takes BATCH groups of WIDTH positions, SPACING workgroups' widths apart, so that neighbouring
// invocations touch neighbouring memory and each has 16 bytes or more of every operand in flight. An operand that
// repeats at that distance is loaded once.
// Contract: WIDTH divides COUNT.

void main() {
    if (workgroup() >= WORKGROUPS) return;
    const uint SPAN = INVOCATIONS * WIDTH, GAP = SPACING * SPAN;
    uint within = workgroup() % SPACING * SPAN + invocation() * WIDTH, first = workgroup() / SPACING * BATCH * GAP + within;
    in_period = uvec3(within, 0u, 0u);
    Loaded loaded[BATCH];
    // Beyond the end, the first group is loaded again: a branch would keep the compiler from sharing loads.
    if (first >= COUNT) return;
    UNROLLED(i, BATCH) loaded[i] = fetch(uvec3(first + i * GAP < COUNT ? first + i * GAP : first, 0u, 0u));
    UNROLLED(i, BATCH) if (first + i * GAP < COUNT) finish(uvec3(first + i * GAP, 0u, 0u), loaded[i]);
}
