// Makes real PyTorch ops launch simulated kernels, each named after its op.
#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include <atomic>
#include <cstring>
#include <pthread.h>
#include <string>

#include "standin.h"

static decltype(&standin_launch) launch;
static decltype(&standin_wait) wait_for_gpu;
static int64_t product_ns = 200;

// Added after the observer, so this runs inside the op as the observer sees it.
static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &fn)
{
    if (!launch)
        return nullptr;
    std::string op = fn.name();
    if (wait_for_gpu && op == "aten::_local_scalar_dense") {
        wait_for_gpu();
    } else if (!op.compare(0, 6, "aten::")) {
        launch(("kernel of " + op).c_str(), 7, op == "aten::addmm" ? product_ns : 200);
    }
    return nullptr;
}

extern "C" void launch_from_ops(decltype(&standin_launch) launch_kernel)
{
    launch = launch_kernel;
    // A forked worker cannot use CUDA, and may have been forked while the stand-in was locked.
    pthread_atfork(nullptr, nullptr, [] { launch = nullptr; });
    at::addGlobalCallback(at::RecordFunctionCallback(on_start));
}

// From now on a linear layer takes this long on the GPU, and `.item()` waits for it.
extern "C" void act_like_cuda(decltype(&standin_wait) wait, int64_t linear_ns)
{
    wait_for_gpu = wait;
    product_ns = linear_ns;
}

// The counts of a CUDA allocator with two devices, of which the job uses the second.
static struct Allocator : c10::DeviceAllocator {
    std::atomic<int64_t> allocated;
    c10::DataPtr allocate(size_t) override { return {}; }
    void copy_data(void *, const void *, size_t) const override {}
    bool initialized() override { return allocated; }
    void emptyCache(c10::MempoolId_t) override {}
    void recordStream(const c10::DataPtr &, c10::Stream) override {}
    void resetAccumulatedStats(c10::DeviceIndex) override {}
    void resetPeakStats(c10::DeviceIndex) override {}
    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override
    {
        TORCH_CHECK(allocated && device < 2, "no such device");
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.allocated_bytes[0].current = device * allocated;
        stats.reserved_bytes[0].current = device * 2 * allocated;
        stats.num_alloc_retries = device * 3;
        return stats;
    }
} allocator;

extern "C" void allocate(int64_t bytes)
{
    allocator.allocated += bytes;
    c10::SetAllocator(c10::kCUDA, &allocator);
}

// Records a collective as ProcessGroupNCCL does, around a simulated NCCL kernel.
extern "C" void all_reduce(decltype(&standin_launch) launch_kernel, int64_t elements)
{
    RECORD_PARAM_COMMS(std::make_tuple(int64_t{41}, false),
                       std::make_tuple(std::string("0"), std::string("a \"group\"")), 1,
                       "allreduce", elements, elements, at::kFloat, std::vector<int64_t>(),
                       std::vector<int64_t>(), 0, 1, 2);
    at::RecordFunction range(at::RecordScope::USER_SCOPE);
    if (range.isActive()) {
        range._setAsync();
        range.before("nccl:all_reduce");
    }
    launch_kernel("ncclDevKernel_AllReduce", 20, 1000);
}
