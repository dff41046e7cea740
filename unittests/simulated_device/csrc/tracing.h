// Tracing: kernels, copies and collectives only get memory for their results, and may be noted with their shapes.
#pragma once

#include <atomic>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

#include "common.h"

namespace sim {

using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;

// Fresh memory is then left untouched, so that a published size takes almost none of the host's.
const bool can_trace = setting("SIM_TRACE", 0);
std::atomic<bool> is_skipping, is_noting;
std::mutex notes_mutex;
std::string notes;  // a line of JSON for each

template <typename Tensors>
void describe(std::ostream& line, const Tensors& tensors) {
  const char* comma = "";
  line << '[';
  for (const DenseTensor* tensor : tensors) {
    line << std::exchange(comma, ",");
    if (tensor) line << "[\"" << phi::DataTypeToString(tensor->dtype()) << "\",[" << tensor->dims() << "]]";
    if (!tensor) line << "null";
  }
  line << ']';
}

// `details` are further members of the JSON object, each after a comma.
void note(const std::string& name, const Inputs& inputs, const Outputs& outputs, const std::string& details = "") {
  if (!is_noting) return;
  std::ostringstream line;
  describe(line << "{\"name\":\"" << name << "\",\"inputs\":", inputs);
  describe(line << ",\"outputs\":", outputs);
  std::lock_guard lock(notes_mutex);
  notes += line.str() + details + "}\n";
}

void note_bytes(const char* name, size_t size) {
  if (is_noting) note(name, {}, {}, ",\"size\":" + std::to_string(size));
}

// Indices and other small tables are copied even so, since later kernels and the host read them.
bool skips_copy(size_t size) { return is_skipping && size > (1 << 20); }

}  // namespace sim

extern "C" void sim_skip(bool is_on) { sim::is_skipping = is_on; }

extern "C" void sim_start_notes() {
  std::lock_guard lock(sim::notes_mutex);
  sim::notes.clear();
  sim::is_noting = true;
}

extern "C" const char* sim_end_notes() {
  sim::is_noting = false;
  return sim::notes.c_str();
}
