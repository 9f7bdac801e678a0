// The register tile of every matrix product: kTileRows broadcast values times kTileVectors vectors.
// Operands are 32-bit words: one float, or with AVX-512 BF16 two bf16 values that are adjacent along the reduction
// dimension.
#pragma once

#include "rows.h"

namespace s2 {
namespace {

constexpr int kTileRows = kLanes == 16 ? 8 : 4;  // kTileRows · kTileVectors accumulators fill the registers
constexpr int kTileVectors = 3;
constexpr int kTileColumns = kTileVectors * kLanes;

// A word type. `join` packs kValuesPerWord vectors into one vector of words. `add` adds each word's values to a sum.
// `load_words` reads one vector of words from `count` values with the given stride, and pads it with zeros.
struct FloatWord {
  static constexpr int kValuesPerWord = 1;
  static Vec dot(const float* a, Vec b, Vec sum) { return fma(splat(*a), b, sum); }
  static Vec join(const Vec* parts) { return parts[0]; }
  static Vec add(Vec words, Vec sum) { return sum + words; }

  template <class T>
  static Vec load_words(const T* values, int64_t count, int64_t stride) {
    return load(values, count, stride);
  }
};

#ifdef S2_BF16_PAIRS
struct Bf16PairWord {
  static constexpr int kValuesPerWord = 2;
  static Vec dot(const float* a, Vec b, Vec sum) { return dot_pairs(Bits{} + read<uint32_t>(a), Bits(b), sum); }
  static Vec join(const Vec* parts) { return Vec(round_pairs(parts[0], parts[1])); }
  static Vec add(Vec words, Vec sum) { return dot_pairs(Bits{} + 0x3f803f80, Bits(words), sum); }

  static Vec load_words(const bf16* values, int64_t count, int64_t stride) {
    if (__builtin_expect(count >= 2 * kLanes && stride == 1, 1)) return read<Vec>(values);
    bf16 padded[2 * kLanes] = {};
    for (int64_t i = 0; i < min(count, 2 * kLanes); ++i) padded[i] = values[i * stride];
    return read<Vec>(padded);
  }
};
#endif

// Calls f with a value of the storage type and a value of the fastest word type for it.
template <class F>
inline void dispatch_word_type(DType dtype, F f) {
  dispatch_dtype(dtype, [&](auto t) {
#ifdef S2_BF16_PAIRS
    f(t, std::conditional_t<std::is_same_v<decltype(t), bf16>, Bf16PairWord, FloatWord>{});
#else
    f(t, FloatWord{});
#endif
  });
}

// sums[r][v] += Σ_k a[r·row_stride + k·kSumStride] · b[k][v]
template <class Word, int kRowStride, int kSumStride, int kUsedVectors>
__attribute__((always_inline)) inline void multiply_tile(Vec (&sums)[kTileRows][kUsedVectors], const float* a,
                                                         const float* b, int64_t word_count,
                                                         int64_t row_stride = kRowStride) {
#pragma GCC unroll 4
  for (int64_t k = 0; k < word_count; ++k, a += kSumStride, b += kTileColumns) {
    Vec lanes[kUsedVectors];
    for (int v = 0; v < kUsedVectors; ++v) lanes[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r)
      for (int v = 0; v < kUsedVectors; ++v) sums[r][v] = Word::dot(a + r * row_stride, lanes[v], sums[r][v]);
  }
}

// Writes `size` values, `stride` apart, as words, padded with zeros to whole vectors.
template <class Word, class T>
inline void pack_row(float* words, const T* row, int64_t size, int64_t stride) {
  for (int64_t i = 0; i < size; i += kLanes * Word::kValuesPerWord, words += kLanes)
    store(words, Word::load_words(row + i * stride, size - i, stride));
}

}  // namespace
}  // namespace s2
