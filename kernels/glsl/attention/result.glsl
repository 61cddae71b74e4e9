// Rounds and stores those of four elements of a result that are within its head dim.
void store_$name(uint head, uint row, uint column, vec4 values) {
    LOOP(g, 4u / $vector) if (column + g * $vector < $headdim) {
        uvec3 at = uvec3(head, row, column + g * $vector);
        float elements[$vector];
        UNROLLED(e, $vector) elements[e] = $narrow(values[g * $vector + e]);
        $stores
    }
}
