// A layer's products, with the norm before them and the bias, activation, residual and rounding after.
#include "int16.h"

#define TASK_ROWS 96  // with a strip's sums, they stay in the second-level cache
#define STRIP_STRIDE (2 * BLOCK + LANES)  // not a power of two, or the rows would share the cache's sets

enum Activation { NONE, SILU, GELU_TANH };

size panel_columns(void) { return PANEL; }
size packed_bytes(size columns, size depth) { return factor_bytes(columns, depth); }

// `weight` is [columns, depth].
void pack(const char *weight, size is_bfloat16, size columns, size depth, void *out, size threads) {
    size element = is_bfloat16 ? 2 : 4;
#pragma omp parallel num_threads(threads)
    {
        unsigned state = flush_subnormals();
#pragma omp for
        for (size column = 0; column < columns; column += PANEL)
            for (size at = 0; at < depth; at += BLOCK)
                pack_panel(weight + (column * depth + at) * element, is_bfloat16, depth * element, element,
                           columns - column, least(BLOCK, depth - at),
                           panel_block(out, columns, depth, at / BLOCK, column / PANEL));
        _mm_setcsr(state);
    }
}

// Rounds x [rows, width], after a norm if there is a `gain`. With a stride of 0, all rows share a vector.
void round_rows(const float *x, size rows, size width, double eps, size is_centred, const float *gain,
                size gain_stride, const float *shift, size shift_stride, RowBlock *out, size threads) {
#pragma omp parallel num_threads(threads) if (rows * width > 8192)
    {
        unsigned state = flush_subnormals();
        float values[BLOCK] __attribute__((aligned(64)));
#pragma omp for nowait
        for (size row = 0; row < rows; row++) {
            const float *own = x + row * width;
            float mean = 0, squares = 0;
            if (is_centred) {
#pragma omp simd reduction(+ : mean) simdlen(PANEL)
                for (size at = 0; at < width; at++) mean += own[at];
                mean /= width;
            }
            if (gain) {
#pragma omp simd reduction(+ : squares) simdlen(PANEL)
                for (size at = 0; at < width; at++) squares += (own[at] - mean) * (own[at] - mean);
            }
            float factor = 1 / sqrtf(squares / width + (float)eps);
            for (size first = 0; first < width; first += BLOCK) {
                size count = least(BLOCK, width - first);
                for (size at = 0; at < count; at++) {
                    float value = own[first + at];
                    if (gain) value = (value - mean) * factor * gain[row * gain_stride + first + at];
                    values[at] = shift ? value + shift[row * shift_stride + first + at] : value;
                }
                for (size at = count; at < padded(count); at++) values[at] = 0;
                round_block(values, count, squares_of(values, count), out + first / BLOCK * rows + row);
            }
        }
        _mm_setcsr(state);
    }
}

// Both are x * sigmoid(z).
INLINE floats activated(floats x, size activation) {
    floats power = activation == SILU ? x * -LOG2_E : x * (-2.30220820f - 0.10294324f * x * x);
    return x / (1 + two_to(at_most(splat(126), at_least(splat(-126), power))));
}

// With `is_gated`, each panel is LANES gates and then the LANES values that they scale.
INLINE void activate_and_round(float *sums, size columns, size activation, size is_gated, RowBlock *out) {
    size count = is_gated ? columns / 2 : columns;
    floats squares = {0};
    for (size at = 0; at < count; at += LANES) {
        floats value = activated(AT(sums + (is_gated ? 2 * at : at)), activation);
        if (is_gated) value *= AT(sums + 2 * at + LANES);
        squares += value * value;
        AT(sums + at) = value;
    }
    if (count % PANEL) AT(sums + count) = splat(0);
    round_block(sums, count, sum_of(squares), out);
}

// A product is cut into bands of rows and strips of panels, and each thread takes one task after another.
typedef struct {
    size rows, panels, bands, strip_panels;
    size whole;   // so many tasks are a whole band of a strip
    size pieces;  // each one after those is cut into so many, so that the threads finish together
    size count;
} Tasks;

typedef struct {
    size top, rows, strip, first_panel, end_panel;
} Task;

