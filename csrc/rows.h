// Row access for strided views, prefetching, and OpenMP parallel regions.
#pragma once

#include <cstdlib>

#include "pages.h"
#include "simd.h"

namespace s2 {
namespace {

// In elements. Below it, waking the other threads costs more time than they save.
constexpr int64_t kMinParallelWork = 1 << 15;

// Calls f with a value of the storage type.
template <class F>
inline void dispatch_dtype(DType dtype, F f) {
  if (dtype == DType::f32) f(float{});
  if (dtype == DType::f16) f(f16{});
  if (dtype == DType::bf16) f(bf16{});
}

// Returns the first element of `row`, which is a flat index over all dimensions but the last.
template <class T>
inline T* get_row_pointer(const View& view, int64_t row) {
  int64_t offset = 0;
  for (int d = view.ndim - 2; d > 0; row /= view.size[d--]) offset += row % view.size[d] * view.stride[d];
  return static_cast<T*>(view.data) + offset + row * view.stride[0];
}

template <class T>
inline T* get_pointer(const View& view, int64_t i, int64_t j, int64_t k = 0) {
  return static_cast<T*>(view.data) + i * view.stride[0] + j * view.stride[1] + k * view.stride[2];
}

inline int64_t count_rows(const View& view) {
  int64_t row_count = 1;
  for (int d = 0; d < view.ndim - 1; ++d) row_count *= view.size[d];
  return row_count;
}

// Prefetches `row_count` rows of `size` values in small increments, so that memory latency overlaps with arithmetic.
struct Prefetcher {
  const char* row;
  int64_t row_bytes, row_count, pitch, row_offset = 0;

  template <class T>
  Prefetcher(const T* start, int64_t size, int64_t stride, int64_t row_count = 1, int64_t pitch = 0)
      : row(reinterpret_cast<const char*>(start)),
        row_bytes(stride == 1 ? size * int(sizeof(T)) : 0),
        row_count(row_count),
        pitch(pitch * int(sizeof(T))) {}

  void fetch_rows(int64_t count = kLanes) {
    for (; count > 0 && row_count > 0; --count, --row_count, row += pitch)
      for (int64_t i = 0; i < row_bytes; i += 64) __builtin_prefetch(row + i, 0, 2);
  }

  int64_t count_lines() const { return row_count * ceil_div(row_bytes, 64); }

  void fetch_lines(int64_t count) {
    for (; count > 0 && row_count > 0; --count) {
      __builtin_prefetch(row + row_offset, 0, 2);
      if ((row_offset += 64) >= row_bytes) row_offset = 0, --row_count, row += pitch;
    }
  }
};

// Converts a row to floats, zero-padded to whole vectors. An absent view gives `default_value`.
inline void load_row_as_floats(float* out, const View& view, int64_t row, int64_t width, float default_value = 0) {
  if (!view.ndim) {
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, splat(default_value));
    return;
  }
  dispatch_dtype(view.dtype, [&](auto t) {
    const auto* start = get_row_pointer<decltype(t)>(view, row);
    const int64_t stride = view.stride[view.ndim - 1];
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(start + i * stride, width - i, stride));
  });
}

// Runs body(scratch) on each thread; an `omp for` in it distributes the work.
// Returns false if the allocation of `scratch_floats` floats per thread fails.
template <class F>
inline bool run_parallel_region(int thread_count, int64_t work, int64_t scratch_floats, F body) {
  if (work == 0) return true;
  if (work < kMinParallelWork) thread_count = 1;
  const int64_t floats_per_thread = round_up(scratch_floats, 16);
  float* scratch = static_cast<float*>(std::aligned_alloc(64, thread_count * floats_per_thread * sizeof(float)));
  if (!scratch) return false;
  advise_huge_pages(scratch, thread_count * floats_per_thread * sizeof(float));
  int next_thread = 0;
#pragma omp parallel num_threads(thread_count) if (thread_count > 1)
  body(scratch + __atomic_fetch_add(&next_thread, 1, __ATOMIC_RELAXED) * floats_per_thread);
  std::free(scratch);
  return true;
}

}  // namespace
}  // namespace s2
