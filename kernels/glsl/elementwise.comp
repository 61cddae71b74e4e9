// The element-wise kernel: the fused expression at each of COUNT positions.
//
// Tiling: a thread takes IN_FLIGHT groups of WIDTH positions, SPACING workgroups' widths apart, so that neighbouring
// threads touch neighbouring memory and each has 16 bytes or more of every operand in flight. An operand that repeats
// at that distance is loaded once.
// Contract: WIDTH divides COUNT.

void main() {
    if (workgroup() >= WORKGROUPS) return;
    const uint SPAN = INVOCATIONS * WIDTH, GAP = SPACING * SPAN;
    uint within = workgroup() % SPACING * SPAN + invocation() * WIDTH;
    uint first = workgroup() / SPACING * IN_FLIGHT * GAP + within;
    in_period = uvec3(within, 0u, 0u);
    Loaded loaded[IN_FLIGHT];
    // Beyond the end, the first group is loaded again: a branch would keep the compiler from sharing loads.
    if (first >= COUNT) return;
    UNROLLED(i, IN_FLIGHT) loaded[i] = fetch(uvec3(first + i * GAP < COUNT ? first + i * GAP : first, 0u, 0u));
    UNROLLED(i, IN_FLIGHT) if (first + i * GAP < COUNT) evaluate(uvec3(first + i * GAP, 0u, 0u), loaded[i]);
}
