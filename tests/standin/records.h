/* How the simulated GPU reports to its CUPTI, in the records of NVIDIA's own headers. */
#pragma once
#include "gpu.h"

#if CUPTI_API_VERSION >= 130400
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Memcpy;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
typedef CUpti_ActivityMemset5 Memset;
typedef CUpti_ActivityCudaEvent3 CudaEvent;
#else
typedef CUpti_ActivityMemcpyPtoP4 PeerCopy;
typedef CUpti_ActivityMemset4 Memset;
#if CUPTI_API_VERSION >= 130100
typedef CUpti_ActivityKernel11 Kernel;
#elif CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
typedef CUpti_ActivityCudaEvent2 CudaEvent;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
typedef CUpti_ActivityCudaEvent CudaEvent;
#endif
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivitySynchronization2 Sync;
typedef CUpti_ActivityOverhead3 Overhead;
#else
typedef CUpti_ActivitySynchronization Sync;
typedef CUpti_ActivityOverhead Overhead;
#endif

uint32_t sim_thread_id(void);
/* To the subscriber, if it has asked for this. Without the lock. */
void sim_call_back(CUpti_CallbackDomain domain, uint32_t cbid, const void *data);
void sim_call_back_for(const struct call *call, CUpti_ApiCallbackSite site);

/* The rest is for under the lock. */

/* Makes the records that precede a call's own. Returns whether it is traced. */
bool sim_begin_tracing(const struct call *call);
void sim_emit(const void *record);
void sim_emit_call(const struct call *call);
void sim_emit_sync(const struct call *call, int type, int device, uint32_t stream, uint32_t event);
void sim_emit_event(const struct call *call, CUstream stream, uint32_t event);
/* Work has its record from its launch on, and holds that buffer back until it has finished. */
uint64_t sim_emit_work(const struct call *call, CUstream stream, const struct work *work);
uint64_t sim_reserve(const void *record);
void sim_set_times(uint64_t ticket, int64_t start_ns, int64_t end_ns);
void sim_finish_earlier(int64_t by_ns);
