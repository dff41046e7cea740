// Attention over ranges, one tile at a time with a running softmax.
//
// Tiles are stored transposed, so a vector's lanes are different queries. The softmax then needs no sum across lanes,
// and a head may have any size. The queries of a tile are (token, head) pairs
// of one key head, which fills tiles even when a sample has few tokens.
#include <map>
#include <memory>
#include <numeric>

#include "activations.h"
#include "product.h"

namespace {

constexpr int kQueries = 64;  // of a tile
constexpr int kKeys = 32 * kBunch;
constexpr int kRow = kQueries + 16;  // padded, so that the rows of a tile do not share cache sets
constexpr float kHidden = -1e30f;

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

inline void copy_scaled(const float* source, float factor, float* target, Size count) {
  for (Size i = 0; i < count; i += kLanes) store(target + i, load(source + i, count - i) * factor, count - i);
}

struct Problem {
  const float *q, *key_bias;
  const KeyRun* runs;
  Size key_tokens, heads, key_heads, size;
  float scale;
  bool in_bfloat16;
  Size stride = rounded_up(size, 16) | 16;  // of a head in working memory, padded like kRow
  std::unique_ptr<float[]> by_head{new float[2 * key_heads * key_tokens * stride]};

  Size sharing() const { return heads / key_heads; }
  Size key_row() const { return key_heads * size; }
  float* keys(Size head, Size first) const { return &by_head[(head * key_tokens + first) * stride]; }
  float* values(Size head, Size first) const { return keys(key_heads + head, first); }

  // Every tile reads a head's keys again, so they are first brought together.
  void sort_by_head(const float* k, const float* v) const {
#pragma omp parallel for if (key_tokens * key_row() > kWorthThreads)
    for (Size key = 0; key < key_tokens; ++key)
      for (Size head = 0; head < key_heads; ++head) {
        copy_scaled(k + key * key_row() + head * size, 1, keys(head, key), size);
        copy_scaled(v + key * key_row() + head * size, 1, values(head, key), size);
      }
  }
};

// A thread's working memory. Transposed tiles are [head size or keys, kRow]; the others have rows of `stride`.
struct Scratch {
  const Size stride, side = std::max<Size>(kKeys + 16, stride);  // which no side of a factor exceeds
  Buffer room{(3 * stride + 2 * kKeys) * kRow + 2 * kQueries * stride + 2 * side * side};
  float *queries, *upstream, *sums, *scores, *d_scores, *query_rows, *upstream_rows, *left, *right;

  explicit Scratch(Size stride) : stride(stride) {
    float* next = room.data();
    const auto take = [&](Size count) { return (next += count) - count; };
    for (float** tile : {&queries, &upstream, &sums}) *tile = take(stride * kRow);
    for (float** tile : {&scores, &d_scores}) *tile = take(kKeys * kRow);
    for (float** rows : {&query_rows, &upstream_rows}) *rows = take(kQueries * stride);
    for (float** words : {&left, &right}) *words = take(side * side);
  }
};

// The rows of a matrix in pairs, as words.
void pair_rows(const float* source, Size source_row, int rows, int columns, float* target, Size target_row) {
  for (int r = 0; r < rows; r += 2, source += 2 * source_row, target += target_row)
    for (int j = 0; j < columns; j += kLanes)
      put(target + j, Halves::paired(at(source + j), r + 1 < rows ? at(source + source_row + j) : Vec{}));
}

// Kept from call to call, since clearing it takes as long as a small problem does. No result reads what it held.
Scratch& scratch_for(Size stride) {
  static thread_local std::map<Size, Scratch> by_stride;
  return by_stride.try_emplace(stride, stride).first->second;
}

// Up to kQueries (token, head) pairs of one segment and key head.
struct Tile {
  const Problem& problem;
  const Segment& segment;
  Scratch& scratch;
  Size key_head;
  int count, width;
  int32_t token[kQueries];
  Size pair[kQueries];  // index into [tokens, heads]

