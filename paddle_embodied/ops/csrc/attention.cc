// Attention over ranges, one tile at a time with a running softmax.
//
// Tiles are stored transposed, so a vector's lanes are different queries. The softmax then needs no sum across lanes,
// keys and values are read where they lie, and a head may have any size. The queries of a tile are (token, head) pairs
// of one key head, which fills tiles even when a sample has few tokens.
#include <omp.h>

#include <vector>

#include "simd.h"

namespace {

constexpr int kQueries = 64;  // of a tile
constexpr int kKeys = 96;
constexpr int kMicroRows = 6;
constexpr int kMicroVectors = kLanes == 16 ? 4 : 2;  // what fits in the registers
constexpr float kHidden = -1e30f;

struct Strided {
  const float* data;
  Size row, column;
};

template <int Rows, int Vectors>
inline void micro_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int depth, bool add) {
  Vec sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = add ? at(c + r * c_row + v * kLanes) : Vec{};
  for (int i = 0; i < depth; ++i) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(a.data[r * a.row + i * a.column]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * at(b + i * b_row + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) at(c + r * c_row + v * kLanes) = sums[r][v];
}

template <int Vectors>
inline void column_product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int depth, bool add) {
  int r = 0;
  const auto from = [&] { return Strided{a.data + r * a.row, a.row, a.column}; };
  for (; r + kMicroRows <= rows; r += kMicroRows)
    micro_product<kMicroRows, Vectors>(from(), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 4 <= rows; r += 4) micro_product<4, Vectors>(from(), b, b_row, c + r * c_row, c_row, depth, add);
  for (; r + 2 <= rows; r += 2) micro_product<2, Vectors>(from(), b, b_row, c + r * c_row, c_row, depth, add);
  if (r < rows) micro_product<1, Vectors>(from(), b, b_row, c + r * c_row, c_row, depth, add);
}

// c[rows, columns] = or += a[rows, depth] b[depth, columns]. `columns` is a whole number of vectors.
void product(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int columns, int depth, bool add) {
  int j = 0;
  for (; j + kMicroVectors * kLanes <= columns; j += kMicroVectors * kLanes)
    column_product<kMicroVectors>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) column_product<2>(a, b + j, b_row, c + j, c_row, rows, depth, add);
  if (j < columns) column_product<1>(a, b + j, b_row, c + j, c_row, rows, depth, add);
}

