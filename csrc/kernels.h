// The argument structs that the bindings pass to the kernels. Define no functions here: an inline function would be
// compiled once per instruction set, and the linker could keep a copy that this CPU cannot run.
#pragma once

#include <cstdint>

namespace s2 {

enum class DType { f32, f16, bf16 };

constexpr int kMaxDims = 8;

// A strided tensor. Strides count elements. An absent tensor has ndim == 0 and no data.
struct View {
  void* data;
  DType dtype;
  int ndim;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];
};

// The fields are those of the op in s2fast/ops/add_norm.py. An absent row index is -1.
struct AddNormTask {
  View sum, normed, x, update, modulation, table, weight, bias;
  int gate, shift, scale;
  float eps;
  bool rms;
  View update_weight;
  float update_eps;
};

// As in s2fast/ops/norm_rope.py.
struct NormRopeTask {
  View out, x, weight, cos, sin;
  float eps;
  View bias;
  bool centered;
};

// As in s2fast/ops/rotate.py.
struct RotateTask {
  View out, x, cos, sin;
  bool halves;
};

// As in s2fast/ops/gated_conv.py. The bias may be absent.
struct GatedConvTask {
  View out, x, weight, bias;
};

// As in s2fast/ops/linear.py. The bias may be absent.
struct LinearTask {
  View out, x, weight, bias;
  bool gelu;
};

// (batch, tokens, heads, head_dim), with head_dim <= kMaxHeadDim.
// bias: absent, or (batch, heads, keys) in fp32.
struct AttentionTask {
  View out, q, k, v, bias;
};

constexpr int kMaxHeadDim = 128;

// As in s2fast/ops/block_sparse_attention.py. block_indices, block_counts and mean_bias are contiguous.
struct BlockSparseAttentionTask {
  AttentionTask attention;
  View k_means, v_means;
  const int32_t *block_indices, *block_counts;
  const float* mean_bias;
};

constexpr int64_t kQueryBlockSize = 128, kKeyBlockSize = 64;

// As in s2fast/ops/int8.py. All views but x, out and bias are fp32, with contiguous rows.
struct ToInt8Task {
  uint8_t* values;
  View scales, outliers, x;
  const int64_t* channels;
  bool gelu;
};

struct FromInt8Task {
  View out, sums, scales, outliers, outlier_weights, bias;
};

struct PeaksTask {
  View out, x;
};

constexpr int kPackedRows = 16;

// epilogue: its `sums` is absent. values: (rows, in_features).
// packed: (out_features / kPackedRows, in_features / 4, kPackedRows, 4).
struct LinearInt8Task {
  FromInt8Task epilogue;
  const uint8_t* values;
  const int8_t* packed;
  int64_t in_features;
  View weight_scales, offsets;
};

// Outputs have a contiguous last dimension. A kernel that returns false could not allocate its scratch memory.
struct Kernels {
  // inputs: cond, uncond and one or more subs, all of out's shape and dtype. out is contiguous.
  void (*combine)(const View& out, const View* inputs, int input_count, float cfg_scale, float s2_scale,
                  int thread_count);
  void (*gelu)(const View& out, const View& x, int thread_count);
  void (*swiglu)(const View& out, const View& gate, const View& value, int thread_count);
  bool (*add_norm)(const AddNormTask&, int thread_count);
  bool (*norm_rope)(const NormRopeTask&, int thread_count);
  bool (*linear)(const LinearTask&, int thread_count);
  bool (*attention)(const AttentionTask&, int thread_count);
  bool (*to_int8)(const ToInt8Task&, int thread_count);
  bool (*from_int8)(const FromInt8Task&, int thread_count);
  bool (*peaks)(const PeaksTask&, int thread_count);
  bool (*linear_int8)(const LinearInt8Task&, int thread_count);
  void (*rotate)(const RotateTask&, int thread_count);
  bool (*gated_conv)(const GatedConvTask&, int thread_count);
  bool (*block_sparse_attention)(const BlockSparseAttentionTask&, int thread_count);
};

extern const Kernels portable, avx2, avx512bf16, emulated512;

}  // namespace s2
