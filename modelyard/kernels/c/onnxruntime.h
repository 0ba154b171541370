// The few parts of ONNX Runtime's C interface that are used here. Its wheel has no header, and the library links
// against nothing: the interface is a table of functions that only ever grows at its end.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, OPERATOR_VERSION = 16, INVALID_ARGUMENT = 2, VARIADIC = 2 };

typedef struct Status Status; // NULL means success
typedef struct Domain Domain;
typedef struct SessionOptions SessionOptions;
typedef struct NodeInfo NodeInfo;
typedef struct Context Context;
typedef struct Tensor Tensor;
typedef struct Shape Shape;
typedef struct CustomOp CustomOp;

#define AT(place, function)                                                                                            \
    struct {                                                                                                           \
        void *before_##place[place];                                                                                   \
        function;                                                                                                      \
    }

typedef union {
    Status *(*create_status)(int code, const char *message);
    AT(26, Status *(*create_domain)(const char *name, Domain **));
    AT(27, Status *(*add_to_domain)(Domain *, const CustomOp *));
    AT(28, Status *(*add_domain)(SessionOptions *, Domain *));
    AT(51, Status *(*data_of)(const Tensor *, void **));
    AT(60, Status *(*type_of)(const Shape *, int *));
    AT(61, Status *(*rank_of)(const Shape *, size_t *));
    AT(62, Status *(*sizes_of)(const Shape *, int64_t *, size_t rank));
    AT(65, Status *(*shape_of)(const Tensor *, Shape **));
    AT(89, Status *(*output_count)(const Context *, size_t *));
    AT(90, Status *(*input)(const Context *, size_t index, const Tensor **));
    AT(91, Status *(*output)(Context *, size_t index, const int64_t *sizes, size_t rank, Tensor **));
    AT(93, void (*release_status)(Status *));
    AT(99, void (*release_shape)(Shape *));
    AT(230, Status *(*input_count)(const NodeInfo *, size_t *));
    AT(249, Status *(*constant_input)(const NodeInfo *, size_t index, int *is_constant, const Tensor **));
    AT(274, Status *(*parallel_for)(const Context *, void (*)(void *, size_t), size_t count, size_t batches, void *));
} Api;

typedef struct {
    const Api *(*api)(uint32_t version);
} ApiBase;

struct CustomOp {
    uint32_t version;
    void *unused_create;
    const char *(*name)(const CustomOp *);
    const char *(*provider)(const CustomOp *);
    int (*input_type)(const CustomOp *, size_t index);
    size_t (*input_count)(const CustomOp *);
    int (*output_type)(const CustomOp *, size_t index);
    size_t (*output_count)(const CustomOp *);
    void *unused_compute;
    void (*destroy)(void *kernel);
    int (*input_need)(const CustomOp *, size_t index);
    int (*output_need)(const CustomOp *, size_t index);
    int (*input_memory)(const CustomOp *, size_t index);
    int (*least_inputs)(const CustomOp *);
    int (*inputs_alike)(const CustomOp *);
    int (*least_outputs)(const CustomOp *);
    int (*outputs_alike)(const CustomOp *);
    Status *(*create)(const CustomOp *, const Api *, const NodeInfo *, void **kernel);
    Status *(*compute)(void *kernel, Context *);
    void *of_later_versions[16];
};
