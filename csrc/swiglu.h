// out = SiLU(gate)·value.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

inline Vec compute_silu(Vec x) {
  const Vec exponent = x * -1.4426950409f;
  return exponent > 100.0f ? Vec{} : x / (1.0f + exp2(exponent));
}

template <class T>
void run_swiglu(const View& out, const View& gate, const View& value, int thread_count) {
  const int64_t row_count = count_rows(out), width = out.size[out.ndim - 1];
  const int64_t gate_stride = gate.stride[out.ndim - 1], value_stride = value.stride[out.ndim - 1];

#pragma omp parallel for schedule(static) num_threads(thread_count) if (row_count * width >= kMinParallelWork)
  for (int64_t row = 0; row < row_count; ++row) {
    const T *gates = get_row_pointer<T>(gate, row), *values = get_row_pointer<T>(value, row);
    T* result = get_row_pointer<T>(out, row);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec silu = compute_silu(load(gates + i * gate_stride, width - i, gate_stride));
      store(result + i, silu * load(values + i * value_stride, width - i, value_stride), width - i);
    }
  }
}

void swiglu(const View& out, const View& gate, const View& value, int thread_count) {
  dispatch_dtype(out.dtype, [&](auto t) { run_swiglu<decltype(t)>(out, gate, value, thread_count); });
}

}  // namespace
}  // namespace s2
