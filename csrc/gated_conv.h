// SiLU, a 3×3 depthwise convolution, and a gate, in one pass over a channels-last image.
#pragma once

#include "swiglu.h"

namespace s2 {
namespace {

constexpr int64_t kJobChannels = 128;              // output channels per job
constexpr int64_t kPixelPitch = 2 * kJobChannels;  // floats per pixel: the job's channels, then their gates
constexpr int kTapCount = 9;

// `scratch` holds the taps, the bias, and three rows after their SiLU, with a pixel of zeros at each end.
template <class T>
void run_gated_conv_job(const GatedConvTask& task, int64_t b, int64_t first_channel, float* scratch) {
  const int64_t height = task.x.size[1], width = task.x.size[2], gate_offset = task.out.size[3];
  const int64_t count = min(kJobChannels, gate_offset - first_channel), pitch = (width + 2) * kPixelPitch;
  float *taps = scratch, *bias = taps + kTapCount * kPixelPitch, *rows = bias + kPixelPitch;
  std::memset(scratch, 0, ((kTapCount + 1) * kPixelPitch + 3 * pitch) * sizeof(float));
  for (int half = 0; half < 2; ++half) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t channel = half * gate_offset + first_channel + i, offset = half * kJobChannels + i;
      for (int tap = 0; tap < kTapCount; ++tap)
        store(taps + tap * kPixelPitch + offset,
              load(get_pointer<T>(task.weight, channel, tap), count - i, task.weight.stride[0]));
      if (task.bias.ndim)
        store(bias + offset, load(get_pointer<T>(task.bias, channel, 0), count - i, task.bias.stride[0]));
    }
  }
  const auto get_row = [&](int64_t y) { return rows + (y + 3) % 3 * pitch; };
  const auto activate_row = [&](int64_t y) {
    if (y == height) return void(std::memset(get_row(y), 0, pitch * sizeof(float)));
    for (int64_t x = 0; x < width; ++x) {
      for (int half = 0; half < 2; ++half) {
        const T* source = get_pointer<T>(task.x, b, y, x) + half * gate_offset + first_channel;
        if (y + 1 < height) Prefetcher(source + task.x.stride[1], count, 1).fetch_rows();
        for (int64_t i = 0; i < count; i += kLanes)
          store(get_row(y) + (x + 1) * kPixelPitch + half * kJobChannels + i,
                compute_silu(load(source + i, count - i)));
      }
    }
  };

  activate_row(0);
  for (int64_t y = 0; y < height; ++y) {
    activate_row(y + 1);
    const float* window[3] = {get_row(y - 1), get_row(y), get_row(y + 1)};
    for (int64_t x = 0; x < width; ++x) {
      const auto convolve = [&](int64_t offset) {
        Vec sum = load(bias + offset);
#pragma GCC unroll 9
        for (int tap = 0; tap < kTapCount; ++tap)
          sum = fma(load(window[tap / 3] + (x + tap % 3) * kPixelPitch + offset),
                    load(taps + tap * kPixelPitch + offset), sum);
        return sum;
      };
      T* out = get_pointer<T>(task.out, b, y, x) + first_channel;
      for (int64_t i = 0; i < count; i += kLanes)
        store(out + i, convolve(i) * compute_silu(convolve(kJobChannels + i)), count - i);
    }
  }
}

bool gated_conv(const GatedConvTask& task, int thread_count) {
  const int64_t tile_count = ceil_div(task.out.size[3], kJobChannels), work = count_rows(task.x) * task.x.size[3];
  const int64_t scratch_size = (kTapCount + 1 + 3 * (task.x.size[2] + 2)) * kPixelPitch;
  return run_parallel_region(thread_count, work, scratch_size, [&](float* scratch) {
#pragma omp for schedule(static)
    for (int64_t job = 0; job < task.x.size[0] * tile_count; ++job)
      dispatch_dtype(task.x.dtype, [&](auto t) {
        run_gated_conv_job<decltype(t)>(task, job / tile_count, job % tile_count * kJobChannels, scratch);
      });
  });
}

}  // namespace
}  // namespace s2
