// The least that any observer can cost: PyTorch calling two empty functions for each op.
#include <ATen/record_function.h>

extern "C" __attribute__((visibility("default"))) void observe_nothing()
{
    at::addGlobalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction &) { return std::unique_ptr<at::ObserverContext>(); },
        [](const at::RecordFunction &, at::ObserverContext *) {}));
}