inline int whole_vectors(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

// The rows of the tables in core/ranges.py.
struct Segment {
  int32_t start, end, first_run, last_run;
};
struct KeyRun {
  int32_t start, end, reach;
};
struct Group {
  int32_t first_segment, last_segment, start, end;
};

struct Problem {
  const float *q, *k, *v, *key_bias;
  const KeyRun* runs;
  Size heads, key_heads, size;
  float scale;

  Size sharing() const { return heads / key_heads; }
  Size key_row() const { return key_heads * size; }
};

// Up to kQueries (token, head) pairs of one segment and key head.
struct Tile {
  const Problem& problem;
  const Segment& segment;
  Size key_head;
  int count, width;
  int32_t token[kQueries];
  Size pair[kQueries];  // index into [tokens, heads]

  Tile(const Problem& p, const Segment& s, Size head, Size first) : problem(p), segment(s), key_head(head) {
    count = std::min<Size>(kQueries, (s.end - s.start) * p.sharing() - first);
    width = whole_vectors(count);
    for (int i = 0; i < width; ++i) {
      const Size place = first + std::min(i, count - 1);  // spare lanes repeat the last query
      token[i] = s.start + place / p.sharing();
      pair[i] = token[i] * p.heads + head * p.sharing() + place % p.sharing();
    }
  }

  void read_transposed(const float* source, float factor, float* tile) const {
    for (int i = 0; i < width; ++i)
      for (Size d = 0; d < problem.size; ++d) tile[d * kQueries + i] = source[pair[i] * problem.size + d] * factor;
  }

  void write_transposed(const float* tile, const float* factors, float* target) const {
    for (int i = 0; i < count; ++i)
      for (Size d = 0; d < problem.size; ++d) target[pair[i] * problem.size + d] = tile[d * kQueries + i] * factors[i];
  }

  void read_rows(const float* source, float factor, float* rows, int stride) const {
    for (int i = 0; i < count; ++i)
      for (Size d = 0; d < problem.size; ++d) rows[i * stride + d] = source[pair[i] * problem.size + d] * factor;
  }

  const float* head_of(const float* keys_or_values, Size key) const {
    return keys_or_values + key * problem.key_row() + key_head * problem.size;
  }

  // Calls visit(first key, keys) with scores[key, query] filled in, for each block of keys that some query sees.
  template <class Visit>
  void each_block(const float* queries, float* scores, Visit visit) const {
    for (int r = segment.first_run; r < segment.last_run; ++r) {
      const KeyRun& run = problem.runs[r];
      const Size end = std::min<Size>(run.end, Size{token[count - 1]} + run.reach + 1);
      for (Size first = run.start; first < end; first += kKeys) {
        const int keys = std::min<Size>(kKeys, end - first);
        const Strided block{head_of(problem.k, first), problem.key_row(), 1};
        product(block, queries, kQueries, scores, kQueries, keys, width, problem.size, false);
        for (int j = 0; j < keys; ++j) {
          float* row = scores + j * kQueries;
          if (problem.key_bias)
            for (int i = 0; i < width; i += kLanes) at(row + i) += problem.key_bias[first + j];
          for (int i = 0; i < width && Size{token[i]} + run.reach < first + j; ++i) row[i] = -INFINITY;
        }
        visit(first, keys);
      }
    }
  }
};

void forward_tile(const Tile& tile, float* scratch, float* out, float* log_sums) {
  const Problem& p = tile.problem;
  float *queries = scratch, *mixed = queries + p.size * kQueries, *scores = mixed + p.size * kQueries;
  float peaks[kQueries], sums[kQueries] = {};
  std::fill_n(peaks, kQueries, kHidden);
  std::fill_n(mixed, p.size * kQueries, 0.f);
  tile.read_transposed(p.q, p.scale, queries);
  tile.each_block(queries, scores, [&](Size first, int keys) {
    for (int i = 0; i < tile.width; i += kLanes) {
      Vec peak = at(peaks + i);
      for (int j = 0; j < keys; ++j) peak = larger(peak, at(scores + j * kQueries + i));
      const Vec fade = exponential(at(peaks + i) - peak);
      Vec sum = at(sums + i) * fade;
      for (int j = 0; j < keys; ++j) {
        Vec& score = at(scores + j * kQueries + i);
        sum += score = exponential(score - peak);
      }
      for (Size d = 0; d < p.size; ++d) at(mixed + d * kQueries + i) *= fade;
      at(peaks + i) = peak;
      at(sums + i) = sum;
    }
    product({tile.head_of(p.v, first), 1, p.key_row()}, scores, kQueries, mixed, kQueries, p.size, tile.width, keys, true);
  });
  for (int i = 0; i < tile.count; ++i) {
    log_sums[tile.pair[i]] = sums[i] == 0 ? 0 : peaks[i] + std::log(sums[i]);
    sums[i] = sums[i] == 0 ? 0 : 1 / sums[i];
  }
  tile.write_transposed(mixed, sums, out);
}

struct Gradients {
  const float *out, *log_sums, *d_out;
  float *d_q, *d_k, *d_v;
};

// Adds the tile's share to key_sums and value_sums, whose row 0 belongs to key `base`.
void backward_tile(const Tile& tile, const Gradients& g, float* scratch, float* key_sums, float* value_sums, Size base) {
  const Problem& p = tile.problem;
  const int stride = whole_vectors(p.size);
  const Size area = stride * kQueries;
  float *queries = scratch, *upstream = scratch + area, *d_queries = scratch + 2 * area;
  float *query_rows = scratch + 3 * area, *upstream_rows = scratch + 4 * area;
  float *weights = scratch + 5 * area, *d_scores = weights + kKeys * kQueries;
  tile.read_transposed(p.q, p.scale, queries);
  tile.read_transposed(g.d_out, 1, upstream);
  tile.read_rows(p.q, p.scale, query_rows, stride);
  tile.read_rows(g.d_out, 1, upstream_rows, stride);
  std::fill_n(d_queries, area, 0.f);
  float log_sums[kQueries], centres[kQueries], scales[kQueries];
  for (int i = 0; i < tile.width; ++i) {
    const float *out = g.out + tile.pair[i] * p.size, *d_out = g.d_out + tile.pair[i] * p.size;
    float centre = 0;
#pragma omp simd reduction(+ : centre)
    for (Size d = 0; d < p.size; ++d) centre += out[d] * d_out[d];
    centres[i] = centre, log_sums[i] = g.log_sums[tile.pair[i]], scales[i] = p.scale;
  }
  tile.each_block(queries, weights, [&](Size first, int keys) {
    const Strided values{tile.head_of(p.v, first), p.key_row(), 1};
    product(values, upstream, kQueries, d_scores, kQueries, keys, tile.width, p.size, false);
    for (int j = 0; j < keys; ++j)
      for (int i = 0; i < tile.width; i += kLanes) {
        Vec &weight = at(weights + j * kQueries + i), &d_score = at(d_scores + j * kQueries + i);
        weight = exponential(weight - at(log_sums + i));
        d_score = weight * (d_score - at(centres + i));
      }
    const Size row = (first - base) * stride;
    product({weights, kQueries, 1}, upstream_rows, stride, value_sums + row, stride, keys, stride, tile.count, true);
    product({d_scores, kQueries, 1}, query_rows, stride, key_sums + row, stride, keys, stride, tile.count, true);
    const Strided transposed_keys{tile.head_of(p.k, first), 1, p.key_row()};
    product(transposed_keys, d_scores, kQueries, d_queries, kQueries, p.size, tile.width, keys, true);
  });
  tile.write_transposed(d_queries, scales, g.d_q);
}

}  // namespace

