#define _GNU_SOURCE
#include "trace_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "trace_log.h"

#define INCREMENT(field) __atomic_add_fetch(&(field), 1, __ATOMIC_RELAXED)
#define SET_FLAGS(field, flags) __atomic_or_fetch(&(field), (flags), __ATOMIC_RELEASE)
#define MAX_PROBES 64
#define START_TICKS_FIELD 22 /* of /proc/PID/stat */

static struct trace {
    struct trace_header header;
    struct trace_communicator communicators[TRACE_COMMUNICATORS];
    struct trace_link links[TRACE_LINKS];
    struct trace_call calls[TRACE_CALLS];
    struct trace_log log;
} *trace;

static struct communicator communicators[TRACE_COMMUNICATORS], unrecorded;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static bool has_tried_to_open, has_handlers;
static uint32_t last_serial;

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

bool wants_kernel_events(void) { return trace && trace->header.flags & TRACE_KERNELS; }

/* With the pid, it identifies this process. 0 if /proc does not tell. */
static unsigned long long start_ticks(void) {
    char stat[1024] = "";
    int fd = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    char *field = read(fd, stat, sizeof stat - 1) > 0 ? strrchr(stat, ')') : NULL;
    close(fd);
    for (int number = 2; field && number < START_TICKS_FIELD; number++) field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

/* Returns 0 or an errno. The coordinator never sees a file that is not set up yet. */
static int create_file(const char *folder, uint32_t flags) {
    char path[PATH_MAX], unfinished[PATH_MAX + 8];
    if (snprintf(path, sizeof path, "%s/%d-%016llu.nccl", folder, getpid(), start_ticks()) >= (int)sizeof path)
        return ENAMETOOLONG;
    snprintf(unfinished, sizeof unfinished, "%s.new", path);
    int fd = open(unfinished, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600), error;
    if (fd < 0) return errno;
    /* Pages are reserved before they are mapped: on a full tmpfs a touch would be SIGBUS. */
    while ((error = posix_fallocate(fd, 0, sizeof *trace)) == EINTR) {}
    struct trace *mapped = error ? MAP_FAILED : mmap(NULL, sizeof *trace, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped != MAP_FAILED) {
        mapped->header.version = TRACE_VERSION;
        mapped->header.flags = flags;
        memcpy(mapped->header.magic, TRACE_MAGIC, sizeof mapped->header.magic);
        trace = mapped;
    }
    if (!error && (mapped == MAP_FAILED || rename(unfinished, path))) error = errno;
    if (error) unlink(unfinished);
    close(fd);
    return error;
}

/* Nothing else shows how a process with no agent has ended, unless its parent is slow to collect the status. */
static void record_exit(int status, void *unused __attribute__((unused))) {
    if (!trace) return;
    trace->header.exit_status = status & 0xff;
    PUBLISH(trace->header.exit_ns, now_ns());
}

/* The file stays the parent's. A communicator that the child creates gets a new one. */
static void reset_in_child(void) {
    if (trace) munmap(trace, sizeof *trace);
    trace = NULL;
    has_tried_to_open = false;
    memset(communicators, 0, sizeof communicators);
    pthread_mutex_init(&opening, NULL);
}

static void open_file(void) {
    const char *folder = getenv("HANGDOCTOR_JOURNALS"), *level = getenv("HANGDOCTOR_NCCL_TRACE");
    has_tried_to_open = true;
    if (!folder || !level || !strcmp(level, "0")) return;
    /* The library is linked with -z nodelete, so the handlers outlive NCCL's dlclose. */
    if (!has_handlers && (pthread_atfork(NULL, NULL, reset_in_child) || on_exit(record_exit, NULL))) return;
    has_handlers = true;
    int error = create_file(folder, strcmp(level, "kernels") ? 0 : TRACE_KERNELS);
    if (error)
        dprintf(STDERR_FILENO,
                "hangdoctor: the NCCL calls of pid %d are not recorded: cannot create a file in %s (%s); "
                "set HANGDOCTOR_TMPDIR to a folder with free space\n",
                getpid(), folder, strerror(error));
}

/* An unused slot, else that of the communicator that was destroyed longest ago. */
static int vacant_slot(void) {
    int oldest = -1;
    for (int slot = 0; slot < TRACE_COMMUNICATORS; slot++) {
        bool is_older = oldest < 0 || trace->communicators[slot].closed_ns < trace->communicators[oldest].closed_ns;
        if (!communicators[slot].serial && is_older) oldest = slot;
    }
    return oldest;
}

static struct trace_communicator *slot_of(const struct communicator *communicator) {
    return &trace->communicators[communicator - communicators];
}

static struct communicator *add_communicator(uint64_t hash, int size, int rank) {
    int index = vacant_slot();
    if (index < 0) {
        SET_FLAGS(trace->header.flags, TRACE_LOST_COMMUNICATORS);
        return &unrecorded;
    }
    struct trace_communicator *slot = &trace->communicators[index];
    PUBLISH(slot->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    *slot = (struct trace_communicator){.hash = hash, .rank = rank, .size = size, .created_ns = now_ns()};
    communicators[index] = (struct communicator){.serial = ++last_serial};
    PUBLISH(slot->serial, last_serial);
    INCREMENT(trace->header.communicators);
    return &communicators[index];
}

struct communicator *communicator_open(uint64_t hash, int size, int rank) {
    if (size < 2) return &unrecorded; /* it waits for nobody */
    int saved_errno = errno;
    pthread_mutex_lock(&opening);
    if (!has_tried_to_open) open_file();
    struct communicator *opened = trace ? add_communicator(hash, size, rank) : &unrecorded;
    pthread_mutex_unlock(&opening);
    errno = saved_errno;
    return opened;
}

void communicator_close(struct communicator *communicator) {
    pthread_mutex_lock(&opening);
    if (communicator->serial) PUBLISH(slot_of(communicator)->closed_ns, now_ns());
    PUBLISH(communicator->serial, 0);
    pthread_mutex_unlock(&opening);
}

void communicator_mark_uncounted(const struct communicator *communicator) {
    SET_FLAGS(slot_of(communicator)->flags, COMMUNICATOR_UNCOUNTED);
}

static uint64_t advance_link(const struct communicator *communicator, const struct call_facts *facts) {
    bool is_receive = facts->function && facts->function[0] == 'R';
    uint64_t lane = (uint64_t)communicator->serial << 1 | is_receive;
    uint64_t key = lane << 32 | ((uint32_t)facts->peer + 1), first = key * 0x9e3779b97f4a7c15u >> 32;
    for (int probe = 0; probe < MAX_PROBES; probe++) {
        struct trace_link *link = &trace->links[(first + (uint64_t)probe) % TRACE_LINKS];
        uint64_t found = OBSERVE(link->key);
        if (!found && __atomic_compare_exchange_n(&link->key, &found, key, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            found = key;
        if (found == key) return INCREMENT(link->count);
    }
    SET_FLAGS(trace->header.flags, TRACE_LINKS_FULL);
    return 0;
}

static uint64_t next_position(const struct communicator *communicator, const struct call_facts *facts) {
    if (!facts->takes_position) return 0;
    return facts->flags & CALL_P2P ? advance_link(communicator, facts) : INCREMENT(slot_of(communicator)->issued);
}

static void describe(struct trace_call *call, const struct communicator *communicator, const struct call_facts *facts) {
    strncpy(call->function, facts->function ? facts->function : "", sizeof call->function - 1);
    strncpy(call->datatype, facts->datatype ? facts->datatype : "", sizeof call->datatype - 1);
    call->elements = facts->elements;
    call->peer = facts->peer;
    PUBLISH(call->seq, next_position(communicator, facts));
    bool is_compared = !(facts->flags & CALL_P2P) && !(slot_of(communicator)->flags & COMMUNICATOR_UNCOUNTED);
    if (call->seq && is_compared) trace_log_add(&trace->log, (size_t)(communicator - communicators), call);
}

uint64_t call_append(const struct communicator *communicator, const struct call_facts *facts) {
    uint64_t id = INCREMENT(trace->header.calls);
    struct trace_call *call = &trace->calls[id % TRACE_CALLS];
    PUBLISH(call->id, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    *call = (struct trace_call){.flags = facts->flags,
                                .communicator = communicator->serial,
                                .thread = (uint64_t)pthread_self(),
                                .entered_ns = now_ns(),
                                .capture = facts->capture};
    describe(call, communicator, facts);
    PUBLISH(call->id, id);
    return id;
}

/* NULL if it has been overwritten. */
static struct trace_call *find_call(uint64_t id) {
    struct trace_call *call = trace && id ? &trace->calls[id % TRACE_CALLS] : NULL;
    return call && OBSERVE(call->id) == id ? call : NULL;
}

void call_describe(const struct communicator *communicator, uint64_t id, const struct call_facts *facts) {
    struct trace_call *call = find_call(id), overwritten;
    if (!call) overwritten = (struct trace_call){.communicator = communicator->serial, .entered_ns = now_ns()};
    describe(call ? call : &overwritten, communicator, facts); /* it takes its position in any case */
}

void call_add_flags(uint64_t id, uint32_t flags) {
    struct trace_call *call = find_call(id);
    if (call) SET_FLAGS(call->flags, flags);
}

void call_count_channel(uint64_t id, bool has_stopped) {
    if (!trace) return;
    struct trace_call *call = find_call(id);
    uint64_t now = now_ns();
    PUBLISH(trace->header.kernel_ns, now);
    if (!call) return;
    if (has_stopped) call->finished_ns = now;
    else if (!call->started_ns) call->started_ns = now;
    __atomic_add_fetch(has_stopped ? &call->channels_stopped : &call->channels_started, 1, __ATOMIC_RELEASE);
}
