// Runs a `compute_output` that needs no cooperation, and then the epilogue, over ROWS by COLUMNS positions. A thread
// takes WIDTH neighbouring columns, and WIDTH divides COLUMNS.

void main() {
    uint group = workgroup() * INVOCATIONS + invocation();
    uvec3 at = uvec3(group / (COLUMNS / WIDTH), group % (COLUMNS / WIDTH) * WIDTH, 0u);
    if (workgroup() >= WORKGROUPS || at.x >= ROWS) return;
    Loaded loaded = fetch(at);
    evaluate(at, loaded, compute_output(at));
}
