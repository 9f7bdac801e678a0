// sum = x + gate·update; normed = Norm(sum)·(1 + scale) + shift. Each token is read from memory once.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

// Folds one token's modulation and the norms' affine parameters into three rows: gate, factor and offset.
inline void fold_modulation(const AddNormTask& task, int64_t token, float* rows, int64_t pitch) {
  const int64_t width = task.x.size[2];
  float *gate = rows, *factor = rows + pitch, *offset = rows + 2 * pitch, *modulation = rows + 3 * pitch,
        *table = rows + 4 * pitch;
  const auto apply_row = [&](int index, auto apply) {
    if (index < 0) return;
    load_row_as_floats(modulation, task.modulation, token * task.modulation.size[2] + index, width);
    load_row_as_floats(table, task.table, index, width);
    for (int64_t i = 0; i < width; i += kLanes) apply(i, load(modulation + i) + load(table + i));
  };
  load_row_as_floats(gate, task.update_weight, 0, width, 1);
  load_row_as_floats(factor, task.weight, 0, width, 1);
  load_row_as_floats(offset, task.bias, 0, width, 0);
  apply_row(task.gate, [&](int64_t i, Vec value) { store(gate + i, load(gate + i) * value); });
  apply_row(task.scale, [&](int64_t i, Vec value) {
    store(factor + i, load(factor + i) * (1.0f + value));
    store(offset + i, load(offset + i) * (1.0f + value));
  });
  apply_row(task.shift, [&](int64_t i, Vec value) { store(offset + i, load(offset + i) + value); });
}

template <class T>
float compute_inverse_rms(const T* row, int64_t n, int64_t stride, float eps) {
  Vec squares = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec value = load(row + i * stride, n - i, stride);
    squares += value * value;
  }
  return 1 / __builtin_sqrtf(reduce_sum(squares) / n + eps);
}

template <class T>
bool run_add_norm(const AddNormTask& task, int thread_count) {
  const int64_t token_count = task.x.size[1], row_count = count_rows(task.x), width = task.x.size[2];
  const int64_t pitch = round_up(width, kLanes);
  const bool per_token = task.modulation.size[1] > 1;

  return run_parallel_region(thread_count, row_count * width, 6 * pitch, [&](float* scratch) {
    float* values = scratch;
    const float *gate = scratch + pitch, *factor = gate + pitch, *offset = factor + pitch;
    int64_t folded_index = -1;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < row_count; ++row) {
      const int64_t b = row / token_count, t = row % token_count, n = width;
      if (folded_index != (per_token ? row : b))
        fold_modulation(task, folded_index = per_token ? row : b, scratch + pitch, pitch);

      const int64_t x_stride = task.x.stride[2], update_stride = task.update.stride[2];
      const T* x = get_pointer<T>(task.x, b, t);
      const T* update = task.update.ndim ? get_pointer<T>(task.update, b, t) : nullptr;
      T* sum = update ? get_pointer<T>(task.sum, b, t) : nullptr;
      const float update_factor =
          update && task.update_weight.ndim ? compute_inverse_rms(update, n, update_stride, task.update_eps) : 1;
      Vec moment = {};
      for (int64_t i = 0; i < n; i += kLanes) {
        Vec value = load(x + i * x_stride, n - i, x_stride);
        if (update) {
          value = fma(load(gate + i), load(update + i * update_stride, n - i, update_stride) * update_factor, value);
          store(sum + i, value, n - i);
        }
        store(values + i, value);
        moment += value;
      }
      if (!task.normed.ndim) continue;

      const float mean = task.rms ? 0 : reduce_sum(moment) / n;
      for (int64_t i = n; i < pitch; ++i) values[i] = mean;
      moment = Vec{};
      for (int64_t i = 0; i < n; i += kLanes) moment += (load(values + i) - mean) * (load(values + i) - mean);
      const float inverse_deviation = 1 / __builtin_sqrtf(reduce_sum(moment) / n + task.eps);
      T* normed = get_pointer<T>(task.normed, b, t);
      for (int64_t i = 0; i < n; i += kLanes)
        store(normed + i, fma((load(values + i) - mean) * inverse_deviation, load(factor + i), load(offset + i)),
              n - i);
    }
  });
}

bool add_norm(const AddNormTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_dtype(task.x.dtype, [&](auto t) { succeeded = run_add_norm<decltype(t)>(task, thread_count); });
  return succeeded;
}

}  // namespace
}  // namespace s2
