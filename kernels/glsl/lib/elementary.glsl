// Elementary functions with C's special values, good to a few units in the last place.
//
// Vulkan bounds the error of `log`, `sin` and `cos` only absolutely or over a short range, and leaves `pow` and `atan`
// undefined where C defines them. Of the built-ins, only `exp2` near zero and division are trusted here.

#define LN2 0.693147180560
#define LOG2E 1.442695040889
#define PI 3.141592653590

// `2^(exponent + fraction)`, in two steps so that each factor is a normal number.
precise float scaled_exp2(int exponent, float fraction) {
    return exp2(fraction) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

precise float exp_f32(float x) {
    float bounded = clamp(x, -110.0, 90.0);
    // Adding this leaves a whole number in the low bits, and costs less than rounding and converting.
    const float ROUNDER = 12582912.0;
    float shifted = fma(bounded, LOG2E, ROUNDER), whole = shifted - ROUNDER;
    // The first part of ln 2 has few enough bits for its multiples to be exact.
    float rest = fma(whole, -1.42860682031e-6, fma(whole, -0.693145751953125, bounded));
    return choose(is_nan(x), x, scaled_exp2(floatBitsToInt(shifted) - floatBitsToInt(ROUNDER), rest * LOG2E));
}

precise float exp2_f32(float x) {
    float bounded = clamp(x, -160.0, 130.0), whole = roundEven(bounded);
    return choose(is_nan(x), x, scaled_exp2(int(whole), bounded - whole));
}

precise float expm1_f32(float x) {
    float series = 1.0 / 5040.0;
    series = fma(fma(fma(series, x, 1.0 / 720.0), x, 1.0 / 120.0), x, 1.0 / 24.0);
    series = fma(fma(fma(series, x, 1.0 / 6.0), x, 0.5), x, 1.0) * x;
    return choose(lt_f32(abs(x), 0.35), series, exp_f32(x) - 1.0);
}

precise float tanh_f32(float x) {
    float grown = expm1_f32(2.0 * min(abs(x), 9.0));
    float magnitude = abs(x) > 9.0 ? 1.0 : min(grown / (grown + 2.0), 1.0);
    return choose(is_nan(x), x, with_sign(magnitude, x));
}

// `log(1 + x)` for x in [-0.3, 0.42], as twice the inverse hyperbolic tangent of `x / (2 + x)`.
precise float log_near_one(float x) {
    float ratio = x / (2.0 + x), square = ratio * ratio;
    float tail = fma(fma(fma(2.0 / 9.0, square, 2.0 / 7.0), square, 2.0 / 5.0), square, 2.0 / 3.0) * square;
    return with_sign(fma(ratio, tail - x, x), x);
}

// For a finite `x` other than zero: `e` and `log(m)`, where `|x| = m * 2^e` and m is within a factor of root 2 of 1.
precise vec2 split_log(float x) {
    uint bits = magnitude_bits(x);
    bool subnormal = bits < 0x800000u;
    int normal = subnormal ? floatBitsToInt(float(bits)) : int(bits);
    int exponent = normal - 0x3f3504f3 >> 23;
    return vec2(subnormal ? exponent - 149 : exponent, log_near_one(intBitsToFloat(normal - (exponent << 23)) - 1.0));
}

precise float log_f32(float x) {
    vec2 parts = split_log(x);
    float positive = choose(is_finite(x), fma(parts.x, LN2, parts.y), x);
    return magnitude_bits(x) == 0u ? neg_f32(INFINITY) : has_sign(x) ? NAN : positive;
}

precise float log1p_f32(float x) { return lt_f32(abs(x), 0.29) ? log_near_one(x) : log_f32(1.0 + x); }

precise float erf_f32(float x) {
    float square = x * x;
    // Maclaurin's series.
    float near = fma(fma(1.0 / 76204800.0, square, -1.0 / 6894720.0), square, 1.0 / 685440.0);
    near = fma(fma(fma(near, square, -1.0 / 75600.0), square, 1.0 / 9360.0), square, -1.0 / 1320.0);
    near = fma(fma(fma(near, square, 1.0 / 216.0), square, -1.0 / 42.0), square, 1.0 / 10.0);
    near = fma(fma(near, square, -1.0 / 3.0), square, 1.0) * 1.128379167096 * x;
    // Abramowitz and Stegun, 7.1.26.
    float t = 1.0 / fma(0.3275911, min(abs(x), 10.0), 1.0);
    float far = fma(fma(fma(fma(1.061405429, t, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592);
    return choose(lt_f32(abs(x), 1.0), near, with_sign(1.0 - far * t * exp_f32(-square), x));
}

// These three give up a little accuracy in their tails in order to be short.
precise float fast_exp_f32(float x) { return exp2(x * LOG2E); }
precise float logistic_f32(float x) { return 1.0 / (exp2(x * -LOG2E) + 1.0); }

// Abramowitz and Stegun, 26.2.17.
precise float normal_cdf_f32(float x) {
    float t = 1.0 / fma(abs(x), 0.2316419, 1.0);
    float series = fma(fma(fma(fma(0.5307027145, t, -0.7265760135), t, 0.7107068705), t, -0.142248368), t, 0.127414796);
    float tail = series * t * exp2(x * x * -0.721347520444);
    return choose(lt_f32(x, 0.0), tail, 1.0 - tail);
}

// Takes the nearest multiple of a quarter turn from a finite `|x|`, after Payne and Hanek: of the bits of 2 / pi, only
// 96 can matter, and the exponent says which.
precise float reduce_angle(float x, out uint quarters) {
    const uint TWO_OVER_PI[8] = uint[](
        0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
    uint bits = magnitude_bits(x);
    uint first = max(bits >> 23, 120u) - 120u;
    uvec4 words = uvec4(0u);
    UNROLLED(i, 5u) {
        uvec4 from_here = uvec4(TWO_OVER_PI[i], TWO_OVER_PI[i + 1u], TWO_OVER_PI[i + 2u], TWO_OVER_PI[i + 3u]);
        words = first / 32u == i ? from_here : words;
    }
    uvec3 window = words.xyz << first % 32u | words.yzw >> 1 >> 31u - first % 32u;
    uint mantissa = bits & 0x7fffffu | 0x800000u;
    uvec2 low = window.xy * mantissa;
    uint lower = low.y + mul_high(window.z, mantissa);
    uint upper = low.x + mul_high(window.y, mantissa) + uint(lower < low.y);
    float fraction = fma(float(lower << 2), power_of_two(-32), float(int(upper << 2 | lower >> 30)));
    bool small = bits < 0x3f490fdbu;
    quarters = small ? 0u : upper + 0x20000000u >> 30;
    return small ? abs_f32(x) : fraction * (PI / 8589934592.0);
}

// The sine and the cosine.
precise vec2 on_circle(float x) {
    uint quarters;
    float angle = reduce_angle(x, quarters), square = angle * angle;
    float sine = fma(fma(fma(1.0 / 362880.0, square, -1.0 / 5040.0), square, 1.0 / 120.0), square, -1.0 / 6.0);
    sine = fma(sine * square, angle, angle);
    float cosine = fma(fma(fma(-1.0 / 3628800.0, square, 1.0 / 40320.0), square, -1.0 / 720.0), square, 1.0 / 24.0);
    cosine = fma(fma(cosine, square, -0.5), square, 1.0);
    vec2 point = (quarters & 1u) == 0u ? vec2(sine, cosine) : vec2(cosine, sine);
    uvec2 signs = uvec2(quarters << 30 ^ floatBitsToUint(x), quarters + 1u << 30) & SIGN;
    return is_finite(x) ? uintBitsToFloat(floatBitsToUint(point) ^ signs) : vec2(NAN);
}

float sin_f32(float x) { return on_circle(x).x; }
float cos_f32(float x) { return on_circle(x).y; }

precise float tan_f32(float x) {
    vec2 point = on_circle(x);
    return point.x / point.y;
}

precise float atan2_f32(float y, float x) {
    uint rise = magnitude_bits(y), run = magnitude_bits(x);
    float slope = div_f32(uintBitsToFloat(min(rise, run)), uintBitsToFloat(max(rise, run)));
    if (rise == run) slope = float(rise != 0u);
    bool steep = slope > 0.41421356;
    float t = steep ? (slope - 1.0) / (slope + 1.0) : slope, square = t * t;
    float series = fma(fma(fma(-1.0 / 15.0, square, 1.0 / 13.0), square, -1.0 / 11.0), square, 1.0 / 9.0);
    series = fma(fma(fma(series, square, -1.0 / 7.0), square, 1.0 / 5.0), square, -1.0 / 3.0);
    float angle = fma(series * square, t, t) + (steep ? PI / 4.0 : 0.0);
    if (rise > run) angle = PI / 2.0 - angle;
    if (has_sign(x)) angle = PI - angle;
    return max(rise, run) > 0x7f800000u ? NAN : with_sign(angle, y);
}

float atan_f32(float x) { return atan2_f32(x, 1.0); }

// `x^y` for a finite, positive `x` and a finite `y`.
precise float positive_power(float x, float y) {
    // Small whole powers and square roots are exact where they can be.
    if (y == 0.5) return sqrt_f32(x);
    if (y == trunc(y) && abs(y) < 32.0) {
        float power = 1.0, factor = x;
        UNROLLED(bit, 5u) {
            power = (uint(abs(y)) >> bit & 1u) != 0u ? power * factor : power;
            factor *= factor;
        }
        return y < 0.0 ? div_f32(1.0, power) : power;
    }
    vec2 parts = split_log(x);
    precise float whole = roundEven(y * fma(parts.y, LOG2E, parts.x));
    if (abs(whole) > 200.0) return whole > 0.0 ? INFINITY : 0.0;
    float y_upper = upper_half(y);
    return scaled_exp2(int(whole), fma(y, parts.y * LOG2E, fma(y - y_upper, parts.x, fma(y_upper, parts.x, -whole))));
}

precise float pow_f32(float x, float y) {
    const uint ONE = 0x3f800000u;
    uint base = magnitude_bits(x);
    if (magnitude_bits(y) == 0u || floatBitsToUint(x) == ONE) return 1.0;
    if (is_nan(x) || is_nan(y)) return NAN;
    float magnitude;
    if (base == 0u || is_infinite(x) || is_infinite(y)) {
        magnitude = base == ONE ? 1.0 : (base > ONE) != has_sign(y) ? INFINITY : 0.0;
    } else if (has_sign(x) && y != trunc(y)) {
        return NAN;
    } else {
        magnitude = positive_power(abs_f32(x), y);
    }
    bool odd = y == trunc(y) && abs(y) < 16777216.0 && (int(y) & 1) != 0;
    return odd ? with_sign(magnitude, x) : magnitude;
}

// Exact: long division of the significands, eight bits at a time.
float rem_f32(float a, float b) {
    uvec2 bits = uvec2(magnitude_bits(a), magnitude_bits(b));
    if (!is_finite(a) || is_nan(b) || bits.y == 0u) return NAN;
    if (bits.x < bits.y) return a;
    uvec2 exponents = max(bits >> 23, 1u);
    uvec2 significands = bits - (exponents - 1u << 23);
    uint remainder = significands.x % significands.y;
    for (uint left = exponents.x - exponents.y; left > 0u; left -= min(left, 8u)) {
        remainder = (remainder << min(left, 8u)) % significands.y;
    }
    uint shift = min(uint(23 - findMSB(remainder)), exponents.y - 1u);
    uint magnitude = remainder == 0u ? 0u : (remainder << shift) + (exponents.y - 1u - shift << 23);
    return with_sign(uintBitsToFloat(magnitude), a);
}
