// Runs the kernel, and then adds this thread's sums to its workgroup's record; see `timers.glsl`.
void main() {
#if TIMER_DEVICE_CLOCK
    uvec2 timer_began = clockRealtime2x32EXT();
#endif
    timed_main();
    if (workgroup() >= WORKGROUPS) return;
    uint timer_record = workgroup() * $words;
#if TIMER_DEVICE_CLOCK
    uint timer_ended = clockRealtime2x32EXT().x;
    if (gl_LocalInvocationIndex == 0u) {
        Words(TIMER_RECORDS).at[timer_record] = timer_began.x;
        Words(TIMER_RECORDS).at[timer_record + 1u] = timer_began.y;
    }
    atomicMax(Words(TIMER_RECORDS).at[timer_record + 2u], timer_ended);
    atomicMax(Words(TIMER_RECORDS).at[timer_record + 3u], timer_ended ^ 0x80000000u);
#endif
    $publish
}
