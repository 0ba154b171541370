#include "steps.h"

#include <stdlib.h>

enum { MOST_SCRATCHES = 4, LEAST_SHARED_WORK = 50000 };

static const Operator *const operators[] = {&linear_operator, &norm_operator, &attention_operator};

struct Call {
    Run *run;
    int scratch_count;
    void *scratches[MOST_SCRATCHES];
};

static void *allocate(size_t bytes, void **owned) {
    char *memory = *owned = malloc(bytes + CACHE_LINE);
    return memory ? memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE : NULL;
}

void *scratch(Call *call, size_t bytes) {
    return call->scratch_count < MOST_SCRATCHES ? allocate(bytes, &call->scratches[call->scratch_count++]) : NULL;
}

bool make_output(Call *call, int64_t columns, float **data) {
    Run *run = call->run;
    const Step *step = &run->steps[run->step];
    const Slot *first = &run->slots[step->inputs[0]];
    Slot *slot = &run->slots[run->input_count + run->step];
    slot->type = FLOAT, slot->rank = first->rank, slot->matrix = (Matrix){true, NULL, first->matrix.rows, columns};
    memcpy(slot->sizes, first->sizes, sizeof slot->sizes);
    slot->sizes[slot->rank - 1] = columns;
    bool made = step->output >= 0
                    ? run->make_output(run, step->output, slot)
                    : (slot->matrix.data = allocate(slot->matrix.rows * columns * sizeof(float), &slot->owned)) != NULL;
    *data = slot->matrix.data;
    return made;
}

void run_tasks(Call *call, Task *task, void *job, int64_t count, double work) {
    if (count > 1 && count <= UINT32_MAX && work >= LEAST_SHARED_WORK)
        share(&call->run->team, task, job, count);
    else
        for (int64_t index = 0; index < count; index++) task(job, index);
}

// Also notes each slot's last reader.
static const char *check_step(Run *run) {
    const Step *step = &run->steps[run->step];
    REQUIRE(step->kind >= 0 && (size_t)step->kind < sizeof operators / sizeof *operators, "the operator is unknown");
    REQUIRE(step->inputs[0] >= 0, "the first input is missing");
    for (int i = 0; i < MOST_INPUTS; i++) {
        const int32_t slot = step->inputs[i];
        REQUIRE(slot >= -1 && slot < run->input_count + run->step, "an input does not exist yet");
        if (slot < 0) continue;
        int type = slot < run->input_count ? run->slots[slot].type : FLOAT;
        REQUIRE(type == (int)operators[step->kind]->inputs[i], "an input has the wrong type");
        run->slots[slot].last_step = run->step;
    }
    return NULL;
}

// Tell idle helpers of the next product's weights, which are its second and third inputs.
static void announce(Run *run) {
    const Step *step = &run->steps[run->step], *end = run->steps + least(run->step + 3, run->step_count);
    while (step < end && operators[step->kind] != &linear_operator) step++;
    for (int i = MATRICES; step < end && i--;) {
        const Matrix weights = step->inputs[1 + i] < 0 ? (Matrix){0} : run->slots[step->inputs[1 + i]].matrix;
        atomic_store_explicit(&run->team.next[i].bytes, weights.rows * weights.columns, memory_order_relaxed);
        atomic_store_explicit(&run->team.next[i].start, (uintptr_t)weights.data, memory_order_relaxed);
    }
}

static const char *run_step(Run *run) {
    const Step *step = &run->steps[run->step];
    Matrix inputs[MOST_INPUTS];
    for (int i = 0; i < MOST_INPUTS; i++)
        inputs[i] = step->inputs[i] < 0 ? (Matrix){0} : run->slots[step->inputs[i]].matrix;
    REQUIRE(inputs[0].rows <= LARGEST_SIZE, "there are too many rows");
    announce(run);
    Call call = {.run = run};
    const char *problem = operators[step->kind]->run(&call, step->settings, inputs);
    while (call.scratch_count) free(call.scratches[--call.scratch_count]);
    for (int i = 0; i < MOST_INPUTS; i++) {
        Slot *slot = step->inputs[i] < 0 ? NULL : &run->slots[step->inputs[i]];
        if (slot && slot->last_step == run->step) free(slot->owned), slot->owned = NULL;
    }
    return problem;
}

static bool each_step(Run *run, const char *(*visit)(Run *)) {
    for (run->step = 0; run->step < run->step_count; run->step++)
        if ((run->problem = visit(run))) return false;
    return true;
}

void run_steps(void *pointer) {
    Run *run = pointer;
    if (each_step(run, check_step)) each_step(run, run_step);
    for (int64_t step = 0; step < run->step_count; step++) free(run->slots[run->input_count + step].owned);
}
