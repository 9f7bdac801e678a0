// softmax(q·kᵀ/√d + bias)·v in tiles, with an online softmax and fp32 scores and sums.
//
// Vector lanes run over queries. Both products then take one operand by broadcast, in the layout that keys and
// values already have, and the softmax needs no reduction across lanes:
//   scores[key][queries] = Σ_d   k[key][d] · q[d][queries]
//   out[d][queries]     += Σ_key v[key][d] · p[key][queries]
//
// A softmax is invariant to an offset of its scores. The offset here, row_max, is the largest score at its last update,
// and is updated only when the weights exceed kMaxRowSum. So scores become weights while they are still in registers.
#pragma once

#include <initializer_list>

#include "multiply.h"

namespace s2 {
namespace {

constexpr int kTileQueries = kTileColumns;
constexpr int kTileKeys = 128;               // a tile's weights stay in L1
constexpr int kKeyPitch = kMaxHeadDim + 16;  // not a power of two, to avoid cache set conflicts
constexpr int64_t kMaxGroupQueries = 1056;   // queries per conversion of the keys and values
constexpr float kMaxRowSum = 0x1p32f;        // over one tile of keys; above it, row_max is updated

// The state of kTileQueries queries. Each member points to rows of kTileQueries words.
struct QueryTile {
  float *q, *out, *row_max, *row_sum;
  QueryTile(float* memory, int64_t head_dim)
      : q(memory),
        out(q + head_dim * kTileQueries),
        row_max(out + head_dim * kTileQueries),
        row_sum(row_max + kTileQueries) {}
  static int64_t count_floats(int64_t head_dim) { return (2 * head_dim + 2) * kTileQueries; }
};

// A sequence of keys and values of one head: [0, count), or the first `count` keys of a list of blocks.
struct KeySource {
  const View &k, &v;
  const float* bias;  // null, or one value for each key of k
  int64_t bias_stride, count;
  const int32_t* block_indices = nullptr;

  int64_t get_key_index(int64_t position) const {
    return block_indices ? block_indices[position / kKeyBlockSize] * kKeyBlockSize + position % kKeyBlockSize
                         : position;
  }
};

inline KeySource make_key_source(const AttentionTask& task, int64_t b, int64_t h) {
  return {task.k, task.v, task.bias.data ? get_pointer<float>(task.bias, b, h) : nullptr, task.bias.stride[2],
          task.k.size[1]};
}

// The next keys of a source whose bias is not −∞: their indices, and the offsets of their unscaled scores.
struct UnmaskedKeys {
  int64_t count, index[kTileKeys];
  float offset[kTileKeys];
  bool has_bias;
};

// Advances `position` past the keys that it has read. Indices outside k are skipped.
inline void collect_unmasked_keys(const KeySource& source, int64_t& position, UnmaskedKeys& unmasked) {
  const float sqrt_head_dim = __builtin_sqrtf(source.k.size[3]);
  unmasked.count = 0, unmasked.has_bias = false;
  for (; position < source.count && unmasked.count < kTileKeys; ++position) {
    const int64_t key = source.get_key_index(position);
    if (key < 0 || key >= source.k.size[1]) continue;
    const float bias = source.bias ? source.bias[key * source.bias_stride] : 0;
    if (bias == -__builtin_inff()) continue;
    unmasked.has_bias |= bias != 0;
    unmasked.index[unmasked.count] = key;
    // The clamp keeps a bias of the lowest float from overflowing.
    unmasked.offset[unmasked.count++] = (bias < -1e37f ? -1e37f : bias) * sqrt_head_dim;
  }
}

// Computes the unscaled scores of kTileRows keys from `key` on. The keys that pad the last kTileRows get −∞.
template <class Word, int kUsedVectors>
__attribute__((always_inline)) inline void compute_scores(Vec (&scores)[kTileRows][kUsedVectors], QueryTile tile,
                                                          const float* keys, const UnmaskedKeys& unmasked, int64_t key,
                                                          int64_t head_dim) {
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r)
    for (int v = 0; v < kUsedVectors; ++v) scores[r][v] = Vec{};
  multiply_tile<Word, kKeyPitch, 1>(scores, keys + key * kKeyPitch, tile.q, ceil_div(head_dim, Word::kValuesPerWord));
  if (__builtin_expect(unmasked.has_bias || key + kTileRows > unmasked.count, 0)) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r)
      for (int v = 0; v < kUsedVectors; ++v)
        scores[r][v] = key + r < unmasked.count ? scores[r][v] + unmasked.offset[key + r] : splat(-__builtin_inff());
  }
}

