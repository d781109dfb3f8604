// Both factors of a product, from float32 or bfloat16 to int8.
//
// Each group of 64 values is first rotated by a Hadamard matrix. That leaves their products' sum as it was,
// and spreads an outlier over the group, so that the other values keep their precision. A scale then takes
// the largest value of its block to 127.
//
// VNNI multiplies unsigned bytes by signed ones, so the rows have 128 added. It widens each product to 32
// bits, and a block's sum is at most 256 * 255 * 127, so nothing can saturate or overflow.
#ifdef INT8

#include "columns.h"

#define GROUP DEPTH_MULTIPLE
#define VECTORS (GROUP / LANES)
#define LARGEST 127.0f
#define OFFSET 128
#define TINY 1e-35f
#define UNDO_SHRINKING 8.0f  // the rotation below is an orthogonal one divided by this, so it cannot overflow

typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

// Without these signs, equal values would all be rotated into one. With them, they stay equal in size.
INLINE float first_factor(int place) { return (__builtin_parity(place & place >> 3) ? -1.0f : 1.0f) / GROUP; }

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

// The Hadamard transform of `count` vectors, in each lane by itself.
INLINE void mix_vectors(floats *x, int count) {
#pragma GCC unroll 6
    for (int stride = 1; stride < count; stride *= 2)
#pragma GCC unroll 8
        for (int at = 0; at < count; at++) {
            if (at & stride) continue;
            floats first = x[at], second = x[at + stride];
            x[at] = first + second;
            x[at + stride] = first - second;
        }
}

// The Hadamard transform of one vector's lanes.
INLINE floats mix_lanes(floats x) {
#pragma GCC unroll 4
    for (int stride = 1; stride < LANES; stride *= 2) {
        ints partners;
        floats signs;
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) {
            partners[lane] = lane ^ stride;
            signs[lane] = lane & stride ? -1 : 1;
        }
        x = x * signs + permuted(x, partners);
    }
    return x;
}

// Rotates the group that starts at `values`, of which only `count` may be read.
INLINE void rotate_group(const float *values, size count, floats out[VECTORS]) {
#pragma GCC unroll 8
    for (int vector = 0; vector < VECTORS; vector++) {
        floats factors;
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) factors[lane] = first_factor(vector * LANES + lane);
        out[vector] = vector * LANES < count ? mix_lanes(AT(values + vector * LANES) * factors) : splat(0);
    }
    mix_vectors(out, VECTORS);
}

void round_block(const float *values, size count, float squares, RowBlock *out) {
    floats rotated[BLOCK / LANES] __attribute__((aligned(64)));
    floats largest = splat(TINY);
    floats zero_or_nan = {0};  // NaN or infinity in a group spoils all of its rotated values
    size groups = parts(count, GROUP);
    for (size group = 0; group < groups; group++) {
        floats own[VECTORS];
        rotate_group(values + group * GROUP, count - group * GROUP, own);
        zero_or_nan += own[0] * 0;
#pragma GCC unroll 8
        for (int vector = 0; vector < VECTORS; vector++) {
            largest = at_least(largest, magnitude(own[vector]));
            rotated[group * VECTORS + vector] = own[vector];
        }
    }
    float top = max_of(largest);
    float gain = LARGEST / top;
    for (size vector = 0; vector < groups * VECTORS; vector++)
        ((bytes *)out->values)[vector] = __builtin_convertvector(nearest(rotated[vector] * gain + OFFSET), bytes);
    out->scale = top * (UNDO_SHRINKING / LARGEST) + zero_or_nan[0];
}

void pack_panel(const void *source, int is_bfloat16, size column_stride, size depth_stride, size columns,
                size depth, PanelBlock *out) {
    floats values[BLOCK] __attribute__((aligned(64)));
    size count = WORD * words_in(depth);
    for (int half = 0; half < 2; half++) {
        read_half_panel(source, is_bfloat16, column_stride, depth_stride, columns, depth, half, values);
        for (size at = 0; at < count; at++) values[at] *= first_factor(at % GROUP);
        floats zero_or_nan = {0};
        for (size at = 0; at < count; at += GROUP) {
            mix_vectors(values + at, GROUP);
            zero_or_nan += values[at] * 0;
        }
        floats largest = splat(TINY);
        for (size at = 0; at < count; at++) largest = at_least(largest, magnitude(values[at]));

        floats gain = LARGEST / largest;
        ints total = {0};
        for (size at = 0; at < count; at += WORD) {
            ints word = {0};
            for (int byte = 0; byte < WORD; byte++) {
                ints value = nearest(values[at + byte] * gain);
                total += value;
                word |= (value & 0xFF) << 8 * byte;
            }
            out->words[at / WORD][half] = word;
        }
        out->corrections[half] = -OFFSET * total;
        out->scales[half] = largest * (UNDO_SHRINKING / LARGEST) + zero_or_nan;
    }
}

#endif
