// Attention among the channels of a group. Tensors are [images, tokens, groups, size], and weights [images, groups, size, size].
#include "product.h"

namespace {

// The place of one image's group. Inside a parallel loop, `product` stays on its own thread.
struct Group {
  Size start, row, tokens, size;
  Group(Size task, Size tokens, Size groups, Size size)
      : start((task / groups * tokens * groups + task % groups) * size), row(groups * size), tokens(tokens), size(size) {}

  // target[i, j] = the sum over the tokens of a[token, i] b[token, j]
  void compare(const float* a, const float* b, float* target) const {
    product({a + start, 1, row}, {b + start, row, 1}, {}, target, size, size, size, tokens);
  }
  void mix(const float* x, Strided square, float* target) const {
    product({x + start, row, 1}, square, {}, target + start, row, tokens, size, size);
  }
};

}  // namespace

extern "C" void channel_attention_forward(const float* q, const float* k, const float* v, float* out, float* all_weights,
                                          Size images, Size tokens, Size groups, Size size) {
  const float scale = 1 / std::sqrt(float(tokens));
#pragma omp parallel for
  for (Size task = 0; task < images * groups; ++task) {
    const Group group(task, tokens, groups, size);
    float* weights = all_weights + task * size * size;
    group.compare(q, k, weights);
    for (float* row = weights; row < weights + size * size; row += size) {
      const float peak = *std::max_element(row, row + size);
      float sum = 0;
      for (Size j = 0; j < size; ++j) sum += row[j] = std::exp(std::max((row[j] - peak) * scale, -60.f));
      for (Size j = 0; j < size; ++j) row[j] /= sum;
    }
    group.mix(v, {weights, 1, size}, out);
  }
}

extern "C" void channel_attention_backward(const float* q, const float* k, const float* v, const float* all_weights,
                                           const float* d_out, float* d_q, float* d_k, float* d_v, Size images, Size tokens,
                                           Size groups, Size size) {
  const float scale = 1 / std::sqrt(float(tokens));
#pragma omp parallel for
  for (Size task = 0; task < images * groups; ++task) {
    const Group group(task, tokens, groups, size);
    const float* weights = all_weights + task * size * size;
    std::vector<float> d_scores(size * size);
    group.compare(d_out, v, d_scores.data());
    for (Size i = 0; i < size; ++i) {
      const float* shares = weights + i * size;
      float* row = &d_scores[i * size];
      const float centre = sum_along(size, [=](auto read) { return read(shares) * read(row); });
      for (Size j = 0; j < size; ++j) row[j] = shares[j] * (row[j] - centre) * scale;
    }
    group.mix(d_out, {weights, size, 1}, d_v);
    group.mix(k, {d_scores.data(), 1, size}, d_q);
    group.mix(q, {d_scores.data(), size, 1}, d_k);
  }
}
