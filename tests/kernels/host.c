// Stands in for ONNX Runtime, so that the operators can run where it cannot: under an emulator, and under
// AddressSanitizer with every tensor in an allocation of exactly its size. hosts.py writes the calls to stdin.
#include <stdio.h>
#include <stdlib.h>

#include "onnxruntime.h"
#include "operator.h"

struct Tensor {
    int64_t given, rank, sizes[16], bytes;
    void *data;
};

struct NodeInfo {
    int64_t count;
    struct {
        char name[16];
        int64_t whole;
        double real;
    } attributes[16];
};

struct Context {
    int64_t count;
    Tensor inputs[MOST_INPUTS], output;
};

Status *RegisterCustomOps(SessionOptions *, const ApiBase *);

static const CustomOp *registered[8];
static int registered_count;

static Status *create_status(int, const char *message) { return (Status *)strdup(message); }
static void release_status(Status *status) { free(status); }
static void release_shape(Shape *) {}
static Status *create_domain(const char *, Domain **domain) { return *domain = NULL, NULL; }
static Status *add_to_domain(Domain *, const CustomOp *op) { return registered[registered_count++] = op, NULL; }
static Status *add_domain(SessionOptions *, Domain *) { return NULL; }
static Status *data_of(const Tensor *tensor, void **data) { return *data = tensor->data, NULL; }
static Status *shape_of(const Tensor *tensor, Shape **shape) { return *shape = (Shape *)tensor, NULL; }
static Status *rank_of(const Shape *shape, size_t *rank) { return *rank = ((Tensor *)shape)->rank, NULL; }
static Status *input_count(const Context *context, size_t *count) { return *count = context->count, NULL; }

static Status *sizes_of(const Shape *shape, int64_t *sizes, size_t rank) {
    return memcpy(sizes, ((Tensor *)shape)->sizes, rank * sizeof *sizes), NULL;
}

static Status *input(const Context *context, size_t index, const Tensor **tensor) {
    return *tensor = context->inputs[index].given ? &context->inputs[index] : NULL, NULL;
}

static Status *output(Context *context, size_t, const int64_t *sizes, size_t rank, Tensor **made) {
    Tensor *tensor = *made = &context->output;
    tensor->given = 1, tensor->rank = rank, tensor->bytes = sizeof(float);
    for (size_t axis = 0; axis < rank; axis++) tensor->bytes *= tensor->sizes[axis] = sizes[axis];
    tensor->data = malloc(tensor->bytes);
    return NULL;
}

static int find(const NodeInfo *node, const char *name) {
    int i = node->count;
    while (i-- && strcmp(node->attributes[i].name, name));
    return i;
}

static Status *int_attribute(const NodeInfo *node, const char *name, int64_t *value) {
    return find(node, name) < 0 ? create_status(0, name) : (*value = node->attributes[find(node, name)].whole, NULL);
}

static Status *float_attribute(const NodeInfo *node, const char *name, float *value) {
    return find(node, name) < 0 ? create_status(0, name) : (*value = node->attributes[find(node, name)].real, NULL);
}

// Backwards, since threads keep no order either.
static Status *parallel_for(const Context *, void (*task)(void *, size_t), size_t count, size_t, void *job) {
    while (count--) task(job, count);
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

// In: the operator's name, the node and the inputs. Out: the error if any, the output, and the inputs as they now are.
static void serve(void) {
    char name[16], problem[256] = "";
    NodeInfo node;
    Context context = {0};
    receive(name, sizeof name), receive(&node, sizeof node), receive(&context.count, sizeof context.count);
    for (Tensor *tensor = context.inputs; tensor < context.inputs + context.count; tensor++) {
        receive(tensor, offsetof(Tensor, data));
        receive(tensor->data = malloc(tensor->bytes), tensor->bytes);
    }
    const CustomOp **op = registered;
    while (strcmp((*op)->name(*op), name)) op++;
    void *kernel;
    Status *status = (*op)->create(*op, &api, &node, &kernel) ?: (*op)->compute(kernel, &context);
    (*op)->destroy(kernel);
    snprintf(problem, sizeof problem, "%s", status ? (char *)status : "");
    free(status);
    fwrite(problem, sizeof problem, 1, stdout);
    send_and_free(&context.output);
    for (int i = 0; i < context.count; i++) send_and_free(&context.inputs[i]);
    fflush(stdout);
}

int main(void) {
#define SET(function) api.function = function
    SET(create_status), SET(release_status), SET(release_shape), SET(create_domain), SET(add_to_domain);
    SET(add_domain), SET(data_of), SET(shape_of), SET(rank_of), SET(sizes_of), SET(input_count), SET(input);
    SET(output), SET(int_attribute), SET(float_attribute), SET(parallel_for);
    RegisterCustomOps(NULL, &(ApiBase){get_api});
    for (;;) serve();
}