// If the result is rounded, a strip must give exactly one block of it, from `rounded_panels`.
INLINE Tasks plan(size rows, size panels, size rounded_panels, size threads) {
    Tasks tasks = {rows, panels, parts(rows, TASK_ROWS), rounded_panels ? rounded_panels : BLOCK / PANEL};
    if (!rounded_panels && tasks.bands < 2 * threads)
        tasks.strip_panels = parts(panels, threads * parts(panels, threads * tasks.strip_panels));
    size all = tasks.bands * parts(panels, tasks.strip_panels);
    tasks.whole = all - least(all, threads);
    tasks.pieces = least(4, parts(rows / tasks.bands, 24));
    tasks.count = tasks.whole + (all - tasks.whole) * tasks.pieces;
    return tasks;
}

INLINE Task task_at(const Tasks *tasks, size index) {
    size pieces = index < tasks->whole ? 1 : tasks->pieces;
    size whole = index < tasks->whole ? index : tasks->whole + (index - tasks->whole) / pieces;
    size piece = whole % tasks->bands * pieces + (index - tasks->whole) % pieces;
    size top = piece * tasks->rows / (tasks->bands * pieces);
    size bottom = (piece + 1) * tasks->rows / (tasks->bands * pieces);
    size strip = whole / tasks->bands;
    size first = strip * tasks->strip_panels;
    return (Task){top, bottom - top, strip, first, least(first + tasks->strip_panels, tasks->panels)};
}

// Sums that are not rounded: out = sums, or out += gate * sums.
INLINE void store_row(const float *sums, size count, size adds, const float *gate, float *out) {
    if (gate)
        for (size at = 0; at < count; at++) out[at] += gate[at] * sums[at];
    else
        for (size at = 0; at < count; at++) out[at] = adds ? out[at] + sums[at] : sums[at];
}

// x @ weight.T + bias, where `bias` is padded to whole panels. With an activation, `out` is the next
// product's left factor. Without, it is float32 [rows, columns], and is written, or added to through `gate`.
void product(const RowBlock *x, size rows, const void *weight, const float *bias, size columns, size depth,
             size activation, size is_gated, size adds, const float *gate, size gate_stride, void *out,
             size threads) {
    if (!rows) return;
    size rounded_panels = activation ? (is_gated ? 2 : 1) * BLOCK / PANEL : 0;
    Tasks tasks = plan(rows, parts(columns, PANEL), rounded_panels, threads);
    size blocks = parts(depth, BLOCK);
    size taken = 0;
#pragma omp parallel num_threads(threads) if (rows * columns * depth > 1 << 18)
    {
        unsigned state = flush_subnormals();
        float sums[TASK_ROWS][STRIP_STRIDE] __attribute__((aligned(64)));
        size index = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
        while (index < tasks.count) {
            Task task = task_at(&tasks, index);
            size first = task.first_panel * PANEL;
            size width = least(task.end_panel * PANEL, columns) - first;
            int writes_directly = !activation && !adds && width % PANEL == 0;

            for (size block = 0; block < blocks; block++)
                for (size panel = task.first_panel; panel < task.end_panel; panel++) {
                    // The next task is taken before this one's last panel, to fetch its weights meanwhile.
                    const void *next = NULL;
                    if (panel + 1 < task.end_panel)
                        next = panel_block(weight, columns, depth, block, panel + 1);
                    else if (block + 1 < blocks)
                        next = panel_block(weight, columns, depth, block + 1, task.first_panel);
                    else if ((index = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < tasks.count)
                        next = panel_block(weight, columns, depth, 0, task_at(&tasks, index).first_panel);

                    Sums own = {sums[0] + panel * PANEL - first, STRIP_STRIDE};
                    Sums start = block ? own : (Sums){(float *)bias + panel * PANEL, 0};
                    if (writes_directly && block + 1 == blocks)
                        own = (Sums){(float *)out + task.top * columns + panel * PANEL, columns};
                    multiply_panel(x + block * rows + task.top, task.rows,
                                   panel_block(weight, columns, depth, block, panel),
                                   least(BLOCK, depth - block * BLOCK), start, own, next);
                }

            for (size row = task.top; !writes_directly && row < task.top + task.rows; row++) {
                float *own = sums[row - task.top];
                if (activation)
                    activate_and_round(own, padded(width), activation, is_gated,
                                       (RowBlock *)out + task.strip * rows + row);
                else
                    store_row(own, width, adds, gate ? gate + row * gate_stride + first : NULL,
                              (float *)out + row * columns + first);
            }
        }
        _mm_setcsr(state);
    }
}
