// A matrix product for a model's shapes: a few hundred rows, and weights that are not in any cache.
//
// Libraries wait for memory while they pack a block, which costs a third of their time at these shapes. Here the next
// blocks are fetched during the arithmetic on this one. Each sum has a fixed order, whatever the number of threads.
#include "product.h"

#include <omp.h>

namespace {

constexpr int kPanel = kMicroVectors * kLanes;  // columns
constexpr int kDepth = 384;                     // the most of one block
constexpr int kLeftRow = kDepth + 16;           // padded, so that rows do not share cache sets
constexpr int kStrip = 8 * kMicroRows;          // rows of the left matrix that are packed at once
constexpr Size kRightFloats = 64 * 1024;        // a block of the right matrix, which stays in the second-level cache
constexpr int kLine = 16;                       // floats
constexpr int kFewRows = 2 * kStrip;            // up to which packing a whole block first costs more than it saves

// Walks the cache lines of a block of a matrix.
struct Fetcher {
  const float* run = nullptr;
  Size stride = 0, length = 0, runs = 0, done = 0;

  Fetcher() = default;
  Fetcher(Strided block, Size rows, Size columns) : run(block.data) {
    const bool by_row = block.column == 1;
    stride = by_row ? block.row : block.column, length = by_row ? columns : rows, runs = by_row ? rows : columns;
  }

  [[gnu::always_inline]] bool next() {
    if (runs <= 0) return false;
    __builtin_prefetch(run + done, 0, 2);
    if ((done += kLine) >= length) run += stride, done = 0, --runs;
    return true;
  }
};

// As panels of [depth, kPanel].
void pack_right(Strided b, int depth, int columns, float* packed) {
  const int whole = columns / kPanel * kPanel;
  if (whole < columns) std::fill_n(packed + whole * depth, depth * kPanel, 0.f);
  if (b.column != 1) {
    for (int j = 0; j < columns; j += kPanel)
      transpose(b.at(0, j), b.column, packed + j * depth, kPanel, std::min(kPanel, columns - j), depth);
    return;
  }
  for (int first = 0; first < depth; first += 8)
    for (int j = 0; j < columns; j += kPanel)
      for (int i = first; i < std::min(depth, first + 8); ++i) {
        float* target = packed + j * depth + i * kPanel;
        if (j == whole) std::copy_n(b.at(i, j), columns - whole, target);
        else
          for (int lane = 0; lane < kPanel; lane += kLanes) put(target + lane, at(b.at(i, j + lane)));
      }
}

// A strip whose rows are dense: the strip itself if they are already, or else its copy in `packed`.
Strided by_rows(Strided a, int rows, int depth, float* packed) {
  if (a.column == 1) return a;
  transpose(a.data, a.column, packed, kLeftRow, depth, rows);
  return {packed, kLeftRow, 1};
}

// With `Packs` it reads the panel from the right matrix itself, and leaves it in `b` for the tiles below.
template <int Rows, bool Packs = false>
[[gnu::noinline]] void tile(const float* a, Size a_row, float* b, int depth, Addends start, float* c, Size c_row, int columns,
                            Fetcher& fetcher, const Strided& unpacked) {
  Sums<Rows, kMicroVectors> sums;
  sums.each([&](Vec& sum, int r, int lane) {
    sum = Vec{};
    __builtin_prefetch(c + r * c_row + lane + kLanes - 1, 1);
    if (start.cells) __builtin_prefetch(start.cells + r * c_row + lane + kLanes - 1);
  });
  Fetcher own = fetcher;
  const float* const end = a + depth;
  if constexpr (Packs) {
    const Size stride = unpacked.row;
    for (const float* source = unpacked.data; a < end; ++a, b += kPanel, source += stride) {
      Vec row[kMicroVectors];
      for (int lane = 0; lane < kPanel; lane += kLine) __builtin_prefetch(source + 8 * stride + lane);
      for (int v = 0; v < kMicroVectors; ++v) put(b + v * kLanes, row[v] = at(source + v * kLanes));
      sums.each([&](Vec& sum, int r, int lane) { add_product(sum, splat(a[r * a_row]), row[lane / kLanes]); });
    }
  }
  for (; a + 4 <= end; a += 4, b += 4 * kPanel) {
    own.next();
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums.add(a + i, a_row, b + i * kPanel);
  }
  for (; a < end; ++a, b += kPanel) sums.add(a, a_row, b);
  fetcher = own;
  if (columns >= kPanel) {
    if (start.bias) sums.each([&](Vec& sum, int, int lane) { sum += at(start.bias + lane); });
    if (start.cells) sums.each([&](Vec& sum, int r, int lane) { sum += at(start.cells + r * c_row + lane); });
    return sums.each([&](Vec& sum, int r, int lane) { put(c + r * c_row + lane, sum); });
  }
  float edge[Rows][kPanel];
  sums.each([&](Vec& sum, int r, int lane) { put(edge[r] + lane, sum); });
  for (int r = 0; r < Rows; ++r)
    for (int j = 0; j < columns; ++j)
      c[r * c_row + j] = edge[r][j] + (start.bias ? start.bias[j] : 0) + (start.cells ? start.cells[r * c_row + j] : 0);
}

constexpr decltype(&tile<1>) kTiles[] = {nullptr, tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};

// The rows of the next tile. Fewer than four do not fill the pipeline, so seven or eight are split evenly.
int tile_height(Size left) { return left == 7 || left == 8 ? 4 : std::min<Size>(kMicroRows, left); }

// All the rows of the left matrix, times one block of the right one.
struct Block {
  Strided a, b;
  Addends start;
  float* c;
  Size c_row, rows;
  int width, depth;

