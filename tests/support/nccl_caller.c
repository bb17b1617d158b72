/* A stand-in for NCCL that calls a profiler plugin in the order that NCCL's source does, and for a GPU with one stream.
   It is a program that runs its arguments as statements, and a library whose execute() runs one.

   init HASH SIZE RANK | use INDEX | destroy     communicators; the newest is used
   FUNCTION COUNT [PEER [DATATYPE]]              a call, such as "AllReduce 1024" or "Send 8 1"
   repeat TIMES SECONDS STATEMENT                with a sync and that pause after every 100
   capture | end | replay | sync | compute S     one graph; waiting for the stream; a kernel that is not NCCL's
   sleep S | spin S | say TEXT | fork | exit STATUS | crash | time CALLS */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "profiler_abi.h"

enum { EVENT_GROUP_API = 256, KERNEL_STOP_STATE = 22, CHANNELS = 2, RANKS = 8, QUEUE = 1 << 14 };

struct arrivals {
    _Atomic long collectives[RANKS], sends[RANKS][RANKS];
};

struct comm {
    void *context;
    int size, rank;
    long receives[RANKS];
    uint64_t numbers[128]; /* by a digest of the function's name */
    struct arrivals *shared;
};

struct task {
    struct comm *comm; /* NULL for compute, and for the start of a replay */
    char function[16], datatype[16];
    long count;
    int peer;
    bool is_captured, starts_replay, has_callback;
    double seconds;
    void *api_handle, *handle;
};

static void *library;
static struct profiler_v4 *v4;
static struct profiler_v5 *v5;
static int mask, live, created;
static struct comm comms[600], *current;
static struct task queue[QUEUE], graph[64];
static _Atomic long enqueued, done;
static int graph_size;
static bool is_capturing, has_device;

#define CALL(member, ...) assert((v5 ? v5->member(__VA_ARGS__) : v4->member(__VA_ARGS__)) == NCCL_SUCCESS)

static bool is_p2p(const struct task *task) { return !strcmp(task->function, "Send") || !strcmp(task->function, "Recv"); }

static void *start(struct comm *comm, struct event_v5 event) {
    void *handle = (void *)-4; /* NCCL does not clear it */
    struct event_v4 older = {.type = (uint8_t)event.type, .parentObj = event.parentObj};
    if (event.type == EVENT_COLL) older.coll = event.coll;
    if (event.type == EVENT_P2P) older.p2p = event.p2p;
    int result = v5 ? v5->startEvent(comm->context, &handle, &event) : v4->startEvent(comm->context, &handle, &older);
    assert(result == NCCL_SUCCESS && handle != (void *)-4);
    return handle;
}

static void stop(void *handle) {
    if (handle) CALL(stopEvent, handle);
}

static void emit_call(struct task *task) {
    if (!v5 || !mask) return;
    void *group = start(task->comm, (struct event_v5){.type = EVENT_GROUP_API});
    struct event_v5 event = {.type = is_p2p(task) ? EVENT_P2P_API : EVENT_COLL_API, .parentObj = group};
    if (is_p2p(task)) event.p2pApi = (struct p2p_api_event){task->function, task->count, task->datatype, 0, task->is_captured};
    else event.collApi = (struct coll_api_event){task->function, task->count, task->datatype, task->peer, 0, task->is_captured};
    stop(task->api_handle = start(task->comm, event));
    stop(group);
}

static void emit_launch(struct task *task) {
    if (!mask) return;
    void *group = start(task->comm, (struct event_v5){.type = EVENT_GROUP});
    uint64_t *number = &task->comm->numbers[(task->function[0] + task->function[3] + strlen(task->function)) % 128];
    struct event_v5 event = {.type = is_p2p(task) ? EVENT_P2P : EVENT_COLL, .parentObj = v5 ? task->api_handle : group};
    if (is_p2p(task)) event.p2p = (struct p2p_event){task->function, 0, task->datatype, task->count, task->peer, CHANNELS};
    else event.coll = (struct coll_event){*number, task->function, 0, 0, task->count, task->peer, task->datatype, CHANNELS};
    if ((v5 || group) && mask & (event.type | EVENT_KERNEL_CHANNEL)) stop(task->handle = start(task->comm, event));
    *number += !task->is_captured || (mask & EVENT_KERNEL_CHANNEL && (group || task->api_handle));
    stop(group);
}

