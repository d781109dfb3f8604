// Convolutions of sequences with a kernel of 5, by Winograd's F(2, 5), which needs 6 multiplications for 10.
//
// Six input rows are transformed to six points. At each point, the sum over channels is a matrix
// multiplication, and the six results are transformed back to two rows. In one dimension that amplifies
// rounding errors little, so it may run in int16. The input channels are a multiple of BLOCK.
#include "convolution.h"

#define POINTS 6
#define MAX_TILES 16  // whose sums are held at once

// Transforms one block of the channels, for the tile that gives the rows from `first` on.
INLINE void read_tile(const Geometry *g, const float *sequence, size first, size tile,
                      float patches[][MAX_TILES][PATCH_STRIDE]) {
    static const float zeros[BLOCK];
    const float *rows[POINTS];
    for (int i = 0; i < POINTS; i++) {
        size row = first + i - 2;
        rows[i] = row >= 0 && row < g->width ? sequence + row * g->channels : zeros;
    }
    for (size at = 0; at < BLOCK; at += LANES) {
        floats values[POINTS], points[POINTS];
        for (int i = 0; i < POINTS; i++) values[i] = AT(rows[i] + at);
        transform_input(values, points);
        for (int i = 0; i < POINTS; i++) AT(patches[i][tile] + at) = points[i];
    }
}

// Leaves the tile's two rows in the place of its first two points.
INLINE void transform_output(float sums[][MAX_TILES][STRIP_STRIDE], size tile, size count,
                             const float *bias) {
    for (size at = 0; at < count; at += LANES) {
        floats points[POINTS];
        for (int i = 0; i < POINTS; i++) points[i] = AT(sums[i][tile] + at);
        floats odd = NEAR * (points[1] - points[2]) + FAR * (points[3] - points[4]);
        AT(sums[0][tile] + at) =
            AT(bias + at) + points[0] + (points[1] + points[2]) + (points[3] + points[4]);
        AT(sums[1][tile] + at) = AT(bias + at) + odd + points[5];
    }
}

// As `convolve`, with a kernel of 1x5, a stride of 1 and a padding of 2. Each filter of `weight` was
// [channels / BLOCK, POINTS, BLOCK] before it was packed.
void winograd_1d(const float *x, const Geometry *g, const void *weight, size is_integer, const float *bias,
                 const float *residual, size activation, float *out, size threads) {
    Weights weights = {weight, is_integer, g->out_channels, POINTS * g->channels};
    size per_sequence = parts(g->width, 2);
    size tiles = g->batch * g->height * per_sequence;
    size bands = parts(tiles, MAX_TILES);
    size panels = parts(weights.columns, PANEL);
    size strips = threads * parts(panels, threads * 2 * BLOCK / PANEL);
#pragma omp parallel num_threads(threads)
    {
        unsigned state = flush_subnormals();
        float sums[POINTS][MAX_TILES][STRIP_STRIDE] __attribute__((aligned(64)));
        float patches[POINTS][MAX_TILES][PATCH_STRIDE] __attribute__((aligned(64)));
#pragma omp for collapse(2) nowait
        for (size strip = 0; strip < strips; strip++)
            for (size band = 0; band < bands; band++) {
                size top = band * tiles / bands;
                Task task = {top, (band + 1) * tiles / bands - top, strip, strip * panels / strips,
                             (strip + 1) * panels / strips};
                size first = task.first_panel * PANEL;
                size width = least(task.end_panel * PANEL, weights.columns) - first;
                if (width <= 0) continue;
                for (int point = 0; point < POINTS; point++)
                    memset(sums[point], 0, task.rows * sizeof sums[0][0]);

                for (size block = 0; block < g->channels / BLOCK; block++) {
                    for (size tile = 0; tile < task.rows; tile++) {
                        const float *sequence = x + (top + tile) / per_sequence * g->width * g->channels;
                        read_tile(g, sequence + block * BLOCK, (top + tile) % per_sequence * 2, tile,
                                  patches);
                    }
                    for (int point = 0; point < POINTS; point++)
                        multiply_block(patches[point], task.rows, weights, block * POINTS + point, task,
                                       (Sums){sums[point][0], STRIP_STRIDE});
                }

                for (size tile = 0; tile < task.rows; tile++) {
                    size row = (top + tile) % per_sequence * 2;
                    size offset = ((top + tile) / per_sequence * g->width + row) * weights.columns + first;
                    transform_output(sums, tile, width, bias + first);
                    for (int i = 0; i < least(2, g->width - row); i++, offset += weights.columns)
                        store_pixel(sums[i][tile], width, residual ? residual + offset : NULL, activation,
                                    out + offset);
                }
            }
        _mm_setcsr(state);
    }
}
