// Convolution with a stride of 1 and kernels three columns wide, by Winograd's F(4, 3) along each row.
//
// Four outputs take six products where they took twelve. A thread follows a band of rows through the frames, and keeps
// the transformed inputs of the frames that the kernel still covers.
#include <omp.h>

#include "activations.h"
#include "geometry.h"
#include "product.h"

namespace {

constexpr int kSpan = 4, kPoints = 6;  // columns of output in a tile, and the values that a tile is transformed to
constexpr Size kBandRows = 16;
constexpr Size kPanel = 2 * kLanes;  // output channels that are summed at once

struct Problem {
  Geometry g;
  const float *x, *gain, *bias, *residual;
  float* y;
  Size tiles() const { return (g.result[2] + kSpan - 1) / kSpan; }
  Size depth() const { return g.kernel[0] * g.kernel[1] * g.inputs; }
};

// [output, input, frame, row, column] becomes [panel of outputs, point, frame, row, input, lane].
void transform_weights(const Problem& p, const float* weight, float* packed) {
  const Size lines = p.g.kernel[0] * p.g.kernel[1], point = p.depth() * kPanel;
#pragma omp parallel for if (p.g.outputs * p.depth() > kWorthThreads)
  for (Size first = 0; first < p.g.outputs; first += kPanel)
    for (Size input = 0; input < p.g.inputs; ++input)
      for (Size line = 0; line < lines; ++line)
        for (Size lane = 0; lane < std::min(kPanel, p.g.outputs - first); ++lane) {
          const float* w = weight + (((first + lane) * p.g.inputs + input) * lines + line) * 3;
          const float ends = w[0] + w[2], weighted = w[0] / 24 + w[2] / 6;
          const float values[] = {w[0] / 4,             -(ends + w[1]) / 6,   (w[1] - ends) / 6,
                                  weighted + w[1] / 12, weighted - w[1] / 12, w[2]};
          float* target = packed + first / kPanel * kPoints * point + (line * p.g.inputs + input) * kPanel + lane;
          for (int i = 0; i < kPoints; ++i) target[i * point] = values[i];
        }
}

// One thread's inputs as [frame, point, tile, row, channel], and its sums as [point, tile, row, lane].
// The rows that the kernel covers lie end to end, so a product reads one run of each frame.
class Band {
 public:
  explicit Band(const Problem& problem)
      : p(problem), g(problem.g), tiles(p.tiles()), padded(rounded_up(g.inputs, kLanes)),
        tile_floats(rounded_up((kBandRows + g.kernel[1] - 1) * g.inputs + kLanes, 16) | 16),
        sum_floats(kBandRows * tiles * kPanel + 16), inputs(g.kernel[0] * kPoints * tiles * tile_floats),
        sums(kPoints * sum_floats), line((kSpan * tiles + 2 + kBunch) * padded), inverses(g.size[2] + kLanes) {}

  void run(const float* weights, Size clip, Size top, Size rows) {
    for (Size frame = 0, read = 0; frame < g.result[0]; ++frame) {
      const Size first = frame - g.before[0], last = std::min(first + g.kernel[0], g.size[0]);
      for (; read < last; ++read)
        for (Size row = 0; row < rows + g.kernel[1] - 1; ++row) read_row(clip, read, top + row - g.before[1], row);
      for (Size output = 0; output < g.outputs; output += kPanel) {
        for (int point = 0; point < kPoints; ++point) {
          const float* panel = weights + (output / kPanel * kPoints + point) * p.depth() * kPanel;
          multiply(panel, first, last, point, rows, g.outputs - output > kLanes ? kPanel : kLanes);
        }
        for (Size row = 0; row < rows; ++row) write_row((clip * g.result[0] + frame) * g.result[1] + top + row, row, output);
      }
    }
  }

 private:
  float* inputs_of(Size frame, int point) {
    return inputs.data() + (frame % g.kernel[0] * kPoints + point) * tiles * tile_floats;
  }

  // Into `line`, after one pixel of zeros. With a gain, each pixel goes through an RMS norm and SiLU.
  void prepare_line(const float* source) {
    const Size width = g.inputs, pixels = g.size[2];
    float *target = line.data() + padded, *inverse = inverses.data();
    if (p.gain) {
      for (Size i = 0; i < pixels; ++i) {
        Vec squares{};
        for (Size c = 0; c < width; c += kLanes) {
          const Vec value = load(source + i * width + c, width - c);
          squares += value * value;
        }
        inverse[i] = sum_of_lanes(squares);
      }
      for (Size i = 0; i < pixels; ++i) inverse[i] = 1 / std::sqrt(inverse[i] / width + 1e-24f);
    }
    for (Size c = 0; c < width; c += kLanes) {
      const Vec gain = p.gain ? load(p.gain + c, width - c) : Vec{};
      for (Size i = 0; i < pixels; ++i) {
        // The lanes past the last channel are never multiplied, so they may hold the next pixel.
        const Vec value = load(source + i * width + c, (pixels - i) * width - c);
        put(target + i * padded + c, p.gain ? value * gain * inverse[i] : value);
      }
    }
    for (Size i = 0; p.gain && i < pixels * padded; i += kBunch * kLanes) {  // what it overruns is zero, and stays so
      const Bunch values = load_bunch(target + i, kBunch * kLanes);
      Bunch share, slope;
      share_of<kSilu>(values, share, slope);
      store_bunch(target + i, values * share, kBunch * kLanes);
    }
  }

