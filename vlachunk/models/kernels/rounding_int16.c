// Both factors of a product, from float32 or bfloat16 to int16.
//
// A scale bounds the Euclidean length of its block. By Cauchy and Schwarz, no sum within a block can then
// pass ROW_LENGTH * COLUMN_LENGTH, which is under 2^31 even after rounding has added 8 to each.
#ifndef INT8

#include "columns.h"

#define ROW_LENGTH 32750.0f  // so that each value fits 16 bits too
#define COLUMN_LENGTH 65400.0f

// For a block whose squares float32 cannot hold: zeros, extremes, NaN and infinity.
static void round_unusual_block(const float *values, size count, RowBlock *out) {
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size at = 0; at < count; at++) squares += (double)values[at] * values[at];
    double scale = sqrt(squares) / ROW_LENGTH;
    memset(out->values, 0, sizeof out->values);
    out->scale = isfinite(scale) ? scale : NAN;
    if (out->scale > 0)
        for (size at = 0; at < count; at++) out->values[at] = lrint(values[at] / scale);
}

void round_block(const float *values, size count, float squares, RowBlock *out) {
    if (!(squares > 1e-28f && squares < 1e36f)) return round_unusual_block(values, count, out);
    float length = sqrtf(squares);
    float gain = ROW_LENGTH / length;
    for (size at = 0; at < count; at += PANEL) {
        ints first = nearest(AT(values + at) * gain);
        ints second = nearest(AT(values + at + LANES) * gain);
        *(ints *)(out->values + at) = narrowed(first, second);
    }
    out->scale = length * (1 / ROW_LENGTH);
}

void pack_panel(const void *source, int is_bfloat16, size column_stride, size depth_stride, size columns,
                size depth, PanelBlock *out) {
    floats values[BLOCK] __attribute__((aligned(64)));
    for (int half = 0; half < 2; half++) {
        read_half_panel(source, is_bfloat16, column_stride, depth_stride, columns, depth, half, values);
        floats largest = splat(1e-30f);
        for (size at = 0; at < depth; at += 2) {
            floats even = (floats)((ints)values[at] & INT32_MAX);
            floats odd = (floats)((ints)values[at + 1] & INT32_MAX);
            largest = at_least(largest, at_least(even, odd));
        }
        // With the largest at 16, neither this factor nor any square leaves float32's range.
        floats factor = 16 / largest;
        floats squares = {0};
        for (size at = 0; at < depth; at += 2) {
            floats even = values[at] * factor;
            floats odd = values[at + 1] * factor;
            squares += even * even + odd * odd;
        }
        floats gain = factor * at_most(splat(32760.0f / 16), COLUMN_LENGTH / SIMD(sqrt_ps)(squares));
        for (size at = 0; at < 2 * words_in(depth); at += 2) {
            ints even = nearest(values[at] * gain);
            ints odd = nearest(values[at + 1] * gain);
            out->words[at / 2][half] = (even & 0xFFFF) | (odd << 16);
        }
        out->scales[half] = 1 / gain;
    }
}

#endif
