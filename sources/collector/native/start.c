/* The two ways in which the collector starts. They join the core to CUPTI. */
#include "core/shipper.h"
#include "cupti/tracer.h"

int ks_start(void)
{
    const char *path = getenv("KINESTREAM_AGENT_SOCKET");
    if (path && *path && shipper_start(path, &cupti_tracer))
        cupti_attach_if_cuda_runs();
    return path && *path;
}

/* The driver is still initialising, so it must not be asked whether CUDA runs. */
int InitializeInjection(void)
{
    const char *path = getenv("KINESTREAM_AGENT_SOCKET");
    if (path && *path) {
        shipper_start(path, &cupti_tracer);
        cupti_attach();
    }
    return 1;
}
