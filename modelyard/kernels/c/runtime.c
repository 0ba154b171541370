// Registers Steps with ONNX Runtime, and hands it a node's tensors and the session's threads.
#include <stdio.h>
#include <stdlib.h>

#include "onnxruntime.h"
#include "steps.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

static const Api *api;

// A node's inputs. Those that are constant, as weights are, have been read already.
typedef struct {
    size_t count;
    Slot inputs[];
} Kernel;

typedef struct {
    Run run;
    Context *context;
    size_t output_count, outputs_made;
} NodeRun;

static bool succeeds(Status *status) {
    if (status) api->release_status(status);
    return !status;
}

static const char *read_tensor(const Tensor *tensor, Slot *slot) {
    Shape *shape;
    REQUIRE(tensor && succeeds(api->shape_of(tensor, &shape)), "an input is no tensor");
    bool read = succeeds(api->type_of(shape, &slot->type)) && succeeds(api->rank_of(shape, &slot->rank)) &&
                slot->rank >= 1 && slot->rank <= MOST_AXES && succeeds(api->sizes_of(shape, slot->sizes, slot->rank));
    api->release_shape(shape);
    Matrix *matrix = &slot->matrix;
    REQUIRE(read && succeeds(api->data_of(tensor, &matrix->data)), "an input must have 1 to 8 axes");
    matrix->rows = 1, matrix->columns = slot->sizes[slot->rank - 1];
    for (size_t axis = 0; axis + 1 < slot->rank; axis++)
        REQUIRE(!__builtin_mul_overflow(matrix->rows, slot->sizes[axis], &matrix->rows), "an input is too large");
    matrix->given = true;
    return NULL;
}

static const char *read_input(const Kernel *kernel, const Context *context, size_t index, Slot *slot) {
    const Tensor *tensor;
    *slot = kernel->inputs[index];
    if (slot->matrix.given) return NULL;
    return succeeds(api->input(context, index, &tensor)) ? read_tensor(tensor, slot) : "an input cannot be read";
}

// Outputs are made in their order, so each is made once.
static bool make_node_output(Run *run, int index, Slot *slot) {
    NodeRun *node = (NodeRun *)run;
    Tensor *tensor;
    return (size_t)index == node->outputs_made && node->outputs_made++ < node->output_count &&
           succeeds(api->output(node->context, index, slot->sizes, slot->rank, &tensor)) && tensor &&
           succeeds(api->data_of(tensor, &slot->matrix.data));
}

static const char *run_node(const Kernel *kernel, NodeRun *node) {
    Run *run = &node->run;
    Slot table;
    const char *problem = kernel->count ? read_input(kernel, node->context, 0, &table) : "there is no table";
    if (problem) return problem;
    REQUIRE(table.type == INT32 && table.matrix.columns == sizeof(Step) / sizeof(int32_t), "the table is misshapen");
    run->steps = table.matrix.data, run->step_count = table.matrix.rows, run->input_count = kernel->count;
    REQUIRE(run->slots = calloc(run->input_count + run->step_count, sizeof(Slot)), "there is no memory");
    for (size_t index = 0; index < kernel->count; index++)
        if ((problem = read_input(kernel, node->context, index, &run->slots[index]))) return problem;

    run->make_output = make_node_output, run->team.lead = run_steps, run->team.job = run;
    REQUIRE(succeeds(api->output_count(node->context, &node->output_count)) &&
                succeeds(api->parallel_for(node->context, join, MOST_MEMBERS, 0, &run->team)),
            "the threads did not start");
    return run->problem ?: node->outputs_made == node->output_count ? NULL : "no step makes one of the outputs";
}

static Status *compute(void *kernel, Context *context) {
    NodeRun node = {.context = context};
    const char *problem = run_node(kernel, &node);
    free(node.run.slots);
    if (!problem) return NULL;
    char message[160];
    snprintf(message, sizeof message, "at step %d, %s", (int)node.run.step, problem);
    return api->create_status(INVALID_ARGUMENT, message);
}

static Status *create(const CustomOp *, const Api *, const NodeInfo *node, void **made) {
    size_t count;
    Kernel *kernel = NULL;
    if (succeeds(api->input_count(node, &count))) kernel = calloc(1, sizeof(Kernel) + count * sizeof(Slot));
    if (!(*made = kernel)) return api->create_status(INVALID_ARGUMENT, "there is no memory for a node");
    for (; kernel->count < count; kernel->count++) {
        const Tensor *tensor;
        int constant;
        if (succeeds(api->constant_input(node, kernel->count, &constant, &tensor)) && constant)
            read_tensor(tensor, &kernel->inputs[kernel->count]); // what is wrong with it shows when the node runs
    }
    return NULL;
}

static const char *name(const CustomOp *) { return "Steps"; }
static const char *on_the_cpu(const CustomOp *) { return NULL; }
static size_t one_list(const CustomOp *) { return 1; }
static int one(const CustomOp *) { return 1; }
static int no(const CustomOp *) { return 0; }
static int variadic(const CustomOp *, size_t) { return VARIADIC; }
static int any(const CustomOp *, size_t) { return 0; }
static int floats_alone(const CustomOp *, size_t) { return FLOAT; }

static const CustomOp steps = {
    .version = OPERATOR_VERSION,
    .name = name,
    .provider = on_the_cpu,
    .input_type = any,
    .input_count = one_list,
    .output_type = floats_alone,
    .output_count = one_list,
    .destroy = free,
    .input_need = variadic,
    .output_need = variadic,
    .input_memory = any,
    .least_inputs = one,
    .inputs_alike = no,
    .least_outputs = one,
    .outputs_alike = one,
    .create = create,
    .compute = compute,
};

// A domain must outlast its sessions, so each call leaves a few bytes behind.
EXPORTED Status *RegisterCustomOps(SessionOptions *options, const ApiBase *base) {
    api = base->api(API_VERSION);
    Domain *domain;
    return api->create_domain("modelyard", &domain) ?: api->add_to_domain(domain, &steps) ?: api->add_domain(options, domain);
}
