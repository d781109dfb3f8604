// Rotary embeddings, and attention with both of its products in int16. The softmax is in float32.
#include "integers.h"

#define TASK_ROWS 48
#define STRIDE (BLOCK + LANES)
#define FAINTEST -40.0f  // a weight, as a power of two of the largest. Its square must not underflow

// A float32 tensor [batch, heads, tokens, head size], whose last dimension is contiguous.
typedef struct {
    float *data;
    size batch_stride, head_stride, token_stride;
} Heads;

INLINE float *token_of(const Heads *heads, size batch, size head, size token) {
    float *first = heads->data + batch * heads->batch_stride + head * heads->head_stride;
    return first + token * heads->token_stride;
}

INLINE void rotate_head(const float *x, const float *cos, const float *sin, size half, float *out) {
    size at = 0;
    for (; at + LANES <= half; at += LANES) {
        floats first = AT(x + at), second = AT(x + half + at);
        AT(out + at) = first * AT(cos + at) + second * AT(sin + at);
        AT(out + half + at) = second * AT(cos + half + at) + first * AT(sin + half + at);
    }
    for (; at < half; at++) {
        out[at] = x[at] * cos[at] + x[half + at] * sin[at];
        out[half + at] = x[half + at] * cos[half + at] + x[at] * sin[half + at];
    }
}

// `projected` is [batch * rows, query heads + 2 * key heads, head size], and `cos` and `sin` have a row for
// each of its own. The queries go to `queries`, which is contiguous.
void rotate(const float *projected, const float *cos, const float *sin, size batch, size rows,
            size query_heads, size key_heads, size head_size, float *queries, const Heads *keys,
            const Heads *values, size threads) {
    size width = (query_heads + 2 * key_heads) * head_size;
#pragma omp parallel for num_threads(threads) if (batch * rows * width > 16384)
    for (size row = 0; row < batch * rows; row++) {
        const float *x = projected + row * width;
        const float *own_cos = cos + row * head_size, *own_sin = sin + row * head_size;
        size request = row / rows, token = row % rows;
        for (size head = 0; head < query_heads; head++, x += head_size)
            rotate_head(x, own_cos, own_sin, head_size / 2, queries + (row * query_heads + head) * head_size);
        for (size head = 0; head < key_heads; head++, x += head_size)
            rotate_head(x, own_cos, own_sin, head_size / 2, token_of(keys, request, head, token));
        for (size head = 0; head < key_heads; head++, x += head_size)
            memcpy(token_of(values, request, head, token), x, head_size * sizeof *x);
    }
}

// For one head's rounded keys and values.
size memory_bytes(size tokens, size head_size) {
    return factor_bytes(tokens, head_size) + factor_bytes(head_size, tokens);
}

// A softmax that takes its row a block at a time. Scores are powers of two.
typedef struct {
    floats total;  // of the weights so far
    float top;     // the highest score so far, whose weight is 1
} Softmax;

// Turns a block of each row's scores into weights, and fades what was mixed so far to match.
INLINE void weigh(float scores[][STRIDE], size rows, size count, Softmax *softmax, float mixed[][STRIDE],
                  size head_size, RowBlock *weights) {
    float squares[TASK_ROWS];
    // In three loops, so that one row's latency hides behind the next row's work.
    for (size row = 0; row < rows; row++) {
        float *own = scores[row];
        for (size at = count; at < padded(count); at++) own[at] = -INFINITY;
        floats top = splat(softmax[row].top);
        for (size at = 0; at < count; at += PANEL)
            top = at_least(top, at_least(AT(own + at), AT(own + at + LANES)));
        float highest = max_of(top);
        floats fade = two_to(at_least(splat(FAINTEST), splat(softmax[row].top - highest)));
        softmax[row].top = highest;
        softmax[row].total *= fade;
        for (size at = 0; at < head_size; at += LANES) AT(mixed[row] + at) *= fade;
    }
    for (size row = 0; row < rows; row++) {
        float *own = scores[row];
        float top = softmax[row].top;
        floats total = softmax[row].total, own_squares = {0};
#pragma GCC unroll 4
        for (size at = 0; at < padded(count); at += LANES) {
            floats weight = two_to(at_least(splat(FAINTEST), AT(own + at) - top));
            total += weight;
            own_squares += weight * weight;
            AT(own + at) = weight;
        }
        softmax[row].total = total;
        squares[row] = sum_of(own_squares);
    }
    for (size row = 0; row < rows; row++) round_block(scores[row], count, squares[row], weights + row);
}

