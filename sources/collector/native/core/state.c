#include "state.h"

const struct gpu_tracer *_Atomic gpu_tracer;
_Atomic uint32_t collect_mask, settings_serial;
struct worker shipper = WORKER_INIT;