// For instruction sets with 16 registers. The product needs all of them, and if inlined would lose some to its caller.
template <class Word, int kUsedVectors>
__attribute__((noinline)) void compute_scores_noinline(Vec (&scores)[kTileRows][kUsedVectors], QueryTile tile,
                                                       const float* keys, const UnmaskedKeys& unmasked, int64_t key,
                                                       int64_t head_dim) {
  Vec local_scores[kTileRows][kUsedVectors];
  compute_scores<Word>(local_scores, tile, keys, unmasked, key, head_dim);
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r)
    for (int v = 0; v < kUsedVectors; ++v) scores[r][v] = local_scores[r][v];
}

// Raises row_max to the largest score of the first `count` keys, and rescales row_sum and out accordingly.
template <class Word, int kUsedVectors>
__attribute__((noinline)) void update_row_max(QueryTile tile, const float* keys, const UnmaskedKeys& unmasked,
                                              int64_t count, int64_t head_dim, float scale) {
  Vec new_max[kUsedVectors];
  for (int v = 0; v < kUsedVectors; ++v) new_max[v] = load(tile.row_max + v * kLanes);
  for (int64_t key = 0; key < count; key += kTileRows) {
    Vec scores[kTileRows][kUsedVectors];
    compute_scores_noinline<Word>(scores, tile, keys, unmasked, key, head_dim);
    for (int r = 0; r < kTileRows; ++r)
      for (int v = 0; v < kUsedVectors; ++v) new_max[v] = max(scores[r][v], new_max[v]);
  }
  for (int v = 0; v < kUsedVectors; ++v) {
    const Vec old_max = load(tile.row_max + v * kLanes);
    const Vec rescale_factor = new_max[v] == old_max ? splat(1) : exp2((old_max - new_max[v]) * scale);
    store(tile.row_max + v * kLanes, new_max[v]);
    store(tile.row_sum + v * kLanes, load(tile.row_sum + v * kLanes) * rescale_factor);
    for (float* out = tile.out + v * kLanes; out < tile.out + head_dim * kTileQueries; out += kTileQueries)
      store(out, load(out) * rescale_factor);
  }
}

// Writes weights[key][queries] as words, and adds them to row_sum.
// If `checks_overflow` and their sum exceeds kMaxRowSum, returns false and leaves row_sum unchanged.
template <class Word, int kUsedVectors>
__attribute__((noinline)) bool compute_weights(QueryTile tile, const float* keys, float* weights,
                                               const UnmaskedKeys& unmasked, int64_t head_dim, float scale,
                                               bool checks_overflow) {
  constexpr int kValuesPerWord = Word::kValuesPerWord;
  Vec row_sum[kUsedVectors] = {};
  for (int64_t key = 0; key < unmasked.count; key += kTileRows, weights += kTileRows / kValuesPerWord * kTileQueries) {
    Vec scores[kTileRows][kUsedVectors];
    (kLanes == 16 ? compute_scores<Word, kUsedVectors>
                  : compute_scores_noinline<Word, kUsedVectors>)(scores, tile, keys, unmasked, key, head_dim);
#pragma GCC unroll 8
    for (int word = 0; word < kTileRows / kValuesPerWord; ++word) {
#pragma GCC unroll 3
      for (int v = 0; v < kUsedVectors; ++v) {
        Vec parts[kValuesPerWord];
        for (int i = 0; i < kValuesPerWord; ++i)
          parts[i] = exp2<kValuesPerWord == 2>(
              (scores[word * kValuesPerWord + i][v] - load(tile.row_max + v * kLanes)) * scale);
        const Vec words = Word::join(parts);
        store(weights + word * kTileQueries + v * kLanes, words);
        row_sum[v] = Word::add(words, row_sum[v]);
      }
    }
  }
  Vec overflow_flags = {};
  for (int v = 0; v < kUsedVectors; ++v) overflow_flags = row_sum[v] <= kMaxRowSum ? overflow_flags : splat(1);
  if (checks_overflow && any_nonzero(overflow_flags)) return false;
  for (int v = 0; v < kUsedVectors; ++v) store(tile.row_sum + v * kLanes, load(tile.row_sum + v * kLanes) + row_sum[v]);
  return true;
}