  // Each panel serves all the rows while it is in the first-level cache.
  void by_panels(float* panel, Fetcher next_right) const {
    for (int lane = 0; lane < width; lane += kPanel)
      for (Size r = 0, height; r < rows; r += height) {
        height = tile_height(rows - r);
        (r ? kTiles[height] : tile<kMicroRows, true>)(a.at(r, 0), a.row, panel, depth, start.from(r, lane, c_row),
                                                      c + r * c_row + lane, c_row, kPanel, next_right, b.from(0, lane));
      }
  }

  void by_strips(float* left, float* right, Fetcher next_right, Fetcher left_of_next_block) const {
    pack_right(b, depth, width, right);
    for (Size first = 0; first < rows; first += kStrip) {
      const Size count = std::min<Size>(kStrip, rows - first), after = rows - first - count;
      const Strided strip = by_rows(a.from(first, 0), count, depth, left);
      Fetcher next_left = after ? Fetcher(a.from(first + count, 0), std::min<Size>(kStrip, after), depth) : left_of_next_block;
      if (rows <= kFewRows) next_left = {};  // they are all in cache
      for (Size r = 0, height; r < count; r += height) {
        height = tile_height(count - r);
        for (int lane = 0; lane < width; lane += kPanel) {
          Fetcher& fetcher = next_left.runs > 0 || after > 2 * kStrip ? next_left : next_right;
          kTiles[height](strip.at(r, 0), strip.row, right + lane * depth, depth, start.from(first + r, lane, c_row),
                         c + (first + r) * c_row + lane, c_row, width - lane, fetcher, b);
        }
      }
    }
  }
};

void on_one_thread(Strided a, Strided b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth) {
  static thread_local Buffer left_room(kStrip * kLeftRow), right_room(kRightFloats);
  const auto evenly = [](Size total, Size most, Size multiple) {
    const Size parts = (total + most - 1) / most;
    return rounded_up((total + parts - 1) / parts, multiple);
  };
  // A smaller block is fetched sooner, but a left matrix that lies by column is packed again for each one.
  const Size block_floats = a.column == 1 ? kRightFloats / 2 : kRightFloats;
  const Size deep = evenly(depth, kDepth, 8), wide = evenly(columns, block_floats / deep / kPanel * kPanel, kPanel);
  // The first tile of a panel fetches nothing, so the others must be enough to fetch the next block.
  const bool has_few_rows = rows > 4 * kMicroRows && rows <= kFewRows && a.column == 1 && b.column == 1;
  for (Size j = 0; j < columns; j += wide)
    for (Size k = 0; k < depth; k += deep) {
      const int width = std::min(wide, columns - j), count = std::min(deep, depth - k);
      const Size next_k = k + deep < depth ? k + deep : 0, next_j = next_k ? j : j + wide;
      const Size next_count = std::min(deep, depth - next_k);
      const Addends start = k ? Addends{nullptr, c + j} : addends.from(0, j, c_row);
      const Block block{a.from(0, k), b.from(k, j), start, c + j, c_row, rows, width, count};
      Fetcher next_right;
      if (next_j < columns) next_right = {b.from(next_k, next_j), next_count, std::min(wide, columns - next_j)};
      if (has_few_rows && width % kPanel == 0) block.by_panels(right_room.data(), next_right);
      else
        block.by_strips(left_room.data(), right_room.data(), next_right,
                        {a.from(0, next_k), std::min<Size>(kStrip, rows), next_count});
    }
}

}  // namespace

void product(Strided a, Strided b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth) {
#pragma omp parallel if (rows * columns * depth > 16 * kWorthThreads)
  {
    // Threads get near-square parts, since each packs all that its part reads.
    const Size threads = omp_get_num_threads(), thread = omp_get_thread_num();
    Size across = 1;
    for (Size option = 2; option <= threads; ++option)
      if (threads % option == 0 && rows * option + columns * threads / option <= rows * across + columns * threads / across)
        across = option;
    const Size wide = rounded_up((columns + across - 1) / across, kPanel), down = threads / across;
    const Size tall = rounded_up((rows + down - 1) / down, kMicroRows);
    const Size j = thread % across * wide, r = thread / across * tall;
    if (j < columns && r < rows)
      on_one_thread(a.from(r, 0), b.from(0, j), addends.from(r, j, c_row), c + r * c_row + j, c_row,
                    std::min(tall, rows - r), std::min(wide, columns - j), depth);
  }
}
