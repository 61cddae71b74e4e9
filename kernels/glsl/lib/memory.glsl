// Memory, reached through device addresses. Indices count elements, and wrap, so a negative stride is a large one.
//
// `loadN` and `storeN` move the bits of one N-bit element; `load4xN` and `store4xN` move four, from an index that is a
// multiple of four. `decode` widens an element's bits to a register, and `encode` gives back those of a register
// that `narrow` has made representable.

layout(buffer_reference, scalar, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Pairs { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { uvec4 at[]; };

uint load8(uvec2 address, uint index) { return Words(address).at[index / 4u] >> index % 4u * 8u & 0xffu; }
uint load16(uvec2 address, uint index) { return Words(address).at[index / 2u] >> index % 2u * 16u & 0xffffu; }
uint load32(uvec2 address, uint index) { return Words(address).at[index]; }
uvec2 load64(uvec2 address, uint index) { return Pairs(address).at[index]; }

uvec4 load4x8(uvec2 address, uint index) { return uvec4(Words(address).at[index / 4u]) >> uvec4(0, 8, 16, 24) & 0xffu; }
uvec4 load4x16(uvec2 address, uint index) {
    return Pairs(address).at[index / 4u].xxyy >> uvec4(0, 16, 0, 16) & 0xffffu;
}
uvec4 load4x32(uvec2 address, uint index) { return Quads(address).at[index / 4u]; }

// The rest of the word may belong to another thread, or to another step.
void store_part(uvec2 address, uint word, uint shift, uint mask, uint bits) {
    atomicAnd(Words(address).at[word], ~(mask << shift));
    atomicOr(Words(address).at[word], bits << shift);
}

#if STORAGE8
layout(buffer_reference, scalar, buffer_reference_align = 1) buffer Bytes { uint8_t at[]; };
void store8(uvec2 address, uint index, uint bits) { Bytes(address).at[index] = uint8_t(bits); }
#else
void store8(uvec2 address, uint index, uint bits) { store_part(address, index / 4u, index % 4u * 8u, 0xffu, bits); }
#endif

#if STORAGE16
layout(buffer_reference, scalar, buffer_reference_align = 2) buffer Halves { uint16_t at[]; };
void store16(uvec2 address, uint index, uint bits) { Halves(address).at[index] = uint16_t(bits); }
#else
void store16(uvec2 address, uint index, uint bits) { store_part(address, index / 2u, index % 2u * 16u, 0xffffu, bits); }
#endif

void store32(uvec2 address, uint index, uint bits) { Words(address).at[index] = bits; }
void store64(uvec2 address, uint index, uvec2 bits) { Pairs(address).at[index] = bits; }

void store4x8(uvec2 address, uint index, uvec4 bits) {
    Words(address).at[index / 4u] = bits.x | bits.y << 8 | bits.z << 16 | bits.w << 24;
}
void store4x16(uvec2 address, uint index, uvec4 bits) { Pairs(address).at[index / 4u] = bits.xz | bits.yw << 16; }
void store4x32(uvec2 address, uint index, uvec4 bits) { Quads(address).at[index / 4u] = bits; }

bool decode_bool(uint bits) { return bits != 0u; }
int decode_u8(uint bits) { return int(bits); }
int decode_i8(uint bits) { return int(bits << 24) >> 24; }
int decode_u16(uint bits) { return int(bits); }
int decode_i16(uint bits) { return int(bits << 16) >> 16; }
uvec2 decode_u32(uint bits) { return uvec2(bits, 0u); }
uvec2 decode_u64(uvec2 bits) { return bits; }
int decode_i32(uint bits) { return int(bits); }
uvec2 decode_i64(uvec2 bits) { return bits; }
float decode_bf16(uint bits) { return uintBitsToFloat(bits << 16); }
float decode_f32(uint bits) { return uintBitsToFloat(bits); }

// By bits, because `unpackHalf2x16` may flush subnormals.
precise float decode_f16(uint bits) {
    uint magnitude = bits & 0x7fffu;
    uint normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    precise float subnormal = float(magnitude) * uintBitsToFloat(0x33800000u);
    return uintBitsToFloat((magnitude < 0x400u ? floatBitsToUint(subnormal) : normal) | (bits & 0x8000u) << 16);
}

uint encode_bool(bool value) { return uint(value); }
uint encode_u8(int value) { return uint(value) & 0xffu; }
uint encode_i8(int value) { return uint(value) & 0xffu; }
uint encode_u16(int value) { return uint(value) & 0xffffu; }
uint encode_i16(int value) { return uint(value) & 0xffffu; }
uint encode_u32(uvec2 value) { return value.x; }
uvec2 encode_u64(uvec2 value) { return value; }
uint encode_i32(int value) { return uint(value); }
uvec2 encode_i64(uvec2 value) { return value; }
uint encode_bf16(float value) { return floatBitsToUint(value) >> 16; }
uint encode_f32(float value) { return floatBitsToUint(value); }

// Drops the low bits of a number: to the nearest, ties to even.
uint shift_rounding(uint bits, uint count) { return (bits + (1u << count - 1u) - 1u + (bits >> count & 1u)) >> count; }

// By bits, because `packHalf2x16` may round toward zero.
uint encode_f16(float value) {
    uint bits = floatBitsToUint(value);
    uint magnitude = bits & 0x7fffffffu;
    uint normal = min(shift_rounding(magnitude - 0x38000000u, 13u), 0x7c00u);
    uint subnormal = shift_rounding(magnitude & 0x7fffffu | 0x800000u, clamp(126u - (magnitude >> 23), 1u, 25u));
    uint finite = magnitude < 0x38800000u ? subnormal : normal;
    return (magnitude > 0x7f800000u ? 0x7e00u : finite) | bits >> 16 & 0x8000u;
}

int narrow_u8(int value) { return decode_u8(encode_u8(value)); }
int narrow_i8(int value) { return decode_i8(encode_i8(value)); }
int narrow_u16(int value) { return decode_u16(encode_u16(value)); }
int narrow_i16(int value) { return decode_i16(encode_i16(value)); }
uvec2 narrow_u32(uvec2 value) { return decode_u32(encode_u32(value)); }
float narrow_f16(float value) { return decode_f16(encode_f16(value)); }

// A NaN becomes the one that NVIDIA's instruction gives, so that a PTX kernel needs no other.
float narrow_bf16(float value) {
    uint bits = floatBitsToUint(value);
#if PRESERVES_SPECIAL_FLOATS
    bool is_number = !isnan(value);
#else
    bool is_number = (bits & 0x7fffffffu) <= 0x7f800000u;
#endif
    return uintBitsToFloat((is_number ? bits + 0x7fffu + (bits >> 16 & 1u) : 0x7fff0000u) & 0xffff0000u);
}
