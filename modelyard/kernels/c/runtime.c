// Registers the operators with ONNX Runtime, and hands them their attributes, tensors and threads.
#include <stdlib.h>

#include "onnxruntime.h"
#include "operator.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

enum { MOST_AXES = 8, MOST_SCRATCHES = 4, LEAST_SHARED_WORK = 30000 };

static const Api *api;

typedef struct {
    CustomOp table;
    const Operator *operator;
} Registered;

typedef struct {
    const Operator *operator;
    int64_t settings[];
} Kernel;

struct Call {
    Context *context;
    Status *failure; // the first of ONNX Runtime's own
    size_t rank;     // of the first input
    int64_t sizes[MOST_AXES];
    int scratch_count;
    void *scratches[MOST_SCRATCHES];
};

static bool succeeds(Call *call, Status *status) {
    if (status && call->failure) api->release_status(status);
    if (!call->failure) call->failure = status;
    return !status;
}

bool make_output(Call *call, int64_t columns, float **data) {
    Tensor *tensor;
    call->sizes[call->rank - 1] = columns;
    return succeeds(call, api->output(call->context, 0, call->sizes, call->rank, &tensor)) &&
           succeeds(call, api->data_of(tensor, (void **)data));
}

void *scratch(Call *call, size_t bytes) {
    char *memory = call->scratch_count < MOST_SCRATCHES ? malloc(bytes + CACHE_LINE) : NULL;
    if (!memory) return NULL;
    call->scratches[call->scratch_count++] = memory;
    return memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE;
}

void run_tasks(Call *call, void (*task)(void *, size_t), void *job, int64_t count, double work) {
    if (count > 1 && work >= LEAST_SHARED_WORK)
        succeeds(call, api->parallel_for(call->context, task, count, 0, job));
    else
        for (int64_t index = 0; index < count; index++) task(job, index);
}

// Leaves the input's shape in `call`.
static const char *read_input(Call *call, size_t index, Matrix *matrix) {
    const Tensor *tensor;
    Shape *shape;
    REQUIRE(succeeds(call, api->input(call->context, index, &tensor)), "an input cannot be read");
    if (!tensor) return NULL;
    REQUIRE(succeeds(call, api->shape_of(tensor, &shape)), "an input is no tensor");
    bool read = succeeds(call, api->rank_of(shape, &call->rank)) && call->rank >= 1 && call->rank <= MOST_AXES &&
                succeeds(call, api->sizes_of(shape, call->sizes, call->rank));
    api->release_shape(shape);
    REQUIRE(read && succeeds(call, api->data_of(tensor, &matrix->data)), "an input must have 1 to 8 axes");
    matrix->given = true, matrix->rows = 1, matrix->columns = call->sizes[call->rank - 1];
    for (size_t axis = 0; axis + 1 < call->rank; axis++)
        REQUIRE(!__builtin_mul_overflow(matrix->rows, call->sizes[axis], &matrix->rows), "an input is too large");
    return NULL;
}

static const char *run(Call *call, const Kernel *kernel) {
    Matrix inputs[MOST_INPUTS] = {0};
    size_t count;
    REQUIRE(succeeds(call, api->input_count(call->context, &count)) && count <= MOST_INPUTS, "too many inputs");
    while (count--) {
        const char *problem = read_input(call, count, &inputs[count]);
        if (problem) return problem;
    }
    REQUIRE(inputs[0].given && inputs[0].rows <= LARGEST_SIZE, "the first input is missing, or has too many rows");
    return kernel->operator->run(call, kernel->settings, inputs);
}

static Status *compute(void *kernel, Context *context) {
    Call call = {.context = context};
    const char *problem = run(&call, kernel);
    while (call.scratch_count) free(call.scratches[--call.scratch_count]);
    return call.failure || !problem ? call.failure : api->create_status(INVALID_ARGUMENT, problem);
}

static const Operator *operator_of(const CustomOp *op) { return ((const Registered *)op)->operator; }

static Status *create(const CustomOp *op, const Api *, const NodeInfo *node, void **made) {
    Kernel *kernel = *made = calloc(1, sizeof(Kernel) + operator_of(op)->settings_size);
    if (!kernel) return api->create_status(INVALID_ARGUMENT, "there is no memory for a node");
    kernel->operator = operator_of(op);
    for (const Attribute *attribute = kernel->operator->attributes; attribute->name; attribute++) {
        void *field = (char *)kernel->settings + attribute->offset;
        Status *absent = attribute->is_float ? api->float_attribute(node, attribute->name, field)
                                             : api->int_attribute(node, attribute->name, field);
        if (absent) api->release_status(absent);
    }
    return NULL;
}

static size_t input_count(const CustomOp *op) {
    size_t count = 0;
    while (operator_of(op)->inputs[count]) count++;
    return count;
}

static const char *name(const CustomOp *op) { return operator_of(op)->name; }
static const char *on_the_cpu(const CustomOp *) { return NULL; }
static int input_type(const CustomOp *op, size_t index) { return operator_of(op)->inputs[index]; }
static int output_type(const CustomOp *, size_t) { return FLOAT; }
static size_t output_count(const CustomOp *) { return 1; }
static int first_is_required(const CustomOp *, size_t index) { return index ? OPTIONAL : REQUIRED; }
static int default_memory(const CustomOp *, size_t) { return 0; }

#define REGISTERED(described)                                                                                          \
    {{.version = OPERATOR_VERSION,                                                                                     \
      .name = name,                                                                                                    \
      .provider = on_the_cpu,                                                                                          \
      .input_type = input_type,                                                                                        \
      .input_count = input_count,                                                                                      \
      .output_type = output_type,                                                                                      \
      .output_count = output_count,                                                                                    \
      .destroy = free,                                                                                                 \
      .input_need = first_is_required,                                                                                 \
      .output_need = first_is_required,                                                                                \
      .input_memory = default_memory,                                                                                  \
      .create = create,                                                                                                \
      .compute = compute},                                                                                             \
     &described}

static const Registered operators[] = {REGISTERED(linear_operator), REGISTERED(norm_operator),
                                       REGISTERED(attention_operator)};

// A domain must outlast its sessions, so each call leaves a few bytes behind.
EXPORTED Status *RegisterCustomOps(SessionOptions *options, const ApiBase *base) {
    api = base->api(API_VERSION);
    Domain *domain;
    Status *failure = api->create_domain("modelyard", &domain);
    for (size_t i = 0; !failure && i < sizeof operators / sizeof *operators; i++)
        failure = api->add_to_domain(domain, &operators[i].table);
    return failure ? failure : api->add_domain(options, domain);
}
