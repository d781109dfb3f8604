// A layer's products, with the norm before them and the bias, activation, residual and rounding after.
#include "activation.h"
#include "tasks.h"

size panel_columns(void) { return PANEL; }
size row_block_bytes(void) { return sizeof(RowBlock); }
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

// Sums that are not rounded: out = sums, or out += gate * sums.
INLINE void store_row(const float *sums, size count, size adds, const float *gate, float *out) {
    if (gate)
        for (size at = 0; at < count; at++) out[at] += gate[at] * sums[at];
    else
        for (size at = 0; at < count; at++) out[at] = adds ? out[at] + sums[at] : sums[at];
}

// x @ weight.T + bias, where `bias` is padded to whole panels. With an activation, `out` is the next
// product's left factor. Without, it is float32 [rows, columns], and is written, or added to through `gate`.
void matmul(const RowBlock *x, size rows, const void *weight, const float *bias, size columns, size depth,
             size activation, size is_gated, size adds, const float *gate, size gate_stride, void *out,
             size threads) {
    if (!rows) return;
    // If the result is rounded, a strip must give exactly one block of it.
    Tasks tasks = plan(rows, parts(columns, PANEL), (is_gated ? 2 : 1) * BLOCK / PANEL, activation, threads);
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
