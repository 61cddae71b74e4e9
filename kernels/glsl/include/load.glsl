// The elements at `at` and at the positions that follow it on the vector axis.
$type[$width] $name(uvec3 at) {
    $type values[$width];
#if $vector
    uvec4 bits = load4x$bits($buffer, $index);
    UNROLLED(e, 4u) values[e] = decode_$dtype(bits[e]);
#else
    UNROLLED(e, $width) values[e] = decode_$dtype(load$bits($buffer, $index));
#endif
    return values;
}
