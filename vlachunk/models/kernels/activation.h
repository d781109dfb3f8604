// The activation functions, on vectors. NaN stays NaN.
#pragma once

#include "integers.h"

enum Activation { NONE, SILU, GELU_TANH, RELU, MISH };

INLINE floats activated(floats x, size activation) {
    if (activation == NONE) return x;
    if (activation == RELU) return at_least(splat(0), x);
    if (activation == MISH) {
        floats grown = two_to(at_most(splat(30), at_least(splat(-126), x * LOG2_E)));
        floats odds = grown * (grown + 2);
        return x * (odds / (odds + 2));
    }
    // The other two are x * sigmoid(z).
    floats power = activation == SILU ? x * -LOG2_E : x * (-2.30220820f - 0.10294324f * x * x);
    return x / (1 + two_to(at_most(splat(126), at_least(splat(-126), power))));
}
