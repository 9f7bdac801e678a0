// An int8 GEMM whose sums are dequantized tile by tile, so that they never leave the cache.
#pragma once

#include "int8.h"

namespace s2 {
namespace {

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

// Adds the four products of each lane's unsigned bytes in `a` and signed bytes in `b`. Only VNNI makes this fast.
inline Ints dot_quads(Bits a, Bits b, Ints sum) {
#ifdef __AVX512BF16__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the intrinsic would need a flag for the whole build
#else
  for (int shift = 0; shift < 32; shift += 8) sum += Ints(a >> shift & 0xff) * (Ints(b << (24 - shift)) >> 24);
#endif
  return sum;
}

constexpr int kStripCount = 3;        // column vectors; with kRowGroupSize rows, the accumulators fill the registers
constexpr int64_t kMaxJobRows = 256;  // tokens that read a strip of the weights while it is in L2

// Not inlined, because GCC would then spill some of the sums to the stack.
__attribute__((noinline)) void multiply_int8(Ints (&tile)[kStripCount][kRowGroupSize], const uint8_t* const* tokens,
                                             const int8_t* const* weights, int64_t in_features) {
  Ints sums[kStripCount][kRowGroupSize] = {};
  for (int64_t k = 0; k < in_features; k += 4) {
    Bits lanes[kStripCount];
    for (int v = 0; v < kStripCount; ++v) lanes[v] = read<Bits>(weights[v] + k * kPackedRows);
#pragma GCC unroll 8
    for (int r = 0; r < kRowGroupSize; ++r) {
      const Bits token = Bits{} + read<uint32_t>(tokens[r] + k);
      for (int v = 0; v < kStripCount; ++v) sums[v][r] = dot_quads(token, lanes[v], sums[v][r]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRowGroupSize; ++r)
    for (int v = 0; v < kStripCount; ++v) tile[v][r] = sums[v][r];
}

template <class T>
void compute_int8_tile(const LinearInt8Task& task, const float* bias, int64_t first_row, int64_t column) {
  const ScaledRows<T> row_group(task.epilogue, first_row);
  const uint8_t* tokens[kRowGroupSize];
  const int8_t* weights[kStripCount];
  int64_t columns[kStripCount];  // those past the end repeat the last
  for (int r = 0; r < kRowGroupSize; ++r) tokens[r] = task.values + row_group.row_indices[r] * task.in_features;
  for (int v = 0; v < kStripCount; ++v) {
    const int64_t i = columns[v] = min(column + v * kLanes, task.epilogue.out.size[1] - kLanes);
    weights[v] = task.packed + i / kPackedRows * kPackedRows * task.in_features + i % kPackedRows * 4;
    for (int r = 0; r < kRowGroupSize; ++r) __builtin_prefetch(row_group.out[r] + i, 1);
  }

  Ints tile[kStripCount][kRowGroupSize];
  multiply_int8(tile, tokens, weights, task.in_features);
  for (int v = 0; v < kStripCount; ++v) {
    const int64_t i = columns[v];
    const Vec scale = load(get_pointer<float>(task.weight_scales, i, 0));
    const Vec offset = load(get_pointer<float>(task.offsets, i, 0));
    row_group.store_columns(i, kLanes, load(bias + i), [&](int r) __attribute__((always_inline)) {
      return fma(__builtin_convertvector(tile[v][r], Vec), scale, offset);
    });
  }
}

template <class T>
bool run_linear_int8(const LinearInt8Task& task, int thread_count) {
  constexpr int kStripColumns = kStripCount * kLanes;
  const int64_t row_count = task.epilogue.out.size[0], width = task.epilogue.out.size[1];
  if (row_count * width == 0) return true;
  const int64_t row_job_count = ceil_div(row_count, kMaxJobRows), column_job_count = ceil_div(width, kStripColumns);
  const int64_t height = round_up(ceil_div(row_count, row_job_count), kRowGroupSize);

  return run_parallel_region(thread_count, row_count * width, width, [&](float* bias) {
    load_row_as_floats(bias, task.epilogue.bias, 0, width);
#pragma omp for schedule(dynamic, 4)
    for (int64_t job = 0; job < row_job_count * column_job_count; ++job) {
      const int64_t job_row = job / column_job_count * height, column = job % column_job_count * kStripColumns;
      for (int64_t first_row = job_row; first_row < min(job_row + height, row_count); first_row += kRowGroupSize)
        compute_int8_tile<T>(task, bias, first_row, column);
    }
  });
}

bool linear_int8(const LinearInt8Task& task, int thread_count) {
  bool succeeded = false;
  dispatch_dtype(task.epilogue.out.dtype,
                 [&](auto t) { succeeded = run_linear_int8<decltype(t)>(task, thread_count); });
  return succeeded;
}

}  // namespace
}  // namespace s2
