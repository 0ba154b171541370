// Steps(table, tensors...): one node that runs many operators in turn, on one team of threads.
#pragma once

#include "operator.h"
#include "team.h"

enum { MOST_AXES = 8 };

// A row of the table.
typedef struct {
    int32_t kind;                // which operator
    int32_t output;              // which of the node's outputs its result is, or -1
    int32_t inputs[MOST_INPUTS]; // slots, or -1. The node's inputs come first, and then each step's result
    int32_t settings[MOST_SETTINGS];
} Step;

typedef struct {
    Matrix matrix;
    int type;
    size_t rank;
    int64_t sizes[MOST_AXES];
    void *owned;       // its memory, unless that is ONNX Runtime's
    int64_t last_step; // that reads it
} Slot;

typedef struct Run Run;

struct Run {
    Team team;
    const Step *steps;
    int64_t step_count, input_count, step;
    Slot *slots;
    bool (*make_output)(Run *run, int index, Slot *slot); // has ONNX Runtime allocate the slot
    const char *problem;                                  // of `step`
};

// As the leader of `run->team`.
void run_steps(void *run);
