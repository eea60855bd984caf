// Reads the counts of PyTorch's CUDA allocator, without the GIL and without a CUDA call.
#pragma once
#include "../collector.h"

#if KS_TORCH_VERSION >= 209
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <typeinfo>

namespace allocator
{

inline c10::DeviceAllocator *find()
{
    try {
        auto *found = dynamic_cast<c10::DeviceAllocator *>(c10::GetAllocator(c10::kCUDA));
        // That one asks the driver, which could start CUDA on a device or spoil a capture.
        bool asks_cuda = found && std::strstr(typeid(*found).name(), "MallocAsync");
        return found && !asks_cuda && found->initialized() ? found : nullptr;
    } catch (const std::exception &) {
        return nullptr;
    }
}

inline int read(ks_allocator *devices, int most)
{
    static c10::DeviceAllocator *found;
    static int known = most;
    // It calls itself initialised a moment too early, so it is first read in the next round.
    if (!found) {
        found = find();
        return 0;
    }
    int count = 0;
    try {
        for (; count < known; count++) {
            auto stats = found->getDeviceStats(static_cast<c10::DeviceIndex>(count));
            devices[count] = {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
                              stats.num_alloc_retries};
        }
    } catch (const std::exception &) {
        known = count; // nothing else says how many devices it has
    }
    return count;
}

} // namespace allocator
#else
namespace allocator
{
// Before 2.9 it can be reached only with CUDA's own headers.
inline int read(ks_allocator *, int) { return 0; }
} // namespace allocator
#endif