  Tile(const Problem& p, const Segment& s, Scratch& room, Size head, Size first)
      : problem(p), segment(s), scratch(room), key_head(head) {
    count = std::min<Size>(kQueries, (s.end - s.start) * p.sharing() - first);
    width = rounded_up(count, kLanes);
    for (int i = 0; i < width; ++i) {
      const Size place = first + std::min(i, count - 1);  // spare lanes repeat the last query
      token[i] = s.start + place / p.sharing();
      pair[i] = token[i] * p.heads + head * p.sharing() + place % p.sharing();
    }
  }

  // As `small_product`. The rows of both factors are padded to whole vectors.
  void multiply(Strided a, const float* b, Size b_row, float* c, Size c_row, int rows, int columns, int depth, bool add) const {
    if (!problem.in_bfloat16) return small_product(a, b, b_row, c, c_row, rows, columns, depth, add);
    const int words = (depth + 1) / 2, left_row = rounded_up(a.column == 1 ? words : rows, kLanes);
    float* const left = scratch.left;
    pair_rows(b, b_row, depth, columns, scratch.right, columns);
    if (a.column != 1) pair_rows(a.data, a.column, depth, rows, left, left_row);
    else
      for (int k = 0; k < depth; k += 2 * kLanes)
        for (int r = 0; r < rows; ++r) put(left + r * left_row + k / 2, Halves::along(a.at(r, k), depth - k));
    const Strided narrow = a.column == 1 ? Strided{left, left_row, 1} : Strided{left, 1, left_row};
    small_product<Halves>(narrow, scratch.right, columns, c, c_row, rows, columns, words, add);
  }

  void read(const float* source, float factor, float* rows, float* transposed) const {
    const Size size = problem.size;
    for (int i = 0; i < width; ++i) copy_scaled(source + pair[i] * size, factor, rows + i * scratch.stride, size);
    transpose(rows, scratch.stride, transposed, kRow, width, size);
  }

  void write_sums(const float* factors, float* target) const {
    const Size size = problem.size;
    transpose(scratch.sums, kRow, scratch.query_rows, scratch.stride, size, width);
    for (int i = 0; i < count; ++i)
      copy_scaled(scratch.query_rows + i * scratch.stride, factors[i], target + pair[i] * size, size);
  }

