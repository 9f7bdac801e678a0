// Attention of each query block against its listed key blocks, and then against the means of all key blocks.
#pragma once

#include "attention.h"

namespace s2 {
namespace {

template <class T, class Word>
bool run_block_sparse_attention(const BlockSparseAttentionTask& task, int thread_count) {
  const View& q = task.attention.q;
  const int64_t query_count = q.size[1], head_count = q.size[2], key_block_count = task.k_means.size[1];
  const int64_t query_block_count = ceil_div(query_count, kQueryBlockSize);
  const int64_t count_rows = q.size[0] * head_count * query_block_count;
  const int64_t work = count_rows * kQueryBlockSize * (key_block_count + 1) * q.size[3];

  return run_parallel_region(thread_count, work, get_scratch_size(kQueryBlockSize, q.size[3]), [&](float* scratch) {
#pragma omp for schedule(dynamic)
    for (int64_t row = 0; row < count_rows; ++row) {
      const int64_t b = row / query_block_count / head_count, h = row / query_block_count % head_count;
      const int64_t first_query = row % query_block_count * kQueryBlockSize;
      KeySource exact = make_key_source(task.attention, b, h);
      exact.block_indices = task.block_indices + row * key_block_count;
      exact.count = min(task.block_counts[row], key_block_count) * kKeyBlockSize;
      const KeySource means{task.k_means, task.v_means, task.mean_bias + row * key_block_count, 1, key_block_count};
      const int64_t count = min(kQueryBlockSize, query_count - first_query);
      attend_queries<T, Word, true>(task.attention, b, h, first_query, count, {exact, means}, scratch);
    }
  });
}

bool block_sparse_attention(const BlockSparseAttentionTask& task, int thread_count) {
  bool succeeded = false;
  dispatch_word_type(task.attention.q.dtype, [&](auto t, auto word) {
    succeeded = run_block_sparse_attention<decltype(t), decltype(word)>(task, thread_count);
  });
  return succeeded;
}

}  // namespace
}  // namespace s2
