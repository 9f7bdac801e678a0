// A linear layer with fewer tokens than features. The tokens are transposed into panels, and the weight is read without
// packing. The summation order is that of linear.h, so a token's result does not depend on the token count.
#pragma once

#include "gelu.h"
#include "panel.h"

namespace s2 {
namespace {

constexpr int64_t kMaxFewTokens = 288;  // more would overflow the cache, and amortize the transposition of the weight

template <class T, class Word>
bool has_few_tokens(const LinearTask& task) {
  const View& weight = task.weight;
  const bool is_word_aligned = sizeof(T) * Word::kValuesPerWord == sizeof(float) && weight.stride[1] == 1 &&
                               weight.stride[0] % Word::kValuesPerWord == 0 &&
                               weight.size[1] % Word::kValuesPerWord == 0;
  return is_word_aligned && weight.size[0] % kLanes == 0 &&
         count_rows(task.x) <= min(kMaxFewTokens, weight.size[0] / 2);
}

// sums[feature][token] += one slice of some features' weights against one panel of tokens.
template <class Word, int kUsedVectors>
__attribute__((noinline)) void accumulate_panel(float* sums, const float* weights, int64_t pitch, int64_t feature_count,
                                                const float* panel, int64_t word_count, Prefetcher& prefetcher,
                                                int64_t lines_per_interval) {
  Prefetcher local = prefetcher;  // a copy can stay in registers
  for (int64_t row = 0; row < feature_count; row += kTileRows, sums += kTileRows * kTileColumns) {
    Vec tile[kTileRows][kUsedVectors] = {};
    multiply_panel<Word>(tile, weights + row * pitch, pitch, panel, word_count, local, lines_per_interval);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r)
      for (int v = 0; v < kUsedVectors; ++v)
        store(sums + r * kTileColumns + v * kLanes, tile[r][v] + load(sums + r * kTileColumns + v * kLanes));
  }
  prefetcher = local;
}

// Computes up to kTileColumns features from `first_feature` on, for all tokens.
// panels: [panel][word][kTileColumns], with `panel_pitch` words per panel.
template <class T, class Word>
void run_few_tokens_job(const LinearTask& task, const float* panels, int64_t panel_pitch, T* const* out,
                        int64_t first_feature, float* sums) {
  const View& weight = task.weight;
  const int64_t token_count = count_rows(task.x), panel_count = ceil_div(token_count, kTileColumns);
  const int64_t word_count = weight.size[1] / Word::kValuesPerWord;
  const int64_t feature_count = min(kTileColumns, weight.size[0] - first_feature);
  const int64_t pitch = weight.stride[0] / Word::kValuesPerWord;
  const auto get_sums = [&](int64_t token, int64_t feature) {
    return sums + (token / kTileColumns * kTileColumns + feature) * kTileColumns + token % kTileColumns;
  };
  for (int64_t f = 0; f < feature_count; ++f) {
    const Vec bias = splat(task.bias.ndim ? load(get_pointer<T>(task.bias, first_feature + f, 0), 1)[0] : 0);
    for (int64_t t = 0; t < token_count; t += kLanes) store(get_sums(t, f), bias);
  }
  for (int64_t k = 0; k < word_count; k += kSliceDepth) {
    const int64_t depth = min(kSliceDepth, word_count - k), next_k = k + depth < word_count ? k + depth : 0;
    const int64_t next_feature = next_k ? first_feature : first_feature + feature_count;
    Prefetcher prefetcher(get_pointer<T>(weight, next_feature, next_k * Word::kValuesPerWord),
                          min(kSliceDepth, word_count - next_k) * Word::kValuesPerWord, 1,
                          min(kTileColumns, weight.size[0] - next_feature), weight.stride[0]);
    const int64_t lines_per_interval =
        compute_prefetch_rate(prefetcher, panel_count * feature_count / kTileRows, depth);
    for (int64_t p = 0; p < panel_count; ++p) {
      const int64_t used_vectors = ceil_div(token_count - p * kTileColumns, kLanes);
      const auto kernel = used_vectors == 1   ? accumulate_panel<Word, 1>
                          : used_vectors == 2 ? accumulate_panel<Word, 2>
                                              : accumulate_panel<Word, 3>;
      kernel(get_sums(p * kTileColumns, 0),
             reinterpret_cast<const float*>(get_pointer<T>(weight, first_feature, 0)) + k, pitch, feature_count,
             panels + (p * panel_pitch + k) * kTileColumns, depth, prefetcher, lines_per_interval);
    }
  }
  for (int64_t t = 0; t < token_count; t += kLanes) {
    for (int64_t f = 0; f < feature_count; f += kLanes) {
      Vec square_tile[kLanes];
      for (int i = 0; i < kLanes; ++i) square_tile[i] = load(get_sums(t, f + i));
      transpose(square_tile);
      for (int i = 0; i < min(kLanes, token_count - t); ++i)
        store(out[t + i] + first_feature + f, task.gelu ? compute_gelu(square_tile[i]) : square_tile[i]);
    }
  }
}

template <class T, class Word>
bool run_few_tokens_linear(const LinearTask& task, int thread_count, int64_t work) {
  const int64_t token_count = count_rows(task.x), panel_count = ceil_div(token_count, kTileColumns);
  const int64_t in_features = task.weight.size[1];
  const int64_t panel_pitch = round_up(in_features / Word::kValuesPerWord, 16);
  const int64_t byte_count = panel_count * panel_pitch * kTileColumns * sizeof(float);
  float* panels = static_cast<float*>(std::aligned_alloc(64, byte_count));
  if (!panels) return false;
  advise_huge_pages(panels, byte_count);
  const T* in[kMaxFewTokens];
  T* out[kMaxFewTokens];
  for (int64_t t = 0; t < token_count; ++t)
    in[t] = get_row_pointer<T>(task.x, t), out[t] = get_row_pointer<T>(task.out, t);

  const bool succeeded =
      run_parallel_region(thread_count, work, panel_count * kTileColumns * kTileColumns, [&](float* sums) {
#pragma omp for schedule(static)
        for (int64_t p = 0; p < panel_count; ++p)
          pack_panel<T, Word>(panels + p * panel_pitch * kTileColumns, in + p * kTileColumns,
                              token_count - p * kTileColumns, 0, in_features, task.x.stride[task.x.ndim - 1]);
#pragma omp for schedule(guided)
        for (int64_t first_feature = 0; first_feature < task.weight.size[0]; first_feature += kTileColumns)
          run_few_tokens_job<T, Word>(task, panels, panel_pitch, out, first_feature, sums);
      });
  std::free(panels);
  return succeeded;
}

}  // namespace
}  // namespace s2