// Adds the keys in `unmasked` to the first kUsedVectors vectors of a tile.
template <class Word, int kUsedVectors>
__attribute__((noinline)) void accumulate_keys(QueryTile tile, const float* keys, const float* values, float* weights,
                                               const UnmaskedKeys& unmasked, int64_t head_dim, float scale,
                                               bool is_first) {
  if (is_first) update_row_max<Word, kUsedVectors>(tile, keys, unmasked, 1, head_dim, scale);
  if (!compute_weights<Word, kUsedVectors>(tile, keys, weights, unmasked, head_dim, scale, true)) {
    update_row_max<Word, kUsedVectors>(tile, keys, unmasked, unmasked.count, head_dim, scale);
    compute_weights<Word, kUsedVectors>(tile, keys, weights, unmasked, head_dim, scale, false);
  }
  for (int64_t d = 0; d < head_dim; d += kTileRows) {
    Vec sums[kTileRows][kUsedVectors] = {};
    multiply_tile<Word, 1, kKeyPitch>(sums, values + d, weights, ceil_div(unmasked.count, Word::kValuesPerWord));
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      for (int v = 0; v < kUsedVectors; ++v) {
        float* out = tile.out + (d + r) * kTileQueries + v * kLanes;
        store(out, load(out) + sums[r][v]);
      }
    }
  }
}

// Copies the unmasked keys and values of one head into rows of kKeyPitch words.
template <class T, class Word>
void pack_keys(const KeySource& source, int64_t b, int64_t h, const UnmaskedKeys& unmasked, float* keys,
               float* values) {
  constexpr int kValuesPerWord = Word::kValuesPerWord;
  const int64_t count = unmasked.count, head_dim = source.k.size[3], stride = source.v.stride[3];
  for (int64_t key = 0; key < round_up(count, kTileRows); ++key) {
    const int64_t index = unmasked.index[min(key, count - 1)];
    pack_row<Word>(keys + key * kKeyPitch, get_pointer<T>(source.k, b, index, h), head_dim, source.k.stride[3]);
  }
  for (int64_t key = 0; key < count; key += kValuesPerWord) {
    for (int64_t i = 0; i < head_dim; i += kLanes) {
      Vec parts[kValuesPerWord] = {};
      for (int j = 0; j < kValuesPerWord && key + j < count; ++j)
        parts[j] = load(get_pointer<T>(source.v, b, unmasked.index[key + j], h) + i * stride, head_dim - i, stride);
      store(values + key / kValuesPerWord * kKeyPitch + i, Word::join(parts));
    }
  }
}

// Returns the floats of scratch memory that `attend_queries` needs for `query_count` queries.
inline int64_t get_scratch_size(int64_t query_count, int64_t head_dim) {
  return kTileKeys * (2 * kKeyPitch + kTileQueries) +
         ceil_div(query_count, kTileQueries) * QueryTile::count_floats(round_up(head_dim, kLanes));
}

