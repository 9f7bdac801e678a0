// The C library returns large freed blocks to the operating system, so each large allocation causes page faults.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace s2 {
namespace {

// For a range that will be written completely: each fault then maps 2 MiB instead of 4 KiB. The OS may ignore it.
inline void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t byte_count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageSize = 1 << 21;
  const uintptr_t first_page = (uintptr_t(start) + kHugePageSize - 1) / kHugePageSize,
                  end_page = (uintptr_t(start) + byte_count) / kHugePageSize;
  if (first_page < end_page)
    madvise(reinterpret_cast<void*>(first_page * kHugePageSize), (end_page - first_page) * kHugePageSize,
            MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace s2
