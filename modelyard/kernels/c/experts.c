// Experts(x, gates, ups, downs, scores): each row goes through the gated MLPs that it scores highest.
//
// The experts' packed weights lie one after another, and only those that some row chose are read. A row adds up its
// experts in their own order, so its bits do not depend on its batch.
#include "linear.h"

#define NOT_CHOSEN (-1.0f)

typedef struct {
    int32_t format, features; // of the MLPs' inner layer
    int32_t chosen;           // for each row
    int32_t normalised;       // whether the softmax covers the chosen experts alone
} Settings;

// From one row's scores, to each expert's share of its result.
static void route(Settings s, const float *scores, int64_t count, float *shares) {
    float top = scores[0], total = 0;
    for (int64_t e = 0; e < count; e++) shares[e] = NOT_CHOSEN, top = scores[e] > top ? scores[e] : top;
    for (int turn = 0; turn < s.chosen; turn++) {
        int64_t best = -1;
        for (int64_t e = 0; e < count; e++)
            if (shares[e] == NOT_CHOSEN && (best < 0 || scores[e] > scores[best])) best = e;
        shares[best] = 0;
    }
    for (int64_t e = 0; e < count; e++) {
        if (s.normalised && shares[e] == NOT_CHOSEN) continue;
        const float weight = __builtin_expf(scores[e] - top);
        total += weight;
        if (shares[e] != NOT_CHOSEN) shares[e] = weight;
    }
    for (int64_t e = 0; e < count; e++)
        if (shares[e] != NOT_CHOSEN) shares[e] /= total;
}

static Matrix expert_of(Matrix all, int64_t expert, int64_t count) {
    const int64_t rows = all.rows / count;
    return (Matrix){all.given, (char *)all.data + expert * rows * all.columns, rows, all.columns};
}

static void add_share(float *y, const float *result, float share, int64_t width) {
    for (int64_t i = 0; i < width; i += LANES)
        store_first(y + i, load_first(y + i, width - i) + load_first(result + i, width - i) * share, width - i);
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    const Matrix x = inputs[0], gates = inputs[1], ups = inputs[2], downs = inputs[3], scores = inputs[4];
    const int64_t count = scores.columns, width = x.columns;
    REQUIRE(scores.given && scores.rows == x.rows && is_size(count), "the scores do not match x");
    REQUIRE(s.chosen > 0 && s.chosen <= count, "a row must choose some of the experts");
    REQUIRE(gates.given && ups.given && downs.given && is_size(width),
            "some weights are missing, or x has no features");
    REQUIRE(!(gates.rows % count || ups.rows % count || downs.rows % count), "the weights do not match the scores");

    Product inner = {{s.format, s.features, SWISH, 1, 0},
                     .x.columns = width,
                     .weights = expert_of(gates, 0, count),
                     .gated = expert_of(ups, 0, count)};
    Product outer = {
        {s.format, width, NO_ACTIVATION, 0, 0}, .x.columns = s.features, .weights = expert_of(downs, 0, count)};
    const char *problem = plan_product(&inner) ?: plan_product(&outer);
    if (problem) return problem;

    float *y, *shares = scratch(call, x.rows * count * sizeof(float));
    float *rows = inner.x.data = outer.y = scratch(call, x.rows * width * sizeof(float));
    inner.y = outer.x.data = scratch(call, x.rows * s.features * sizeof(float));
    inner.staged = outer.staged = scratch(call, x.rows * most(inner.row_bytes, outer.row_bytes));
    REQUIRE(shares && rows && inner.y && inner.staged && make_output(call, width, &y),
            "there is no memory for experts");
    for (int64_t row = 0; row < x.rows; row++) {
        route(s, (float *)scores.data + row * count, count, shares + row * count);
        memset(y + row * width, 0, width * sizeof(float));
    }

    for (int64_t e = 0; e < count; e++) {
        int64_t taken = 0;
        for (int64_t row = 0; row < x.rows; row++)
            if (shares[row * count + e] != NOT_CHOSEN)
                memcpy(rows + taken++ * width, (float *)x.data + row * width, width * sizeof(float));
        if (!(inner.x.rows = outer.x.rows = taken)) continue;
        inner.weights = expert_of(gates, e, count), inner.gated = expert_of(ups, e, count);
        outer.weights = expert_of(downs, e, count);
        expect_weights(call, inner.weights, inner.gated);
        run_product(call, &inner);
        expect_weights(call, outer.weights, outer.gated);
        run_product(call, &outer);
        for (int64_t row = 0, place = 0; row < x.rows; row++)
            if (shares[row * count + e] != NOT_CHOSEN)
                add_share(y + row * width, rows + place++ * width, shares[row * count + e], width);
    }
    return NULL;
}

const Operator experts_operator = {{FLOAT, UINT8, UINT8, UINT8, FLOAT}, run};