static void communicate(const struct task *task) {
    struct comm *comm = task->comm;
    if (!strcmp(task->function, "Send")) {
        comm->shared->sends[comm->rank][task->peer]++;
    } else if (!strcmp(task->function, "Recv")) {
        for (comm->receives[task->peer]++; comm->shared->sends[task->peer][comm->rank] < comm->receives[task->peer];)
            usleep(1000);
    } else {
        long position = ++comm->shared->collectives[comm->rank];
        for (int peer = 0; peer < comm->size; peer++)
            for (int polls = 0; comm->shared->collectives[peer] < position; polls++) usleep(polls < 10 ? 10 : 1000);
    }
}

static void *run_device(void *unused) {
    for (;; done++) {
        while (done == enqueued) usleep(1000);
        struct task *task = &queue[done % QUEUE];
        /* A graph's host callbacks depend on no kernel. Only kernel events give one to every call. */
        for (int index = 1; task->starts_replay && mask & EVENT_KERNEL_CHANNEL && index <= graph_size; index++)
            if (queue[(done + index) % QUEUE].comm) emit_launch(&queue[(done + index) % QUEUE]);
        usleep((useconds_t)(task->seconds * 1e6));
        if (!task->comm) continue;
        if (task->has_callback) emit_launch(task);
        void *channels[CHANNELS] = {0};
        bool is_to_itself = is_p2p(task) && task->peer == task->comm->rank; /* the proxy never hears of it */
        for (int channel = 0; channel < CHANNELS && mask & EVENT_KERNEL_CHANNEL && !is_to_itself; channel++)
            channels[channel] = start(task->comm, (struct event_v5){.type = EVENT_KERNEL_CHANNEL, .parentObj = task->handle});
        communicate(task);
        for (int channel = 0; channel < CHANNELS && channels[channel]; channel++) {
            CALL(recordEventState, channels[channel], KERNEL_STOP_STATE, &(uint64_t){0});
            stop(channels[channel]);
        }
    }
    return unused;
}

static void enqueue(struct task task) {
    if (task.comm) emit_call(&task);
    /* With kernel events, a launch is reported by a host callback, in order, once a graph exists. */
    task.has_callback = mask & EVENT_KERNEL_CHANNEL && !is_capturing && graph_size;
    if (task.comm && !task.has_callback && !(is_capturing && mask & EVENT_KERNEL_CHANNEL)) emit_launch(&task);
    if (is_capturing) graph[graph_size++] = task;
    else queue[enqueued % QUEUE] = task, enqueued++;
}

