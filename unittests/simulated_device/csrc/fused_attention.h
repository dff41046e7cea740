// Variable-length flash attention and FlashMask, as version 2 of the CUDA kernels takes them.
#pragma once

#include "fused.h"

namespace sim {

// Rows [first_query, first_query + queries) of q attend to rows [first_key, first_key + keys) of k and v.
struct Sequence {
  int64_t first_query, queries, first_key, keys;
};

struct Layout {
  std::vector<Sequence> sequences;
  int64_t longest;  // the log-sum-exp of the scores is [sequences, heads, longest]
  float scale;
  std::function<bool(int64_t sequence, int64_t head, int64_t query, int64_t key)> sees;  // counted within a sequence
  int64_t pairs = 0;  // of a query and a key that it sees

  std::string details() const {
    return ",\"pairs\":" + std::to_string(pairs) + ",\"sequences\":" + std::to_string(sequences.size()) +
           ",\"longest\":" + std::to_string(longest);
  }
};

struct Heads {
  int64_t count, key_count, size;
};

Heads checked_heads(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, int axes) {
  demand(q.dims().size() == axes && k.dims().size() == axes,
         axes == 3 ? "q and k as [tokens, heads, size]" : "q and k as [batch, tokens, heads, size]");
  demand(k.dtype() == q.dtype() && v.dtype() == q.dtype(), "q, k and v of one type");
  demand(k.dims() == v.dims(), "k and v of one shape");
  demand(q.numel() && k.numel(), "some queries and keys");
  const Heads heads{q.dims()[axes - 2], k.dims()[axes - 2], q.dims()[axes - 1]};
  demand(k.dims()[axes - 1] == heads.size, "q and k of one head size");
  demand(heads.size % 8 == 0 && heads.size <= 256, "a head size that is a multiple of 8, and at most 256");
  demand(heads.count % heads.key_count == 0, "a whole number of query heads for each key head");
  for (const DenseTensor* x : {&q, &k, &v}) demand(Word(elements(*x)) % 16 == 0, "q, k and v aligned to 16 bytes");
  return heads;
}

std::vector<int32_t> read_indices(const DenseTensor& x) {
  demand(x.dtype() == DataType::INT32, "int32 indices");
  const auto* values = reinterpret_cast<const int32_t*>(elements(x));
  return {values, values + x.numel()};
}

// Versions of flash attention disagree on where the diagonal of an oblong block lies.
void demand_square(const Sequence& sequence) {
  demand(sequence.queries == sequence.keys, "as many queries as keys in each causal sequence");
}

Layout unpadded_layout(const DenseTensor& q, const DenseTensor& k, const DenseTensor& cu_seqlens_q,
                       const DenseTensor& cu_seqlens_k, const phi::Scalar& max_seqlen_q,
                       const phi::Scalar& max_seqlen_k, float scale, bool causal) {
  const auto rows = read_indices(cu_seqlens_q), columns = read_indices(cu_seqlens_k);
  demand(rows.size() > 1 && rows.size() == columns.size(), "as many sequences of keys as of queries");
  demand(rows[0] == 0 && columns[0] == 0 && rows.back() == q.dims()[0] && columns.back() == k.dims()[0],
         "cu_seqlens that run from 0 to the number of tokens");
  Layout layout{{}, max_seqlen_q.to<int64_t>(), scale};
  for (size_t i = 0; i + 1 < rows.size(); ++i) {
    const Sequence sequence{rows[i], rows[i + 1] - rows[i], columns[i], columns[i + 1] - columns[i]};
    demand(sequence.queries >= 0 && sequence.keys >= 0, "cu_seqlens that never fall");
    demand(sequence.queries <= layout.longest && sequence.keys <= max_seqlen_k.to<int64_t>(),
           "max_seqlen of at least the longest sequence");
    if (causal) demand_square(sequence);
    layout.sequences.push_back(sequence);
    layout.pairs += sequence.queries * sequence.keys / (causal ? 2 : 1);
  }
  layout.sees = [causal](int64_t, int64_t, int64_t query, int64_t key) { return !causal || key <= query; };
  return layout;
}

// For each key, the mask gives the bounds of the queries from which it is hidden.
Layout masked_layout(const DenseTensor& q, const DenseTensor& k, Heads heads, const DenseTensor& mask, bool causal) {
  const int64_t batch = q.dims()[0], queries = q.dims()[1], keys = k.dims()[1];
  demand(k.dims()[0] == batch, "q and k of one batch size");
  demand(mask.dims().size() == 4 && mask.dims()[0] == batch && mask.dims()[2] == keys,
         "startend_row_indices as [batch, heads, keys, bounds]");
  const int64_t mask_heads = mask.dims()[1], bounds = mask.dims()[3];
  demand(mask_heads == 1 || mask_heads == heads.key_count || mask_heads == heads.count,
         "startend_row_indices for one head, for each key head or for each query head");
  demand(bounds == 2 || bounds == (causal ? 1 : 4), "1 or 2 bounds for a causal mask, and 2 or 4 for another");
  const auto table = read_indices(mask);
  for (int32_t row : table) demand(0 <= row && row <= queries, "bounds between 0 and the number of queries");
  Layout layout{{}, queries, 1 / std::sqrt(float(heads.size))};
  for (int64_t i = 0; i < batch; ++i) layout.sequences.push_back({i * queries, queries, i * keys, keys});
  if (causal) demand_square(layout.sequences[0]);
  not_simulated(is_skipping && (causal || bounds != 2), "a trace of causal masks and of four bounds");
  for (size_t i = 0; is_skipping && i < table.size(); i += 2) layout.pairs += table[i] - table[i + 1];
  layout.sees = [=](int64_t sequence, int64_t head, int64_t query, int64_t key) {
    const int64_t mask_head = head * mask_heads / heads.count;
    const int32_t* bound = &table[((sequence * mask_heads + mask_head) * keys + key) * bounds];
    auto is_between = [query](int32_t start, int32_t end) { return start <= query && query < end; };
    if (causal) return key <= query && !is_between(bound[0], bounds == 2 ? bound[1] : queries);
    if (bounds == 2) return is_between(bound[1], bound[0]);
    return !is_between(bound[0], bound[1]) && !is_between(bound[2], bound[3]);
  };
  return layout;
}

// One head of one query, as offsets: into q, into the log-sum-exp, and into k for each key that it sees.
struct Query {
  int64_t offset, log_sum;
  std::vector<int64_t> keys;
};

void for_each_query(const Layout& layout, Heads heads, const std::function<void(const Query&)>& visit) {
  Query query;
  for (size_t index = 0; index < layout.sequences.size(); ++index) {
    const Sequence& sequence = layout.sequences[index];
    for (int64_t head = 0; head < heads.count; ++head) {
      const int64_t key_head = head / (heads.count / heads.key_count);
      for (int64_t row = 0; row < sequence.queries; ++row) {
        query.offset = ((sequence.first_query + row) * heads.count + head) * heads.size;
        query.log_sum = (index * heads.count + head) * layout.longest + row;
        query.keys.clear();
        for (int64_t key = 0; key < sequence.keys; ++key)
          if (layout.sees(index, head, row, key))
            query.keys.push_back(((sequence.first_key + key) * heads.key_count + key_head) * heads.size);
        if (!query.keys.empty()) visit(query);  // a query that sees nothing gives zeros
      }
    }
  }
}

void attend(const Context& device, const Layout& layout, Heads heads, const DenseTensor& q_in, const DenseTensor& k_in,
            const DenseTensor& v_in, DenseTensor* out, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  // As on a GPU, the seed for dropout is in host memory, and is saved for the backward pass even without dropout.
  std::fill_n(device.HostAlloc<int64_t>(&seed_offset->Resize({2})), 2, 0);
  softmax_lse->Resize({int64_t(layout.sequences.size()), heads.count, layout.longest}).set_type(DataType::FLOAT32);
  if (skipped(device, "attention", {&q_in, &k_in, &v_in}, {out, softmax_lse}, layout.details())) return;
  const Floats q = read_floats(q_in), k = read_floats(k_in), v = read_floats(v_in);
  Floats mixed(q.size()), log_sums(softmax_lse->numel(), INFINITY), weights;
  for_each_query(layout, heads, [&](const Query& query) {
    weights.clear();
    for (int64_t key : query.keys) weights.push_back(layout.scale * dot(&q[query.offset], &k[key], heads.size));
    const float largest = *std::max_element(weights.begin(), weights.end());
    float total = 0;
    for (float& weight : weights) {
      weight = std::exp(weight - largest);
      total += weight;
    }
    for (size_t i = 0; i < weights.size(); ++i)
      add_scaled(&mixed[query.offset], weights[i] / total, &v[query.keys[i]], heads.size);
    log_sums[query.log_sum] = largest + std::log(total);
  });
  write_floats(device, mixed, q_in.dtype(), out);
  write_floats(device, log_sums, DataType::FLOAT32, softmax_lse);
}

// As flash attention does, it makes the weights again from the saved log-sum-exp, and uses the saved output.
void attend_backward(const Context& device, const Layout& layout, Heads heads, const DenseTensor& q_in,
                     const DenseTensor& k_in, const DenseTensor& v_in, const DenseTensor& out,
                     const DenseTensor& softmax_lse, const DenseTensor& seed_offset, const DenseTensor& d_out,
                     DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  demand(d_out.dtype() == q_in.dtype() && d_out.dims() == q_in.dims(), "a gradient with the type and shape of q");
  demand(seed_offset.place().GetType() == phi::AllocationType::CPU, "seed_offset in host memory");
  const Inputs read{&q_in, &k_in, &v_in, &out, &d_out};
  if (skipped(device, "attention_grad", read, {q_grad, k_grad, v_grad}, layout.details())) return;
  const Floats q = read_floats(q_in), k = read_floats(k_in), v = read_floats(v_in);
  const Floats mixed = read_floats(out), log_sums = read_floats(softmax_lse), d_mixed = read_floats(d_out);
  Floats d_q(q.size()), d_k(k.size()), d_v(v.size());
  for_each_query(layout, heads, [&](const Query& query) {
    const float* d_row = &d_mixed[query.offset];
    const float mean = dot(d_row, &mixed[query.offset], heads.size);
    for (int64_t key : query.keys) {
      const float score = layout.scale * dot(&q[query.offset], &k[key], heads.size);
      const float weight = std::exp(score - log_sums[query.log_sum]);
      const float d_product = layout.scale * weight * (dot(d_row, &v[key], heads.size) - mean);
      add_scaled(&d_q[query.offset], d_product, &k[key], heads.size);
      add_scaled(&d_k[key], d_product, &q[query.offset], heads.size);
      add_scaled(&d_v[key], weight, d_row, heads.size);
    }
  });
  write_floats(device, d_q, q_in.dtype(), q_grad);
  write_floats(device, d_k, q_in.dtype(), k_grad);
  write_floats(device, d_v, q_in.dtype(), v_grad);
}

// The four kernels, with Paddle's signatures.

void flash_attn_unpadded(const Context& device, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                         const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k,
                         const Optional& fixed_seed_offset, const Optional& attn_mask, const phi::Scalar& max_seqlen_q,
                         const phi::Scalar& max_seqlen_k, float scale, float dropout, bool causal, bool return_softmax,
                         bool is_test, const std::string& rng_name, DenseTensor* out, DenseTensor* softmax,
                         DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  begin_kernel(device);
  not_simulated(dropout > 0 || return_softmax || attn_mask.get_ptr(), "dropout, return_softmax and attn_mask");
  const Heads heads = checked_heads(q, k, v, 3);
  const Layout layout = unpadded_layout(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal);
  attend(device, layout, heads, q, k, v, out, softmax_lse, seed_offset);
}

void flash_attn_unpadded_grad(const Context& device, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                              const DenseTensor& cu_seqlens_q, const DenseTensor& cu_seqlens_k, const DenseTensor& out,
                              const DenseTensor& softmax_lse, const DenseTensor& seed_offset, const Optional& attn_mask,
                              const DenseTensor& d_out, const phi::Scalar& max_seqlen_q,
                              const phi::Scalar& max_seqlen_k, float scale, float dropout, bool causal,
                              DenseTensor* d_q, DenseTensor* d_k, DenseTensor* d_v) {
  begin_kernel(device);
  const Heads heads = checked_heads(q, k, v, 3);
  const Layout layout = unpadded_layout(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal);
  attend_backward(device, layout, heads, q, k, v, out, softmax_lse, seed_offset, d_out, d_q, d_k, d_v);
}

void flashmask_attention(const Context& device, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                         const DenseTensor& startend_row_indices, const Optional& fixed_seed_offset, float dropout,
                         bool causal, bool return_softmax, bool is_test, const std::string& rng_name, DenseTensor* out,
                         DenseTensor* softmax, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  begin_kernel(device);
  not_simulated(dropout > 0 || return_softmax, "dropout and return_softmax");
  const Heads heads = checked_heads(q, k, v, 4);
  const Layout layout = masked_layout(q, k, heads, startend_row_indices, causal);
  attend(device, layout, heads, q, k, v, out, softmax_lse, seed_offset);
}

void flashmask_attention_grad(const Context& device, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                              const DenseTensor& startend_row_indices, const DenseTensor& out,
                              const DenseTensor& softmax_lse, const DenseTensor& seed_offset, const DenseTensor& d_out,
                              float dropout, bool causal, DenseTensor* d_q, DenseTensor* d_k, DenseTensor* d_v) {
  begin_kernel(device);
  const Heads heads = checked_heads(q, k, v, 4);
  const Layout layout = masked_layout(q, k, heads, startend_row_indices, causal);
  attend_backward(device, layout, heads, q, k, v, out, softmax_lse, seed_offset, d_out, d_q, d_k, d_v);
}

void add_fused_attention() {
  add_kernel<flash_attn_unpadded>("flash_attn_unpadded", HALF_TYPES, /*host_input=*/5);
  add_kernel<flash_attn_unpadded_grad>("flash_attn_unpadded_grad", HALF_TYPES, /*host_input=*/7);
  add_kernel<flashmask_attention>("flashmask_attention", HALF_TYPES, /*host_input=*/4);
  add_kernel<flashmask_attention_grad>("flashmask_attention_grad", HALF_TYPES, /*host_input=*/6);
}

}  // namespace sim
