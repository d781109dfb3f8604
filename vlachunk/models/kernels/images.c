// The layers between convolutions: group norm and max pooling. The channels are a multiple of LANES.
#include "convolution.h"

// x is [batch, pixels, channels]. out = activation(norm(x) + residual) * scale + shift, where the last three
// may be NULL. `scale` is [batch, channels]. `shift` is that too if `shift_pixel_stride` is 0, and else like
// x. `scratch` has room for [batch, 2, channels].
void group_norm(const float *x, size batch, size pixels, size channels, size groups, double eps,
                const float *gain, const float *bias, const float *residual, size activation,
                const float *scale, size scale_stride, const float *shift, size shift_stride,
                size shift_pixel_stride, float *scratch, float *out, size threads) {
    size width = channels / groups;
#pragma omp parallel num_threads(threads) if (batch * pixels * channels > 8192)
    {
        unsigned state = flush_subnormals();
#pragma omp for collapse(2)
        for (size image = 0; image < batch; image++)
            for (size group = 0; group < groups; group++) {
                const float *own = x + image * pixels * channels + group * width;
                float origin = own[0];  // from which to measure, so that a large mean costs no precision
                double total = 0, squares = 0;
                for (size pixel = 0; pixel < pixels; pixel++, own += channels) {
                    float own_total = 0, own_squares = 0;
#pragma omp simd reduction(+ : own_total, own_squares)
                    for (size at = 0; at < width; at++) {
                        own_total += own[at] - origin;
                        own_squares += (own[at] - origin) * (own[at] - origin);
                    }
                    total += own_total;
                    squares += own_squares;
                }
                double mean = total / (pixels * width);
                double variance = squares / (pixels * width) - mean * mean;
                float factor = 1 / sqrt((variance < 0 ? 0 : variance) + eps);
                float *means = scratch + 2 * image * channels, *gains = means + channels;
                for (size at = group * width; at < (group + 1) * width; at++) {
                    means[at] = origin + mean;
                    gains[at] = factor * gain[at];
                }
            }
#pragma omp for collapse(2) nowait
        for (size image = 0; image < batch; image++)
            for (size pixel = 0; pixel < pixels; pixel++) {
                const float *means = scratch + 2 * image * channels, *gains = means + channels;
                size first = (image * pixels + pixel) * channels;
                for (size at = 0; at < channels; at += LANES) {
                    floats value = (AT(x + first + at) - AT(means + at)) * AT(gains + at) + AT(bias + at);
                    if (residual) value += AT(residual + first + at);
                    value = activated(value, activation);
                    if (scale) value *= AT(scale + image * scale_stride + at);
                    if (shift) value += AT(shift + image * shift_stride + pixel * shift_pixel_stride + at);
                    AT(out + first + at) = value;
                }
            }
        _mm_setcsr(state);
    }
}

// The largest of each 3x3 patch, with a stride of 2 and a padding of 1. NaN wins, as it does in torch.
void max_pool(const float *x, size batch, size height, size width, size channels, float *out, size threads) {
    size out_height = parts(height, 2), out_width = parts(width, 2);
#pragma omp parallel for num_threads(threads)
    for (size line = 0; line < batch * out_height; line++) {
        const float *image = x + line / out_height * height * width * channels;
        size middle = line % out_height * 2;
        size lines[3] = {middle ? middle - 1 : 0, middle, least(middle + 1, height - 1)};
        for (size column = 0; column < out_width; column++) {
            size columns[3] = {column ? 2 * column - 1 : 0, 2 * column, least(2 * column + 1, width - 1)};
            for (size at = 0; at < channels; at += LANES) {
                floats largest = splat(-INFINITY);
                ints is_nan = {0};
                for (int i = 0; i < 3; i++)
                    for (int j = 0; j < 3; j++) {
                        floats value = AT(image + (lines[i] * width + columns[j]) * channels + at);
                        largest = at_least(largest, value);
                        is_nan |= value != value;
                    }
                AT(out + (line * out_width + column) * channels + at) = (floats)((ints)largest | is_nan);
            }
        }
    }
}