  void read_row(Size clip, Size frame, Size row, Size place) {
    const Size point = tiles * tile_floats;
    if (row < 0 || row >= g.size[1]) std::fill_n(line.data() + padded, g.size[2] * padded, 0.f);
    else prepare_line(p.x + ((clip * g.size[0] + frame) * g.size[1] + row) * g.size[2] * g.inputs);
    for (Size channel = 0; channel < g.inputs; channel += kLanes) {
      const float* source = line.data() + channel;
      float* target = inputs_of(frame, 0) + place * g.inputs + channel;  // the next row writes over any spare lanes
      for (Size left = tiles; left; --left, source += kSpan * padded, target += tile_floats) {
        Vec d[kPoints];
        for (int i = 0; i < kPoints; ++i) d[i] = at(source + i * padded);
        const Vec even = d[4] - 4.f * d[2], odd = d[3] - 4.f * d[1], near_even = d[4] - d[2], near_odd = 2.f * (d[3] - d[1]);
        put(target, 4.f * d[0] - 5.f * d[2] + d[4]);
        put(target + point, even + odd);
        put(target + 2 * point, even - odd);
        put(target + 3 * point, near_even + near_odd);
        put(target + 4 * point, near_even - near_odd);
        put(target + 5 * point, 4.f * d[1] - 5.f * d[3] + d[5]);
      }
    }
  }

  // Of the frames [first, last), of which those below 0 are zeros.
  void multiply(const float* weights, Size first, Size last, int point, Size rows, Size columns) {
    const Size depth = g.kernel[1] * g.inputs, start = std::max<Size>(first, 0);
    float* target = sums.data() + point * sum_floats;
    if (start >= last) std::fill_n(target, sum_floats, 0.f);
    for (Size frame = start; frame < last; ++frame) {
      const float *source = inputs_of(frame, point), *panel = weights + (frame - first) * depth * kPanel;
      for (Size tile = 0; tile < tiles; ++tile)
        small_product({source + tile * tile_floats, g.inputs, 1}, panel, kPanel, target + tile * kBandRows * kPanel, kPanel,
                      rows, columns, depth, frame > start);
    }
  }

  void write_row(Size row, Size place, Size output) {
    const Size columns = g.result[2], outputs = g.outputs, point = sum_floats;
    for (Size channel = output; channel < std::min(output + kPanel, outputs); channel += kLanes) {
      const Size lanes = outputs - channel, start = row * columns * outputs + channel;
      const Vec bias = load(p.bias + channel, lanes);
      const float *m = sums.data() + place * kPanel + channel - output, *residual = p.residual;
      float* y = p.y;
      for (Size column = 0; column < columns; column += kSpan, m += kBandRows * kPanel) {
        const Vec near = at(m + point) + at(m + 2 * point), near_gap = at(m + point) - at(m + 2 * point);
        const Vec far = at(m + 3 * point) + at(m + 4 * point), far_gap = at(m + 3 * point) - at(m + 4 * point);
        const Vec values[] = {at(m) + near + far, near_gap + 2.f * far_gap, near + 4.f * far,
                              near_gap + 8.f * far_gap + at(m + 5 * point)};
        for (Size i = 0; i < kSpan && column + i < columns; ++i) {
          const Size cell = start + (column + i) * outputs;
          store(y + cell, values[i] + (residual ? bias + load(residual + cell, lanes) : bias), lanes);
        }
      }
    }
  }

  const Problem& p;
  const Geometry g;
  const Size tiles, padded, tile_floats, sum_floats;
  Buffer inputs, sums, line, inverses;
};

}  // namespace

// The columns have one zero on each side. `gain` and `residual` may be null.
extern "C" void convolution_by_rows(const float* x, const float* weight, const float* bias, float* y,
                                    const Geometry* geometry, const float* gain, const float* residual) {
  const Problem problem{*geometry, x, gain, bias, residual, y};
  Buffer weights(rounded_up(geometry->outputs, kPanel) * kPoints * problem.depth());
  transform_weights(problem, weight, weights.data());
  // Small frames are cut into lower bands, so that every thread has one.
  const Size rows = geometry->result[1], threads = omp_get_max_threads();
  const Size height = std::min(kBandRows, rounded_up((geometry->clips * rows + threads - 1) / threads, 4));
  const Size bands = (rows + height - 1) / height;
#pragma omp parallel if (geometry->clips * bands > 1)
  {
    Band band(problem);
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < geometry->clips * bands; ++task) {
      const Size top = task % bands * height;
      band.run(weights.data(), task / bands, top, std::min(height, rows - top));
    }
  }
}
