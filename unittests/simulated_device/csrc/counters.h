// What this process has asked of the device. `Counters` in __init__.py lists the same names in the same order.
#pragma once

#include <atomic>
#include <cstdint>

namespace sim {

enum Counter {
  UPLOADS,
  UPLOADED_BYTES,
  DOWNLOADS,
  DOWNLOADED_BYTES,
  SYNCHRONIZATIONS,
  KERNELS,
  COLLECTIVES,
  OVERLAPS,
  RESERVED_BYTES,
  PEAK_BYTES,
  COUNTER_COUNT
};
std::atomic<int64_t> counters[COUNTER_COUNT];

}  // namespace sim

extern "C" int64_t sim_counter(int index) { return sim::counters[index]; }
extern "C" void sim_reset_peak() { sim::counters[sim::PEAK_BYTES] = sim::counters[sim::RESERVED_BYTES].load(); }
