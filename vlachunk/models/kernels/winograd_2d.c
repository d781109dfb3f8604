// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// A 6x6 tile of the image and each filter are transformed to 36 points. At each point, the sum over channels
// is a matrix multiplication, and the 36 results are transformed back to 4x4 pixels. That amplifies rounding
// errors, so all of it is in float32. The channels in and out are multiples of PANEL.
#include "convolution.h"

#define POINTS 36
#define STRIP 64  // output channels whose sums are held at once

INLINE void transform_output(const floats in[6], floats out[4]) {
    floats near_even = in[1] + in[2], near_odd = in[1] - in[2];
    floats far_even = in[3] + in[4], far_odd = in[3] - in[4];
    out[0] = in[0] + near_even + far_even;
    out[1] = NEAR * near_odd + FAR * far_odd;
    out[2] = NEAR * NEAR * near_even + FAR * FAR * far_even;
    out[3] = in[5] + NEAR * NEAR * NEAR * near_odd + FAR * FAR * FAR * far_odd;
}

typedef struct {
    size image, top, left;
} Tile;

INLINE Tile tile_at(const Geometry *g, size index) {
    size across = parts(g->width, 4), down = parts(g->height, 4);
    return (Tile){index / across / down, index / across % down * 4, index % across * 4};
}

// Writes each point's channels, with `point_stride` values from one point to the next.
static void read_tile(const Geometry *g, const float *x, Tile tile, const float *zeros, float *out,
                      size point_stride) {
    const float *pixels[6][6];
    for (int i = 0; i < 6; i++)
        for (int j = 0; j < 6; j++) {
            size down = tile.top + i - 1, across = tile.left + j - 1;
            int is_inside = down >= 0 && down < g->height && across >= 0 && across < g->width;
            pixels[i][j] =
                is_inside ? x + ((tile.image * g->height + down) * g->width + across) * g->channels : zeros;
        }
    for (size channel = 0; channel < g->channels; channel += LANES) {
        floats lines[6][6];
        for (int i = 0; i < 6; i++) {
            floats line[6];
            for (int j = 0; j < 6; j++) line[j] = AT(pixels[i][j] + channel);
            transform_input(line, lines[i]);
        }
        for (int j = 0; j < 6; j++) {
            floats column[6], points[6];
            for (int i = 0; i < 6; i++) column[i] = lines[i][j];
            transform_input(column, points);
            for (int i = 0; i < 6; i++) AT(out + (6 * i + j) * point_stride + channel) = points[i];
        }
    }
}

// `sums` has `count` channels at each point. `bias`, `residual` and `out` start at the first of them.
static void write_tile(const Geometry *g, const float *sums, size point_stride, size count, Tile tile,
                       const float *bias, const float *residual, int has_relu, float *out) {
    size height = least(4, g->height - tile.top), width = least(4, g->width - tile.left);
    size corner = (tile.image * g->height + tile.top) * g->width + tile.left;
    for (size channel = 0; channel < count; channel += LANES) {
        floats columns[6][4];
        for (int j = 0; j < 6; j++) {
            floats points[6];
            for (int i = 0; i < 6; i++) points[i] = AT(sums + (6 * i + j) * point_stride + channel);
            transform_output(points, columns[j]);
        }
        for (int i = 0; i < height; i++) {
            floats line[6], pixels[4];
            for (int j = 0; j < 6; j++) line[j] = columns[j][i];
            transform_output(line, pixels);
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) {
                if (j >= width) break;
                size offset = (corner + i * g->width + j) * g->out_channels + channel;
                floats value = pixels[j] + AT(bias + channel);
                if (residual) value += AT(residual + offset);
                AT(out + offset) = has_relu ? activated(value, RELU) : value;
            }
        }
    }
}

// Each task is a band of tiles and a group of output channels.
typedef struct {
    size tiles, bands, groups;
    size input_stride, input_point_stride, sum_point_stride;  // none is a power of two, for the cache's sake
    size scratch;                                             // floats for each thread
} Bands;

INLINE Bands plan_for(const Geometry *g, size threads) {
    Bands plan = {g->batch * parts(g->height, 4) * parts(g->width, 4)};
    // Each band reads all weights, so bands are larger where those are too many for the caches.
    size most_tiles = g->channels * g->out_channels <= 128 * 128 ? 24 : 84;
    plan.bands = parts(plan.tiles, most_tiles);
    plan.groups = plan.bands < 4 * threads ? least(threads, parts(g->out_channels, STRIP)) : 1;
    size band_tiles = least(most_tiles, plan.tiles);
    plan.input_stride = g->channels + 16;
    plan.input_point_stride = (band_tiles * plan.input_stride) | 16;
    plan.sum_point_stride = band_tiles * STRIP + 16;
    plan.scratch = POINTS * (plan.input_point_stride + plan.sum_point_stride) + g->channels;
    return plan;
}

size winograd_scratch_floats(const Geometry *g, size threads) {
    return threads * plan_for(g, threads).scratch;
}

// As `convolve`, with a stride and a padding of 1. `weight` is [panels, POINTS, channels, PANEL].
void winograd_2d(const float *x, const Geometry *g, const float *weight, const float *bias,
                 const float *residual, size has_relu, float *scratch, float *out, size threads) {
    Bands plan = plan_for(g, threads);
    size panel_floats = g->channels * PANEL;
    size strips = parts(g->out_channels, STRIP);
    size threads_started = 0;
#pragma omp parallel num_threads(threads)
    {
        unsigned state = flush_subnormals();
        float *inputs = scratch + __atomic_fetch_add(&threads_started, 1, __ATOMIC_RELAXED) * plan.scratch;
        float *sums = inputs + POINTS * plan.input_point_stride;
        float *zeros = memset(sums + POINTS * plan.sum_point_stride, 0, g->channels * sizeof(float));
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (size band = 0; band < plan.bands; band++)
            for (size group = 0; group < plan.groups; group++) {
                size top = band * plan.tiles / plan.bands;
                size rows = (band + 1) * plan.tiles / plan.bands - top;
                for (size row = 0; row < rows; row++)
                    read_tile(g, x, tile_at(g, top + row), zeros, inputs + row * plan.input_stride,
                              plan.input_point_stride);

                for (size strip = group * strips / plan.groups; strip < (group + 1) * strips / plan.groups;
                     strip++) {
                    size first = strip * STRIP;
                    size panels = least(STRIP, g->out_channels - first) / PANEL;
                    const float *own = weight + first * POINTS * g->channels;
                    for (size point = 0; point < POINTS; point++)
                        for (size panel = 0; panel < panels; panel++) {
                            size next = panel + 1 < panels ? (panel + 1) * POINTS + point : point + 1;
                            Sums out = {sums + point * plan.sum_point_stride + panel * PANEL, STRIP};
                            multiply_float_panel(inputs + point * plan.input_point_stride, plan.input_stride,
                                                 rows, own + (panel * POINTS + point) * panel_floats,
                                                 g->channels, 0, out, own + next * panel_floats);
                        }
                    for (size row = 0; row < rows; row++)
                        write_tile(g, sums + row * STRIP, plan.sum_point_stride, panels * PANEL,
                                   tile_at(g, top + row), bias + first, residual ? residual + first : NULL,
                                   has_relu, out + first);
                }
            }
        _mm_setcsr(state);
    }
}
