// Arithmetic and comparisons on f32, i32 and bool registers, each named after its operation and type.
//
// Every float function is `precise`, so that it gives the same bits wherever it is inlined. None relies on `fma` being
// fused: Vulkan lets a driver split it.

#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
#define SIGN 0x80000000u

uint magnitude_bits(float x) { return floatBitsToUint(x) & ~SIGN; }
bool is_finite(float x) { return magnitude_bits(x) < 0x7f800000u; }
bool is_infinite(float x) { return magnitude_bits(x) == 0x7f800000u; }
bool has_sign(float x) { return floatBitsToUint(x) >= SIGN; }
float power_of_two(int exponent) { return intBitsToFloat(exponent + 127 << 23); }

// By a multiplication, not by merging bits: on AVX-512, LLVM can swap the operands of a merge that a selection follows,
// which makes lavapipe wrong.
precise float with_sign(float magnitude, float of) {
    return abs(magnitude) * uintBitsToFloat(floatBitsToUint(of) & SIGN | 0x3f800000u);
}

// Without float controls, a compiler may assume that no comparison meets a NaN.
#if PRESERVES_SPECIAL_FLOATS
bool is_nan(float x) { return isnan(x); }
#define ORDERED(a, b) true
#else
bool is_nan(float x) { return magnitude_bits(x) > 0x7f800000u; }
#define ORDERED(a, b) (max(magnitude_bits(a), magnitude_bits(b)) <= 0x7f800000u)
#endif

bool eq_f32(float a, float b) { return ORDERED(a, b) && a == b; }
bool ne_f32(float a, float b) { return !eq_f32(a, b); }
bool lt_f32(float a, float b) { return ORDERED(a, b) && a < b; }
bool le_f32(float a, float b) { return ORDERED(a, b) && a <= b; }

float neg_f32(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ SIGN); }
float abs_f32(float x) { return uintBitsToFloat(magnitude_bits(x)); }
float floor_f32(float x) { return with_sign(floor(x), x); }
float ceil_f32(float x) { return with_sign(ceil(x), x); }
float round_f32(float x) { return with_sign(roundEven(x), x); }
float trunc_f32(float x) { return with_sign(trunc(x), x); }
float copysign_f32(float a, float b) { return with_sign(a, b); }
precise float add_f32(float a, float b) { return a + b; }
precise float sub_f32(float a, float b) { return a - b; }
precise float mul_f32(float a, float b) { return a * b; }

// The choice is between bits, so that no compiler takes it for its own `max`, which drops a NaN.
float choose(bool first, float a, float b) {
    return uintBitsToFloat(mix(floatBitsToUint(b), floatBitsToUint(a), first));
}
float maximum_f32(float a, float b) { return choose(any(bvec2(lt_f32(b, a), is_nan(a))), a, b); }
float minimum_f32(float a, float b) { return choose(any(bvec2(lt_f32(a, b), is_nan(a))), a, b); }

// The leading 12 bits of a number. The product of two such halves is exact.
float upper_half(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u); }

// `whole - a * b`, where the two nearly cancel.
precise float residual(float whole, float a, float b) {
    float a_upper = upper_half(a), a_lower = a - a_upper;
    float b_upper = upper_half(b), b_lower = b - b_upper;
    return fma(-a_lower, b_lower, fma(-a_lower, b_upper, fma(-a_upper, b_lower, fma(-a_upper, b_upper, whole))));
}

// A driver's quotient may be 2.5 units off, even for n / n. One correction makes a representable quotient exact.
precise float div_f32(float a, float b) {
    float scale = abs(b) > 1e30 ? power_of_two(-32) : abs(b) < 1e-18 ? power_of_two(48) : 1.0;
    float dividend = a * scale, divisor = b * scale;
    float reciprocal = 1.0 / divisor, rough = dividend * reciprocal;
    float corrected = fma(residual(dividend, rough, divisor), reciprocal, rough);
    // Near underflow, the halves of the residual may be flushed.
    return all(bvec2(is_finite(corrected), min(abs(dividend), abs(rough)) > 1e-27)) ? corrected : rough;
}

// Corrected likewise, so that the root of a square is exact.
precise float sqrt_f32(float x) {
    float rough = sqrt(x);
    float corrected = fma(residual(x, rough, rough), 0.5 / rough, rough);
    float root = all(bvec2(is_finite(corrected), x > 1e-27)) ? corrected : rough;
    return x < 0.0 ? NAN : root;
}

bool eq_i32(int a, int b) { return a == b; }
bool ne_i32(int a, int b) { return a != b; }
bool lt_i32(int a, int b) { return a < b; }
bool le_i32(int a, int b) { return a <= b; }
int neg_i32(int x) { return int(0u - uint(x)); }
int abs_i32(int x) { return x < 0 ? neg_i32(x) : x; }
int add_i32(int a, int b) { return int(uint(a) + uint(b)); }
int sub_i32(int a, int b) { return int(uint(a) - uint(b)); }
int mul_i32(int a, int b) { return int(uint(a) * uint(b)); }
int bitwise_and_i32(int a, int b) { return a & b; }
int bitwise_or_i32(int a, int b) { return a | b; }
int bitwise_xor_i32(int a, int b) { return a ^ b; }
int maximum_i32(int a, int b) { return max(a, b); }
int minimum_i32(int a, int b) { return min(a, b); }

// The upper word of a product. `umulExtended` would reach Metal as a call that it may not optimize.
uint mul_high(uint a, uint b) {
    uint inner = (a >> 16) * (b & 0xffffu) + ((a & 0xffffu) * (b & 0xffffu) >> 16);
    uint outer = (a & 0xffffu) * (b >> 16) + (inner & 0xffffu);
    return (a >> 16) * (b >> 16) + (inner >> 16) + (outer >> 16);
}

// On magnitudes: Vulkan leaves remainders of negative numbers undefined.
int div_i32(int a, int b) {
    int quotient = b == 0 ? 0 : int(uint(abs_i32(a)) / uint(abs_i32(b)));
    return (a ^ b) < 0 ? neg_i32(quotient) : quotient;
}
int rem_i32(int a, int b) { return b == 0 ? 0 : sub_i32(a, mul_i32(div_i32(a, b), b)); }

bool eq_bool(bool a, bool b) { return a == b; }
bool ne_bool(bool a, bool b) { return a != b; }
bool lt_bool(bool a, bool b) { return !a && b; }
bool le_bool(bool a, bool b) { return !a || b; }
bool maximum_bool(bool a, bool b) { return a || b; }
bool minimum_bool(bool a, bool b) { return a && b; }

// A converted flag or position has few values, and a compiler that sees them works out what follows by itself, with
// other roundings than the device's. The result would then depend on whether the conversion was fused.
float hidden(float x) { return uintBitsToFloat(floatBitsToUint(x) | floatBitsToUint(hidden_zero())); }

int bool_to_i32(bool x) { return int(x); }
float bool_to_f32(bool x) { return x ? hidden(1.0) : hidden_zero(); }
bool i32_to_bool(int x) { return x != 0; }
float i32_to_f32(int x) { return hidden(float(x)); }
bool f32_to_bool(float x) { return magnitude_bits(x) != 0u; }

int f32_to_i32(float x) {
    int saturated = has_sign(x) ? int(SIGN) : int(~SIGN);
    return is_nan(x) ? 0 : magnitude_bits(x) >= 0x4f000000u ? saturated : int(x);
}