  // Calls visit(first key, keys) for each block of keys that some query sees, with scores[key, query] filled in.
  template <class Visit>
  void each_block(Visit visit) const {
    for (int r = segment.first_run; r < segment.last_run; ++r) {
      const KeyRun& run = problem.runs[r];
      const Size end = std::min<Size>(run.end, Size{token[count - 1]} + run.reach + 1);
      for (Size first = run.start; first < end; first += kKeys) {
        const int keys = std::min<Size>(kKeys, end - first);
        const Strided block{problem.keys(key_head, first), problem.stride, 1};
        multiply(block, scratch.queries, kRow, scratch.scores, kRow, keys, width, problem.size, false);
        for (int j = 0; j < keys; ++j) {
          float* row = scratch.scores + j * kRow;
          if (problem.key_bias && problem.key_bias[first + j] != 0)
            for (int i = 0; i < width; i += kLanes) put(row + i, at(row + i) + problem.key_bias[first + j]);
          for (int i = 0; i < width && Size{token[i]} + run.reach < first + j; ++i) row[i] = -INFINITY;
        }
        for (int j = keys; j % kBunch; ++j) std::fill_n(scratch.scores + j * kRow, width, -INFINITY);
        visit(first, keys);
      }
    }
  }
};

// The same queries against the next few keys.
[[gnu::always_inline]] inline Bunch down_from(const float* cell) {
  return bunch_of([=](int key) { return at(cell + key * kRow); });
}

[[gnu::always_inline]] inline void put_down_from(float* cell, const Bunch& values) {
#pragma GCC unroll 4
  for (int key = 0; key < kBunch; ++key) put(cell + key * kRow, values.at[key]);
}

void forward_tile(const Tile& tile, float* out, float* log_sums) {
  const Problem& p = tile.problem;
  Scratch& s = tile.scratch;
  float peaks[kQueries], sums[kQueries] = {};
  std::fill_n(peaks, kQueries, kHidden);
  std::fill_n(s.sums, p.size * kRow, 0.f);
  tile.read(p.q, p.scale, s.query_rows, s.queries);
  tile.each_block([&](Size first, int keys) {
    float *const scores = s.scores, *const mixed = s.sums;
    for (int i = 0; i < tile.width; i += kLanes) {
      Vec peak = at(peaks + i);
      for (int j = 0; j < keys; ++j) peak = larger(peak, at(scores + j * kRow + i));
      const Vec fade = exponential(bunch_of([&](int) { return at(peaks + i) - peak; })).at[0];
      Vec sum = at(sums + i) * fade;
      for (float* cell = scores + i; cell < scores + keys * kRow; cell += kBunch * kRow) {
        const Bunch weights = exponential(down_from(cell) - peak);
        put_down_from(cell, weights);
        sum += weights.at[0] + weights.at[1] + weights.at[2];
      }
      for (Size d = 0, size = p.size; d < size; ++d) put(mixed + d * kRow + i, at(mixed + d * kRow + i) * fade);
      put(peaks + i, peak);
      put(sums + i, sum);
    }
    const Strided values{p.values(tile.key_head, first), 1, s.stride};
    tile.multiply(values, scores, kRow, mixed, kRow, p.size, tile.width, keys, true);
  });
  for (int i = 0; i < tile.count; ++i) {
    if (log_sums) log_sums[tile.pair[i]] = sums[i] == 0 ? 0 : peaks[i] + std::log(sums[i]);
    sums[i] = sums[i] == 0 ? 0 : 1 / sums[i];
  }
  tile.write_sums(sums, out);
}

struct Gradients {
  const float *out, *log_sums, *d_out;
  float *d_q, *d_k, *d_v;
};

// Adds the tile's share to key_sums and value_sums, whose row 0 belongs to key `base`.
void backward_tile(const Tile& tile, const Gradients& g, float* key_sums, float* value_sums, Size base) {
  const Problem& p = tile.problem;
  Scratch& s = tile.scratch;
  const int columns = rounded_up(p.size, kLanes);
  tile.read(p.q, p.scale, s.query_rows, s.queries);
  tile.read(g.d_out, 1, s.upstream_rows, s.upstream);
  std::fill_n(s.sums, p.size * kRow, 0.f);
  float log_sums[kQueries], centres[kQueries], scales[kQueries];
  for (int i = 0; i < tile.width; ++i) {
    const float *out = g.out + tile.pair[i] * p.size, *d_out = g.d_out + tile.pair[i] * p.size;
    centres[i] = sum_along(p.size, [=](auto read) { return read(out) * read(d_out); });
    log_sums[i] = g.log_sums[tile.pair[i]], scales[i] = p.scale;
  }
  tile.each_block([&](Size first, int keys) {
    float *const weights = s.scores, *const d_scores = s.d_scores;
    const Strided values{p.values(tile.key_head, first), s.stride, 1}, by_column{p.keys(tile.key_head, first), 1, s.stride};
    tile.multiply(values, s.upstream, kRow, d_scores, kRow, keys, tile.width, p.size, false);
    for (int i = 0; i < tile.width; i += kLanes) {
      const Vec log_sum = at(log_sums + i), centre = at(centres + i);
      for (int cell = i; cell < keys * kRow; cell += kBunch * kRow) {
        const Bunch found = exponential(down_from(weights + cell) - log_sum);
        put_down_from(weights + cell, found);
        put_down_from(d_scores + cell, found * (down_from(d_scores + cell) - centre));
      }
    }
    const Size row = (first - base) * columns;
    tile.multiply({weights, kRow, 1}, s.upstream_rows, s.stride, value_sums + row, columns, keys, columns, tile.count, true);
    tile.multiply({d_scores, kRow, 1}, s.query_rows, s.stride, key_sums + row, columns, keys, columns, tile.count, true);
    tile.multiply(by_column, d_scores, kRow, s.sums, kRow, p.size, tile.width, keys, true);
  });
  tile.write_sums(scales, g.d_q);
}

Size covered_tokens(const Segment* first, const Segment* last) {
  return std::accumulate(first, last, Size{0}, [](Size sum, const Segment& s) { return sum + s.end - s.start; });
}

}  // namespace

