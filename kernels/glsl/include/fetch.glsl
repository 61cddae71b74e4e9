// The fused expression's loads, at WIDTH neighbouring positions of the vector axis, which is usually the last.
//
// They are separate so that a kernel can have the loads of several groups in flight before it stores any: a compiler
// may not move a load past a store that could alias it.

struct Loaded$suffix {
    $fields
    bool nothing; // A struct may not be empty.
};

Loaded$suffix fetch$suffix(uvec3 first) {
    Loaded$suffix loaded;
    $loads
    return loaded;
}
