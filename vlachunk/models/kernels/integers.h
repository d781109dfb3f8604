// Matrix products in integers. The same source is compiled for int16 and, with INT8 defined, for int8.
//
// The inner dimension is cut into blocks. In each block, every row of the left factor and every column of
// the right one has its own scale. The blocks' sums are added in float32. NaN or infinity in a block makes
// its scale NaN. rounding_int16.c and rounding_int8.c each say why no sum can overflow.
#pragma once

#include <math.h>

#include "simd.h"

#define BLOCK 256
#define PANEL (2 * LANES)  // columns that are multiplied together
#define LOG2_E 1.44269504f

typedef int64_t size;

INLINE size least(size a, size b) { return a < b ? a : b; }
INLINE size parts(size count, size each) { return (count + each - 1) / each; }
INLINE size padded(size count) { return parts(count, PANEL) * PANEL; }

#ifdef INT8
typedef uint8_t Rounded;
#define DEPTH_MULTIPLE 64  // the values that are rotated together
#define ROW_BLOCK_BYTES 320
#else
typedef int16_t Rounded;
#define DEPTH_MULTIPLE 4  // two words, as the inner loop takes two at a time
#define ROW_BLOCK_BYTES 576
#endif
#define WORD (4 / (int)sizeof(Rounded))  // the values in one 32-bit lane, which are multiplied together

// One row's block. A left factor is [blocks][rows] of these.
typedef struct {
    Rounded values[BLOCK];
    float scale;
    char to_cache_line[60];
} RowBlock;
_Static_assert(sizeof(RowBlock) == ROW_BLOCK_BYTES, "the inner loop's assembly relies on it");

// One block of one panel. A right factor is [blocks][panels] of these, with no room for unused words.
typedef struct {
    floats scales[2];
#ifdef INT8
    ints corrections[2];  // to add to each sum, for the offset in the rows' values
#endif
    ints words[][2];
} PanelBlock;

INLINE size words_in(size depth) { return parts(depth, DEPTH_MULTIPLE) * (DEPTH_MULTIPLE / WORD); }
INLINE size panel_bytes(size depth) { return sizeof(PanelBlock) + words_in(depth) * sizeof(floats[2]); }

INLINE size factor_bytes(size columns, size depth) {
    size rest = depth % BLOCK;
    return parts(columns, PANEL) * (depth / BLOCK * panel_bytes(BLOCK) + (rest ? panel_bytes(rest) : 0));
}

INLINE PanelBlock *panel_block(const void *factor, size columns, size depth, size block, size panel) {
    size own_bytes = panel_bytes(least(BLOCK, depth - block * BLOCK));
    return (PanelBlock *)((char *)factor + factor_bytes(columns, block * BLOCK) + panel * own_bytes);
}

// Rounds `count` values, which zeros pad to a whole panel. `squares` is the sum of their squares.
void round_block(const float *values, size count, float squares, RowBlock *out);

// Rounds one block of up to PANEL columns. The strides are in bytes, and one of them is an element's size.
void pack_panel(const void *source, int is_bfloat16, size column_stride, size depth_stride, size columns,
                size depth, PanelBlock *out);

// A panel's float32 sums, for some rows.
typedef struct {
    float *first_row;
    size stride;
} Sums;

// out[row][column] = start[row][column] + rows[row] . panel[column]. Meanwhile it fetches `next`, if given.
void multiply_panel(const RowBlock *rows, size count, const PanelBlock *panel, size depth, Sums start,
                    Sums out, const void *next);

// The same in float32, where the panel is [depth, PANEL]. It writes to `out`, or `adds` to it.
void multiply_float_panel(const float *rows, size stride, size count, const float *panel, size depth,
                          int adds, Sums out, const void *next);

INLINE float squares_of(const float *values, size count) {
    floats even = {0}, odd = {0};
    for (size at = 0; at < count; at += PANEL) {
        even += AT(values + at) * AT(values + at);
        odd += AT(values + at + LANES) * AT(values + at + LANES);
    }
    return sum_of(even + odd);
}
