/* Stands in for libcuda: streams that run in order on a thread, collectives between processes, graphs and faults.
   It counts each call that the real driver would refuse, or that would spoil a capture. */
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef cuDeviceGetUuid /* the agent asks for the first version, which names the GPU and not its MIG slice */
#include "cuda_driver.h"

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device);
#define SAME_SIGNATURE(field, symbol, ...) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&symbol), CUresult (*)(__VA_ARGS__)), #symbol);
DRIVER_CALLS(SAME_SIGNATURE)

enum { STREAMS = 16, DEPTH = 1 << 16, GRAPHS = 16, GROUPS = 4, RANKS = 8, RECENT = 64 };
enum kind { EVENT, KERNEL, COLLECTIVE };

struct command { enum kind kind; int group, members, size; uint64_t arrival; };
struct queue { struct command commands[DEPTH]; uint64_t head, tail; };
struct CUevent_st { struct queue *stream; uint64_t position; };
struct CUctx_st { int device; };

static struct queue streams[STREAMS], graphs[GRAPHS], *capturing_stream, *captured;
static struct { uint64_t arrived; int sizes[RECENT]; } (*peers)[RANKS];
static struct CUctx_st context;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread CUcontext current;
static __thread CUstreamCaptureMode mode;
static int own_rank;
static volatile int torn_down;

volatile int kernels_spin, queries_block, records_block, sticky_error, violations, events_made, queries, capture_spoilt;

static int has_run(struct command *command) {
    if (command->kind != COLLECTIVE) return command->kind == EVENT || !kernels_spin;
    if (!command->arrival) {
        command->arrival = peers[command->group][own_rank].arrived + 1;
        peers[command->group][own_rank].sizes[command->arrival % RECENT] = command->size;
        __atomic_store_n(&peers[command->group][own_rank].arrived, command->arrival, __ATOMIC_RELEASE);
    }
    for (int rank = 0; rank < RANKS; rank++)
        if (command->members >> rank & 1 &&
            (__atomic_load_n(&peers[command->group][rank].arrived, __ATOMIC_ACQUIRE) < command->arrival ||
             peers[command->group][rank].sizes[command->arrival % RECENT] != command->size))
            return 0;
    return 1;
}

static void *run_device(void *unused) {
    for (;; usleep(2000)) {
        pthread_mutex_lock(&lock);
        for (struct queue *stream = streams; stream < streams + STREAMS; stream++)
            while (stream->head < stream->tail && has_run(&stream->commands[stream->head % DEPTH])) stream->head++;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

static uint64_t enqueue(struct queue *stream, struct command command) {
    pthread_mutex_lock(&lock);
    struct queue *into = stream == capturing_stream ? captured : stream;
    into->commands[into->tail % DEPTH] = command;
    uint64_t position = ++into->tail;
    pthread_mutex_unlock(&lock);
    return position;
}

static void tear_down(void) {
    torn_down = 1;
    usleep(200000);
}

void start(const char *memory, int rank) {
    int fd = open(memory, O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, GROUPS * sizeof *peers)) abort();
    peers = mmap(NULL, GROUPS * sizeof *peers, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    own_rank = context.device = rank;
    current = &context;
    atexit(tear_down);
    pthread_t thread;
    pthread_create(&thread, NULL, run_device, NULL);
}

void launch_kernel(int stream) { enqueue(&streams[stream], (struct command){.kind = KERNEL}); }

void launch_collective(int stream, int group, int members, int size) {
    enqueue(&streams[stream], (struct command){COLLECTIVE, group, members, size, 0});
}

void synchronize(int stream) {
    while (__atomic_load_n(&streams[stream].head, __ATOMIC_ACQUIRE) < streams[stream].tail) usleep(1000);
}

void begin_capture(int stream, int graph) { captured = &graphs[graph], capturing_stream = &streams[stream]; }
void end_capture(void) { capturing_stream = NULL; }

void launch_graph(int stream, int graph) {
    for (uint64_t at = 0; at < graphs[graph].tail; at++) enqueue(&streams[stream], graphs[graph].commands[at]);
}

static CUresult refuse(CUresult error) {
    violations++;
    return error;
}

static CUresult check_call(void) {
    if (torn_down) abort();
    if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT);
    if (capturing_stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
        capture_spoilt = 1;
        return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return sticky_error;
}

CUresult cuCtxGetCurrent(CUcontext *into) { return *into = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext given) { return current = given, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *into) { return current ? *into = current->device, 0 : refuse(CUDA_ERROR_INVALID_CONTEXT); }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, 0x11 * (device + 1), sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = &streams[(uintptr_t)stream] == capturing_stream ? CU_STREAM_CAPTURE_STATUS_ACTIVE : 0;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *wanted) {
    if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT);
    CUstreamCaptureMode before = mode;
    mode = *wanted, *wanted = before;
    return CUDA_SUCCESS;
}

int thread_mode(void) { return mode; }

CUresult cuEventCreate(CUevent *event, unsigned int flags) {
    CUresult result = flags == CU_EVENT_DISABLE_TIMING ? check_call() : refuse(CUDA_ERROR_INVALID_VALUE);
    if (!result) *event = calloc(1, sizeof **event), events_made++;
    return result;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    struct queue *stream = &streams[(uintptr_t)handle];
    while (records_block) usleep(1000);
    if (stream == capturing_stream) return capture_spoilt = 1, refuse(CUDA_ERROR_CAPTURED_EVENT);
    CUresult result = check_call();
    if (!result) *event = (struct CUevent_st){stream, enqueue(stream, (struct command){.kind = EVENT})};
    return result;
}

CUresult cuEventQuery(CUevent event) {
    while (queries_block) usleep(1000);
    CUresult result = event->stream ? check_call() : refuse(CUDA_ERROR_INVALID_HANDLE);
    queries++;
    if (result) return result;
    return __atomic_load_n(&event->stream->head, __ATOMIC_ACQUIRE) < event->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}
