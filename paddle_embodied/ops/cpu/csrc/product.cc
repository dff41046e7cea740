// A matrix product for a model's shapes: a few hundred rows, and weights that are not in any cache.
//
// Libraries wait for memory while they pack a block, which costs a third of their time at these shapes. Here the next
// block is fetched during the arithmetic on this one, and factors are rounded as they are packed. Each sum has a fixed
// order, whatever the number of threads.
#include "product.h"

#include <omp.h>

namespace {

constexpr int kPanel = kMicroVectors * kLanes;  // columns that are packed at once
constexpr int kWide = 64;                       // columns that are fetched at once
constexpr int kDeep = 256;                      // words
constexpr int kTall = kLanes == 16 ? 384 : 192;  // rows of the left matrix, which stay in the second-level cache
constexpr int kLeftRow = kDeep + 16;            // padded, so that rows do not share cache sets
constexpr int kLine = 64;                       // bytes
static_assert(kDeep * Shorts::kTerms <= Shorts::kMostTerms);

// Walks the cache lines of a block of a matrix, two at every `period`-th call.
struct Fetcher {
  const char* run = nullptr;
  Size stride = 0;
  int length = 0, runs = 0, done = 0, period = 0;

  Fetcher() = default;
  template <class T>
  Fetcher(View<T> block, Size rows, Size columns, Size calls) : run(reinterpret_cast<const char*>(block.data)) {
    const bool by_row = block.column == 1;
    stride = sizeof(T) * (by_row ? block.row : block.column), runs = by_row ? rows : columns;
    length = sizeof(T) * (by_row ? columns : rows);
    if (stride % kLine || reinterpret_cast<uintptr_t>(run) % kLine) length += kLine;
    period = std::clamp<Size>(calls / (runs * ((length - 1) / (2 * kLine) + 1)), 1, 4);
  }

  // Returns the calls until the next one that fetches.
  [[gnu::always_inline]] int next() {
    if (!runs) return 0;
    __builtin_prefetch(run + done, 0, 2), __builtin_prefetch(run + done + (done + kLine < length ? kLine : 0), 0, 2);
    if ((done += 2 * kLine) >= length) run += stride, done = 0, --runs;
    return period;
  }
};

// A few rows of words times a panel of [words, Vectors], into `result`. Nothing else is here, or the compiler runs out of
// registers. `read` gives the panel's next row.
template <class Kind, int Rows, int Vectors, class Read>
[[gnu::noinline, gnu::flatten]] void sum_tile(const float* a, Size a_row, Read read, Size words, Fetcher& fetcher, Vec* result) {
  Sums<Kind, Rows, Vectors> sums;
  sums.each([](Vec& sum, int, int) { sum = Vec{}; });
  Fetcher own = fetcher;
  const auto step = [&] {
    Vec row[Vectors];
    read(row);
    sums.each([&](Vec& sum, int r, int lane) { sum = Kind::added(sum, splat(a[r * a_row]), row[lane / kLanes]); });
    ++a;
  };
  int wait = 1;
  for (const float* const end = a + words / 2 * 2; a != end; step(), step())
    if (__builtin_expect(!--wait, 0)) wait = own.next();
  if (words % 2) step();
  fetcher = own;
  sums.each([&](Vec& sum, int r, int lane) { result[r * Vectors + lane / kLanes] = sum; });
}

template <int Vectors>
struct Packed {
  const float* panel;
  void operator()(Vec* row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v, panel += kLanes) row[v] = at(panel);
  }
};

// Where a panel's sums go. A row's scale follows its words, if the kind has scales.
struct Target {
  float* c;
  Size c_row;
  Addends start;
  const float* scales;  // of the columns
  int columns;

  template <class Kind, int Vectors>
  void write(const Vec* sums, const float* row_scales, int first, int rows) const {
    const Target own = *this;
    for (Size r = first; r < first + rows; ++r)
#pragma GCC unroll 4
      for (int lane = 0; lane < Vectors * kLanes; lane += kLanes) {
        const Size lanes = lane < (Vectors - 1) * kLanes ? kLanes : own.columns - lane, cell = r * own.c_row + lane;
        Vec sum = *sums++;
        if constexpr (Kind::kIsScaled)
          sum = __builtin_convertvector((Ints)sum, Vec) * row_scales[r * kLeftRow] * load(own.scales + lane, lanes);
        if (own.start.bias) sum += load(own.start.bias + lane, lanes);
        if (own.start.cells) sum += load(own.start.cells + cell, lanes);
        store(own.c + cell, sum, lanes);
      }
  }

