#include "facts.h"
#include "connection.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

struct fact {
    char key[32], value[1024];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct fact facts[63];
static uint32_t sent_to;

void ks_set_fact(const char *key, const char *value)
{
    pthread_mutex_lock(&lock);
    for (struct fact *fact = facts; fact < facts + COUNT(facts); fact++) {
        if (!*fact->key || !strcmp(fact->key, key)) {
            snprintf(fact->key, sizeof fact->key, "%s", key);
            snprintf(fact->value, sizeof fact->value, "%s", value);
            sent_to = 0;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
}

void facts_print(const char *key, const char *format, ...)
{
    char value[sizeof facts->value];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    ks_set_fact(key, value);
}

void facts_set_number(const char *key, long long number) { facts_print(key, "%lld", number); }

/* Its arguments, each ended by a unit separator, since a fact cannot hold a zero byte. */
static void describe_command(void)
{
    char line[sizeof facts->value] = "";
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    for (ssize_t at = read(fd, line, sizeof line - 1); at > 0; at--)
        line[at - 1] = line[at - 1] ? line[at - 1] : '\x1f';
    close(fd);
    ks_set_fact("command", line);
}

void ks_read_environment(void)
{
    static const char *const variables[] = {
        "RANK",           "WORLD_SIZE",     "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
        "PMI_RANK",       "PMI_SIZE",       "SLURM_PROCID",         "SLURM_NTASKS",
        "MASTER_ADDR",    "MASTER_PORT",    "TORCHELASTIC_RUN_ID",  "SLURM_JOB_ID",
        "PMIX_NAMESPACE", "KINESTREAM_JOB", "KINESTREAM_LAUNCH",    "LOCAL_RANK",
        "NODE_RANK",      "KINESTREAM_SPAN", "KINESTREAM_STEP",
    };
    for (size_t at = 0; at < COUNT(variables); at++) {
        const char *value = getenv(variables[at]);
        if (value)
            ks_set_fact(variables[at], value);
    }
}

void facts_describe_process(void)
{
    facts_set_number("pid", getpid());
    facts_set_number("parent_pid", getppid());
    facts_set_number("started_ns", wall_ns());
    ks_set_fact("name", program_invocation_short_name);
    describe_command();
    ks_read_environment();
}

bool facts_send(uint32_t connection)
{
    static struct {
        struct ks_frame frame;
        char pairs[sizeof facts];
    } message;
    uint32_t size = 0;
    pthread_mutex_lock(&lock);
    for (size_t at = 0; sent_to != connection && at < COUNT(facts) && *facts[at].key; at++) {
        char *end = stpcpy(message.pairs + size, facts[at].key);
        *end = '=';
        size = (uint32_t)(stpcpy(end + 1, facts[at].value) + 1 - message.pairs);
    }
    sent_to = connection;
    pthread_mutex_unlock(&lock);
    message.frame = (struct ks_frame){KS_MAGIC, KS_VERSION, KS_FRAME_FACTS, size};
    return !size || connection_send(&message, sizeof message.frame + size);
}

void facts_forget_after_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (size_t at = 0; at < COUNT(facts); at++)
        *facts[at].key = 0;
}
