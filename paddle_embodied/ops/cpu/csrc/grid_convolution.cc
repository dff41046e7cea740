// Trainable convolution and pooling of channels-last grids. The weight is [rows, columns, inputs, outputs].
#include "tables.h"
#include "tiles.h"

namespace {

// Calls work(tiles) and returns true, if Winograd's method suits this convolution. It computes in float32, since its
// transforms would magnify any rounding. Along one axis it saves too little to beat a product in bfloat16.
template <class Work>
bool by_tiles(const Windows& g, Mode mode, Work work) {
  if (mode.has_narrow_weight() || (mode.in_bfloat16() && g.kernel[0] == 1)) return false;
  const auto attempt = [&](const auto& tiles) { return tiles.suits() && (work(tiles), true); };
  const Tiles<Axis<3, 3>, Axis<3, 3>> small(g);
  const Tiles<Axis<4, 3>, Axis<4, 3>> large(g);
  return (small.products() < large.products() ? attempt(small) : attempt(large)) || attempt(Tiles<Axis<1, 1>, Axis<4, 5>>(g));
}

// Any other convolution is a product of its windows' values, which are laid out for a batch of windows at a time.
struct Patches {
  const Windows& g;
  const Size depth = g.taps() * g.inputs;
  const Size batch = std::min(g.count(), std::max<Size>(384, g.outputs) * available_threads());
  const Scratch room{batch * depth};

  void read(const float* x, Size first, Size count) const {
#pragma omp parallel for if (count * depth > kWorthThreads)
    for (Size window = 0; window < count; ++window) {
      float *const patch = room.data() + window * depth, *filled = patch;
      g.for_runs(first + window, [&](Size tap, Size cell, Size taps) {
        std::fill(filled, patch + tap * g.inputs, 0.f);
        filled = std::copy_n(x + cell * g.inputs, taps * g.inputs, patch + tap * g.inputs);
      });
      std::fill(filled, patch + depth, 0.f);
    }
  }

  void add_to(float* x, Size first, Size count) const {
    by_channel_shares(g.inputs, count * depth, [&](Size from, Size to) {
      for (Size window = 0; window < count; ++window)
        g.for_runs(first + window, [&](Size tap, Size cell, Size taps) {
          const float* source = room.data() + window * depth + tap * g.inputs;
          for (float* target = x + cell * g.inputs; taps--; source += g.inputs, target += g.inputs)
#pragma omp simd
            for (Size c = from; c < to; ++c) target[c] += source[c];
        });
    });
  }
};

void forward(Mode mode, const float* x, const float* weight, const float* bias, const float* residual, float* y, const Windows& g) {
  if (by_tiles(g, mode, [&](const auto& tiles) { tiles.forward(x, weight, bias, residual, y); })) return;
  const Patches patches{g};
  for (Size first = 0; first < g.count(); first += patches.batch) {
    const Size count = std::min(patches.batch, g.count() - first);
    patches.read(x, first, count);
    mode.multiply({patches.room.data(), patches.depth, 1}, weight, 0, g.outputs, 1,
                  Addends{bias, residual}.from(first, 0, g.outputs), y + first * g.outputs, g.outputs, count, g.outputs, patches.depth);
  }
}

void backward(Mode mode, const float* x, const float* weight, const float* d_y, float* d_x, float* d_weight, const Windows& g) {
  if (d_x) std::fill_n(d_x, g.cells() * g.inputs, 0.f);
  if (by_tiles(g, mode, [&](const auto& tiles) { tiles.backward(x, weight, d_y, d_x, d_weight); })) return;
  const Patches patches{g};
  float* const room = patches.room.data();
  for (Size first = 0; first < g.count(); first += patches.batch) {
    const Size count = std::min(patches.batch, g.count() - first), depth = patches.depth;
    const Strided slopes{d_y + first * g.outputs, g.outputs, 1};
    if (d_weight) {
      patches.read(x, first, count);
      product({room, 1, depth}, slopes, {nullptr, first ? d_weight : nullptr}, d_weight, g.outputs, depth, g.outputs, count,
              mode.in_bfloat16());
    }
    if (d_x) {
      mode.multiply(slopes, weight, 0, 1, g.outputs, {}, room, depth, count, depth, g.outputs);
      patches.add_to(d_x, first, count);
    }
  }
}

// A thread's own images, so that all that it makes of them stays in its caches. Else the threads share each step.
struct Share {
  Windows g;
  Size before, results;  // floats of the input and of the result that belong to other threads

