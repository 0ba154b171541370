// The activations that Linear and Combine can apply.
#pragma once

#include "vector.h"

typedef enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SWISH, SIGMOID, ACTIVATIONS } Activation;

// Swish is x * sigmoid(alpha * x).
INLINE floats activate(floats x, Activation activation, float alpha) {
    switch (activation) {
    case RELU:
        return larger(0, x);
    case GELU:
        return x * normal_share_below(x);
    case GELU_TANH:
        return x * sigmoid(x * (x * x * 0.0713548163f + 1.59576912f));
    case SWISH:
        return x * sigmoid(alpha * x);
    case SIGMOID:
        return sigmoid(x);
    default:
        return x;
    }
}
