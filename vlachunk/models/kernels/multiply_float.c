// The inner loop in float32: a tile of rows times one panel.
#include "integers.h"

// `count` must be a constant, so that the sums stay in registers.
INLINE void multiply_tile(const float *rows, size stride, int count, const float *panel, size depth,
                          int adds, Sums out, const char *next, size next_step) {
    floats tile[TILE_ROWS][2];
#pragma GCC unroll 12
    for (int row = 0; row < count; row++)
        for (int half = 0; half < 2; half++)
            tile[row][half] = adds ? AT(out.first_row + row * out.stride + half * LANES) : splat(0);
#pragma GCC unroll 2
    for (size at = 0; at < depth; at++) {
        __builtin_prefetch(next, 0, 2);
        if (LANES == 16 && count <= 9) __builtin_prefetch(next + 64, 0, 2);  // it may be the only tile
        next += next_step;
        floats left = AT(panel + at * PANEL);
        floats right = AT(panel + at * PANEL + LANES);
#pragma GCC unroll 12
        for (int row = 0; row < count; row++) {
            floats value = splat(rows[row * stride + at]);
            tile[row][0] = add_products_of(tile[row][0], value, left);
            tile[row][1] = add_products_of(tile[row][1], value, right);
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < count; row++)
        for (int half = 0; half < 2; half++)
            AT(out.first_row + row * out.stride + half * LANES) = tile[row][half];
}

#define TILE(COUNT) \
    case COUNT: multiply_tile(rows, stride, COUNT, panel, depth, adds, out, ahead, step); break;

void multiply_float_panel(const float *rows, size stride, size count, const float *panel, size depth,
                          int adds, Sums out, const void *next) {
    int tiles = parts(count, TILE_ROWS);
    // The next panel is fetched evenly over all tiles, so that memory and arithmetic overlap.
    size step = next && tiles ? ((int)sizeof(floats[2]) + tiles - 1) / tiles : 0;
    const char *ahead = next ? next : panel;
    for (; tiles; tiles--) {
        int taken = ((int)count + tiles - 1) / tiles;
        switch (taken) {
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if TILE_ROWS == 12
            TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
        }
        count -= taken;
        rows += taken * stride;
        out.first_row += taken * out.stride;
        ahead += step * depth;
    }
}