static void init(uint64_t hash, int size, int rank) {
    const char *path = getenv("NCCL_PROFILER_PLUGIN"), *version = getenv("PROFILER_VERSION");
    if (path && !live++ && (library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        v4 = dlsym(library, "ncclProfiler_v4");
        v5 = version && *version == '4' ? NULL : dlsym(library, "ncclProfiler_v5");
    }
    char name[40];
    snprintf(name, sizeof name, "%lx.arrivals", hash);
    int fd = open(name, O_RDWR | O_CREAT, 0600);
    assert(fd >= 0 && !ftruncate(fd, sizeof(struct arrivals)));
    current = &comms[created++];
    *current = (struct comm){.size = size, .rank = rank};
    current->shared = mmap(NULL, sizeof(struct arrivals), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (v5) assert(v5->init(&current->context, hash, &mask, NULL, 1, size, rank, NULL) == NCCL_SUCCESS);
    else if (v4) assert(v4->init(&current->context, &mask, NULL, hash, 1, size, rank, NULL) == NCCL_SUCCESS);
    assert(!library || current->context);
    if (!has_device) has_device = !pthread_create(&(pthread_t){0}, NULL, run_device, NULL);
}

static void destroy(void) {
    if (!library) return;
    CALL(finalize, current->context);
    if (!--live) dlclose(library), library = NULL, v4 = NULL, v5 = NULL;
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Prints the nanoseconds that all the events of one call take, with those of its kernel. */
static void time_calls(long calls, const char *function) {
    struct task task = {current, .datatype = "ncclBfloat16", .count = 4096, .peer = 1};
    strcpy(task.function, function);
    double started_s = now_s();
    for (long call = 0; call < calls; call++) {
        emit_call(&task), emit_launch(&task);
        for (int channel = 0; channel < CHANNELS && mask & EVENT_KERNEL_CHANNEL; channel++)
            stop(start(current, (struct event_v5){.type = EVENT_KERNEL_CHANNEL, .parentObj = task.handle}));
    }
    dprintf(STDOUT_FILENO, "%.1f\n", (now_s() - started_s) / (double)calls * 1e9);
}

static void replay(void) {
    queue[enqueued % QUEUE] = (struct task){.starts_replay = true};
    for (int index = 0; index < graph_size; index++) queue[(enqueued + 1 + index) % QUEUE] = graph[index];
    enqueued += 1 + graph_size;
}

/* The child runs the next statements, and must exit. The parent goes on after the statement "parent". */
static bool fork_and_wait(void) {
    int status;
    if (!fork()) return has_device = false;
    assert(wait(&status) > 0 && status == 0);
    return true;
}

void execute(const char *statement);

static void repeat(const char *arguments) {
    int times, statement_at;
    double pause_s;
    assert(sscanf(arguments, "%d %lf %n", &times, &pause_s, &statement_at) == 2);
    for (int time = 1; time <= times; time++) {
        execute(arguments + statement_at);
        if (time % 100) continue;
        execute("sync");
        usleep((useconds_t)(pause_s * 1e6));
    }
}

void execute(const char *statement) {
    static bool is_skipping;
    struct task task = {current, .datatype = "ncclFloat32", .is_captured = is_capturing};
    const char *word = task.function, *rest = strchr(statement, ' ');
    sscanf(statement, "%15s", task.function);
    double number = rest ? atof(rest) : 0;
    uint64_t hash;
    int size, rank;
    if (is_skipping) is_skipping = strcmp(word, "parent");
    else if (sscanf(statement, "init %lx %d %d", &hash, &size, &rank) == 3) init(hash, size, rank);
    else if (!strcmp(word, "repeat")) repeat(rest);
    else if (!strcmp(word, "use")) current = &comms[(int)number];
    else if (!strcmp(word, "destroy")) destroy();
    else if (!strcmp(word, "capture")) is_capturing = true, graph_size = 0;
    else if (!strcmp(word, "end")) is_capturing = false;
    else if (!strcmp(word, "replay")) replay();
    else if (!strcmp(word, "sync")) while (done < enqueued) usleep(1000);
    else if (!strcmp(word, "compute")) enqueue((struct task){.seconds = number});
    else if (!strcmp(word, "sleep")) usleep((useconds_t)(number * 1e6));
    else if (!strcmp(word, "spin")) for (double until_s = now_s() + number; now_s() < until_s;) {}
    else if (!strcmp(word, "say")) dprintf(STDOUT_FILENO, "%s\n", rest + 1);
    else if (!strcmp(word, "fork")) is_skipping = fork_and_wait();
    else if (!strcmp(word, "exit")) exit((int)number);
    else if (!strcmp(word, "crash")) raise(SIGKILL);
    else if (!strcmp(word, "time")) time_calls((long)number, strrchr(statement, ' ') + 1);
    else {
        assert(*word >= 'A' && *word <= 'Z' && sscanf(rest, "%ld %d %15s", &task.count, &task.peer, task.datatype));
        enqueue(task);
    }
}

int main(int count, char **statements) {
    alarm(300);
    for (int index = 1; index < count; index++) execute(statements[index]);
}
