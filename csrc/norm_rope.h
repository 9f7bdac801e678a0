// RMS or layer norm of queries or keys, per head or across heads, and then their rotary embedding.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

template <class T, bool kCentered>
bool run_norm_rope(const NormRopeTask& task, int thread_count) {
  const int64_t token_count = task.x.size[1], row_count = task.x.size[0] * token_count, head_count = task.x.size[2];
  const int64_t head_dim = task.x.size[3];
  const int64_t pitch = round_up(head_dim, kLanes), norm_width = task.weight.size[0], stride = task.x.stride[3];
  const int64_t heads_per_norm = norm_width == head_dim ? 1 : head_count;  // heads that are normalized together
  Bits lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const auto is_odd_lane = (lane & 1) == 1;
  const auto swap_pairs = [](Vec v) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof(Vec))));
    return Vec(Pairs(v) << 32 | Pairs(v) >> 32);
  };
  const bool pairs_halves = task.cos.ndim == 4, pairs_neighbors = task.cos.ndim && !pairs_halves;
  const int64_t scratch_size = 2 * (pitch + norm_width + kLanes);

  return run_parallel_region(thread_count, row_count * head_count * head_dim, scratch_size, [&](float* scratch) {
    float *cos = scratch, *sin = cos + pitch, *weight = sin + pitch, *bias = weight + norm_width + kLanes;
    store(weight + norm_width, Vec{});
    store(bias + norm_width, Vec{});
    load_row_as_floats(weight, task.weight, 0, norm_width);
    load_row_as_floats(bias, task.bias, 0, norm_width);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < row_count; ++row) {
      const int64_t b = row / token_count, t = row % token_count, n = head_dim, half = n / 2;
      if (pairs_neighbors) {
        const int64_t position = task.cos.ndim == 3 ? row : t;
        load_row_as_floats(cos, task.cos, position, n);
        load_row_as_floats(sin, task.sin, position, n);
        for (int64_t i = 0; i < n; i += kLanes) {
          const Vec c = load(cos + i), s = load(sin + i);
          store(cos + i, is_odd_lane ? swap_pairs(c) : c);
          store(sin + i, is_odd_lane ? s : -swap_pairs(s));
        }
      }
      for (int64_t first_head = 0; first_head < head_count; first_head += heads_per_norm) {
        // The mean of transform(values, count) over the heads that are normalized together.
        const auto compute_mean = [&](auto transform) {
          Vec sum = {};
          for (int64_t h = first_head; h < first_head + heads_per_norm; ++h) {
            const T* x = get_pointer<T>(task.x, b, t, h);
            for (int64_t i = 0; i < n; i += kLanes) sum += transform(load(x + i * stride, n - i, stride), n - i);
          }
          return reduce_sum(sum) / norm_width;
        };
        const float mean = kCentered ? compute_mean([](Vec value, int64_t) { return value; }) : 0;
        const float variance = compute_mean([&](Vec value, int64_t count) {
          if (kCentered) value = lane < uint32_t(min(count, kLanes)) ? value - mean : Vec{};
          return value * value;
        });
        const float inverse_deviation = 1 / __builtin_sqrtf(variance + task.eps);
        for (int64_t h = first_head; h < first_head + heads_per_norm; ++h) {
          const T* x = get_pointer<T>(task.x, b, t, h);
          T* out = get_pointer<T>(task.out, b, t, h);
          const auto normalize = [&](int64_t i, int64_t count) {
            const Vec value = load(x + i * stride, count, stride);
            const int64_t channel = (h - first_head) * n + i;
            return fma((kCentered ? value - mean : value) * inverse_deviation, load(weight + channel),
                       load(bias + channel));
          };
          if (pairs_halves) {
            load_row_as_floats(cos, task.cos, row * head_count + h, half);
            load_row_as_floats(sin, task.sin, row * head_count + h, half);
            for (int64_t i = 0; i < half; i += kLanes) {
              const Vec low = normalize(i, half - i), high = normalize(half + i, half - i);
              store(out + i, fma(-high, load(sin + i), low * load(cos + i)), half - i);
              store(out + half + i, fma(low, load(sin + i), high * load(cos + i)), half - i);
            }
            continue;
          }
          for (int64_t i = 0; i < n; i += kLanes) {
            const Vec value = normalize(i, n - i);
            store(out + i, pairs_neighbors ? fma(swap_pairs(value), load(sin + i), value * load(cos + i)) : value,
                  n - i);
          }
        }
      }
    }
  });
}

bool norm_rope(const NormRopeTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_dtype(task.x.dtype, [&](auto t) {
    using T = decltype(t);
    succeeded =
        task.centered ? run_norm_rope<T, true>(task, thread_count) : run_norm_rope<T, false>(task, thread_count);
  });
  return succeeded;
}

}  // namespace
}  // namespace s2
