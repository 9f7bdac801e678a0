// A vector of floats at this instruction set's width: arithmetic, and loads and stores of each storage type.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace s2 {
namespace {

#if defined(__AVX512BF16__) || defined(S2_EMULATE_512)
#define S2_BF16_PAIRS
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfBits __attribute__((vector_size(kLanes * 2)));

struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
inline V read(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
inline void write(void* p, V v) {
  std::memcpy(p, &v, sizeof v);
}

// Rounds to the nearest even bf16, in each lane's low half. NaN is a special case, as the carry could make it a number.
inline Bits round_to_bf16(Vec v) {
  const Bits bits = Bits(v);
  return v == v ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Bits{} + 0x7fc0;
}

// The instruction-set-specific primitives. `dot_pairs` adds both products of each lane's two bf16 values, and
// `round_pairs` packs one bf16 from each of two vectors into each lane. `clamp` propagates NaN.
#if defined(__AVX512BF16__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec dot_pairs(Bits a, Bits b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }
inline Bits round_pairs(Vec low, Vec high) {
  const Bits interleave = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
  return Bits(_mm512_permutexvar_epi16(__m512i(interleave), __m512i(_mm512_cvtne2ps_pbh(high, low))));
}
inline Bits widen(const bf16* p) { return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(p))); }
inline Vec load(const f16* p) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(p)); }
inline void store(f16* p, Vec v) { write(p, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec clamp(Vec x, Vec low, Vec high) { return _mm256_min_ps(high, _mm256_max_ps(low, x)); }
inline Bits widen(const bf16* p) { return Bits(_mm256_cvtepu16_epi32(read<__m128i>(p))); }
inline Vec load(const f16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
inline void store(f16* p, Vec v) { write(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
typedef _Float16 Halves __attribute__((vector_size(kLanes * 2)));
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec dot_pairs(Bits a, Bits b, Vec c) {
  return fma(Vec(a << 16), Vec(b << 16), fma(Vec(a & 0xffff0000), Vec(b & 0xffff0000), c));
}
inline Vec clamp(Vec x, Vec low, Vec high) { return x < low ? low : x > high ? high : x; }
inline Bits round_pairs(Vec low, Vec high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
inline Bits widen(const bf16* p) { return __builtin_convertvector(read<HalfBits>(p), Bits); }
inline Vec load(const f16* p) { return __builtin_convertvector(read<Halves>(p), Vec); }
inline void store(f16* p, Vec v) { write(p, __builtin_convertvector(v, Halves)); }
#endif

inline Vec load(const float* p) { return read<Vec>(p); }
inline void store(float* p, Vec v) { write(p, v); }
inline Vec load(const bf16* p) { return Vec(widen(p) << 16); }
#if defined(__AVX512BF16__)
inline void store(bf16* p, Vec v) { write(p, _mm512_cvtneps_pbh(v)); }  // flushes values below 1e-38 to zero
#else
inline void store(bf16* p, Vec v) { write(p, __builtin_convertvector(round_to_bf16(v), HalfBits)); }
#endif

// Loads the first min(count, kLanes) lanes, `stride` elements apart; the others are zero.
template <class T>
inline Vec load(const T* p, int64_t count, int64_t stride = 1) {
  if (__builtin_expect(count >= kLanes && stride == 1, 1)) return load(p);
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < min(count, kLanes); ++i) lanes[i] = p[i * stride];
  return load(lanes);
}

template <class T>
inline void store(T* p, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(p, v);
  T lanes[kLanes];
  store(lanes, v);
  std::memcpy(p, lanes, count * sizeof(T));
}

inline Vec splat(float x) { return x - Vec{}; }         // subtracting zero, unlike adding it, compiles to nothing
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN

// Interleaves the lower (kHalf = 0) or upper halves of two vectors.
template <int kHalf, int... i>
inline Vec zip(Vec a, Vec b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (i / 2 + i % 2 * kLanes + kHalf * kLanes / 2)...);
#else
  return __builtin_shuffle(a, b, Bits{(i / 2 + i % 2 * kLanes + kHalf * kLanes / 2)...});
#endif
}

__attribute__((always_inline)) inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int stage = 1; stage < kLanes; stage *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], std::make_integer_sequence<int, kLanes>{});
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], std::make_integer_sequence<int, kLanes>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

inline float reduce_sum(Vec v) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

inline bool any_nonzero(Vec v) {
  uint64_t words[kLanes / 2], bits = 0;
  write(words, v);
  for (uint64_t word : words) bits |= word;
  return bits;
}

// Returns 2^x: 0 far below -126, and at least 2^127 from 127 on. The relative error is 2e-7, or 8e-5 if kLowPrecision.
template <bool kLowPrecision = false>
inline Vec exp2(Vec x) {
#if defined(__AVX512BF16__)
  const Vec f = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  constexpr float kRoundingOffset = 12582912.0f + 127;  // adding 1.5·2^23 leaves round(x) + 127 in the low bits
  x = clamp(x, splat(-127), splat(127));
  const Vec shifted = x + kRoundingOffset, f = x - (shifted - kRoundingOffset);
#endif
  Vec p;
  if (kLowPrecision) {
    p = fma(fma(fma(splat(5.517167e-2f), f, splat(2.4261112e-1f)), f, splat(6.9326099e-1f)), f, splat(0.99992807f));
  } else {
    p = fma(fma(splat(1.3276472e-3f), f, splat(9.6755413e-3f)), f, splat(5.5507133e-2f));
    p = fma(fma(fma(p, f, splat(2.402212e-1f)), f, splat(6.9314697e-1f)), f, splat(1.0000001f));
  }
#if defined(__AVX512BF16__)
  return _mm512_maskz_scalef_ps(0xffff, p, x - f);
#else
  return p * Vec(Bits(shifted) << 23);
#endif
}

}  // namespace
}  // namespace s2
