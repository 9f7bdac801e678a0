// The tanh form of GELU, as x·sigmoid(2z) with z = √(2/π)·(x + 0.044715x³).
#pragma once

#include "rows.h"

namespace s2 {
namespace {

inline Vec compute_gelu(Vec x) {
  constexpr float kLinear = -2 * 0.7978845608f * 1.4426950409f, kCubic = kLinear * 0.044715f;
  const Vec exponent = x * fma(x * x, splat(kCubic), splat(kLinear));
  return exponent > 100.0f ? Vec{} : x / (1.0f + exp2(exponent));
}

template <class T>
void run_gelu(const View& out, const View& input, int thread_count) {
  constexpr int64_t kTileSize = 4096;
  const int64_t row_count = count_rows(out), column_count = out.size[out.ndim - 1];
  const int64_t tile_count = ceil_div(column_count, kTileSize);
  const int64_t stride = input.stride[out.ndim - 1];

#pragma omp parallel for schedule(static) num_threads(thread_count) if (row_count * column_count >= kMinParallelWork)
  for (int64_t task = 0; task < row_count * tile_count; ++task) {
    const int64_t begin = task % tile_count * kTileSize, end = min(begin + kTileSize, column_count);
    const T* source = get_row_pointer<T>(input, task / tile_count);
    T* result = get_row_pointer<T>(out, task / tile_count);
    for (int64_t i = begin; i < end; i += kLanes)
      store(result + i, compute_gelu(load(source + i * stride, end - i, stride)), end - i);
  }
}

void gelu(const View& out, const View& x, int thread_count) {
  dispatch_dtype(out.dtype, [&](auto t) { run_gelu<decltype(t)>(out, x, thread_count); });
}

}  // namespace
}  // namespace s2
