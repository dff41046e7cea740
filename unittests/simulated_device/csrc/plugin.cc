// The table of functions that Paddle asks a plug-in for. Only this file is compiled: it includes the others,
// so that Paddle's headers are read once.

#include <numeric>

#include "collectives.h"
#include "cpu_kernels.h"
#include "fused_attention.h"
#include "fused_gelu_product.h"
#include "fused_rms_norm.h"
#include "fused_rotary.h"
#include "memory.h"
#include "reshard.h"
#include "streams.h"

namespace sim {

const long device_count = setting("SIM_DEVICES", 2);
thread_local int current_device = 0;  // as in CUDA, a new thread starts on device 0

void add_devices(C_DeviceInterface& api) {
  api.get_device_count = [](size_t* count) {
    *count = device_count;
    return C_SUCCESS;
  };
  api.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + device_count, 0);
    return C_SUCCESS;
  };
  api.set_device = [](C_Device device) {
    current_device = device->id;
    return C_SUCCESS;
  };
  api.get_device = [](C_Device device) {
    device->id = current_device;
    return C_SUCCESS;
  };
  api.is_float16_supported = api.is_bfloat16_supported = [](C_Device, bool* is_supported) {
    *is_supported = true;
    return C_SUCCESS;
  };
}

// It records nothing, but Paddle's profiler will not start without it.
void add_profiler(C_DeviceInterface& api) {
  api.profiler_initialize = [](C_Profiler, void**) { return C_SUCCESS; };
  api.profiler_finalize = api.profiler_prepare_tracing = api.profiler_start_tracing =
      api.profiler_stop_tracing = [](C_Profiler, void*) { return C_SUCCESS; };
  api.profiler_collect_trace_data = [](C_Profiler, uint64_t, void*) { return C_SUCCESS; };
}

}  // namespace sim

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(sim::device_name);
  params->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface& api = *params->interface;
  sim::add_devices(api);
  sim::add_memory(api);
  sim::add_streams(api);
  sim::add_events(api);
  sim::add_collectives(api);
  sim::add_profiler(api);
  sim::add_cpu_kernels();
  if (sim::setting("SIM_RESHARD", 1)) sim::add_reshard();
  if (sim::setting("SIM_FUSED", 1)) {
    sim::add_fused_attention();
    sim::add_fused_gelu_product();
    sim::add_fused_rms_norm();
    sim::add_fused_rotary();
  }
}
