// Winograd's convolution for a stride of 1, forwards and backwards.
//
// A tile of results is out((kernel w) * (in x)), where `*` is a matrix product over the channels at each of a few
// points. A 3 x 3 kernel then takes a quarter of the multiplications. The gradients use the same matrices, transposed.
#pragma once
#include <array>

#include "product.h"
#include "tables.h"
#include "windows.h"

template <int Outs, int Ins>
struct Matrix {
  static constexpr int outs = Outs, ins = Ins;
  float at[Outs][Ins] = {};
};

// Toom and Cook's matrices along one axis, for `Span` results of a kernel of `Taps`. The last point is infinity.
template <int Span, int Taps>
struct Axis {
  static constexpr int span = Span, taps = Taps, points = Span + Taps - 1;
  static constexpr double kPoints[7] = {0, 1, -1, 2, -2, 0.5, -0.5};

  // Row i has the coefficients of the polynomial that is zero at every finite point but the i-th.
  static constexpr Matrix<points, points> in = [] {
    Matrix<points, points> m;
    for (int i = 0; i < points; ++i) {
      m.at[i][0] = 1;
      for (int root = 0; root < points - 1; ++root)
        for (int k = points - 1; k >= 0 && root != i; --k) m.at[i][k] = (k ? m.at[i][k - 1] : 0) - kPoints[root] * m.at[i][k];
    }
    return m;
  }();

  // Row i has the powers of point i. With `Divided`, over the value of that polynomial there.
  template <int Count, bool Divided>
  static constexpr Matrix<points, Count> powers() {
    Matrix<points, Count> m;
    for (int i = 0; i < points - 1; ++i) {
      double value = 1;
      for (int root = 0; Divided && root < points - 1; ++root) value /= root == i ? 1 : kPoints[i] - kPoints[root];
      for (int k = 0; k < Count; ++k, value *= kPoints[i]) m.at[i][k] = value;
    }
    m.at[points - 1][Count - 1] = 1;
    return m;
  }
  static constexpr Matrix<points, Taps> kernel = powers<Taps, true>();
  static constexpr Matrix<points, Span> out = powers<Span, false>();  // transposed
};

// write(i) = the sum of M[i, j] read(j), or with `Back` of M[j, i] read(j). Zeros and ones cost nothing.
template <const auto& M, bool Back, class Read, class Write>
[[gnu::always_inline]] inline void mix(Read read, Write write) {
  constexpr int ins = Back ? M.outs : M.ins, outs = Back ? M.ins : M.outs;
  Vec values[ins];
#pragma GCC unroll 8
  for (int j = 0; j < ins; ++j) values[j] = read(j);
#pragma GCC unroll 8
  for (int i = 0; i < outs; ++i) {
    Vec sum = splat(-0.f);  // to which adding is free
#pragma GCC unroll 8
    for (int j = 0; j < ins; ++j)
      if (const float factor = Back ? M.at[j][i] : M.at[i][j]) sum += factor * values[j];
    write(i, sum);
  }
}

// The same along both axes of a tile, whose cells are numbered by rows.
template <const auto& Down, const auto& Across, bool Back, class Read, class Write>
[[gnu::always_inline]] inline void mix_tile(Read read, Write write) {
  constexpr int rows = Back ? Down.outs : Down.ins, columns = Back ? Across.outs : Across.ins;
  constexpr int width = Back ? Across.ins : Across.outs;
  Vec half[rows][width];
  for (int r = 0; r < rows; ++r)
    mix<Across, Back>([&](int c) { return read(r * columns + c); }, [&](int c, Vec v) { half[r][c] = v; });
  for (int c = 0; c < width; ++c)
    mix<Down, Back>([&](int r) { return half[r][c]; }, [&](int r, Vec v) { write(r * width + c, v); });
}

// One matrix for each point. They are a cache line further apart than they need be, so as not to share cache sets.
struct Planes {
  Size width, stride;
  Scratch room;
  Planes(int points, Size rows, Size width) : width(width), stride(rounded_up(rows * width, 32) + 16), room(points * stride) {}
  float* of(int point, Size row = 0) const { return room.data() + point * stride + row * width; }
};

template <class Down, class Across>
class Tiles {
 public:
  explicit Tiles(const Windows& w)
      : g(w), down((g.size[0] + Down::span - 1) / Down::span), across((g.size[1] + Across::span - 1) / Across::span),
        count(g.images * down * across), batch(batch_size()) {}

  Size products() const { return count * kCount; }

  // Transforming the weights must pay for itself.
  bool suits() const {
    return g.kernel[0] == Down::taps && g.kernel[1] == Across::taps && g.stride[0] * g.stride[1] == 1 &&
           g.padding[0] == Down::taps / 2 && g.padding[1] == Across::taps / 2 && g.inputs % kLanes == 0 &&
           g.outputs % kLanes == 0 && g.count() >= kLeastCells;
  }

  void forward(const float* x, const float* weight, const float* bias, const float* residual, float* y) const {
    const Planes kernels = spread_weights(weight), inputs(kCount, batch, g.inputs), sums(kCount, batch, g.outputs);
    for (Size first = 0; first < count; first += batch) {
      const Size tiles = std::min(batch, count - first);
      spread<Down::in, Across::in>(x, first, tiles, inputs);
#pragma omp parallel for schedule(dynamic)
      for (int point = 0; point < kCount; ++point)
        product({inputs.of(point), g.inputs, 1}, {kernels.of(point), g.outputs, 1}, {}, sums.of(point), g.outputs, tiles,
                g.outputs, g.inputs);
#pragma omp parallel for if (tiles * kCount * g.outputs > kWorthThreads)
      for (Size tile = 0; tile < tiles; ++tile) {
        const auto cells = cells_of<Down::span, Across::span>(first + tile, g.outputs);
        for (Size c = 0; c < g.outputs; c += kLanes) {
          const Vec start = bias ? at(bias + c) : Vec{};
          mix_tile<Down::out, Across::out, true>([&](int point) { return at(sums.of(point, tile) + c); }, [&](int i, Vec v) {
            if (cells[i] >= 0) put(y + cells[i] + c, v + (residual ? start + at(residual + cells[i] + c) : start));
          });
        }
      }
    }
  }

