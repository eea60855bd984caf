// Makes real PyTorch ops launch simulated kernels, each named after its op.
#include <ATen/record_function.h>

#include <cstring>
#include <string>

#include "standin.h"

static decltype(&standin_launch) launch;

// Added after the observer, so this runs inside the op as the observer sees it.
static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& fn) {
  if (!std::strncmp(fn.name(), "aten::", 6)) {
    launch(("kernel of " + std::string(fn.name())).c_str(), 7, 200);
  }
  return nullptr;
}

extern "C" void launch_from_ops(decltype(&standin_launch) launch_kernel) {
  launch = launch_kernel;
  at::addGlobalCallback(at::RecordFunctionCallback(on_start));
}
