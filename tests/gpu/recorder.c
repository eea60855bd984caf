/* A CUPTI client that owes nothing to the collector. It saves each buffer as it came.
 *
 * Its folder gets NUMBER.bin for each buffer, names.tsv with the address and the text of each
 * kernel's name, and version.txt. It is C since Python in CUPTI's callbacks can deadlock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BUFFER_BYTES (256 << 10)
#define KERNEL 10
#define KERNEL_START_OFFSET 16
#define KERNEL_NAME_OFFSET 104

/* Runtime and driver calls, external ids, kernels, copies, fills, syncs, events and overhead */
static const int kinds[] = {5, 4, 39, KERNEL, 1, 22, 2, 38, 36, 17};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *cupti;
static char *folder;
static FILE *names;
static int buffers;
int recorded_kernels, recorded_on_the_wall_clock;

#define CUPTI(name, ...) ((int (*)())dlsym(cupti, "cupti" #name))(__VA_ARGS__)

/* The job's own copy, which PyTorch has loaded. */
static int open_if_cupti(struct dl_phdr_info *library, size_t size, void *unused)
{
    if (strstr(library->dlpi_name, "/libcupti"))
        cupti = dlopen(library->dlpi_name, RTLD_NOW | RTLD_NOLOAD);
    return cupti != NULL;
}

static FILE *create(const char *name)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "w");
}

static void on_request(uint8_t **buffer, size_t *size, size_t *max_records)
{
    *buffer = calloc(1, *size = BUFFER_BYTES);
    *max_records = 0;
}

static void note_kernel(const uint8_t *record)
{
    const char *name = *(const char **)(record + KERNEL_NAME_OFFSET);
    int64_t start_s = *(const int64_t *)(record + KERNEL_START_OFFSET) / 1000000000;
    fprintf(names, "%p\t%s\n", name, name ? name : "");
    recorded_kernels++;
    recorded_on_the_wall_clock += llabs(start_s - time(NULL)) < 60;
}

/* Nothing is freed: a buffer may be another tool's. */
static void on_complete(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid)
{
    char name[32];
    pthread_mutex_lock(&lock);
    snprintf(name, sizeof name, "%03d.bin", buffers++);
    FILE *file = create(name);
    fwrite(buffer, 1, valid, file);
    fclose(file);
    for (uint8_t *record = NULL; !CUPTI(ActivityGetNextRecord, buffer, valid, &record);)
        if (*(uint32_t *)record == KERNEL)
            note_kernel(record);
    fflush(names);
    pthread_mutex_unlock(&lock);
}

static void on_call(void *user, int domain, uint32_t cbid, const void *data) {}

/* These return CUPTI's first error, or 0. The GPU must be idle. */

int recorder_finalize_cupti(void)
{
    dl_iterate_phdr(open_if_cupti, NULL);
    return CUPTI(ActivityFlushAll, 1) ?: CUPTI(Finalize);
}

int recorder_start(const char *into)
{
    void *subscriber;
    uint32_t version = 0;
    dl_iterate_phdr(open_if_cupti, NULL);
    folder = strdup(into);
    names = create("names.tsv");
    int error = CUPTI(Subscribe, &subscriber, on_call, NULL) ?: CUPTI(SetThreadIdType, 1)
                ?: CUPTI(ActivityRegisterCallbacks, on_request, on_complete);
    for (size_t at = 0; !error && at < sizeof kinds / sizeof *kinds; at++)
        error = CUPTI(ActivityEnable, kinds[at]);
    CUPTI(GetVersion, &version);
    FILE *file = create("version.txt");
    fprintf(file, "%u%s\n", version, dlsym(cupti, "kinestream_simulated") ? " (simulated)" : "");
    fclose(file);
    return error ?: CUPTI(ActivityPushExternalCorrelationId, 5, (uint64_t)1);
}

int recorder_stop(void)
{
    for (size_t at = sizeof kinds / sizeof *kinds; at--;)
        CUPTI(ActivityDisable, kinds[at]);
    return CUPTI(ActivityFlushAll, 1);
}