  // Each thread then prepares the weight by itself, which must be small beside its images.
  static bool suits(const Windows& g) {
    const Size threads = available_threads();
    return threads > 1 && (g.images % threads == 0 || g.images > 4 * threads) && g.count() >= 4 * g.outputs * threads;
  }

  Share(const Windows& all, Size first, Size last) : g(all) {
    g.images = first, before = g.cells() * g.inputs, results = g.count() * g.outputs, g.images = last - first;
  }
};

template <class T>
T* past(T* values, Size count) { return values ? values + count : nullptr; }

}  // namespace

extern "C" {

// `bias` and `residual` may be null.
void grid_convolution_forward(Mode mode, const float* x, const float* weight, const float* bias, const float* residual, float* y,
                              const Windows* windows) {
  if (!Share::suits(*windows)) return forward(mode, x, weight, bias, residual, y, *windows);
  sum_over_shares<float>(nullptr, 0, windows->images, true, [&](Size first, Size last, float*) {
    const Share own(*windows, first, last);
    forward(mode, x + own.before, weight, bias, past(residual, own.results), y + own.results, own.g);
  });
}

// Any gradient may be null, and x is read only for that of the weight.
void grid_convolution_backward(Mode mode, const float* x, const float* weight, const float* d_y, float* d_x, float* d_weight,
                               float* d_bias, const Windows* windows) {
  const Windows g = *windows;
  if (d_bias) sum_by_group(d_bias, 1, nullptr, g.count(), g.outputs, [=](Size r, Size i) { return d_y[r * g.outputs + i]; });
  if (!Share::suits(g)) return backward(mode, x, weight, d_y, d_x, d_weight, g);
  sum_over_shares(d_weight, d_weight ? g.taps() * g.inputs * g.outputs : 0, g.images, true, [&](Size first, Size last, float* sums) {
    const Share own(g, first, last);
    backward(mode, past(x, own.before), weight, d_y + own.results, past(d_x, own.before), d_weight ? sums : nullptr, own.g);
  });
}

// `taps`, if not null, takes the tap that won in each window. Of equal values the first wins, and a NaN always does.
void max_pool_forward(const float* x, float* y, float* taps, const Windows* windows) {
  const Windows g = *windows;
#pragma omp parallel for if (g.count() * g.inputs > kWorthThreads)
  for (Size window = 0; window < g.count(); ++window) {
    std::fill_n(y + window * g.inputs, g.inputs, -INFINITY);
    g.for_runs(window, [&](Size first_tap, Size cell, Size count) {
      for (Size c = 0, place = window * g.inputs; c < g.inputs; c += kLanes, place += kLanes) {
        const Size lanes = g.inputs - c;
        Vec best = load(y + place, lanes), tap = taps ? load(taps + place, lanes) : Vec{};
        for (Size i = 0; i < count; ++i) {
          const Vec value = load(x + (cell + i) * g.inputs + c, lanes);
          const auto wins = (value > best) | (value != value);
          best = wins ? value : best, tap = wins ? splat(first_tap + i) : tap;
        }
        store(y + place, best, lanes);
        if (taps) store(taps + place, tap, lanes);
      }
    });
  }
}

void max_pool_backward(const float* taps, const float* d_y, float* d_x, const Windows* windows) {
  const Windows g = *windows;
  const Size each = g.result[0] * g.result[1], cells = g.size[0] * g.size[1];
#pragma omp parallel for if (g.count() * g.inputs > kWorthThreads)
  for (Size image = 0; image < g.images; ++image) {
    std::fill_n(d_x + image * cells * g.inputs, cells * g.inputs, 0.f);
    for (Size window = image * each; window < (image + 1) * each; ++window)
      g.for_runs(window, [&](Size first_tap, Size cell, Size count) {
        for (Size c = 0, place = window * g.inputs; c < g.inputs; c += kLanes, place += kLanes) {
          const Size lanes = g.inputs - c;
          const Vec winner = load(taps + place, lanes), slope = load(d_y + place, lanes);
          for (Size i = 0; i < count; ++i) {
            float* const target = d_x + (cell + i) * g.inputs + c;
            store(target, load(target, lanes) + (winner == splat(first_tap + i) ? slope : Vec{}), lanes);
          }
        }
      });
  }
}

}  // extern "C"