  template <int Vectors>
  void fetch(int first, int rows) const {
    for (Size r = first; r < first + rows; ++r)
      for (int lane = 0; lane < Vectors * kLanes; lane += kLine / 4) {
        __builtin_prefetch(c + r * c_row + lane + kLine / 4 - 1, 1);
        if (start.cells && start.cells != c) __builtin_prefetch(start.cells + r * c_row + lane + kLine / 4 - 1);
      }
  }
};

// All rows of a block of the left matrix, of which at least six can be read, times one panel of the right one.
// If `source` lies by row, the first tile packs it into `panel` on its way. Otherwise that is done already.
template <class Kind, int Vectors = kMicroVectors, class T>
void multiply_panel(Strided a, int rows, View<T> source, int depth, float* panel, const Target& target, Fetcher* fetchers) {
  if constexpr (Vectors > 1)
    if (target.columns <= (Vectors - 1) * kLanes)
      return multiply_panel<Kind, Vectors - 1>(a, rows, source, depth, panel, target, fetchers);
  const Size words = (depth + Kind::kTerms - 1) / Kind::kTerms, last_lanes = target.columns - (Vectors - 1) * kLanes;
  const auto packing = [=, from = source.data, stride = source.row, last = source.at(depth - 1, 0)](Vec* row) mutable {
    const T* const second = from == last ? from : from + stride;  // an odd row is paired with itself, and meets a zero
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v, panel += kLanes)
      put(panel, row[v] = Kind::across(from + v * kLanes, second + v * kLanes, v + 1 < Vectors ? kLanes : last_lanes));
    from += Kind::kTerms * stride;
  };
  Vec sums[kMicroRows * Vectors];
  for (int r = 0, count; r < rows; r += count) {
    const bool packs = !r && source.column == 1;
    // Fewer than four rows do not fill the pipeline. So seven or eight are split evenly, and a last tile repeats rows.
    const int left = rows - r, height = packs || (left > 4 && left != 7 && left != 8) ? kMicroRows : 4;
    const int top = std::max(0, std::min(r, rows - height));
    Fetcher& fetcher = fetchers[!fetchers[0].runs];
    count = std::min(left, height);
    target.fetch<Vectors>(r ? r + kMicroRows : 0, r ? count : count + kMicroRows);  // a tile ahead, since it may be shallow
    if (packs) sum_tile<Kind, kMicroRows, Vectors>(a.data, a.row, packing, words, fetcher, sums);
    else if (height == 4) sum_tile<Kind, 4, Vectors>(a.at(top, 0), a.row, Packed<Vectors>{panel}, words, fetcher, sums);
    else sum_tile<Kind, kMicroRows, Vectors>(a.at(top, 0), a.row, Packed<Vectors>{panel}, words, fetcher, sums);
    target.write<Kind, Vectors>(sums + (r - top) * Vectors, a.data + kDeep, r, count);
  }
}

// The words of `lines` lines of `depth` terms, transposed. `ByLine` says whether a line's terms are neighbours in memory.
template <class Kind, bool ByLine, class T>
void pack_transposed(const T* source, Size stride, int lines, int depth, float* target, Size target_row) {
  static constexpr T kZeros[kLanes] = {};
  constexpr int kSquare = kLanes * Kind::kTerms;  // terms
  for (int outer = 0; outer < (ByLine ? lines : depth); outer += ByLine ? kLanes : kSquare)
    for (int inner = 0; inner < (ByLine ? depth : lines); inner += ByLine ? kSquare : kLanes) {
      const int line = ByLine ? outer : inner, term = ByLine ? inner : outer, word = term / Kind::kTerms;
      alignas(64) float square[kLanes * kLanes];
      const auto read = [&](int lines_left, int terms_left) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const int k = i * Kind::kTerms;
          const T* first = source + (outer + (ByLine ? i : k)) * stride + inner;
          if constexpr (ByLine) put(square + i * kLanes, Kind::along(first, i < lines_left ? terms_left : 0));
          else put(square + i * kLanes, Kind::across(first, k + 1 < terms_left ? first + stride : kZeros, k < terms_left ? lines_left : 0));
        }
        transpose_square(square, kLanes, target + (ByLine ? word * target_row + line : line * target_row + word), target_row);
      };
      line + kLanes <= lines && term + kSquare <= depth ? read(kLanes, kSquare) : read(lines - line, depth - term);
    }
}

