// Writes the elements at `at` and at the positions that follow it on the vector axis.
void $name(uvec3 at, $type values[$width]) {
#if $vector
    uvec4 bits;
    UNROLLED(e, 4u) bits[e] = encode_$dtype(values[e]);
    store4x$bits($buffer, $index, bits);
#else
    UNROLLED(e, $width) store$bits($buffer, $index, encode_$dtype(values[e]));
#endif
}
