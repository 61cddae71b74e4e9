// One stage of real FFTs of any LENGTH: LOAD, PASS, CONVOLVE or STORE. Between stages, a row is PADDED complex numbers.
//
// Tiling: a thread computes one of the stage's VALUES.
// Contract: where PADDED is not LENGTH, the stages are those of Bluestein's algorithm, and row ROWS holds its filter.
// An inverse transform is the forward one of the conjugate spectrum.

#define BINS (LENGTH / 2u + 1u)
#define IS_BLUESTEIN (PADDED != LENGTH)

vec2 complex_at(uint index) { return vec2(operand(2u * index), operand(2u * index + 1u)); }
vec2 conjugate(vec2 z) { return vec2(z.x, neg_f32(z.y)); }
precise vec2 times(vec2 a, vec2 b) { return vec2(fma(a.x, b.x, -(a.y * b.y)), fma(a.x, b.y, a.y * b.x)); }

void store_complex(uint index, vec2 z) {
    result(2u * index) = z.x;
    result(2u * index + 1u) = z.y;
}

// `exp(-2 pi i * phase / period)`. Whole quarter turns come off in integers, so the angle that is left has every bit.
precise vec2 root_of_unity(uint phase, uint period) {
    float unit = 1.0 / float(period);
    uint quarters = uint(fma(float(phase), 4.0 * unit, 0.5));
    float angle = float(int(4u * phase - quarters * period)) * unit * 1.570796326795, square = angle * angle;
    float sine = fma(fma(fma(1.0 / 362880.0, square, -1.0 / 5040.0), square, 1.0 / 120.0), square, -1.0 / 6.0);
    sine = fma(sine * square, angle, angle);
    float cosine = fma(fma(fma(-1.0 / 3628800.0, square, 1.0 / 40320.0), square, -1.0 / 720.0), square, 1.0 / 24.0);
    cosine = fma(fma(cosine, square, -0.5), square, 1.0);
    vec2 point = (quarters & 1u) == 0u ? vec2(cosine, -sine) : vec2(-sine, -cosine);
    return (quarters & 2u) == 0u ? point : -point;
}

// `exp(-pi i * k^2 / LENGTH)`.
vec2 chirp(uint k) {
    uvec2 square = mul_i64(uvec2(k, 0u), uvec2(k, 0u));
    return root_of_unity(rem_i64(square, uvec2(2u * LENGTH, 0u)).x, 2u * LENGTH);
}

#ifdef LOAD
vec2 sample_at(uint row, uint k) {
    if (INVERSE == 0u) return vec2(operand(row * LENGTH + k), 0.0);
    vec2 bin = complex_at(row * BINS + min(k, LENGTH - k));
    return k == 0u || 2u * k == LENGTH ? vec2(bin.x, 0.0) : k < BINS ? conjugate(bin) : bin;
}

void run(uint value) {
    uint row = value / PADDED, k = value % PADDED, lag = row == ROWS ? min(k, PADDED - k) : k;
    vec2 z = vec2(0.0);
    if (lag < LENGTH) {
        if (row < ROWS) z = sample_at(row, k);
        if (IS_BLUESTEIN) {
            vec2 factor = chirp(lag);
            z = row < ROWS ? times(z, factor) : conjugate(factor);
        }
    }
    store_complex(value, z);
}
#endif

#ifdef PASS
void run(uint value) {
    uint period = DONE * RADIX, column = value % PADDED, k = column % period;
    uint index = value - column + column / period * DONE + k % DONE, gap = PADDED / RADIX, phase = 0u;
    precise vec2 sum = complex_at(index);
    for (uint term = 1u; term < RADIX; ++term) {
        phase += k;
        if (phase >= period) phase -= period;
        sum += times(complex_at(index + term * gap), root_of_unity(phase, period));
    }
    store_complex(value, sum);
}
#endif

#ifdef CONVOLVE
void run(uint value) {
    precise vec2 product = times(complex_at(value), complex_at(ROWS * PADDED + value % PADDED)) / float(PADDED);
    store_complex(value, conjugate(product));
}
#endif

#ifdef STORE
void run(uint value) {
    uint kept = INVERSE == 0u ? BINS : LENGTH, k = value % kept;
    vec2 z = complex_at(value / kept * PADDED + k);
    if (IS_BLUESTEIN) z = times(conjugate(z), chirp(k));
    if (INVERSE != 0u) result(value) = z.x;
    else store_complex(value, k == 0u || 2u * k == LENGTH ? vec2(z.x, 0.0) : z);
}
#endif

void main() {
    uint value = workgroup() * INVOCATIONS + invocation();
    if (workgroup() < WORKGROUPS && value < VALUES) run(value);
}