// A block of the left matrix as rows of words: the block itself if it is that already, or else its copy in `packed`.
template <class Kind>
Strided as_words(Strided a, int rows, int depth, float* packed) {
  if constexpr (Kind::kIsScaled) {
    for (int r = 0; r < rows; ++r) packed[r * kLeftRow + kDeep] = Kind::round_line(a.at(r, 0), depth, packed + r * kLeftRow);
  } else if (a.column != 1) {
    pack_transposed<Kind, false>(a.data, a.column, rows, depth, packed, kLeftRow);
  } else if (Kind::kTerms == 1 && rows >= kMicroRows) {
    return a;
  } else {
    for (int r = 0; r < rows; ++r)
      for (int k = 0; k < depth; k += kLanes * Kind::kTerms)
        put(packed + r * kLeftRow + k / Kind::kTerms, Kind::along(a.at(r, k), depth - k));
  }
  return {packed, kLeftRow, 1};
}

Size evenly(Size total, Size most, Size multiple) {
  const Size parts = (total + most - 1) / most;
  return rounded_up((total + parts - 1) / parts, multiple);
}

struct Room {
  Buffer left{rounded_up(kTall, kLanes) * kLeftRow}, panel{kDeep * kPanel};
};
thread_local Room room;

template <class Kind, class T>
void on_one_thread(Strided a, View<T> b, const float* scales, Addends addends, float* c, Size c_row, Size rows, Size columns,
                   Size depth) {
  float *const packed_left = room.left.data(), *const panel = room.panel.data();
  const Size tall = evenly(rows, kTall, kMicroRows), deep = evenly(depth, kDeep * Kind::kTerms, 16 * Kind::kTerms);
  for (Size r = 0; r < rows; r += tall)
    for (Size k = 0; k < depth; k += deep) {
      const int height = std::min(tall, rows - r), count = std::min(deep, depth - k);
      const Strided left = as_words<Kind>(a.from(r, k), height, count, packed_left);
      const Size later_k = k + deep < depth ? k + deep : 0, later_r = later_k ? r : r + tall;
      const Size calls = (height + kMicroRows - 1) / kMicroRows * (count / Kind::kTerms / 2);  // for each panel
      const auto panels = [](Size width) { return (width + kPanel - 1) / kPanel; };
      Fetcher fetchers[2];  // for the next block of the right matrix, and then for that of the left one
      if (later_r < rows)
        fetchers[1] = {a.from(later_r, later_k), std::min(tall, rows - later_r), std::min(deep, depth - later_k), calls * panels(columns)};
      for (Size j = 0; j < columns; j += kWide) {
        const Size end = std::min(columns, j + kWide), next_j = end % columns, next_k = next_j ? k : later_k;
        if (next_j || later_r < rows)
          fetchers[0] = {b.from(next_k, next_j), std::min(deep, depth - next_k), std::min<Size>(kWide, columns - next_j),
                           calls * panels(end - j)};
        for (Size first = j; first < end; first += kPanel) {
          const int width = std::min<Size>(kPanel, end - first);
          float* const target = c + r * c_row + first;
          if constexpr (!Kind::kIsScaled)
            if (b.column != 1) pack_transposed<Kind, true>(b.at(k, first), b.column, width, count, panel, rounded_up(width, kLanes));
          const Addends start = k ? Addends{nullptr, target} : addends.from(r, first, c_row);
          multiply_panel<Kind>(left, height, b.from(k, first), count, panel,
                               {target, c_row, start, scales ? scales + first : nullptr, width}, fetchers);
        }
      }
    }
}

}  // namespace

template <class Kind, class T>
void product_of(Strided a, View<T> b, Addends addends, float* c, Size c_row, Size rows, Size columns, Size depth,
                const float* scales) {
#pragma omp parallel if (rows * columns * depth > 16 * kWorthThreads)
  {
    // Threads get near-square parts, since each packs all that its part reads.
    const Size threads = omp_get_num_threads(), thread = omp_get_thread_num();
    Size across = 1;
    for (Size option = 2; option <= threads; ++option)
      if (threads % option == 0 && rows * option + columns * threads / option <= rows * across + columns * threads / across)
        across = option;
    const Size wide = rounded_up((columns + across - 1) / across, 16), down = threads / across;
    const Size tall = rounded_up((rows + down - 1) / down, kMicroRows);
    const Size j = thread % across * wide, r = thread / across * tall;
    if (j < columns && r < rows)
      on_one_thread<Kind>(a.from(r, 0), b.from(0, j), scales ? scales + j : nullptr, addends.from(r, j, c_row), c + r * c_row + j,
                          c_row, std::min(tall, rows - r), std::min(wide, columns - j), depth);
  }
}

#define PRODUCT_OF(Kind, T) template void product_of<Kind>(Strided, View<T>, Addends, float*, Size, Size, Size, Size, const float*)
PRODUCT_OF(Floats, float);
PRODUCT_OF(Floats, Half);
PRODUCT_OF(Halves, float);
PRODUCT_OF(Halves, Half);
PRODUCT_OF(Shorts, int8_t);
