// What the convolutions share. Images are float32 [batch, height, width, channels], and contiguous.
#pragma once

#include "activation.h"
#include "tasks.h"

#define PATCH_STRIDE (BLOCK + LANES)

typedef struct {
    size batch, height, width, channels;
    size out_height, out_width, out_channels;
    size kernel[2], stride[2], padding[2], dilation[2];  // each down, and then across
} Geometry;

// A packed matrix. In float32 it is [panels, depth, PANEL].
typedef struct {
    const void *data;
    size is_integer, columns, depth;
} Weights;

// Multiplies one block of each row, which zeros pad to a whole panel, by the task's panels. Adds to `sums`.
void multiply_block(float patches[][PATCH_STRIDE], size rows, Weights weights, size block, Task task,
                    Sums sums);

// out = activation(sums + residual)
INLINE void store_pixel(float *sums, size count, const float *residual, size activation, float *out) {
    for (size at = 0; residual && at < count; at++) sums[at] += residual[at];
    for (size at = 0; at + LANES <= count; at += LANES) AT(out + at) = activated(AT(sums + at), activation);
    for (size at = count / LANES * LANES; at < count; at++)
        out[at] = activated(splat(sums[at]), activation)[0];
}

// Winograd's polynomials are evaluated at 0, +-NEAR, +-FAR and infinity, which round less than +-1 and +-2
// do.
#define NEAR 0.625f
#define FAR 1.5f

// From six neighbouring values to the six points.
INLINE void transform_input(const floats in[6], floats out[6]) {
    const float product = NEAR * NEAR * FAR * FAR, sum = NEAR * NEAR + FAR * FAR;
    floats near_even = in[4] - FAR * FAR * in[2], near_odd = in[3] - FAR * FAR * in[1];
    floats far_even = in[4] - NEAR * NEAR * in[2], far_odd = in[3] - NEAR * NEAR * in[1];
    out[0] = in[4] - sum * in[2] + product * in[0];
    out[1] = near_even + NEAR * near_odd;
    out[2] = near_even - NEAR * near_odd;
    out[3] = far_even + FAR * far_odd;
    out[4] = far_even - FAR * far_odd;
    out[5] = in[5] - sum * in[3] + product * in[1];
}
