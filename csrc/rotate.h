// Rotary embedding alone: out = x·cos + partner(x)·sin, where the first of each pair takes its partner negated.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

template <class T>
void run_rotate(const RotateTask& task, int thread_count) {
  const int64_t token_count = task.x.size[1], row_count = task.x.size[0] * token_count, head_count = task.x.size[2];
  const int64_t n = task.x.size[3];
  const int64_t half = n / 2;
  const int64_t second_half_offset = task.cos.size[3] == n ? half : 0;  // index of the second half's first angle
  Vec sign;
  for (int i = 0; i < kLanes; ++i) sign[i] = i % 2 ? 1 : -1;
  typedef uint64_t LanePairs __attribute__((vector_size(sizeof(Vec))));

#pragma omp parallel for schedule(static) num_threads(thread_count) if (row_count * head_count * n >= kMinParallelWork)
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t b = row / token_count, t = row % token_count, h = 0; h < head_count; ++h) {
      const T* x = get_pointer<T>(task.x, b, t, h);
      const float *cos = get_pointer<float>(task.cos, b, t, h), *sin = get_pointer<float>(task.sin, b, t, h);
      T* out = get_pointer<T>(task.out, b, t, h);
      for (int64_t i = 0; !task.halves && i < n; i += kLanes) {
        const Vec value = load(x + i, n - i), partner = Vec(LanePairs(value) << 32 | LanePairs(value) >> 32);
        store(out + i, fma(partner * sign, load(sin + i, n - i), value * load(cos + i, n - i)), n - i);
      }
      for (int64_t i = 0; task.halves && i < half; i += kLanes) {
        const int64_t remaining = half - i, j = second_half_offset + i;
        const Vec low = load(x + i, remaining), high = load(x + half + i, remaining);
        store(out + i, fma(-high, load(sin + i, remaining), low * load(cos + i, remaining)), remaining);
        store(out + half + i, fma(low, load(sin + j, remaining), high * load(cos + j, remaining)), remaining);
      }
    }
  }
}

void rotate(const RotateTask& task, int thread_count) {
  dispatch_dtype(task.x.dtype, [&](auto t) { run_rotate<decltype(t)>(task, thread_count); });
}

}  // namespace
}  // namespace s2
