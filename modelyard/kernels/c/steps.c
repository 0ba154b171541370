#include "steps.h"

#include <stdlib.h>

enum { MOST_SCRATCHES = 4, LEAST_SHARED_WORK = 50000, STEPS_AHEAD = 8 };

static const Operator *const operators[] = {&linear_operator,    &norm_operator,    &attention_operator,
                                            &combine_operator,   &experts_operator, &convolution_operator,
                                            &delta_rule_operator};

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

void expect_weights(Call *call, Matrix weights, Matrix gated) {
    for (int i = MATRICES; i--;) {
        const Matrix matrix = i ? gated : weights;
        Weights *next = &call->run->team.next[i];
        atomic_store_explicit(&next->bytes, matrix.rows * matrix.columns, memory_order_relaxed);
        atomic_store_explicit(&next->start, (uintptr_t)matrix.data, memory_order_relaxed);
    }
}

static Matrix input_of(const Run *run, const Step *step, int index) {
    return step->inputs[index] < 0 ? (Matrix){0} : run->slots[step->inputs[index]].matrix;
}

// The next Linear's weights are its second and third inputs.
static void announce(Call *call) {
    const Run *run = call->run;
    const Step *step = &run->steps[run->step], *end = run->steps + least(run->step + STEPS_AHEAD, run->step_count);
    while (step < end && operators[step->kind] != &linear_operator) step++;
    if (step < end) expect_weights(call, input_of(run, step, 1), input_of(run, step, 2));
}

static const char *run_step(Run *run) {
    const Step *step = &run->steps[run->step];
    Matrix inputs[MOST_INPUTS];
    for (int i = 0; i < MOST_INPUTS; i++) inputs[i] = input_of(run, step, i);
    REQUIRE(inputs[0].rows <= LARGEST_SIZE, "there are too many rows");
    Call call = {.run = run};
    announce(&call);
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
