// Dot products of bytes, packed four to a word, and the scaling of their sums.

#if DOT_INSTRUCTION
// OpSDot, OpUDot or OpSUDot, with the capabilities DotProductInput4x8BitPacked and DotProduct.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = DOT_OPCODE)
uint packed_dot(uint a, uint b, spirv_literal int format);

// The mixed instruction takes the signed operand first.
int dot4(uint a, uint b) { return int(A_SIGNED ? packed_dot(a, b, 0) : packed_dot(b, a, 0)); }
#else
ivec4 bytes(uint word, bool is_signed) {
    uvec4 raised = uvec4(word) << uvec4(24, 16, 8, 0);
    return is_signed ? ivec4(raised) >> 24 : ivec4(raised >> 24);
}

int dot4(uint a, uint b) {
    ivec4 products = bytes(a, A_SIGNED) * bytes(b, B_SIGNED);
    return products.x + products.y + products.z + products.w;
}
#endif

int dot16(int sum, uvec4 a, uvec4 b) {
    UNROLLED(e, 4u) sum += dot4(a[e], b[e]);
    return sum;
}

precise float scaled(int sum, float a, float b) {
    precise float term = float(sum) * (a * b);
    return term;
}
