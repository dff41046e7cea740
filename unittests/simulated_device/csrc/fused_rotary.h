// Rotary positions from given tables, as the CUDA kernel takes them.
#pragma once

#include "fused.h"

namespace sim {

struct Rotation {
  const Optional &sin, &cos, &position_ids;
  bool pairs_neighbours;  // Paddle's "NeoX style". Otherwise a channel pairs with the one half a head away
  bool time_major, is_backward;

  void check(const DenseTensor& x) const {
    not_simulated(!sin || !cos, "tables of its own");
    not_simulated(position_ids.get_ptr() || time_major, "position_ids and time_major");
    demand(x.dims().size() == 4, "its input as [batch, tokens, heads, size]");
    const int64_t tokens = x.dims()[1], size = x.dims()[3];
    demand(size % 2 == 0, "an even head size");
    demand(sin->dtype() == x.dtype() && cos->dtype() == x.dtype(), "sin and cos in the type of its input");
    const bool tables_fit = sin->dims() == phi::DDim({1, tokens, 1, size}) || sin->dims() == phi::DDim({tokens, size});
    demand(tables_fit && cos->dims() == sin->dims(), "sin and cos as [1, tokens, 1, size] or [tokens, size]");
  }

  void apply(const Context& device, const DenseTensor* input, DenseTensor* output) const {
    if (!input || !output) return;
    check(*input);
    if (is_skipping) return;
    const int64_t tokens = input->dims()[1], heads = input->dims()[2], size = input->dims()[3];
    const Floats x = read_floats(*input), sines = read_floats(*sin), cosines = read_floats(*cos);
    Floats turned(x.size());
    for (size_t start = 0; start < x.size(); start += size) {
      const int64_t angles = start / (heads * size) % tokens * size;
      for (int64_t channel = 0; channel < size; ++channel) {
        const int64_t partner = pairs_neighbours ? channel ^ 1 : (channel + size / 2) % size;
        const float sign = channel < partner ? -1 : 1;
        const float sine = is_backward ? -sines[angles + partner] : sines[angles + channel];  // the transpose
        turned[start + channel] = x[start + channel] * cosines[angles + channel] + sign * sine * x[start + partner];
      }
    }
    write_floats(device, turned, input->dtype(), output);
  }
};

void fused_rotary(const Context& device, const DenseTensor& q, const Optional& k, const Optional& v,
                  const Optional& sin, const Optional& cos, const Optional& position_ids, bool use_neox_rotary_style,
                  bool time_major, float rotary_emb_base, DenseTensor* out_q, DenseTensor* out_k, DenseTensor* out_v) {
  begin_kernel(device);
  const Rotation rotation{sin, cos, position_ids, use_neox_rotary_style, time_major, /*is_backward=*/false};
  skipped(device, "rotary", {&q, k.get_ptr(), v.get_ptr()}, {out_q, k ? out_k : nullptr, v ? out_v : nullptr});
  rotation.apply(device, &q, out_q);
  rotation.apply(device, k.get_ptr(), out_k);
  rotation.apply(device, v.get_ptr(), out_v);
}

void fused_rotary_grad(const Context& device, const Optional& sin, const Optional& cos, const Optional& position_ids,
                       const DenseTensor& d_out_q, const Optional& d_out_k, const Optional& d_out_v,
                       bool use_neox_rotary_style, bool time_major, float rotary_emb_base, DenseTensor* d_q,
                       DenseTensor* d_k, DenseTensor* d_v) {
  begin_kernel(device);
  const Rotation rotation{sin, cos, position_ids, use_neox_rotary_style, time_major, /*is_backward=*/true};
  skipped(device, "rotary_grad", {&d_out_q, d_out_k.get_ptr(), d_out_v.get_ptr()},
          {d_q, d_out_k ? d_k : nullptr, d_out_v ? d_v : nullptr});
  rotation.apply(device, &d_out_q, d_q);
  rotation.apply(device, d_out_k.get_ptr(), d_k);
  rotation.apply(device, d_out_v.get_ptr(), d_v);
}

void add_fused_rotary() {
  add_kernel<fused_rotary>("fused_rotary_position_embedding", FLOATING_TYPES);
  add_kernel<fused_rotary_grad>("fused_rotary_position_embedding_grad", FLOATING_TYPES);
}

}  // namespace sim
