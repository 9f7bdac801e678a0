// s2fast._C: takes DLPack tensors, checks them, and runs the kernels of one instruction set without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "pages.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace s2;

namespace {

using Array = nb::ndarray<nb::device::cpu>;
using OptionalArray = std::optional<Array>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

DType get_dtype(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  const auto has_dtype = [&](Code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{uint8_t(code), bits, 1};
  };
  if (has_dtype(Code::Float, 32)) return DType::f32;
  if (has_dtype(Code::Float, 16)) return DType::f16;
  require(has_dtype(Code::Bfloat, 16), "tensors must be float32, float16 or bfloat16");
  return DType::bf16;
}

View make_view(const Array& array) {
  require(array.ndim() >= 1 && array.ndim() <= kMaxDims, "tensors must have 1 to 8 dimensions");
  View view{array.data(), get_dtype(array), int(array.ndim()), {}, {}};
  std::copy_n(array.shape_ptr(), view.ndim, view.size);
  std::copy_n(array.stride_ptr(), view.ndim, view.stride);
  return view;
}

View make_view(const OptionalArray& array) { return array ? make_view(*array) : View{}; }

bool has_shape(const View& view, std::initializer_list<int64_t> shape) {
  return std::equal(view.size, view.size + view.ndim, shape.begin(), shape.end());
}

bool is_absent_or_has_shape(const View& view, std::initializer_list<int64_t> shape) {
  return !view.ndim || has_shape(view, shape);
}

View make_output_view(const Array& array) {
  const View view = make_view(array);
  require(view.size[view.ndim - 1] <= 1 || view.stride[view.ndim - 1] == 1, "an output's rows must be contiguous");
  int64_t span = 1;
  for (int d = 0; d < view.ndim; ++d) span += (view.size[d] - 1) * view.stride[d];
  if (span <= 2 * int64_t(array.size())) advise_huge_pages(view.data, span * array.itemsize());
  return view;
}

const View& require_match(const View& view, const View& other) {
  const bool has_same_shape = std::equal(view.size, view.size + view.ndim, other.size, other.size + other.ndim);
  require(has_same_shape && view.dtype == other.dtype,
          "shapes and dtypes must agree: between the output and its input, and between k and v");
  return view;
}

template <class Task>
void run_kernel(bool (*kernel)(const Task&, int), const Task& task, int thread_count) {
  nb::gil_scoped_release release;
  if (!kernel(task, thread_count)) throw std::bad_alloc();
}

void combine(const Kernels& kernels, const Array& result, const std::vector<Array>& arrays, float cfg_scale,
             float s2_scale, int thread_count) {
  const View out = make_output_view(result);
  require(arrays.size() >= 3, "combine: inputs must hold cond, uncond and at least one sub-network prediction");
  std::vector<View> inputs;
  for (const Array& array : arrays) inputs.push_back(require_match(make_view(array), out));
  nb::gil_scoped_release release;
  kernels.combine(out, inputs.data(), int(inputs.size()), cfg_scale, s2_scale, thread_count);
}

void gelu(const Kernels& kernels, const Array& result, const Array& input, int thread_count) {
  const View out = make_output_view(result), x = require_match(make_view(input), out);
  nb::gil_scoped_release release;
  kernels.gelu(out, x, thread_count);
}

void swiglu(const Kernels& kernels, const Array& result, const Array& gates, const Array& values, int thread_count) {
  const View out = make_output_view(result), gate = require_match(make_view(gates), out);
  const View value = require_match(make_view(values), out);
  nb::gil_scoped_release release;
  kernels.swiglu(out, gate, value, thread_count);
}

void add_norm(const Kernels& kernels, const OptionalArray& sum, const OptionalArray& normed, const Array& input,
              const OptionalArray& update, const Array& modulation, const OptionalArray& table,
              const OptionalArray& weight, const OptionalArray& bias, const OptionalArray& update_weight, int gate,
              int shift, int scale, float eps, bool rms, float update_eps, int thread_count) {
  const View x = make_view(input), m = make_view(modulation);
  const AddNormTask task{sum ? require_match(make_output_view(*sum), x) : View{},
                         normed ? require_match(make_output_view(*normed), x) : View{},
                         x,
                         update ? require_match(make_view(*update), x) : View{},
                         m,
                         make_view(table),
                         make_view(weight),
                         make_view(bias),
                         gate,
                         shift,
                         scale,
                         eps,
                         rms,
                         make_view(update_weight),
                         update_eps};
  const int64_t row_count = m.size[2], width = x.size[2];
  require(x.ndim == 3 && has_shape(m, {x.size[0], m.size[1] == 1 ? 1 : x.size[1], row_count, width}) &&
              is_absent_or_has_shape(task.table, {row_count, width}) && is_absent_or_has_shape(task.weight, {width}) &&
              is_absent_or_has_shape(task.bias, {width}) && is_absent_or_has_shape(task.update_weight, {width}) &&
              std::max({gate, shift, scale}) < row_count && bool(sum) == bool(update),
          "shapes and dtypes must agree: add_norm takes x and update (B, T, D), modulation (B, 1 or T, rows, D), table "
          "(rows, D), weights (D,), and row indices below rows");
  run_kernel(kernels.add_norm, task, thread_count);
}

void norm_rope(const Kernels& kernels, const Array& result, const Array& input, const Array& weight,
               const OptionalArray& cos, const OptionalArray& sin, float eps, int thread_count,
               const OptionalArray& bias, bool centered) {
  const View out = make_output_view(result);
  const NormRopeTask task{out,
                          require_match(make_view(input), out),
                          make_view(weight),
                          make_view(cos),
                          make_view(sin),
                          eps,
                          make_view(bias),
                          centered};
  const int64_t token_count = out.size[1], size = out.size[3];
  const auto is_valid_table = [&](const View& x) {
    return is_absent_or_has_shape(x, {token_count, size}) || has_shape(x, {out.size[0], token_count, size}) ||
           has_shape(x, {out.size[0], token_count, out.size[2], size / 2});
  };
  require(out.ndim == 4 && (has_shape(task.weight, {size}) || has_shape(task.weight, {out.size[2] * size})) &&
              is_absent_or_has_shape(task.bias, {task.weight.size[0]}) && is_valid_table(task.cos) &&
              is_valid_table(task.sin) && task.cos.ndim == task.sin.ndim && (!cos || size % 2 == 0),
          "shapes and dtypes must agree: norm_rope takes x (B, T, heads, d), weight and bias (d,) or (heads * d,), and "
          "cos and sin (T, d), (B, T, d) or (B, T, heads, d / 2) with an even d");
  run_kernel(kernels.norm_rope, task, thread_count);
}

void linear(const Kernels& kernels, const Array& result, const Array& input, const Array& weight,
            const OptionalArray& bias, bool gelu, int thread_count) {
  const LinearTask task{make_output_view(result), make_view(input), make_view(weight), make_view(bias), gelu};
  const View &out = task.out, &x = task.x;
  const int last_dim = out.ndim - 1;
  require(x.ndim == out.ndim && std::equal(x.size, x.size + last_dim, out.size) && x.size[last_dim] > 0 &&
              has_shape(task.weight, {out.size[last_dim], x.size[last_dim]}) &&
              is_absent_or_has_shape(task.bias, {out.size[last_dim]}) && x.dtype == out.dtype &&
              task.weight.dtype == out.dtype && (!bias || task.bias.dtype == out.dtype),
          "shapes and dtypes must agree: linear takes out (..., N), x (..., K), weight (N, K) and bias (N,) of one "
          "dtype, with K > 0");
  run_kernel(kernels.linear, task, thread_count);
}

AttentionTask make_attention_task(const Array& result, const Array& q, const Array& keys, const Array& v,
                                  const OptionalArray& key_bias) {
  const View out = make_output_view(result), k = make_view(keys), bias = make_view(key_bias);
  require(
      out.ndim == 4 && has_shape(k, {out.size[0], k.size[1], out.size[2], out.size[3]}) && k.dtype == out.dtype,
      "shapes and dtypes must agree: attention takes q (B, queries, heads, d) and k (B, keys, heads, d) of one dtype");
  require(k.size[3] > 0 && k.size[3] <= kMaxHeadDim, "attention: the head size, q.shape[3], must be from 1 to 128");
  require(is_absent_or_has_shape(bias, {k.size[0], k.size[2], k.size[1]}) && bias.dtype == DType::f32,
          "shapes and dtypes must agree: attention takes a float32 key_bias (B, heads, keys)");
  return {out, require_match(make_view(q), out), k, require_match(make_view(v), k), bias};
}

void attention(const Kernels& kernels, const Array& result, const Array& q, const Array& k, const Array& v,
               const OptionalArray& key_bias, int thread_count) {
  run_kernel(kernels.attention, make_attention_task(result, q, k, v, key_bias), thread_count);
}

View make_float_view(const Array& array, std::initializer_list<int64_t> shape) {
  const View view = make_view(array);
  const int last_dim = view.ndim - 1;
  require(
      view.dtype == DType::f32 && has_shape(view, shape) && (view.size[last_dim] <= 1 || view.stride[last_dim] == 1),
      "shapes and dtypes must agree: a table of scales, sums, outliers or angles must be float32, with contiguous rows "
      "and the op's documented shape");
  return view;
}

void rotate(const Kernels& kernels, const Array& result, const Array& input, const Array& cos, const Array& sin,
            bool halves, int thread_count) {
  const View out = make_output_view(result), x = require_match(make_view(input), out);
  require(x.ndim == 4 && x.size[3] % 2 == 0 && x.stride[3] == 1,
          "rotate: x must have 4 dimensions, of which the last is contiguous and has an even size");
  const int64_t angle_count = halves && make_view(cos).size[3] != x.size[3] ? x.size[3] / 2 : x.size[3];
  const auto make_table_view = [&](const Array& array) {
    return make_float_view(array, {x.size[0], x.size[1], x.size[2], angle_count});
  };
  const RotateTask task{out, x, make_table_view(cos), make_table_view(sin), halves};
  nb::gil_scoped_release release;
  kernels.rotate(task, thread_count);
}

void gated_conv(const Kernels& kernels, const Array& result, const Array& input, const Array& weight,
                const OptionalArray& bias, int thread_count) {
  const GatedConvTask task{make_output_view(result), make_view(input), make_view(weight), make_view(bias)};
  const View &out = task.out, &x = task.x;
  const int64_t channels = 2 * out.size[3];
  require(out.ndim == 4 && has_shape(x, {out.size[0], out.size[1], out.size[2], channels}) && x.stride[3] == 1 &&
              has_shape(task.weight, {channels, 9}) && is_absent_or_has_shape(task.bias, {channels}) &&
              x.dtype == out.dtype && task.weight.dtype == out.dtype && (!bias || task.bias.dtype == out.dtype),
          "shapes and dtypes must agree: gated_conv takes x (B, H, W, 2C) with a contiguous last dimension, weight "
          "(2C, 9) and bias (2C,) of one dtype");
  run_kernel(kernels.gated_conv, task, thread_count);
}

template <class T, int kDims>
using ContiguousArray = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;

void block_sparse_attention(const Kernels& kernels, const Array& result, const Array& q, const Array& k, const Array& v,
                            const OptionalArray& key_bias, const ContiguousArray<int32_t, 4>& block_indices,
                            const ContiguousArray<int32_t, 3>& block_counts, const Array& k_means, const Array& v_means,
                            const ContiguousArray<float, 4>& mean_bias, int thread_count) {
  const BlockSparseAttentionTask task{make_attention_task(result, q, k, v, key_bias),
                                      make_view(k_means),
                                      make_view(v_means),
                                      block_indices.data(),
                                      block_counts.data(),
                                      mean_bias.data()};
  const View& out = task.attention.out;
  const int64_t pair_shape[] = {out.size[0], out.size[2], (out.size[1] + kQueryBlockSize - 1) / kQueryBlockSize,
                                (task.attention.k.size[1] + kKeyBlockSize - 1) / kKeyBlockSize};
  const auto has_pair_shape = [&](const auto& x) {
    return std::equal(x.shape_ptr(), x.shape_ptr() + x.ndim(), pair_shape);
  };
  require(
      has_shape(require_match(task.k_means, task.v_means), {out.size[0], pair_shape[3], out.size[2], out.size[3]}) &&
          task.k_means.dtype == out.dtype && has_pair_shape(block_indices) && has_pair_shape(block_counts) &&
          has_pair_shape(mean_bias),
      "shapes and dtypes must agree: block_sparse_attention takes k_means (B, Kb, H, d) in the dtype of q, "
      "block_indices and mean_bias (B, H, Qb, Kb), and block_counts (B, H, Qb)");
  run_kernel(kernels.block_sparse_attention, task, thread_count);
}

void to_int8(const Kernels& kernels, const ContiguousArray<uint8_t, 2>& values, const Array& scales,
             const Array& outliers, const Array& input, const ContiguousArray<int64_t, 1>& channels, bool gelu,
             int thread_count) {
  const int64_t row_count = values.shape(0), width = values.shape(1), outlier_count = channels.size();
  const ToInt8Task task{values.data(),
                        make_float_view(scales, {row_count}),
                        make_float_view(outliers, {row_count, outlier_count}),
                        make_view(input),
                        channels.data(),
                        gelu};
  const auto is_valid_channel = [&](int64_t channel) { return 0 <= channel && channel < width; };
  require(has_shape(task.x, {row_count, width}) &&
              std::all_of(task.channels, task.channels + outlier_count, is_valid_channel),
          "shapes and dtypes must agree: to_int8 takes x and values (T, D), and channels in [0, D)");
  run_kernel(kernels.to_int8, task, thread_count);
}

// Returns the task with `sums` absent.
FromInt8Task make_int8_epilogue(const Array& result, const Array& scales, const Array& outliers,
                                const Array& outlier_weights, const OptionalArray& bias) {
  const View out = make_output_view(result);
  const int64_t row_count = out.size[0], width = out.size[1], outlier_count = make_view(outlier_weights).size[0];
  const FromInt8Task task{out,
                          {},
                          make_float_view(scales, {row_count}),
                          make_float_view(outliers, {row_count, outlier_count}),
                          make_float_view(outlier_weights, {outlier_count, width}),
                          make_view(bias)};
  require(out.ndim == 2 && is_absent_or_has_shape(task.bias, {width}),
          "shapes and dtypes must agree: an int8 GEMM takes out (T, N) and bias (N,)");
  return task;
}

void from_int8(const Kernels& kernels, const Array& result, const Array& sums, const Array& scales,
               const Array& outliers, const Array& outlier_weights, const OptionalArray& bias, int thread_count) {
  FromInt8Task task = make_int8_epilogue(result, scales, outliers, outlier_weights, bias);
  task.sums = make_float_view(sums, {task.out.size[0], task.out.size[1]});
  run_kernel(kernels.from_int8, task, thread_count);
}

void peaks(const Kernels& kernels, const Array& result, const Array& input, int thread_count) {
  const View x = make_view(input);
  require(x.ndim == 2, "shapes and dtypes must agree: peaks takes x (T, D)");
  run_kernel(kernels.peaks, PeaksTask{make_float_view(result, {x.size[1]}), x}, thread_count);
}

void linear_int8(const Kernels& kernels, const Array& result, const ContiguousArray<uint8_t, 2>& values,
                 const ContiguousArray<int8_t, 4>& packed, const Array& weight_scales, const Array& offsets,
                 const Array& scales, const Array& outliers, const Array& outlier_weights, const OptionalArray& bias,
                 int thread_count) {
  const FromInt8Task epilogue = make_int8_epilogue(result, scales, outliers, outlier_weights, bias);
  const int64_t row_count = values.shape(0), in_features = packed.shape(1) * 4, width = packed.shape(0) * kPackedRows;
  require(
      has_shape(epilogue.out, {row_count, width}) && int64_t(values.shape(1)) == in_features &&
          packed.shape(2) == kPackedRows && packed.shape(3) == 4,
      "shapes and dtypes must agree: linear_int8 takes out (T, N), values (T, D) and packed (N / 16, D / 4, 16, 4)");
  const LinearInt8Task task{epilogue,
                            values.data(),
                            packed.data(),
                            in_features,
                            make_float_view(weight_scales, {width}),
                            make_float_view(offsets, {width})};
  run_kernel(kernels.linear_int8, task, thread_count);
}

// Returns the kernels of each instruction set that this CPU supports, the fastest first.
nb::dict get_supported_kernels() {
  nb::dict kernels_by_isa;
  [[maybe_unused]] const auto add_isa = [&](const char* name, const Kernels& kernels) {
    kernels_by_isa[name] = Kernels(kernels);
  };
#ifdef S2_HAS_avx512bf16
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    add_isa("avx512bf16", avx512bf16);
#endif
#ifdef S2_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add_isa("avx2", avx2);
#endif
#ifdef S2_HAS_portable
  add_isa("portable", portable);
#endif
#ifdef S2_HAS_emulated512
  add_isa("emulated512", emulated512);
#endif
  return kernels_by_isa;
}

}  // namespace

NB_MODULE(_C, m) {
  nb::set_leak_warnings(false);  // PyTorch's dispatcher holds the launchers until the process ends
  nb::class_<Kernels>(m, "Kernels")
      .def("combine", &combine)
      .def("gelu", &gelu)
      .def("swiglu", &swiglu)
      .def("add_norm", &add_norm)
      .def("norm_rope", &norm_rope, "out"_a, "x"_a, "weight"_a, "cos"_a.none(), "sin"_a.none(), "eps"_a,
           "thread_count"_a, "bias"_a = nb::none(), "centered"_a = false)
      .def("rotate", &rotate)
      .def("gated_conv", &gated_conv)
      .def("linear", &linear)
      .def("attention", &attention)
      .def("block_sparse_attention", &block_sparse_attention)
      .def("peaks", &peaks)
      .def("to_int8", &to_int8)
      .def("linear_int8", &linear_int8)
      .def("from_int8", &from_int8);
  m.def("get_supported_kernels", &get_supported_kernels);
#ifdef _OPENMP
  m.attr("THREADED") = true;
#else
  m.attr("THREADED") = false;
#endif
}
