// Any convolution as a matrix multiplication, in integers or float32, with its bias, residual and activation.
//
// Each output pixel is a row, which holds the patch of the image that it reads. A block of those rows is
// gathered just before it is multiplied, so the whole matrix never exists.
#include "convolution.h"

INLINE const void *weights_at(Weights weights, size block, size panel) {
    if (weights.is_integer) return panel_block(weights.data, weights.columns, weights.depth, block, panel);
    return (const float *)weights.data + (panel * weights.depth + block * BLOCK) * PANEL;
}

void multiply_block(float patches[][PATCH_STRIDE], size rows, Weights weights, size block, Task task,
                    Sums sums) {
    RowBlock rounded[TASK_ROWS] __attribute__((aligned(64)));
    float squares[TASK_ROWS];
    size count = least(BLOCK, weights.depth - block * BLOCK);
    if (weights.is_integer) {
        // In two loops, so that one row's latency hides behind the next row's work.
        for (size row = 0; row < rows; row++) squares[row] = squares_of(patches[row], count);
        for (size row = 0; row < rows; row++) round_block(patches[row], count, squares[row], rounded + row);
    }
    int is_last_block = (block + 1) * BLOCK >= weights.depth;
    for (size panel = task.first_panel; panel < task.end_panel; panel++, sums.first_row += PANEL) {
        const void *own = weights_at(weights, block, panel);
        const void *next = panel + 1 < task.end_panel ? weights_at(weights, block, panel + 1)
                           : is_last_block            ? NULL
                                                      : weights_at(weights, block + 1, task.first_panel);
        if (weights.is_integer)
            multiply_panel(rounded, rows, own, count, sums, sums, next);
        else
            multiply_float_panel(patches[0], PATCH_STRIDE, rows, own, count, 1, sums, next);
    }
}

typedef struct {
    const float *image;
    size top, left;  // of its patch, which may lie in the padding
    size out;        // the offset of its output
} Pixel;

// Values of a patch that are adjacent in the image.
typedef struct {
    size down, across;  // from the patch's corner, in rows and in values
    size length;
} Run;

// The batch changes fastest. In a batch of sequences, the rows that read only padding are then adjacent.
INLINE void locate_pixels(const Geometry *g, const float *x, Task task, Pixel *pixels) {
    size image = task.top % g->batch;
    size column = task.top / g->batch % g->out_width;
    size line = task.top / g->batch / g->out_width;
    for (size row = 0; row < task.rows; row++) {
        pixels[row] = (Pixel){x + image * g->height * g->width * g->channels,
                              line * g->stride[0] - g->padding[0], column * g->stride[1] - g->padding[1],
                              ((image * g->out_height + line) * g->out_width + column) * g->out_channels};
        if (++image < g->batch) continue;
        image = 0;
        if (++column < g->out_width) continue;
        column = 0;
        line++;
    }
}

// Cuts `count` values of a patch, from `first` on, into runs. Returns how many there are.
INLINE size find_runs(const Geometry *g, size first, size count, Run *runs) {
    size line = g->kernel[1] * g->channels;
    size longest = g->dilation[1] == 1 ? line : g->channels;
    size found = 0;
    for (size at = first; at < first + count; at += runs[found++].length) {
        size tap = at % line / g->channels;
        runs[found] = (Run){at / line * g->dilation[0], tap * g->dilation[1] * g->channels + at % g->channels,
                            least(longest - at % longest, first + count - at)};
    }
    return found;
}

// For short runs, this is much quicker than a call of memcpy.
INLINE void copy_run(float *out, const float *values, size count) {
    if (count < LANES) {
        for (size at = 0; at < count; at++) out[at] = values[at];
        return;
    }
    for (size at = 0; at + LANES < count; at += LANES) {
        AT(out + at) = AT(values + at);
        __asm__ volatile("");  // or the compiler would call memcpy
    }
    AT(out + count - LANES) = AT(values + count - LANES);
}

// Returns whether any of the values lies inside the image.
INLINE int gather_patch(const Geometry *g, Pixel pixel, const Run *runs, size run_count, float *out) {
    size line = g->width * g->channels;
    int is_inside = 0;
    for (const Run *run = runs; run < runs + run_count; out += run++->length) {
        size down = pixel.top + run->down;
        size across = pixel.left * g->channels + run->across;
        size start = across < 0 ? -across : 0;
        size end = down < 0 || down >= g->height ? 0 : least(run->length, line - across);
        if (end - start < run->length) memset(out, 0, run->length * sizeof *out);
        if (end <= start) continue;
        copy_run(out + start, pixel.image + down * line + across + start, end - start);
        is_inside = 1;
    }
    return is_inside;
}

// Adds the products of one block of the patches to `sums`.
static void add_block(const Geometry *g, const Pixel *pixels, Task task, Weights weights, size block,
                      float sums[][STRIP_STRIDE]) {
    float patches[TASK_ROWS][PATCH_STRIDE] __attribute__((aligned(64)));
    Run runs[BLOCK];
    size count = least(BLOCK, weights.depth - block * BLOCK);
    size run_count = find_runs(g, block * BLOCK, count, runs);

    size top = task.rows, bottom = 0;  // the rows outside these read only padding, and are skipped
    for (size row = 0; row < task.rows; row++) {
        if (count % PANEL) memset(patches[row] + padded(count) - PANEL, 0, sizeof(float[PANEL]));
        if (!gather_patch(g, pixels[row], runs, run_count, patches[row])) continue;
        top = least(top, row);
        bottom = row + 1;
    }
    if (top < bottom)
        multiply_block(patches + top, bottom - top, weights, block, task, (Sums){sums[top], STRIP_STRIDE});
}

// out = activation(convolution(x) + bias + residual). `residual` may be NULL, and `bias` is padded to whole
// panels. Each filter of `weight` was [height, width, channels] before it was packed.
void convolve(const float *x, const Geometry *g, const void *weight, size is_integer, const float *bias,
              const float *residual, size activation, float *out, size threads) {
    Weights weights = {weight, is_integer, g->out_channels, g->kernel[0] * g->kernel[1] * g->channels};
    size rows = g->batch * g->out_height * g->out_width;
    if (!rows) return;
    Tasks tasks = plan(rows, parts(weights.columns, PANEL), 2 * BLOCK / PANEL, 0, threads);
#pragma omp parallel num_threads(threads) if (rows * weights.columns * weights.depth > 1 << 18)
    {
        unsigned state = flush_subnormals();
        float sums[TASK_ROWS][STRIP_STRIDE] __attribute__((aligned(64)));
        Pixel pixels[TASK_ROWS];
#pragma omp for schedule(dynamic) nowait
        for (size index = 0; index < tasks.count; index++) {
            Task task = task_at(&tasks, index);
            size first = task.first_panel * PANEL;
            size width = least(task.end_panel * PANEL, weights.columns) - first;
            locate_pixels(g, x, task, pixels);
            for (size row = 0; row < task.rows; row++) copy_run(sums[row], bias + first, padded(width));
            for (size block = 0; block * BLOCK < weights.depth; block++)
                add_block(g, pixels, task, weights, block, sums);
            for (size row = 0; row < task.rows; row++) {
                size offset = pixels[row].out + first;
                store_pixel(sums[row], width, residual ? residual + offset : NULL, activation, out + offset);
            }
        }
        _mm_setcsr(state);
    }
}
