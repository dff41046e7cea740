// Device memory and copies. A device pointer is a host pointer with a tag in its top byte, so host code that follows
// one crashes.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "streams.h"
#include "tracing.h"

namespace sim {

constexpr Word TAG = Word{0x5d} << 56;
const int64_t capacity = setting("SIM_MEMORY_MB", 8192) << 20;

bool on_device(const void* pointer) { return Word(pointer) >> 56 == TAG >> 56; }

// The address at which the simulator itself reads and writes device memory.
char* host(const void* pointer) {
  if (pointer && !on_device(pointer)) die("a host pointer was given as device memory");
  return reinterpret_cast<char*>(Word(pointer) & ~TAG);
}

C_Status allocate(C_Device, void** pointer, size_t size) {
  *pointer = nullptr;  // with C_SUCCESS, this makes Paddle empty its cache, try again, and raise MemoryError
  if (counters[RESERVED_BYTES] + int64_t(size) > capacity) return C_SUCCESS;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return C_SUCCESS;
  if (!can_trace) memset(memory, 0xff, size);  // NaN in every floating type, so that reading fresh memory shows
  const int64_t reserved = counters[RESERVED_BYTES] += size;
  counters[PEAK_BYTES] = std::max(counters[PEAK_BYTES].load(), reserved);
  *pointer = reinterpret_cast<void*>(Word(memory) | TAG);
  return C_SUCCESS;
}

C_Status deallocate(C_Device, void* pointer, size_t size) {
  drain_all();
  munmap(host(pointer), size);
  counters[RESERVED_BYTES] -= size;
  return C_SUCCESS;
}

C_Status upload(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  drain(stream);
  ++counters[UPLOADS];
  counters[UPLOADED_BYTES] += size;
  note_bytes("upload", size);
  if (!skips_copy(size)) memcpy(host(to), from, size);
  return C_SUCCESS;
}

C_Status download(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  drain(stream);
  ++counters[DOWNLOADS];
  counters[DOWNLOADED_BYTES] += size;
  note_bytes("download", size);
  memcpy(to, host(from), size);
  return C_SUCCESS;
}

C_Status copy(C_Device, C_Stream stream, void* to, const void* from, size_t size) {
  drain(stream);
  note_bytes("copy", size);
  if (!is_skipping || size <= 256) memmove(host(to), host(from), size);
  return C_SUCCESS;
}

// y = alpha x + beta y. Paddle adds up gradients with it.
C_Status axpby(C_Device, C_Stream stream, C_DataType type, size_t count, float alpha, void* x, float beta, void* y) {
  note_bytes("accumulate", bytes(count, type));
  if (is_skipping) return C_SUCCESS;
  drain(stream);
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    const T* addend = reinterpret_cast<T*>(host(x));
    T* total = reinterpret_cast<T*>(host(y));
    for (size_t i = 0; i < count; ++i) total[i] = rounded<T>(alpha * double(addend[i]) + beta * double(total[i]));
  });
  return C_SUCCESS;
}

void add_memory(C_DeviceInterface& api) {
  api.device_memory_allocate = allocate;
  api.device_memory_deallocate = deallocate;
  api.device_memory_stats = [](C_Device, size_t* total, size_t* left) {
    *total = capacity;
    *left = capacity - counters[RESERVED_BYTES];
    return C_SUCCESS;
  };
  api.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = 256;
    return C_SUCCESS;
  };
  api.device_memory_set = [](C_Device, void* to, unsigned char value, size_t size) {
    if (!skips_copy(size)) memset(host(to), value, size);
    return C_SUCCESS;
  };
  api.async_memory_copy_h2d = upload;
  api.async_memory_copy_d2h = download;
  api.async_memory_copy_d2d = copy;
  api.memory_copy_h2d = [](C_Device d, void* to, const void* from, size_t size) {
    return upload(d, nullptr, to, from, size);
  };
  api.memory_copy_d2h = [](C_Device d, void* to, const void* from, size_t size) {
    return download(d, nullptr, to, from, size);
  };
  api.memory_copy_d2d = [](C_Device d, void* to, const void* from, size_t size) {
    return copy(d, nullptr, to, from, size);
  };
  api.memory_copy_p2p = [](C_Device d, C_Device, void* to, const void* from, size_t size) {
    return copy(d, nullptr, to, from, size);
  };
  api.blas_axpby = axpby;
}

}  // namespace sim
