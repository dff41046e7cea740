// Norms and modulation of [samples, cells, width]. A batch norm is a group norm of one sample, a group to a channel.
#include "tables.h"

namespace {

// For each channel, the sum of term(place, channel) over the cells. Short runs are added in float32, and those in double.
template <class Term>
std::vector<double> sums_by_channel(Size cells, Size width, Term term) {
  constexpr Size kRun = 64;
  std::vector<double> totals(width);
  sum_over_shares(totals.data(), width, cells, cells * width > kWorthThreads, [&](Size first, Size last, double* own) {
    std::vector<float> room(width);
    float* const sums = room.data();
    for (Size start = first; start < last; start += kRun) {
      for (Size cell = start; cell < std::min(last, start + kRun); ++cell)
#pragma omp simd
        for (Size c = 0; c < width; ++c) sums[c] += term(cell * width + c, c);
      for (Size c = 0; c < width; ++c) own[c] += sums[c], sums[c] = 0;
    }
  });
  return totals;
}

// means[channel] = the mean of weights * sums over the cells and the channel's group. `weights` may be null.
void group_means(const std::vector<double>& sums, const float* weights, Size cells, Size groups, float* means) {
  const Size width = sums.size(), each = width / groups;
  for (Size first = 0; first < width; first += each) {
    double total = 0;
    for (Size c = first; c < first + each; ++c) total += weights ? weights[c] * sums[c] : sums[c];
    std::fill_n(means + first, each, total / (cells * each));
  }
}

template <class Value>
void fill_cells(float* y, Size cells, Size width, Value value) {
#pragma omp parallel for if (cells * width > kWorthThreads)
  for (Size cell = 0; cell < cells; ++cell)
#pragma omp simd
    for (Size c = 0; c < width; ++c) y[cell * width + c] = value(cell * width + c, c);
}

// The threads share a lone sample. No region may lie around that one, even of one thread: OpenMP would start new threads.
template <class Work>
void each_sample(Size samples, Size elements, Work work) {
  if (samples == 1) return work(0);
#pragma omp parallel for if (samples * elements > kWorthThreads)
  for (Size sample = 0; sample < samples; ++sample) work(sample);
}

std::vector<float> inverse_deviations(const float* variance, Size width, float epsilon) {
  std::vector<float> inverses(width);
  for (Size c = 0; c < width; ++c) inverses[c] = 1 / std::sqrt(variance[c] + epsilon);
  return inverses;
}

}  // namespace

extern "C" {

// `moments` is [samples, 2, width]: for each channel, the mean and the variance of its group.
void group_norm_forward(const float* x, const float* weight, const float* bias, float* y, float* moments, Size samples,
                        Size cells, Size width, Size groups, double epsilon) {
  each_sample(samples, cells * width, [&](Size sample) {
    const float* in = x + sample * cells * width;
    float *mean = moments + sample * 2 * width, *variance = mean + width;
    group_means(sums_by_channel(cells, width, [=](Size i, Size) { return in[i]; }), nullptr, cells, groups, mean);
    const auto square = [=](Size i, Size c) { return (in[i] - mean[c]) * (in[i] - mean[c]); };
    group_means(sums_by_channel(cells, width, square), nullptr, cells, groups, variance);
    const std::vector<float> inverses = inverse_deviations(variance, width, epsilon);
    const float* inverse = inverses.data();
    fill_cells(y + sample * cells * width, cells, width,
               [=](Size i, Size c) { return (in[i] - mean[c]) * inverse[c] * weight[c] + bias[c]; });
  });
}

// Any gradient may be null.
void group_norm_backward(const float* x, const float* weight, const float* moments, const float* d_y, float* d_x,
                         float* d_weight, float* d_bias, Size samples, Size cells, Size width, Size groups, double epsilon) {
  std::vector<std::vector<double>> d_weights(samples), d_biases(samples);
  each_sample(samples, cells * width, [&](Size sample) {
    const float *in = x + sample * cells * width, *slope = d_y + sample * cells * width, *mean = moments + sample * 2 * width;
    const std::vector<float> inverses = inverse_deviations(mean + width, width, epsilon);
    const auto normalized = [=, inverse = inverses.data()](Size i, Size c) { return (in[i] - mean[c]) * inverse[c]; };
    d_biases[sample] = sums_by_channel(cells, width, [=](Size i, Size) { return slope[i]; });
    d_weights[sample] = sums_by_channel(cells, width, [=](Size i, Size c) { return slope[i] * normalized(i, c); });
    if (!d_x) return;
    std::vector<float> room(2 * width);
    float *level = room.data(), *tilt = level + width;
    group_means(d_biases[sample], weight, cells, groups, level);
    group_means(d_weights[sample], weight, cells, groups, tilt);
    fill_cells(d_x + sample * cells * width, cells, width, [=, inverse = inverses.data()](Size i, Size c) {
      return (slope[i] * weight[c] - level[c] - normalized(i, c) * tilt[c]) * inverse[c];
    });
  });
  for (Size sample = 1; sample < samples; ++sample)
    for (Size c = 0; c < width; ++c) d_weights[0][c] += d_weights[sample][c], d_biases[0][c] += d_biases[sample][c];
  if (d_weight) std::copy_n(d_weights[0].data(), width, d_weight);
  if (d_bias) std::copy_n(d_biases[0].data(), width, d_bias);
}

// A batch norm that never changes, as a factor and an addend for each channel.
void frozen_norm(const float* weight, const float* bias, const float* mean, const float* variance, float* scale, float* shift,
                 Size width, double epsilon) {
  for (Size c = 0; c < width; ++c) scale[c] = weight[c] / std::sqrt(variance[c] + float(epsilon)), shift[c] = bias[c] - mean[c] * scale[c];
}

// `table` is [samples, 2, width]: a scale and a shift. Without `has_scale` it is [samples, width], the shift alone.
void film_forward(const float* x, const float* table, float* y, Size samples, Size cells, Size width, Size has_scale) {
#pragma omp parallel for if (samples * cells * width > kWorthThreads)
  for (Size row = 0; row < samples * cells; ++row) {
    const float *scale = table + row / cells * (1 + has_scale) * width, *shift = scale + has_scale * width;
    for (Size c = 0; c < width; ++c) y[row * width + c] = x[row * width + c] * (has_scale ? scale[c] : 1) + shift[c];
  }
}

void film_backward(const float* x, const float* table, const float* d_y, float* d_x, float* d_table, Size samples, Size cells,
                   Size width, Size has_scale) {
#pragma omp parallel for if (samples * cells * width > kWorthThreads)
  for (Size sample = 0; sample < samples; ++sample) {
    const Size start = sample * (1 + has_scale) * width;
    float *d_scale = d_table + start, *d_shift = d_scale + has_scale * width;
    std::fill(d_scale, d_shift + width, 0.f);
    for (Size row = sample * cells; row < (sample + 1) * cells; ++row)
#pragma omp simd
      for (Size c = 0; c < width; ++c) {
        const float slope = d_y[row * width + c];
        d_shift[c] += slope;
        if (has_scale) d_scale[c] += slope * x[row * width + c];
        d_x[row * width + c] = has_scale ? slope * table[start + c] : slope;
      }
  }
}

}  // extern "C"
