/* A CUDA program with no Python in it, and nothing of kinestream. Usage: THREADS ROUNDS [fork] */
#define _GNU_SOURCE
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../standin/standin.h"

static int rounds, is_child;

/* A forked child leaves its parent's queues alone on purpose: they may be in mid-change. */
int __lsan_is_turned_off(void) { return is_child; }

static void *work(void *range)
{
    pthread_setname_np(pthread_self(), "worker");
    for (int round = 0; round < rounds; round++) {
        char name[200];
        snprintf(name, sizeof name, "round %0150d", round + rounds * (int)(uintptr_t)range);
        nvtxRangePushA(name);
        standin_launch("_Z5saxpyifPfS_", 7, 100);
        standin_memcpy(4096, 8, 100, round % 2 - 1);
        standin_memset(512, 8, 100);
        standin_event_record(3, 8);
        standin_sync(2, 3, 7);
        standin_overhead();
        nvtxRangePop();
    }
    nvtxRangeEnd((nvtxRangeId_t)(uintptr_t)range);
    nvtxRangePushA("never popped");
    return NULL;
}

int main(int count, char **arguments)
{
    pthread_t threads[64];
    int thread_count = atoi(arguments[1]);
    rounds = atoi(arguments[2]);
    standin_init();
    standin_set("buffer_records", 500);

    nvtxDomainHandle_t domain = nvtxDomainCreateW(L"dom\"ain");
    nvtxEventAttributes_t event = {
        NVTX_VERSION,           NVTX_EVENT_ATTRIB_STRUCT_SIZE,
        .category = 4,          .payloadType = NVTX_PAYLOAD_TYPE_DOUBLE,
        .payload.dValue = -0.5, .messageType = NVTX_MESSAGE_TYPE_REGISTERED};
    event.message.registered = nvtxDomainRegisterStringA(domain, "registered");
    nvtxNameOsThreadA((uint32_t)gettid(), "named by NVTX");
    nvtxDomainRangePushEx(domain, &event);
    nvtxMarkW(L"wide \u00e9\u4e16\U0001F525");
    printf("levels %d", nvtxRangePushA("outer"));
    nvtxDomainRangePop(domain); /* each domain has its own stack */
    printf(" %d", nvtxRangePop());
    printf(" %d\n", nvtxRangePop());
    fflush(stdout);

    /* The extension for payloads closes what the core has opened, and opens ranges of its own. */
    event.message.registered = nvtxDomainRegisterStringA(domain, "payload");
    nvtxDomainRangePushEx(domain, &event);
    nvtxRangePushPayload(domain, NULL, 0);
    nvtxDomainRangePop(domain);
    nvtxMarkA("still in it");
    nvtxRangePopPayload(domain, NULL, 0);
    nvtxRangeEndPayload(domain, nvtxDomainRangeStartEx(domain, &event), NULL, 0);

    for (int at = 0; at < thread_count; at++)
        pthread_create(&threads[at], NULL, work, (void *)(uintptr_t)nvtxRangeStartA("handed over"));
    for (int at = 0; at < thread_count; at++)
        pthread_join(threads[at], NULL);
    if (count > 3 && !fork()) {
        is_child = 1;
        nvtxMarkA("in the child");
        exit(0);
    }
    wait(NULL);
    standin_wait();
    return 0;
}
