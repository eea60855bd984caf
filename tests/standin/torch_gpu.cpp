// Makes real PyTorch ops launch simulated kernels, each named after its op.
#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include <cstring>
#include <string>

#include "standin.h"

static decltype(&standin_launch) launch;

// Added after the observer, so this runs inside the op as the observer sees it.
static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &fn)
{
    if (!std::strncmp(fn.name(), "aten::", 6)) {
        launch(("kernel of " + std::string(fn.name())).c_str(), 7, 200);
    }
    return nullptr;
}

extern "C" void launch_from_ops(decltype(&standin_launch) launch_kernel)
{
    launch = launch_kernel;
    at::addGlobalCallback(at::RecordFunctionCallback(on_start));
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
