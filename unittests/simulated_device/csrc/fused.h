// What the reference kernels of the fused operations share. Each reads its inputs as float32, computes on the host, and
// rounds its outputs once. Its temporaries are host memory, as a real one's are registers.
#pragma once

#include <vector>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

#include "memory.h"

namespace sim {

using Context = phi::CustomContext;
using Floats = std::vector<float>;
using Optional = paddle::optional<DenseTensor>;

// Python sees a ValueError. A real kernel may instead give wrong numbers, or crash.
void demand(bool is_met, const char* what) {
  if (!is_met) PADDLE_THROW(common::errors::InvalidArgument("This kernel needs %s.", what));
}

// For arguments that the real kernel takes, and the package never passes.
void not_simulated(bool is_used, const char* what) {
  if (is_used) PADDLE_THROW(common::errors::Unimplemented("The simulated kernel lacks %s.", what));
}

void begin_kernel(const Context& device) {
  ++counters[KERNELS];
  drain(device.stream());
}

// Notes the call, and returns whether it was skipped. The outputs have their shapes and types already.
bool skipped(const Context& device, const char* name, const Inputs& inputs, const Outputs& outputs,
             const std::string& details = "") {
  if (!is_skipping) return false;
  note(name, inputs, outputs, details);
  for (DenseTensor* output : outputs)
    if (output) device.Alloc(output, output->dtype());
  return true;
}

const char* elements(const DenseTensor& x) {
  demand(x.place().GetType() == phi::AllocationType::CUSTOM, "its inputs on the device");
  demand(x.meta().is_contiguous(), "contiguous inputs");
  return host(x.data());
}

template <typename Visitor>
void with_floating_type(DataType type, Visitor visit) {
  if (type == DataType::FLOAT16) return visit(phi::dtype::float16{});
  if (type == DataType::BFLOAT16) return visit(phi::dtype::bfloat16{});
  demand(type == DataType::FLOAT32, "float32, float16 or bfloat16");
  visit(float{});
}

Floats read_floats(const DenseTensor& x) {
  Floats values(x.numel());
  if (values.empty()) return values;
  with_floating_type(x.dtype(), [&](auto zero) {
    const auto* from = reinterpret_cast<const decltype(zero)*>(elements(x));
    for (size_t i = 0; i < values.size(); ++i) values[i] = float(from[i]);
  });
  return values;
}

// `to` has its shape already. It is null where nothing needs that output.
void write_floats(const Context& device, const Floats& values, DataType type, DenseTensor* to) {
  if (!to) return;
  if (int64_t(values.size()) != to->numel()) die("a fused kernel's output has the wrong size");
  void* room = device.Alloc(to, type);
  if (values.empty()) return;
  with_floating_type(type, [&](auto zero) {
    using T = decltype(zero);
    std::transform(values.begin(), values.end(), reinterpret_cast<T*>(host(room)), rounded<T>);
  });
}

float dot(const float* a, const float* b, int64_t count) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

void add_scaled(float* total, float factor, const float* addend, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) total[i] += factor * addend[i];
}

const std::vector<DataType> HALF_TYPES{DataType::FLOAT16, DataType::BFLOAT16};
const std::vector<DataType> FLOATING_TYPES{DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32};

// Paddle leaves the input with the index `host_input` in host memory, and moves the others to the device.
template <auto function>
void add_kernel(const char* name, const std::vector<DataType>& types, int host_input = -1) {
  using Caller = phi::KernelImpl<decltype(function), function>;
  for (DataType type : types) {
    const phi::KernelKey key(paddle::experimental::StringToBackend(device_name), phi::DataLayout::ALL_LAYOUT, type);
    phi::Kernel kernel(Caller::Compute, reinterpret_cast<void*>(&Caller::VariadicCompute));
    phi::KernelArgsParseFunctor<decltype(function)>::Parse(key, kernel.mutable_args_def());
    if (host_input >= 0) kernel.InputAt(host_input).SetBackend(phi::Backend::CPU);
    phi::KernelFactory::Instance().kernels()[name][key] = kernel;
  }
}

}  // namespace sim