// Computes `count` queries of one head, from `first_query` on, with one softmax over the keys of all `sources`.
// kBalanced spreads them evenly over the tiles, since a tile of one vector takes as long as one of two. Without it a
// query's tile does not depend on `count`, so neither does its result.
template <class T, class Word, bool kBalanced = false>
void attend_queries(const AttentionTask& task, int64_t b, int64_t h, int64_t first_query, int64_t count,
                    std::initializer_list<KeySource> sources, float* scratch) {
  const int64_t head_dim = task.q.size[3], padded_dim = round_up(head_dim, kLanes);
  const int64_t tile_count = ceil_div(count, kTileQueries), word_count = ceil_div(head_dim, Word::kValuesPerWord);
  const float scale = 1.4426950409f / __builtin_sqrtf(head_dim);
  float *keys = scratch, *values = keys + kTileKeys * kKeyPitch, *weights = values + kTileKeys * kKeyPitch;
  const auto get_tile = [&](int64_t i) {
    return QueryTile(weights + kTileKeys * kTileQueries + i * QueryTile::count_floats(padded_dim), padded_dim);
  };
  const int64_t vector_count = ceil_div(count, kLanes);
  const auto get_tile_start = [&](int64_t i) {
    return (kBalanced ? i * vector_count / tile_count : min(i * kTileVectors, vector_count)) * kLanes;
  };
  const auto make_prefetcher = [&](const View& view, int64_t token, int64_t max_row_count) {
    const int64_t row_count = min(max_row_count, view.size[1] - token);
    return Prefetcher(get_pointer<T>(view, b, token, h), head_dim, view.stride[3], row_count, view.stride[1]);
  };

  // Queries and results are transposed in squares of kLanes. The queries use the key buffer, which is still unused.
  std::memset(get_tile(0).q, 0, tile_count * QueryTile::count_floats(padded_dim) * sizeof(float));
  std::memset(keys, 0, kLanes * kKeyPitch * sizeof(float));
  for (int64_t query = 0, tile_index = 0; query < count; query += kLanes) {
    tile_index += query == get_tile_start(tile_index + 1);
    const QueryTile query_tile = get_tile(tile_index);
    const int64_t column = query - get_tile_start(tile_index);
    make_prefetcher(task.q, first_query + query + kLanes, kLanes).fetch_rows();
    store(query_tile.row_max + column, splat(-__builtin_inff()));
    for (int i = 0; i < kLanes && query + i < count; ++i)
      pack_row<Word>(keys + i * kKeyPitch, get_pointer<T>(task.q, b, first_query + query + i, h), head_dim,
                     task.q.stride[3]);
    for (int64_t w = 0; w < word_count; w += kLanes) {
      Vec square_tile[kLanes];
      for (int i = 0; i < kLanes; ++i) square_tile[i] = load(keys + i * kKeyPitch + w);
      transpose(square_tile);
      for (int i = 0; i < kLanes; ++i) store(query_tile.q + (w + i) * kTileQueries + column, square_tile[i]);
    }
  }

  bool is_first = true;
  for (const KeySource& source : sources) {
    int64_t position = 0;
    UnmaskedKeys next;
    for (collect_unmasked_keys(source, position, next); next.count > 0; is_first = false) {
      const UnmaskedKeys unmasked = next;
      pack_keys<T, Word>(source, b, h, unmasked, keys, values);
      collect_unmasked_keys(source, position, next);
      for (int64_t i = 0; i < tile_count; ++i) {
        for (int64_t key = next.count * i / tile_count; key < next.count * (i + 1) / tile_count; ++key) {
          make_prefetcher(source.k, next.index[key], 1).fetch_rows();
          make_prefetcher(source.v, next.index[key], 1).fetch_rows();
        }
        const int64_t used_vectors = (get_tile_start(i + 1) - get_tile_start(i)) / kLanes;
        const auto kernel = used_vectors == 1   ? accumulate_keys<Word, 1>
                            : used_vectors == 2 ? accumulate_keys<Word, 2>
                                                : accumulate_keys<Word, kTileVectors>;
        kernel(get_tile(i), keys, values, weights, unmasked, head_dim, scale, is_first);
      }
    }
  }

  for (int64_t query = 0, tile_index = 0; query < count; query += kLanes) {
    tile_index += query == get_tile_start(tile_index + 1);
    const QueryTile query_tile = get_tile(tile_index);
    const int64_t column = query - get_tile_start(tile_index);
    make_prefetcher(task.out, first_query + query + kLanes, kLanes).fetch_rows();
    const Vec row_sum = load(query_tile.row_sum + column);
    const Vec inverse = row_sum == 0 ? Vec{} : 1.0f / row_sum;  // as in PyTorch, no keys give zeros
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      Vec square_tile[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square_tile[i] = load(query_tile.out + (d + i) * kTileQueries + column) * inverse;
      transpose(square_tile);
      for (int i = 0; i < kLanes && query + i < count; ++i)
        store(get_pointer<T>(task.out, b, first_query + query + i, h) + d, square_tile[i], head_dim - d);
    }
  }
}

template <class T, class Word>
bool run_attention(const AttentionTask& task, int thread_count) {
  const int64_t query_count = task.q.size[1], head_count = task.q.size[2], head_dim = task.q.size[3];
  const int64_t sequence_count = task.q.size[0] * head_count;
  if (sequence_count * query_count == 0) return true;
  // With few heads, the queries are split into more groups, so that each thread gets several jobs.
  const int64_t min_group_count = ceil_div(query_count, kMaxGroupQueries);
  const int64_t target_group_count = ceil_div(4 * thread_count, sequence_count);
  const int64_t group_size = round_up(
      ceil_div(query_count, min_group_count > target_group_count ? min_group_count : target_group_count), kTileQueries);
  const int64_t group_count = ceil_div(query_count, group_size);
  const int64_t scratch_size = get_scratch_size(group_size, head_dim);
  const int64_t work = sequence_count * query_count * (task.k.size[1] / 8 + 1) * head_dim;

  return run_parallel_region(thread_count, work, scratch_size, [&](float* scratch) {
#pragma omp for schedule(dynamic)
    for (int64_t job = 0; job < sequence_count * group_count; ++job) {
      const int64_t b = job / group_count / head_count, h = job / group_count % head_count;
      const int64_t first_query = job % group_count * group_size;
      attend_queries<T, Word>(task, b, h, first_query, min(group_size, query_count - first_query),
                              {make_key_source(task, b, h)}, scratch);
    }
  });
}

bool attention(const AttentionTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_word_type(task.q.dtype, [&](auto t, auto word) {
    succeeded = run_attention<decltype(t), decltype(word)>(task, thread_count);
  });
  return succeeded;
}

}  // namespace
}  // namespace s2