// For rows of one head. `bias` is theirs, and `memory` is that head's.
static void attend_rows(const float *queries, size query_stride, size rows, const char *memory, size tokens,
                        size head_size, const float *bias, size bias_stride, float *out, size out_stride) {
    static float zeros[PANEL];
    float scores[TASK_ROWS][STRIDE] __attribute__((aligned(64)));
    float mixed[TASK_ROWS][STRIDE] __attribute__((aligned(64)));
    RowBlock rounded[TASK_ROWS] __attribute__((aligned(64)));
    RowBlock weights[TASK_ROWS] __attribute__((aligned(64)));
    Softmax softmax[TASK_ROWS];
    const char *values = memory + factor_bytes(tokens, head_size);

    for (size row = 0; row < rows; row++) {
        float *query = scores[row];
        for (size at = 0; at < head_size; at++) query[at] = queries[row * query_stride + at];
        for (size at = head_size; at < padded(head_size); at++) query[at] = 0;
        round_block(query, head_size, squares_of(query, head_size), rounded + row);
        rounded[row].scale *= LOG2_E / sqrtf(head_size);
        softmax[row] = (Softmax){splat(0), -__FLT_MAX__};
        memset(mixed[row], 0, padded(head_size) * sizeof(float));
    }
    for (size first = 0; first < tokens; first += BLOCK) {
        size count = least(BLOCK, tokens - first);
        for (size at = 0; at < count; at += PANEL)
            multiply_panel(rounded, rows, panel_block(memory, tokens, head_size, 0, (first + at) / PANEL),
                           head_size, (Sums){zeros, 0}, (Sums){scores[0] + at, STRIDE}, NULL);
        for (size row = 0; bias && row < rows; row++)
            for (size at = 0; at < count; at++)
                scores[row][at] += LOG2_E * bias[row * bias_stride + first + at];
        weigh(scores, rows, count, softmax, mixed, head_size, weights);
        for (size at = 0; at < head_size; at += PANEL) {
            const PanelBlock *panel = panel_block(values, head_size, tokens, first / BLOCK, at / PANEL);
            Sums own = {mixed[0] + at, STRIDE};
            multiply_panel(weights, rows, panel, count, own, own, NULL);
        }
    }
    for (size row = 0; row < rows; row++) {
        float share = 1 / sum_of(softmax[row].total);
        for (size at = 0; at < head_size; at++) out[row * out_stride + at] = mixed[row][at] * share;
    }
}

// `head_size` is at most BLOCK. `bias` is [batch, 1, rows, tokens], or has no data. `memory` has room for
// every head's, and `out` is [batch, rows, heads, head size].
void attend(const Heads *queries, const Heads *keys, const Heads *values, const Heads *bias, size batch,
            size heads, size rows, size tokens, size head_size, char *memory, float *out, size threads) {
    size each = memory_bytes(tokens, head_size);
    size bands = parts(rows, TASK_ROWS);
#pragma omp parallel num_threads(threads) if (batch * heads * rows * tokens * head_size > 1 << 16)
    {
        unsigned state = flush_subnormals();
#pragma omp for collapse(2) nowait
        for (size head = 0; head < batch * heads; head++)
            for (size first = 0; first < tokens; first += PANEL) {
                const float *own = token_of(keys, head / heads, head % heads, first);
                size count = least(PANEL, tokens - first);
                pack_panel(own, 0, keys->token_stride * sizeof(float), sizeof(float), count, head_size,
                           panel_block(memory + head * each, tokens, head_size, 0, first / PANEL));
            }
#pragma omp for collapse(3)
        for (size head = 0; head < batch * heads; head++)
            for (size first = 0; first < tokens; first += BLOCK)
                for (size column = 0; column < head_size; column += PANEL) {
                    const float *own = token_of(values, head / heads, head % heads, first) + column;
                    char *packed = memory + head * each + factor_bytes(tokens, head_size);
                    size count = least(BLOCK, tokens - first);
                    PanelBlock *panel = panel_block(packed, head_size, tokens, first / BLOCK, column / PANEL);
                    pack_panel(own, 0, sizeof(float), values->token_stride * sizeof(float),
                               head_size - column, count, panel);
                }
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (size head = 0; head < batch * heads; head++)
            for (size band = 0; band < bands; band++) {
                size top = band * rows / bands;
                size request = head / heads;
                attend_rows(token_of(queries, request, head % heads, top), queries->token_stride,
                            (band + 1) * rows / bands - top, memory + head * each, tokens, head_size,
                            bias->data ? token_of(bias, request, 0, top) : NULL, bias->token_stride,
                            out + ((request * rows + top) * heads + head % heads) * head_size,
                            heads * head_size);
            }
        _mm_setcsr(state);
    }
}