  // Either gradient may be null. d_x starts as zeros.
  void backward(const float* x, const float* weight, const float* d_y, float* d_x, float* d_weight) const {
    const Planes kernels = d_x ? spread_weights(weight) : Planes(0, 0, 0), d_kernels(d_weight ? kCount : 0, g.inputs, g.outputs);
    const Planes inputs(kCount, batch, g.inputs), slopes(kCount, batch, g.outputs);
    for (Size first = 0; first < count; first += batch) {
      const Size tiles = std::min(batch, count - first);
      spread<Down::out, Across::out>(d_y, first, tiles, slopes);
      if (d_weight) spread<Down::in, Across::in>(x, first, tiles, inputs);
#pragma omp parallel for schedule(dynamic)
      for (int point = 0; point < kCount; ++point) {
        const Strided slope{slopes.of(point), g.outputs, 1};
        if (d_weight)
          product({inputs.of(point), 1, g.inputs}, slope, {nullptr, first ? d_kernels.of(point) : nullptr}, d_kernels.of(point),
                  g.outputs, g.inputs, g.outputs, tiles);
        if (d_x) product(slope, {kernels.of(point), 1, g.outputs}, {}, inputs.of(point), g.inputs, tiles, g.inputs, g.outputs);
      }
      if (d_x) add_back(inputs, first, tiles, d_x);
    }
    const Size pairs = d_weight ? g.inputs * g.outputs : 0;
#pragma omp parallel for if (pairs > kWorthThreads)
    for (Size i = 0; i < pairs; i += kLanes)
      mix_tile<Down::kernel, Across::kernel, true>([&](int point) { return at(d_kernels.of(point) + i); },
                                                   [&](int tap, Vec v) { put(d_weight + tap * pairs + i, v); });
  }

 private:
  static constexpr int kCount = Down::points * Across::points;
  static constexpr Size kLeastCells = 128;

  // Narrow layers keep their planes in cache. Wide ones need many tiles for each pass over their weights.
  Size batch_size() const {
    const Size most = std::max<Size>(96, std::min(g.inputs, g.outputs)) * available_threads();
    const Size batches = (count + most - 1) / most;
    return (count + batches - 1) / batches;
  }

  // Where the cells of a tile start in a grid of this width, or -1 outside it. More than `span` are centred on those.
  template <int Rows, int Columns>
  std::array<Size, Rows * Columns> cells_of(Size tile, Size width) const {
    const Size top = tile / across % down * Down::span - (Rows - Down::span) / 2, image = tile / across / down;
    const Size left = tile % across * Across::span - (Columns - Across::span) / 2;
    std::array<Size, Rows * Columns> cells;
    for (Size row = top, i = 0; row < top + Rows; ++row)
      for (Size column = left; column < left + Columns; ++column) {
        const bool is_inside = row >= 0 && row < g.size[0] && column >= 0 && column < g.size[1];
        cells[i++] = is_inside ? ((image * g.size[0] + row) * g.size[1] + column) * width : -1;
      }
    return cells;
  }

  template <const auto& Rows, const auto& Columns>
  void spread(const float* grid, Size first, Size tiles, const Planes& planes) const {
#pragma omp parallel for if (tiles * kCount * planes.width > kWorthThreads)
    for (Size tile = 0; tile < tiles; ++tile) {
      const auto cells = cells_of<Rows.ins, Columns.ins>(first + tile, planes.width);
      for (Size c = 0; c < planes.width; c += kLanes)
        mix_tile<Rows, Columns, false>([&](int i) { return cells[i] < 0 ? Vec{} : at(grid + cells[i] + c); },
                                       [&](int point, Vec v) { put(planes.of(point, tile) + c, v); });
    }
  }

  void add_back(const Planes& planes, Size first, Size tiles, float* grid) const {
    by_channel_shares(g.inputs, tiles * kCount * g.inputs, [&](Size from, Size to) {
      for (Size tile = 0; tile < tiles; ++tile) {
        const auto cells = cells_of<Down::points, Across::points>(first + tile, g.inputs);
        for (Size c = from; c < to; c += kLanes)
          mix_tile<Down::in, Across::in, true>([&](int point) { return at(planes.of(point, tile) + c); }, [&](int i, Vec v) {
            if (cells[i] >= 0) put(grid + cells[i] + c, at(grid + cells[i] + c) + v);
          });
      }
    });
  }

  Planes spread_weights(const float* weight) const {
    Planes kernels(kCount, g.inputs, g.outputs);
    const Size pairs = g.inputs * g.outputs;
#pragma omp parallel for if (pairs > kWorthThreads)
    for (Size i = 0; i < pairs; i += kLanes)
      mix_tile<Down::kernel, Across::kernel, false>([&](int tap) { return at(weight + tap * pairs + i); },
                                                    [&](int point, Vec v) { put(kernels.of(point) + i, v); });
    return kernels;
  }

  const Windows g;
  const Size down, across, count, batch;
};
