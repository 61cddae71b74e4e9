// One reduction: this thread's partial sums, and the tree that gives all threads of a row their total.

$type $name_partials[VECTORS * WIDTH];

void $name_start() { UNROLLED(i, VECTORS * WIDTH) $name_partials[i] = $identity; }

void $name_accumulate(uint partial, $type value) { $name_partials[partial] = $combine($name_partials[partial], value); }

void $name_reduce() {
    // The farthest partial sums are held by one thread,
    UNROLLED(level, findMSB(VECTORS)) {
        uint gap = VECTORS * WIDTH / 2u >> level;
        UNROLLED(i, VECTORS * WIDTH / 2u) if (i < gap) $name_accumulate(i, $name_partials[i + gap]);
    }
    // the next by different subgroups, the next by one subgroup,
    uint self = invocation(), leader = self - thread * SPACING;
    UNROLLED(level, findMSB(ROW_THREADS)) {
        uint gap = ROW_THREADS / 2u >> level;
        if (gap * SPACING >= SUBGROUP) {
            if (thread / gap == 1u) UNROLLED(e, WIDTH) $exchange[e * INVOCATIONS + self] = $name_partials[e];
            barrier();
            if (thread < gap) UNROLLED(e, WIDTH) $name_accumulate(e, $exchange[e * INVOCATIONS + self + gap * SPACING]);
        } else {
#if SUBGROUP > 1
            UNROLLED(e, WIDTH) $name_accumulate(e, subgroupShuffleXor($name_partials[e], gap * SPACING));
#endif
        }
    }
    // and the nearest by one thread again.
#if WIDTH == 4
    if (!ACROSS) {
        $name_accumulate(0u, $name_partials[2]);
        $name_accumulate(1u, $name_partials[3]);
        $name_accumulate(0u, $name_partials[1]);
    }
#endif

    UNROLLED(e, THREAD_ROWS) $name = $name_partials[e];
    if (ROW_THREADS == 1u) return;
#if SUBGROUP > 1
    if (ROW_THREADS * SPACING <= SUBGROUP) {
        UNROLLED(e, THREAD_ROWS) $name = subgroupShuffle($name, leader % SUBGROUP);
        return;
    }
#endif
    // Only this writes the leader's slots, and the tree's barriers separate their readers from their next writer.
    if (thread == 0u) UNROLLED(e, THREAD_ROWS) $exchange[e * INVOCATIONS + leader] = $name;
    barrier();
    UNROLLED(e, THREAD_ROWS) $name = $exchange[e * INVOCATIONS + leader];
}
