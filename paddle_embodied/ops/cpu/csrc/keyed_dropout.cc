// Dropout whose mask follows from one number for each row and one for each column. See keyed_dropout.py.
#include "activations.h"
#include "product.h"
#include "windows.h"

namespace {

struct Mask {
  const uint32_t *rows, *columns;
  int32_t limit;
  float scale;

  // Of one row. x may be y.
  void apply(Size row, const float* x, float* y, Size count) const {
    const uint32_t code = rows[row], *own = columns;
    const int32_t least = limit;
    const float kept = scale;
#pragma omp simd
    for (Size c = 0; c < count; ++c) y[c] = x[c] * (int32_t(code * own[c]) < least ? 0.f : kept);
  }
};

constexpr Size kQueries = 96;  // whose weights stay in cache

// One head of one sample. Tensors are [samples, tokens, heads, size]. Inside a parallel loop, `product` stays on its thread.
struct Head {
  Size queries, keys, size, row, padded, query_start, key_start;
  const float* bias;
  Mask mask;
  float scale;
  bool in_bfloat16;

  Head(Size task, Size queries, Size keys, Size heads, Size size, const float* key_bias, Mask all, bool in_bfloat16)
      : queries(queries), keys(keys), size(size), row(heads * size), padded(rounded_up(keys, kBunch * kLanes)),
        query_start(task / heads * queries * row + task % heads * size), key_start(task / heads * keys * row + task % heads * size),
        bias(key_bias ? key_bias + task / heads * keys : nullptr),
        mask{all.rows + task / heads * queries, all.columns + task % heads * keys, all.limit, all.scale},
        scale(1 / std::sqrt(float(size))), in_bfloat16(in_bfloat16) {}

  // target[query, key] = the product of a query's row of `by_query` and a key's row of `by_key`
  void compare(const float* by_query, const float* by_key, Size first, Size count, float* target) const {
    product({by_query + query_start + first * row, row, 1}, {by_key + key_start, 1, row}, {}, target, padded, count, keys, size,
            in_bfloat16);
  }
  void mix_keys(const float* weights, const float* by_key, Size first, Size count, float* by_query) const {
    product({weights, padded, 1}, {by_key + key_start, row, 1}, {}, by_query + query_start + first * row, row, count, size, keys,
            in_bfloat16);
  }
  // It adds to what earlier queries gave.
  void mix_queries(const float* weights, const float* by_query, Size first, Size count, float* by_key) const {
    float* target = by_key + key_start;
    product({weights, 1, padded}, {by_query + query_start + first * row, row, 1}, {nullptr, first ? target : nullptr}, target, row,
            keys, size, count, in_bfloat16);
  }

  void softmax(float* scores) const {
    const Size count = keys;
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (Size j = 0; j < count; ++j) peak = std::max(peak, scores[j] = scores[j] * scale + (bias ? bias[j] : 0));
    std::fill(scores + count, scores + padded, -1e30f);
    for (Size j = 0; j < padded; j += kBunch * kLanes)
      store_bunch(scores + j, exponential(load_bunch(scores + j, kBunch * kLanes) - peak), kBunch * kLanes);
    const float inverse = 1 / sum_along(count, [&](auto read) { return read(scores); });
    for (Size j = 0; j < count; ++j) scores[j] *= inverse;
  }
};

}  // namespace

extern "C" {

void keyed_dropout(const float* x, float* y, const uint32_t* rows, const uint32_t* columns, Size limit, double scale, Size count,
                   Size width) {
  const Mask mask{rows, columns, int32_t(limit), float(scale)};
#pragma omp parallel for if (count * width > kWorthThreads)
  for (Size r = 0; r < count; ++r) mask.apply(r, x + r * width, y + r * width, width);
}

void dropped_attention_forward(const float* q, const float* k, const float* v, const float* key_bias, float* out,
                               const uint32_t* rows, const uint32_t* columns, Size limit, double scale, Size in_bfloat16,
                               Size samples, Size queries, Size keys, Size heads, Size size) {
#pragma omp parallel for
  for (Size task = 0; task < samples * heads; ++task) {
    const Head head(task, queries, keys, heads, size, key_bias, {rows, columns, int32_t(limit), float(scale)}, in_bfloat16);
    const Scratch room(kQueries * head.padded);
    for (Size first = 0; first < queries; first += kQueries) {
      const Size count = std::min(kQueries, queries - first);
      head.compare(q, k, first, count, room.data());
      for (Size i = 0; i < count; ++i) {
        float* weights = room.data() + i * head.padded;
        head.softmax(weights);
        head.mask.apply(first + i, weights, weights, keys);
      }
      head.mix_keys(room.data(), v, first, count, out);
    }
  }
}

// The weights are computed again.
void dropped_attention_backward(const float* q, const float* k, const float* v, const float* key_bias, const float* d_out,
                                float* d_q, float* d_k, float* d_v, const uint32_t* rows, const uint32_t* columns, Size limit,
                                double scale, Size in_bfloat16, Size samples, Size queries, Size keys, Size heads, Size size) {
#pragma omp parallel for
  for (Size task = 0; task < samples * heads; ++task) {
    const Head head(task, queries, keys, heads, size, key_bias, {rows, columns, int32_t(limit), float(scale)}, in_bfloat16);
    const Scratch all_weights(kQueries * head.padded), all_slopes(kQueries * head.padded);
    for (Size first = 0; first < queries; first += kQueries) {
      const Size count = std::min(kQueries, queries - first);
      head.compare(q, k, first, count, all_weights.data());
      head.compare(d_out, v, first, count, all_slopes.data());
      for (Size i = 0; i < count; ++i) {
        float *weights = all_weights.data() + i * head.padded, *slopes = all_slopes.data() + i * head.padded;
        head.softmax(weights);
        head.mask.apply(first + i, slopes, slopes, keys);
        const float mean = sum_along(keys, [&](auto read) { return read(weights) * read(slopes); }), factor = head.scale;
#pragma omp simd
        for (Size j = 0; j < keys; ++j) slopes[j] = weights[j] * (slopes[j] - mean) * factor;
        head.mask.apply(first + i, weights, weights, keys);
      }
      head.mix_queries(all_weights.data(), d_out, first, count, d_v);
      head.mix_queries(all_slopes.data(), q, first, count, d_k);
      head.mix_keys(all_slopes.data(), k, first, count, d_q);
    }
  }
}

}  // extern "C"