extern "C" void attention_forward(const float* q, const float* k, const float* v, const float* key_bias, float* out,
                                  float* log_sums, const Segment* segments, const KeyRun* runs, Size segment_count,
                                  Size tokens, Size key_tokens, Size heads, Size key_heads, Size size, double scale,
                                  Size in_bfloat16) {
  const Problem problem{q, key_bias, runs, key_tokens, heads, key_heads, size, float(scale), bool(in_bfloat16)};
  problem.sort_by_head(k, v);
  struct Task {
    Size segment, key_head, first;
  };
  std::vector<Task> tasks;
  for (Size s = 0; s < segment_count; ++s)
    for (Size head = 0; head < key_heads; ++head)
      for (Size first = 0; first < (segments[s].end - segments[s].start) * problem.sharing(); first += kQueries)
        tasks.push_back({s, head, first});
  if (covered_tokens(segments, segments + segment_count) < tokens) std::fill_n(out, tokens * heads * size, 0.f);
#pragma omp parallel
  {
    Scratch& scratch = scratch_for(problem.stride);
#pragma omp for schedule(dynamic)
    for (size_t t = 0; t < tasks.size(); ++t) {
      const Tile tile(problem, segments[tasks[t].segment], scratch, tasks[t].key_head, tasks[t].first);
      forward_tile(tile, out, log_sums);
    }
  }
}

// One task owns all of a group's keys for one key head, so sums need no locks and have a fixed order.
extern "C" void attention_backward(const float* q, const float* k, const float* v, const float* key_bias,
                                   const float* out, const float* log_sums, const float* d_out, float* d_q, float* d_k,
                                   float* d_v, const Segment* segments, const KeyRun* runs, const Group* groups,
                                   Size group_count, Size tokens, Size key_tokens, Size heads, Size key_heads, Size size,
                                   double scale, Size in_bfloat16) {
  const Problem problem{q, key_bias, runs, key_tokens, heads, key_heads, size, float(scale), bool(in_bfloat16)};
  problem.sort_by_head(k, v);
  const Gradients gradients{out, log_sums, d_out, d_q, d_k, d_v};
  const int stride = rounded_up(size, kLanes);
  Size covered_keys = 0;
  for (Size i = 0; i < group_count; ++i) covered_keys += groups[i].end - groups[i].start;
  if (!group_count || covered_tokens(segments, segments + groups[group_count - 1].last_segment) < tokens)
    std::fill_n(d_q, tokens * heads * size, 0.f);
  if (covered_keys < key_tokens)
    for (float* unseen : {d_k, d_v}) std::fill_n(unseen, key_tokens * problem.key_row(), 0.f);
#pragma omp parallel
  {
    Scratch& scratch = scratch_for(problem.stride);
    std::vector<float> key_sums, value_sums;
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < group_count * key_heads; ++task) {
      const Group& group = groups[task / key_heads];
      const Size head = task % key_heads;
      key_sums.assign(Size{group.end - group.start} * stride, 0.f);
      value_sums.assign(key_sums.size(), 0.f);
      for (int s = group.first_segment; s < group.last_segment; ++s)
        for (Size first = 0; first < (segments[s].end - segments[s].start) * problem.sharing(); first += kQueries)
          backward_tile(Tile(problem, segments[s], scratch, head, first), gradients, key_sums.data(),
                        value_sums.data(), group.start);
      for (Size key = group.start; key < group.end; ++key) {
        const Size from = (key - group.start) * stride, to = key * problem.key_row() + head * size;
        std::copy_n(&key_sums[from], size, d_k + to);
        std::copy_n(&value_sums[from], size, d_v + to);
      }
    }
  }
}
