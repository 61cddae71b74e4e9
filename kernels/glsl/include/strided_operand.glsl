// The hooks of an operand that is a strided matrix.

uvec3 $name_by_mn(uint batch, uint mn) { return uvec3($mn, 0u, 0u); }
uvec3 $name_by_k(uint k) { return uvec3($k, 0u, 0u); }

bool $name_locate(uvec3 coord, out uint index) {
    index = coord.x;
    return true;
}
