// In-kernel timers, for a kernel that runs with its marks on.
//
// Each thread keeps its sums in registers, and adds them to its workgroup's record as it ends. A record starts as
// zeros. Its first 4 words are the device's clock when thread 0 began (low, high), and the low word at the last
// thread's end, as it is and with its top bit flipped, so that one of the two is clear of a wrap. Each region then has
// 9: the count (2), the total (2), the complement of the least, the most, and the sum of squares (3). Wide sums carry
// by hand, since 64-bit atomics are optional.

#if TIMER_SUBGROUP_CLOCK
#extension GL_ARB_shader_clock : require
#define TIMER_CLOCK clock2x32ARB
#else
#define TIMER_CLOCK clockRealtime2x32EXT
#endif
#if TIMER_DEVICE_CLOCK
#extension GL_EXT_shader_realtime_clock : require
#endif

struct TimerSums {
    uvec2 started;
    bool running;
    uint count;
    uvec2 total;
    uint least;
    uint most;
    uvec3 squares;
};

#define TIMER_IDLE TimerSums(uvec2(0u), false, 0u, uvec2(0u), ~0u, 0u, uvec3(0u))

void timer_begin(inout TimerSums timer) {
    timer.running = true;
    timer.started = TIMER_CLOCK();
}

void timer_end(inout TimerSums timer) {
    uvec2 now = TIMER_CLOCK();
    if (!timer.running) return;
    uint borrow, carry, last_carry, high, low;
    uint ticks = usubBorrow(now.x, timer.started.x, borrow), wraps = now.y - timer.started.y - borrow;
    timer.running = false;
    timer.count += 1u;
    timer.total.x = uaddCarry(timer.total.x, ticks, carry);
    timer.total.y += wraps + carry;
    if (wraps != 0u) ticks = ~0u;
    timer.least = min(timer.least, ticks);
    timer.most = max(timer.most, ticks);
    // The high word of a square is never all ones, so it has room for the carry.
    umulExtended(ticks, ticks, high, low);
    timer.squares.x = uaddCarry(timer.squares.x, low, carry);
    timer.squares.y = uaddCarry(timer.squares.y, high + carry, last_carry);
    timer.squares.z += last_carry;
}

// Adds to a word of the records, and returns the carry.
uint timer_add(uint word, uint amount) {
    if (amount == 0u) return 0u;
    return uint(atomicAdd(Words(TIMER_RECORDS).at[word], amount) > ~amount);
}

void timer_publish(uint word, TimerSums timer) {
    if (timer.count == 0u) return;
    timer_add(word + 1u, timer_add(word, timer.count));
    timer_add(word + 3u, timer.total.y + timer_add(word + 2u, timer.total.x));
    atomicMax(Words(TIMER_RECORDS).at[word + 4u], ~timer.least);
    atomicMax(Words(TIMER_RECORDS).at[word + 5u], timer.most);
    uint carry = timer_add(word + 7u, timer_add(word + 6u, timer.squares.x));
    timer_add(word + 8u, timer.squares.z + carry + timer_add(word + 7u, timer.squares.y));
}

#undef TIMER_START
#undef TIMER_STOP
#define TIMER_START(region) timer_begin(timer_of_##region)
#define TIMER_STOP(region) timer_end(timer_of_##region)

$timers
