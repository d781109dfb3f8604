// Images are float32 [batch, height, width, channels], and contiguous.
#pragma once

#include "activation.h"

typedef struct {
    size batch, height, width, channels;
    size out_height, out_width, out_channels;
    size kernel[2], stride[2], padding[2], dilation[2];  // each down, and then across
} Geometry;