extern "C" void attention_forward(const float* q, const float* k, const float* v, const float* key_bias, float* out,
                                  float* log_sums, const Segment* segments, const KeyRun* runs, Size segment_count,
                                  Size tokens, Size heads, Size key_heads, Size size, double scale) {
  const Problem problem{q, k, v, key_bias, runs, heads, key_heads, size, float(scale)};
  struct Task {
    Size segment, key_head, first;
  };
  std::vector<Task> tasks;
  for (Size s = 0; s < segment_count; ++s)
    for (Size head = 0; head < key_heads; ++head)
      for (Size first = 0; first < (segments[s].end - segments[s].start) * problem.sharing(); first += kQueries)
        tasks.push_back({s, head, first});
  std::fill_n(out, tokens * heads * size, 0.f);
#pragma omp parallel
  {
    std::vector<float> scratch((2 * size + kKeys) * kQueries);
#pragma omp for schedule(dynamic)
    for (size_t t = 0; t < tasks.size(); ++t) {
      const Tile tile(problem, segments[tasks[t].segment], tasks[t].key_head, tasks[t].first);
      forward_tile(tile, scratch.data(), out, log_sums);
    }
  }
}

// One task owns all of a group's keys for one key head, so sums need no locks and have a fixed order.
extern "C" void attention_backward(const float* q, const float* k, const float* v, const float* key_bias,
                                   const float* out, const float* log_sums, const float* d_out, float* d_q, float* d_k,
                                   float* d_v, const Segment* segments, const KeyRun* runs, const Group* groups,
                                   Size group_count, Size tokens, Size key_tokens, Size heads, Size key_heads, Size size,
                                   double scale) {
  const Problem problem{q, k, v, key_bias, runs, heads, key_heads, size, float(scale)};
  const Gradients gradients{out, log_sums, d_out, d_q, d_k, d_v};
  const int stride = whole_vectors(size);
  std::fill_n(d_q, tokens * heads * size, 0.f);
  std::fill_n(d_k, key_tokens * problem.key_row(), 0.f);
  std::fill_n(d_v, key_tokens * problem.key_row(), 0.f);
#pragma omp parallel
  {
    std::vector<float> scratch((5 * stride + 2 * kKeys) * kQueries), key_sums, value_sums;
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < group_count * key_heads; ++task) {
      const Group& group = groups[task / key_heads];
      const Size head = task % key_heads;
      key_sums.assign(Size{group.end - group.start} * stride, 0.f);
      value_sums.assign(key_sums.size(), 0.f);
      for (int s = group.first_segment; s < group.last_segment; ++s)
        for (Size first = 0; first < (segments[s].end - segments[s].start) * problem.sharing(); first += kQueries)
          backward_tile(Tile(problem, segments[s], head, first), gradients, scratch.data(), key_sums.data(),
                        value_sums.data(), group.start);
      for (Size key = group.start; key < group.end; ++key) {
        const Size from = (key - group.start) * stride, to = key * problem.key_row() + head * size;
        std::copy_n(&key_sums[from], size, d_k + to);
        std::copy_n(&value_sums[from], size, d_v + to);
      }
    }
  }
}
