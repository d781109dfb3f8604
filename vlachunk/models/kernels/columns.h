// Reading the columns of a right factor, in float32 or bfloat16, before they are rounded.
#pragma once

#include "integers.h"

// Reads up to LANES columns, one to a lane. Lanes past the last column are zero.
INLINE void read_columns(const char *source, int is_bfloat16, size column_stride, size depth_stride,
                         size columns, size depth, floats *out) {
    ints lane;
    for (int at = 0; at < LANES; at++) lane[at] = at;
    ints is_column = lane < (int32_t)columns;
    ints offsets = (lane & is_column) * (int32_t)column_stride;
    if (is_bfloat16) {
        for (size at = 0; at + 1 < depth; at += 2) {
            ints pair = (ints)gathered(source + at * depth_stride, offsets) & is_column;
            out[at] = (floats)(pair << 16);
            out[at + 1] = (floats)(pair & ~0xFFFF);
        }
        if (depth % 2) {  // a whole lane would be read past the matrix's end
            ints last = {0};
            for (size at = 0; at < least(columns, LANES); at++)
                last[at] = *(const uint16_t *)(source + offsets[at] + (depth - 1) * depth_stride);
            out[depth - 1] = (floats)(last << 16);
        }
    } else if (column_stride == sizeof(float) && columns >= LANES) {
        for (size at = 0; at < depth; at++) out[at] = AT(source + at * depth_stride);
    } else {
        for (size at = 0; at < depth; at++)
            out[at] = (floats)((ints)gathered(source + at * depth_stride, offsets) & is_column);
    }
}

// Reads one half of a panel's block, and pads its depth with zeros to whole words.
INLINE void read_half_panel(const char *source, int is_bfloat16, size column_stride, size depth_stride,
                            size columns, size depth, int half, floats *out) {
    size left = columns - half * LANES;
    source += half * LANES * column_stride;
    if (left > 0) read_columns(source, is_bfloat16, column_stride, depth_stride, left, depth, out);
    for (size at = left > 0 ? depth : 0; at < WORD * words_in(depth); at++) out[at] = splat(0);
}
