// out = uncond + λ(cond − uncond) − ω(mean(subs) − cond), in one pass over memory.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

template <class T>
void run_combine(const View& out, const View* inputs, int input_count, float cfg_scale, float s2_scale,
                 int thread_count) {
  constexpr int64_t kTileSize = 512;
  const int last_dim = out.ndim - 1;
  const int64_t row_count = count_rows(out), column_count = out.size[last_dim];
  const int64_t tile_count = ceil_div(column_count, kTileSize);
  const float sub_weight = 1.0f / (input_count - 2);

#pragma omp parallel for schedule(static) num_threads(thread_count) if (row_count * column_count >= kMinParallelWork)
  for (int64_t task = 0; task < row_count * tile_count; ++task) {
    const int64_t row = task / tile_count, begin = task % tile_count * kTileSize;
    const int64_t n = min(kTileSize, column_count - begin);
    const auto make_loader = [&](const View& input) {
      const int64_t stride = input.stride[last_dim];
      const T* start = get_row_pointer<T>(input, row) + begin * stride;
      return [=](int64_t i) { return load(start + i * stride, n - i, stride); };
    };

    // Subs after the first are summed in L1, so that the usual single sub costs no extra loop.
    float partial_sums[kTileSize];
    for (int input_index = 3; input_index < input_count; ++input_index) {
      const auto sub = make_loader(inputs[input_index]);
      for (int64_t i = 0; i < n; i += kLanes)
        store(partial_sums + i, input_index == 3 ? sub(i) : load(partial_sums + i) + sub(i));
    }
    const auto cond = make_loader(inputs[0]), uncond = make_loader(inputs[1]), first_sub = make_loader(inputs[2]);
    T* result = get_row_pointer<T>(out, row) + begin;
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vec c = cond(i), u = uncond(i);
      const Vec mean = input_count == 3 ? first_sub(i) : (first_sub(i) + load(partial_sums + i)) * sub_weight;
      store(result + i, u + cfg_scale * (c - u) - s2_scale * (mean - c), n - i);
    }
  }
}

void combine(const View& out, const View* inputs, int input_count, float cfg_scale, float s2_scale, int thread_count) {
  dispatch_dtype(out.dtype, [&](auto t) {
    run_combine<decltype(t)>(out, inputs, input_count, cfg_scale, s2_scale, thread_count);
  });
}

}  // namespace
}  // namespace s2
