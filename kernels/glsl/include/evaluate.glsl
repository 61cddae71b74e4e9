// The second half of the fused expression: its instructions and stores at the positions that were fetched.
void evaluate$suffix(uvec3 first, $arguments) {
    $results
    UNROLLED(e, WIDTH) {
        uvec3 at = first + e * NEXT;
        $instructions
    }
    $stores
}
