// The ops around an int8 GEMM: the input's per-channel peaks, its quantization, and the dequantization of the sums.
#pragma once

#include "gelu.h"

namespace s2 {
namespace {

// Compared as integers, magnitudes keep their order, and a NaN is the largest.
inline Vec max_magnitude(Vec value, Vec peak) {
  const Bits a = Bits(value) & 0x7fffffff, b = Bits(peak);
  return Vec(a > b ? a : b);
}

template <class T>
bool run_peaks(const PeaksTask& task, int thread_count) {
  const int64_t row_count = task.x.size[0], width = task.x.size[1], stride = task.x.stride[1];
  float* out = get_pointer<float>(task.out, 0, 0);
  for (int64_t i = 0; i < width; ++i) out[i] = 0;

  return run_parallel_region(thread_count, row_count * width, round_up(width, kLanes), [&](float* thread_peaks) {
    load_row_as_floats(thread_peaks, View{}, 0, width);
#pragma omp for schedule(static) nowait
    for (int64_t r = 0; r < row_count; ++r) {
      const T* row = get_pointer<T>(task.x, r, 0);
      for (int64_t i = 0; i < width; i += kLanes)
        store(thread_peaks + i, max_magnitude(load(row + i * stride, width - i, stride), load(thread_peaks + i)));
    }
#pragma omp critical(s2_peaks)
    for (int64_t i = 0; i < width; i += kLanes)
      store(out + i, max_magnitude(load(thread_peaks + i), load(out + i, width - i)), width - i);
  });
}

bool peaks(const PeaksTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_dtype(task.x.dtype, [&](auto t) { succeeded = run_peaks<decltype(t)>(task, thread_count); });
  return succeeded;
}

bool to_int8(const ToInt8Task& task, int thread_count) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr float kRoundingOffset = 12582912.0f + 128;  // adding 1.5·2^23 leaves round(x) + 128 in the low bits
  const int64_t row_count = task.x.size[0], width = task.x.size[1], outlier_count = task.outliers.size[1];
  advise_huge_pages(task.values, row_count * width);

  return run_parallel_region(thread_count, row_count * width, round_up(width, kLanes), [&](float* row) {
#pragma omp for schedule(static)
    for (int64_t r = 0; r < row_count; ++r) {
      load_row_as_floats(row, task.x, r, width);
      if (task.gelu)
        for (int64_t i = 0; i < width; i += kLanes) store(row + i, compute_gelu(load(row + i)));
      for (int64_t c = 0; c < outlier_count; ++c) *get_pointer<float>(task.outliers, r, c) = row[task.channels[c]];
      for (int64_t c = 0; c < outlier_count; ++c) row[task.channels[c]] = 0;
      Vec lane_peaks = {};
      for (int64_t i = 0; i < width; i += kLanes) lane_peaks = max_magnitude(load(row + i), lane_peaks);
      Vec peak = {};
      for (int i = 0; i < kLanes; ++i) peak = max_magnitude(splat(lane_peaks[i]), peak);
      const float scale = *get_pointer<float>(task.scales, r, 0) = peak[0] / 127 < 1e-30f ? 1e-30f : peak[0] / 127;
      uint8_t* values = task.values + r * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        const Bits words = Bits(fma(load(row + i), splat(1 / scale), splat(kRoundingOffset)));
        // With a single conversion, GCC would narrow each lane separately.
        const Bytes bytes = __builtin_convertvector(__builtin_convertvector(words, HalfBits), Bytes);
        i + kLanes <= width ? write(values + i, bytes) : void(std::memcpy(values + i, &bytes, width - i));
      }
    }
  });
}

constexpr int kRowGroupSize = 8;  // rows per load of outlier_weights

// The epilogue for kRowGroupSize rows of the result. Rows past the end repeat the last row.
template <class T>
struct ScaledRows {
  const FromInt8Task& task;
  int64_t row_indices[kRowGroupSize];
  const float* outliers[kRowGroupSize];
  float scales[kRowGroupSize];
  T* out[kRowGroupSize];

  ScaledRows(const FromInt8Task& task, int64_t first_row) : task(task) {
    for (int r = 0; r < kRowGroupSize; ++r) {
      const int64_t row = row_indices[r] = min(first_row + r, task.out.size[0] - 1);
      outliers[r] = get_pointer<float>(task.outliers, row, 0), out[r] = get_pointer<T>(task.out, row, 0);
      scales[r] = *get_pointer<float>(task.scales, row, 0);
    }
  }

  // Writes `n` columns from `i` on, where get_sums(r) returns their sums in row r.
  template <class F>
  __attribute__((always_inline)) void store_columns(int64_t i, int64_t n, Vec bias, F get_sums) const {
    Vec values[kRowGroupSize];
#pragma GCC unroll 8
    for (int r = 0; r < kRowGroupSize; ++r) values[r] = fma(get_sums(r), splat(scales[r]), bias);
    for (int64_t c = 0; c < task.outliers.size[1]; ++c) {
      const Vec column = load(get_pointer<float>(task.outlier_weights, c, i), n);
#pragma GCC unroll 8
      for (int r = 0; r < kRowGroupSize; ++r) values[r] = fma(splat(outliers[r][c]), column, values[r]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRowGroupSize; ++r) store(out[r] + i, values[r], n);
  }
};

template <class T>
bool run_from_int8(const FromInt8Task& task, int thread_count) {
  const int64_t row_count = task.out.size[0], width = task.out.size[1];

  return run_parallel_region(thread_count, row_count * width, round_up(width, kLanes), [&](float* bias) {
    load_row_as_floats(bias, task.bias, 0, width);
#pragma omp for schedule(static)
    for (int64_t first_row = 0; first_row < row_count; first_row += kRowGroupSize) {
      const ScaledRows<T> row_group(task, first_row);
      const float* sums[kRowGroupSize];
      for (int r = 0; r < kRowGroupSize; ++r) sums[r] = get_pointer<float>(task.sums, row_group.row_indices[r], 0);
      const auto store_lanes = [&](int64_t i, int64_t n) __attribute__((always_inline)) {
        row_group.store_columns(i, n, load(bias + i),
                                [&](int r) __attribute__((always_inline)) { return load(sums[r] + i, n); });
      };
      for (int64_t i = 0; i + kLanes <= width; i += kLanes) store_lanes(i, kLanes);
      if (width % kLanes) store_lanes(width - width % kLanes, width % kLanes);
    }
  });
}

bool from_int8(const FromInt8Task& task, int thread_count) {
  bool succeeded = false;
  dispatch_dtype(task.out.dtype, [&](auto t) { succeeded = run_from_int8<decltype(t)>(task, thread_count); });
  return succeeded;
}

}  // namespace
}  // namespace s2
