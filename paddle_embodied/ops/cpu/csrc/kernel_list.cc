// Runs the kernels of a whole block, so that Python is called once for all of them.
#include <utility>

#include "simd.h"

namespace {

constexpr int kIntegers = 24, kDoubles = 8;

// As `_CALL` in kernel_list.py. An integer or a pointer is its offset from the start of one of the pass's tensors.
struct Call {
  void* kernel;
  Size may_refuse, tensors[kIntegers], offsets[kIntegers];
  double doubles[kDoubles];
};

// Linux on x86-64 and on ARM passes integers and doubles apart, each in their order, and a kernel ignores spare ones.
template <size_t... I, size_t... D>
Size run(const Call& call, const Size* starts, std::index_sequence<I...>, std::index_sequence<D...>) {
  using Kernel = Size (*)(decltype(Size(I))..., decltype(double(D))...);
  return reinterpret_cast<Kernel>(call.kernel)(starts[call.tensors[I]] + call.offsets[I]..., call.doubles[D]...);
}

}  // namespace

// Returns how many it has run. That is fewer than `count` if the next has refused its input.
extern "C" Size run_kernels(const Call* calls, Size count, const Size* starts) {
  for (Size i = 0; i < count; ++i) {
    const Size result = run(calls[i], starts, std::make_index_sequence<kIntegers>(), std::make_index_sequence<kDoubles>());
    if (calls[i].may_refuse && !result) return i;
  }
  return count;
}
