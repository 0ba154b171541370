// Stands in for ONNX Runtime, so that the operators can run where it cannot: under an emulator, and under
// AddressSanitizer with every tensor in an allocation of exactly its size. hosts.py writes the calls to stdin.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "onnxruntime.h"
#include "operator.h"

struct Tensor {
    int64_t type, rank, sizes[16], bytes;
    void *data;
};

struct Context {
    int64_t count;
    Tensor inputs[16], output;
};

struct NodeInfo {
    Context context;
};

Status *RegisterCustomOps(SessionOptions *, const ApiBase *);

static const CustomOp *steps;

static Status *create_status(int, const char *message) { return (Status *)strdup(message); }
static void release_status(Status *status) { free(status); }
static void release_shape(Shape *) {}
static Status *create_domain(const char *, Domain **domain) { return *domain = NULL, NULL; }
static Status *add_to_domain(Domain *, const CustomOp *op) { return steps = op, NULL; }
static Status *add_domain(SessionOptions *, Domain *) { return NULL; }
static Status *data_of(const Tensor *tensor, void **data) { return *data = tensor->data, NULL; }
static Status *shape_of(const Tensor *tensor, Shape **shape) { return *shape = (Shape *)tensor, NULL; }
static Status *rank_of(const Shape *shape, size_t *rank) { return *rank = ((Tensor *)shape)->rank, NULL; }
static Status *type_of(const Shape *shape, int *type) { return *type = ((Tensor *)shape)->type, NULL; }
static Status *input_count(const NodeInfo *node, size_t *count) { return *count = node->context.count, NULL; }
static Status *output_count(const Context *, size_t *count) { return *count = 1, NULL; }

static Status *constant_input(const NodeInfo *node, size_t index, int *is_constant, const Tensor **tensor) {
    return *is_constant = index % 2, *tensor = &node->context.inputs[index], NULL;
}

static Status *sizes_of(const Shape *shape, int64_t *sizes, size_t rank) {
    return memcpy(sizes, ((Tensor *)shape)->sizes, rank * sizeof *sizes), NULL;
}

static Status *input(const Context *context, size_t index, const Tensor **tensor) {
    return *tensor = &context->inputs[index], NULL;
}

static Status *output(Context *context, size_t, const int64_t *sizes, size_t rank, Tensor **made) {
    Tensor *tensor = *made = &context->output;
    tensor->rank = rank, tensor->bytes = sizeof(float);
    for (size_t axis = 0; axis < rank; axis++) tensor->bytes *= tensor->sizes[axis] = sizes[axis];
    tensor->data = malloc(tensor->bytes);
    return NULL;
}

typedef struct {
    void (*task)(void *, size_t), *job;
} Loop;

static void *take_part(void *loop) { return ((Loop *)loop)->task(((Loop *)loop)->job, 0), NULL; }

// Three tasks run at once, and the others after them.
static Status *parallel_for(const Context *, void (*task)(void *, size_t), size_t count, size_t, void *job) {
    pthread_t threads[2];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 1 << 23);
    Loop loop = {task, job};
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], &attributes, take_part, &loop);
    for (size_t index = 2; index < count; index++) task(job, index);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    return NULL;
}

static Api api;
static const Api *get_api(uint32_t) { return &api; }

static void receive(void *to, size_t bytes) {
    if (bytes && !fread(to, bytes, 1, stdin)) exit(0);
}

static void send_and_free(Tensor *tensor) {
    fwrite(tensor, offsetof(Tensor, data), 1, stdout);
    if (tensor->bytes) fwrite(tensor->data, tensor->bytes, 1, stdout);
    free(tensor->data);
}

// In: the node's inputs. Out: the error if any, the output, and the inputs as they now are.
static void serve(void) {
    char problem[256] = "";
    NodeInfo node = {0};
    Context *context = &node.context;
    receive(&context->count, sizeof context->count);
    for (Tensor *tensor = context->inputs; tensor < context->inputs + context->count; tensor++) {
        receive(tensor, offsetof(Tensor, data));
        receive(tensor->data = malloc(tensor->bytes), tensor->bytes);
    }
    void *kernel;
    Status *status = steps->create(steps, &api, &node, &kernel) ?: steps->compute(kernel, context);
    steps->destroy(kernel);
    snprintf(problem, sizeof problem, "%s", status ? (char *)status : "");
    free(status);
    fwrite(problem, sizeof problem, 1, stdout);
    send_and_free(&context->output);
    for (int i = 0; i < context->count; i++) send_and_free(&context->inputs[i]);
    fflush(stdout);
}

int main(void) {
#define SET(function) api.function = function
    SET(create_status), SET(release_status), SET(release_shape), SET(create_domain), SET(add_to_domain);
    SET(add_domain), SET(data_of), SET(shape_of), SET(rank_of), SET(sizes_of), SET(input_count), SET(input);
    SET(output), SET(output_count), SET(type_of), SET(constant_input), SET(parallel_for);
    RegisterCustomOps(NULL, &(ApiBase){get_api});
    for (;;) serve();
}
