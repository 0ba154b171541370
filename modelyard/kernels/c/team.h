// The session's threads, kept together for many short jobs. One leads, and the others help with each job's tasks.
//
// A token's products take about 20 microseconds each, so handing every one to ONNX Runtime's pool would cost a fifth
// of the time. And between two jobs a helper can already fetch the next weights, which keeps the memory busy.
#pragma once

#include <stdatomic.h>

#include "vector.h"

enum { MOST_MEMBERS = 128, MATRICES = 2, STREAMS = 4 };

#define OWN_LINE __attribute__((aligned(2 * CACHE_LINE)))

typedef void Task(void *job, size_t index);

typedef struct {
    _Atomic uintptr_t start, bytes;
} Weights;

// All zeros, but for `lead` and `job`.
typedef struct {
    void (*lead)(void *job);
    void *job;
    atomic_int arrived;
    atomic_bool dismissed;
    Weights next[MATRICES] OWN_LINE; // of the next product. Each is read as four streams, which the members split
    Task *task OWN_LINE;
    void *task_job;
    _Atomic int64_t finished OWN_LINE;
    struct {
        _Atomic uint64_t range OWN_LINE; // a member's unclaimed tasks: the first in the low half, the end in the high
    } shares[MOST_MEMBERS];
} Team;

// Each thread calls this. The first to come runs `lead`, which needs no helper, so they may also come one by one.
void join(void *team, size_t);

// For the leader: call `task` with each index below `count`.
void share(Team *team, Task *task, void *job, uint32_t count);
