// One reduction: this invocation's lanes, and the tree that folds all of a team's into one value, which each member
// gets.

$type $name_lanes[HELD * WIDTH];

void $name_start() { UNROLLED(i, HELD * WIDTH) $name_lanes[i] = $identity; }

void $name_take(uint lane, $type value) { $name_lanes[lane] = $combine($name_lanes[lane], value); }

void $name_end() {
    // The farthest lanes are held by one invocation,
    UNROLLED(level, findMSB(HELD)) {
        uint gap = HELD * WIDTH / 2u >> level;
        UNROLLED(i, HELD * WIDTH / 2u) if (i < gap) $name_take(i, $name_lanes[i + gap]);
    }
    // the next by different subgroups, the next by one subgroup,
    uint self = invocation(), leader = self - thread * SPACING;
    UNROLLED(level, findMSB(THREADS)) {
        uint gap = THREADS / 2u >> level;
        if (gap * SPACING >= SUBGROUP) {
            if (thread / gap == 1u) UNROLLED(e, WIDTH) $exchange[e * INVOCATIONS + self] = $name_lanes[e];
            barrier();
            if (thread < gap) UNROLLED(e, WIDTH) $name_take(e, $exchange[e * INVOCATIONS + self + gap * SPACING]);
        } else {
#if SUBGROUP > 1
            UNROLLED(e, WIDTH) $name_take(e, subgroupShuffleXor($name_lanes[e], gap * SPACING));
#endif
        }
    }
    // and the nearest by one invocation again.
#if WIDTH == 4
    if (!ACROSS) {
        $name_take(0u, $name_lanes[2]);
        $name_take(1u, $name_lanes[3]);
        $name_take(0u, $name_lanes[1]);
    }
#endif

    UNROLLED(e, ABREAST) $name = $name_lanes[e];
    if (THREADS == 1u) return;
#if SUBGROUP > 1
    if (THREADS * SPACING <= SUBGROUP) {
        UNROLLED(e, ABREAST) $name = subgroupShuffle($name, leader % SUBGROUP);
        return;
    }
#endif
    // Only this writes the leader's slots, and the tree's barriers stand between their readers and their next writer.
    if (thread == 0u) UNROLLED(e, ABREAST) $exchange[e * INVOCATIONS + leader] = $name;
    barrier();
    UNROLLED(e, ABREAST) $name = $exchange[e * INVOCATIONS + leader];
}
