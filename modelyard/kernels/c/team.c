#include "team.h"

#ifdef _WIN32
__declspec(dllimport) int SwitchToThread(void);
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

enum {
    FETCHED_BYTES = 128 << 10, // by an idle helper, into its second-level cache
    FETCH_STEP = 128,          // bytes of each stream between two looks for work
    SPINS = 4096,              // before it lets other threads have the core
};

static void wait_a_little(unsigned *spins) {
    if (++*spins > SPINS) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static int members_of(Team *team) { return least(team->arrived, MOST_MEMBERS); }

// An owner takes its first task, since it has been fetching ahead from there. Others take the last.
static bool claim(_Atomic uint64_t *range, bool own, uint32_t *index) {
    for (uint64_t seen = *range; (uint32_t)seen < seen >> 32;) {
        *index = own ? (uint32_t)seen : (seen >> 32) - 1;
        if (atomic_compare_exchange_weak(range, &seen, own ? seen + 1 : seen - (1ull << 32))) return true;
    }
    return false;
}

// A job cannot end while a member has claimed one of its tasks, so after a claim `task` is that job's.
static bool work(Team *team, int member) {
    int64_t done = 0;
    for (int members = members_of(team), other = 0; other < members && (done || !other || !member); other++)
        for (uint32_t index; claim(&team->shares[(member + other) % members].range, !other, &index); done++)
            team->task(team->task_job, index);
    if (done) team->finished += done;
    return done;
}

static void help(Team *team, int member) {
    uintptr_t known = 0, fetched = 0;
    for (unsigned spins = 0; !team->dismissed;) {
        if (work(team, member)) spins = 0;
        if (known != team->next[0].start) known = team->next[0].start, fetched = 0;
        const uintptr_t members = members_of(team), matrices = team->next[1].bytes ? 2 : 1;
        if (fetched * STREAMS >= (uintptr_t)least(team->next[0].bytes / members, FETCHED_BYTES / matrices)) {
            wait_a_little(&spins);
            continue;
        }
        for (const Weights *next = team->next; next < team->next + matrices; next++) {
            const uintptr_t stream = next->bytes / STREAMS, from = next->start + stream / members * member + fetched;
            for (int line = 0; line < FETCH_STEP; line += CACHE_LINE) {
                UNROLLED (i, STREAMS) prefetch(from + i * stream + line);
            }
        }
        fetched += FETCH_STEP;
    }
}

void join(void *pointer, size_t) {
    Team *team = pointer;
    const int member = team->dismissed ? MOST_MEMBERS : team->arrived++;
    if (!member) {
        team->lead(team->job);
        team->dismissed = true;
    } else if (member < MOST_MEMBERS) {
        help(team, member);
    }
}

void share(Team *team, Task *task, void *job, uint32_t count) {
    const uint64_t members = members_of(team);
    team->task = task, team->task_job = job;
    atomic_store_explicit(&team->finished, 0, memory_order_relaxed);
    for (uint64_t member = members; member--;) {
        const uint64_t first = count * member / members, end = count * (member + 1) / members;
        atomic_store_explicit(&team->shares[member].range, end << 32 | first, memory_order_release);
    }
    work(team, 0);
    for (unsigned spins = 0; team->finished < count;) wait_a_little(&spins);
}
