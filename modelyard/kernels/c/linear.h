// One product, for Linear and for Experts. linear.c gives the formula.
#pragma once

#include "activation.h"
#include "norm.h"
#include "operator.h"

typedef struct {
    int32_t format, features, activation;
    float alpha, epsilon;
} ProductSettings;

typedef struct {
    ProductSettings s;
    Norm norm;
    Matrix x, weights, gated;
    const float *residual, *factors;
    float *y;
    char *staged; // x as the tiles read it: normalised, padded to whole blocks, and rounded if the weights are
    int64_t row_bytes, blocks, row_parts, groups; // a task is one part of the rows times one group of panels
} Product;

// Check the settings and the weights against the width of x, and work out the sizes. It returns what is wrong, or NULL.
const char *plan_product(Product *product);

// `staged` needs `row_bytes` for each row of x.
void run_product(Call *call, Product *product);
