// A panel is the GEMM operand that is read as vectors. This file packs it, and multiplies it by the other operand over
// one slice of the reduction dimension.
#pragma once

#include "multiply.h"

namespace s2 {
namespace {

constexpr int kSliceDepth = kLanes == 16 ? 768 : 256;  // words per slice; a narrow tile needs its panel in L1
constexpr int kPrefetchInterval = 32;                  // words between two prefetches

// Writes panel[word][column] for `depth` values from k0 on, with rows[i] in column i. Other columns are zero.
template <class T, class Word>
void pack_panel(float* panel, const T* const* rows, int64_t column_count, int64_t k0, int64_t depth, int64_t stride) {
  constexpr int kValuesPerVector = kLanes * Word::kValuesPerWord;
  for (int64_t column = 0; column < min(column_count, kTileColumns); column += kLanes) {
    for (int64_t k = 0; k < depth; k += kValuesPerVector) {
      Vec square_tile[kLanes];
      if (column + kLanes <= column_count && k + kValuesPerVector <= depth && stride == 1) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          square_tile[i] = Word::load_words(rows[column + i] + k0 + k, kValuesPerVector, 1);
      } else {
        for (int i = 0; i < kLanes; ++i)
          square_tile[i] = column + i < column_count
                               ? Word::load_words(rows[column + i] + (k0 + k) * stride, depth - k, stride)
                               : Vec{};
      }
      transpose(square_tile);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        store(panel + (k / Word::kValuesPerWord + i) * kTileColumns + column, square_tile[i]);
    }
  }
}

// Returns the cache lines to fetch per kPrefetchInterval words, so that `prefetcher` ends within `tile_count` tiles.
inline int64_t compute_prefetch_rate(const Prefetcher& prefetcher, int64_t tile_count, int64_t word_count) {
  return ceil_div(prefetcher.count_lines(), tile_count * ceil_div(word_count, kPrefetchInterval));
}

// Interleaves the product with prefetches of the next weights, because a burst of prefetches would stall the core.
template <class Word, int kUsedVectors>
__attribute__((always_inline)) inline void multiply_panel(Vec (&tile)[kTileRows][kUsedVectors], const float* rows,
                                                          int64_t pitch, const float* panel, int64_t word_count,
                                                          Prefetcher& prefetcher, int64_t lines_per_interval) {
  for (int64_t k = 0; k < word_count; k += kPrefetchInterval) {
    prefetcher.fetch_lines(lines_per_interval);
    multiply_tile<Word, 0, 1>(tile, rows + k, panel + k * kTileColumns, min(kPrefetchInterval, word_count - k), pitch);
  }
}

}  // namespace
}  // namespace s2
