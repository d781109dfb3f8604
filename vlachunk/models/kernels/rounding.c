// Both factors of a product, from float32 or bfloat16 to int16.
#include "int16.h"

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

void pack_panel(const void *source, int is_bfloat16, size column_stride, size depth_stride, size columns,
                size depth, PanelBlock *out) {
    floats values[BLOCK] __attribute__((aligned(64)));
    for (int half = 0; half < 2; half++) {
        size left = columns - half * LANES;
        const char *first = (const char *)source + half * LANES * column_stride;
        if (left > 0)
            read_columns(first, is_bfloat16, column_stride, depth_stride, left, depth, values);
        else
            memset(values, 0, depth * sizeof(floats));
        for (size at = depth; at < 2 * pairs_in(depth); at++) values[at] = splat(0);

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
        for (size at = 0; at < 2 * pairs_in(depth); at += 2) {
            ints even = nearest(values[at] * gain);
            ints odd = nearest(values[at + 1] * gain);
            out->pairs[at / 2][half] = (even & 0xFFFF) | (odd << 16);
        }
        out->scales[half] = 1 / gain;
    }
}
