// The sweep of a workgroup that owns OWN rows of one head's results, and meets the others OTHER in a round. For the
// gradients of keys and values, it owns keys and meets the queries of every head in their group. Otherwise it owns queries
// and meets keys. Rounds that causality or the count of valid keys rule out are not made.

#define OWNS_KEYS (PASS == KEY_VALUE_GRAD)
#if OWNS_KEYS
#define OWNED KEYS
#define READABLE valid_keys()
#define own_facts key_facts
#define other_facts query_facts
#define OF_QUERY(own, other) (other)
#define OF_KEY(own, other) (own)
#else
#define OWNED QUERIES
#define READABLE QUERIES
#define own_facts query_facts
#define other_facts key_facts
#define OF_QUERY(own, other) (own)
#define OF_KEY(own, other) (other)
#endif

uint own_head, corner, sweep_begin, sweep_end, rounds_per_head, rounds;

// Given the workgroup's number among the blocks of all heads. Within each BAND of heads, the blocks with the most
// rounds come first, so that the last to start are short.
void plan_sweep(uint number) {
    uint blocks = (OWNED + OWN - 1u) / OWN;
    uint first = number / (BAND * blocks) * BAND, within = number % (BAND * blocks);
    uint heads = min(BAND, (OWNS_KEYS ? HEADS / GROUP : HEADS) - first), rank = within / heads;
    own_head = first + within % heads;
    corner = (OWNS_KEYS ? rank : blocks - 1u - rank) * OWN;
    sweep_begin = OWNS_KEYS ? first_to_see(corner) : 0u;
    sweep_end = OWNS_KEYS ? QUERIES : keys_seen_by(min(corner + OWN, QUERIES) - 1u);
    rounds_per_head = (sweep_end - sweep_begin + OTHER - 1u) / OTHER;
    rounds = OWNS_KEYS ? GROUP * rounds_per_head : rounds_per_head;
}

// The head of a round's others, and the first of them.
uvec2 others_of(uint round) {
    if (!OWNS_KEYS) return uvec2(own_head / GROUP, round * OTHER);
    return uvec2(own_head * GROUP + round / rounds_per_head, sweep_begin + round % rounds_per_head * OTHER);
}

// The first of the others that an own row has a score with, and how many there are.
uvec2 reach_of(uint row) {
    if (OWNS_KEYS) return uvec2(first_to_see(row), QUERIES - first_to_see(row));
    return uvec2(0u, row < QUERIES ? keys_seen_by(row) : 0u);
}

// The score of an own row, whose reach this is, with one of a round's others.
float score_of(float scaled, uint row, uvec2 reach, uvec2 others, uint place) {
    uint other = others.y + place;
    uvec3 at = uvec3(OF_QUERY(own_head, others.x), OF_QUERY(row, other), OF_KEY(row, other));
    return masked(scaled, other - reach.x < reach.y, at);
}

shared uvec4 facts_of_others[OTHER];

void share_facts(uvec2 others) {
#if OWNS_KEYS || DROPOUT
    UNROLLED(i, (OTHER + INVOCATIONS - 1u) / INVOCATIONS) {
        uint place = invocation() + i * INVOCATIONS;
        if (place < OTHER) facts_of_others[place] = other_facts(others.x, others.y + place);
    }
#endif
}

uvec4 facts_at(uint place) { return OWNS_KEYS || DROPOUT != 0 ? facts_of_others[place] : uvec4(0u); }
