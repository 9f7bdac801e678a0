// out = x·weightᵀ + bias, or its GELU, with fp32 products and sums. Operands are packed tile by tile, so nothing
// derived from a weight outlives the call.
#pragma once

#include "few_tokens.h"
#include "gelu.h"
#include "panel.h"

namespace s2 {
namespace {

constexpr int kDepthPitch = kSliceDepth + 16;  // not a power of two, to avoid cache set conflicts
constexpr int64_t kJobRows = 1024;             // tokens per transposition of the weights
constexpr int64_t kJobColumns = 768;           // features per packing of the tokens

// One panel of weights against a job's tokens, for one slice of the reduction dimension.
template <class T>
struct Slice {
  const float *tokens, *panel;
  float* sums;    // [row][kTileColumns], accumulated over the previous slices
  T* const* out;  // a pointer to each row of the result
  int64_t row_count, word_count, column, column_count;
  bool is_first, is_last, gelu;
  Vec bias[kTileVectors];
};

template <class T, class Word, int kUsedVectors>
__attribute__((noinline)) void accumulate_slice(const Slice<T>& slice, Prefetcher prefetcher) {
  const int64_t lines_per_interval =
      compute_prefetch_rate(prefetcher, ceil_div(slice.row_count, kTileRows), slice.word_count);
  const int64_t column = slice.column, column_count = slice.column_count;
  const bool is_first = slice.is_first, is_last = slice.is_last;
  for (int64_t row = 0; row < slice.row_count; row += kTileRows) {
    float* sums = slice.sums + row * kTileColumns;
    const int64_t row_count = min(kTileRows, slice.row_count - row);
    for (int i = 0; !(is_first && is_last) && i < kTileRows * kTileColumns; i += 16) __builtin_prefetch(sums + i, 1);
    for (int r = 0; is_last && r < row_count; ++r)
      for (int v = 0; v < kUsedVectors; ++v) __builtin_prefetch(slice.out[row + r] + column + v * kLanes, 1);

    Vec tile[kTileRows][kUsedVectors] = {};
    multiply_panel<Word>(tile, slice.tokens + row * kDepthPitch, kDepthPitch, slice.panel, slice.word_count, prefetcher,
                         lines_per_interval);
    Vec results[kTileRows * kTileVectors];
    float* target = is_last ? reinterpret_cast<float*>(results) : sums;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      for (int v = 0; v < kUsedVectors; ++v) {
        const int64_t i = r * kTileColumns + v * kLanes;
        store(target + i, tile[r][v] + (is_first ? slice.bias[v] : load(sums + i)));
      }
    }
    for (int r = 0; is_last && r < row_count; ++r) {
      for (int v = 0; v < kUsedVectors; ++v) {
        const Vec value = results[r * kTileVectors + v];
        store(slice.out[row + r] + column + v * kLanes, slice.gelu ? compute_gelu(value) : value,
              column_count - v * kLanes);
      }
    }
  }
}

template <class T, class Word>
void run_linear_job(const LinearTask& task, int64_t first_row, int64_t row_count, int64_t first_column,
                    int64_t column_count, float* scratch) {
  constexpr int64_t kValuesPerSlice = kSliceDepth * Word::kValuesPerWord, kPrefetchDistance = 2;
  const View &x = task.x, &weight = task.weight, &bias = task.bias;
  const int64_t in_features = x.size[x.ndim - 1], stride = x.stride[x.ndim - 1];
  const int64_t padded_row_count = round_up(row_count, kTileRows);
  float *panel = scratch, *tokens = panel + kSliceDepth * kTileColumns, *sums = tokens + padded_row_count * kDepthPitch;
  std::memset(tokens + row_count * kDepthPitch, 0, (padded_row_count - row_count) * kDepthPitch * sizeof(float));
  const T* in[kJobRows];
  T* out[kJobRows];
  for (int64_t row = 0; row < row_count; ++row)
    in[row] = get_row_pointer<T>(x, first_row + row), out[row] = get_row_pointer<T>(task.out, first_row + row);

  for (int64_t k = 0; k < in_features; k += kValuesPerSlice) {
    const int64_t depth = min(kValuesPerSlice, in_features - k), word_count = ceil_div(depth, Word::kValuesPerWord);
    for (int64_t row = 0; row < row_count; ++row) {
      if (row + kPrefetchDistance < row_count)
        Prefetcher(in[row + kPrefetchDistance] + k * stride, depth, stride).fetch_rows();
      pack_row<Word>(tokens + row * kDepthPitch, in[row] + k * stride, depth, stride);
    }
    for (int64_t column = 0; column < column_count; column += kTileColumns) {
      const int64_t remaining = column_count - column, used_vectors = min(ceil_div(remaining, kLanes), kTileVectors);
      const T* features[kTileColumns];
      for (int64_t i = 0; i < min(remaining, kTileColumns); ++i)
        features[i] = get_pointer<T>(weight, first_column + column + i, 0);
      pack_panel<T, Word>(panel, features, remaining, k, depth, weight.stride[1]);
      Slice<T> slice{tokens,
                     panel,
                     sums + (in_features > kValuesPerSlice ? column * padded_row_count : 0),
                     out,
                     row_count,
                     word_count,
                     first_column + column,
                     remaining,
                     k == 0,
                     k + depth == in_features,
                     task.gelu,
                     {}};
      for (int v = 0; k == 0 && bias.ndim && v < used_vectors; ++v)
        slice.bias[v] =
            load(get_pointer<T>(bias, slice.column + v * kLanes, 0), remaining - v * kLanes, bias.stride[0]);

      const int64_t next_column = remaining > kTileColumns ? column + kTileColumns : 0;
      const int64_t next_k = next_column ? k : k + kValuesPerSlice;
      const Prefetcher prefetcher(get_pointer<T>(weight, first_column + next_column, next_k),
                                  min(kValuesPerSlice, in_features - next_k), weight.stride[1],
                                  min(kTileColumns, column_count - next_column), weight.stride[0]);
      const auto kernel = used_vectors == 1   ? accumulate_slice<T, Word, 1>
                          : used_vectors == 2 ? accumulate_slice<T, Word, 2>
                                              : accumulate_slice<T, Word, 3>;
      kernel(slice, prefetcher);
    }
  }
}

template <class T, class Word>
bool run_linear(const LinearTask& task, int thread_count) {
  const int64_t row_count = count_rows(task.x), column_count = task.weight.size[0], in_features = task.weight.size[1];
  if (row_count * column_count == 0) return true;
  const int64_t work = ceil_div(round_up(row_count, 4 * kTileRows) * column_count * in_features, 32);
  if (has_few_tokens<T, Word>(task)) return run_few_tokens_linear<T, Word>(task, thread_count, work);
  // Splits the longer side until the job count is a multiple of thread_count, or at least 8 per thread.
  int64_t row_job_count = ceil_div(row_count, kJobRows), column_job_count = ceil_div(column_count, kJobColumns);
  if (work >= kMinParallelWork)
    while (row_job_count * column_job_count % thread_count && row_job_count * column_job_count < 8 * thread_count)
      ++(row_count / row_job_count > column_count / column_job_count ? row_job_count : column_job_count);
  const int64_t height = round_up(ceil_div(row_count, row_job_count), kTileRows);
  const int64_t width = round_up(ceil_div(column_count, column_job_count), kTileColumns);
  row_job_count = ceil_div(row_count, height), column_job_count = ceil_div(column_count, width);
  const int64_t sum_columns = in_features > kSliceDepth * Word::kValuesPerWord ? width : kTileColumns;
  const int64_t scratch_size = kSliceDepth * kTileColumns + height * (kDepthPitch + sum_columns);

  return run_parallel_region(thread_count, work, scratch_size, [&](float* scratch) {
#pragma omp for schedule(dynamic)
    for (int64_t job = 0; job < row_job_count * column_job_count; ++job) {
      const int64_t row = job / column_job_count * height, column = job % column_job_count * width;
      run_linear_job<T, Word>(task, row, min(height, row_count - row), column, min(width, column_count - column),
                              scratch);
    }
  });
}

bool linear(const LinearTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_word_type(task.x.dtype, [&](auto t, auto word) {
    succeeded = run_linear<decltype(t), decltype(word)>(task, thread_count);
  });
  return succeeded;
}

}  // namespace
}  // namespace s2
