#include "load.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

#define OLDEST_VERSION 18 /* 12.1; from 13.0 on, versions read MMmmpp */
#define NEWEST_MAJOR 13

struct cupti cupti;

struct search {
    const char *prefix;
    char path[4096];
};

static int match_library(struct dl_phdr_info *library, size_t size, void *pointer)
{
    struct search *search = pointer;
    const char *slash = strrchr(library->dlpi_name, '/');
    (void)size;
    if (!slash || strncmp(slash + 1, search->prefix, strlen(search->prefix)))
        return 0;
    snprintf(search->path, sizeof search->path, "%s", library->dlpi_name);
    return 1;
}

/* By prefix, since wheels rename libraries ("libcupti-a1b2c3.so.12"). */
static void *open_loaded(const char *prefix)
{
    struct search search = {.prefix = prefix};
    return dl_iterate_phdr(match_library, &search) ? dlopen(search.path, RTLD_NOW | RTLD_NOLOAD)
                                                   : NULL;
}

/* The copy that came with the job's CUDA runtime, in NVIDIA's wheels or in a toolkit. */
static void *open_beside_runtime(void)
{
    static const char *const places[] = {
        "libcupti.so.13",
        "libcupti.so.12",
        "../../cuda_cupti/lib/libcupti.so.12",
        "../extras/CUPTI/lib64/libcupti.so",
    };
    struct search search = {.prefix = "libcudart"};
    void *library = NULL;
    if (!dl_iterate_phdr(match_library, &search))
        return NULL;
    char *name = strrchr(search.path, '/') + 1;
    for (size_t at = 0; !library && at < COUNT(places); at++) {
        snprintf(name, sizeof search.path - (size_t)(name - search.path), "%s", places[at]);
        library = dlopen(search.path, RTLD_NOW);
    }
    return library;
}

static void *open_listed(const char *paths)
{
    char *copy = strdup(paths ? paths : ""), *rest = copy, *path;
    void *library = NULL;
    while (!library && (path = strsep(&rest, ":")))
        library = *path ? dlopen(path, RTLD_NOW) : NULL;
    free(copy);
    return library;
}

static void *open_library(void)
{
    const char *chosen = getenv("KINESTREAM_LIBCUPTI");
    void *library;
    if (chosen && *chosen) {
        if (!(library = dlopen(chosen, RTLD_NOW)))
            gpu_status("KINESTREAM_LIBCUPTI cannot be loaded: %s", dlerror());
        return library;
    }
    /* Two copies in one process collide, so the job's own comes first. */
    if ((library = open_loaded("libcupti")) || (library = open_beside_runtime()) ||
        (library = open_listed(getenv("KINESTREAM_LIBCUPTI_CANDIDATES"))) ||
        (library = open_listed("libcupti.so.13:libcupti.so.12:libcupti.so:"
                               "/usr/local/cuda/lib64/libcupti.so:"
                               "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so")))
        return library;
    gpu_status("libcupti was not found; install nvidia-cuda-cupti, or set KINESTREAM_LIBCUPTI");
    return NULL;
}

static bool is_supported(uint32_t version)
{
    facts_set_number("cupti_version", version);
    if (version < OLDEST_VERSION)
        gpu_status("CUPTI API version %u is older than CUDA 12.1", version);
    else if (version / 10000 > NEWEST_MAJOR)
        gpu_status("CUPTI %u is newer than this kinestream knows; upgrade it", version / 10000);
    else
        return true;
    return false;
}

bool cupti_load(void)
{
    void *library = open_library();
    const char *missing = NULL;
    if (!library)
        return false;
#define FIND(name, ...) *(void **)&cupti.name = dlsym(library, "cupti" #name);
#define NEED(name, ...) FIND(name) missing = cupti.name ? missing : "cupti" #name;
    CUPTI_FUNCTIONS(NEED, FIND)

    int error = cupti.GetVersion ? cupti.GetVersion(&cupti.version) : 0;
    if (error) {
        gpu_status("cuptiGetVersion failed with error %d", error);
        return false;
    }
    if (cupti.GetVersion && !is_supported(cupti.version))
        return false;
    if (missing)
        gpu_status("this libcupti has no %s", missing);
    else if (dlsym(library, "kinestream_simulated"))
        ks_set_fact("simulated", "1");
    return !missing;
}

static void *driver_function(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

/* Asks in a way that does not start CUDA: a job that forks later could then never use it. */
bool cuda_runs(void)
{
    int (*count_devices)(int *), count = 0;
    *(void **)&count_devices = driver_function("cuDeviceGetCount");
    return count_devices && !count_devices(&count) && count;
}

void cuda_check_for_driver(void)
{
    if (!getenv("KINESTREAM_LIBCUPTI") && !driver_function("cuInit") &&
        access("/dev/nvidiactl", F_OK) && access("/dev/dxg", F_OK))
        gpu_status("there is no NVIDIA driver on this machine");
}

/* Device numbers depend on CUDA_VISIBLE_DEVICES; only a UUID says which GPU is meant. */
void cuda_describe_devices(void)
{
    int (*get_uuid)(uint8_t *, int);
    *(void **)&get_uuid = driver_function("cuDeviceGetUuid_v2");
    char list[1024] = "", *end = list;
    uint8_t uuid[16];
    for (int device = 0; get_uuid && device < 30 && !get_uuid(uuid, device); device++) {
        for (size_t at = 0; at < sizeof uuid; at++)
            end += sprintf(end, "%02x", uuid[at]);
        end = stpcpy(end, ",");
    }
    ks_set_fact("devices", list);
}
