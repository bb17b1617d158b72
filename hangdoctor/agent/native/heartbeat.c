/* The native thread: it writes the heartbeat, copies the Flight Recorder and serves the coordinator's requests.
   It never takes the GIL. */
#include "agent.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define BEAT_NS 50000000

/* The job may since have taken the signal for itself, or closed the file and reused its number. */
static bool dump_signal_is_still_ours(void) {
    struct sigaction action;
    struct stat file;
    return state.heartbeat.dump_signal && !sigaction(state.heartbeat.dump_signal, NULL, &action) &&
           action.sa_handler == state.heartbeat.dump_action.sa_handler && !fstat(state.heartbeat.stacks_fd, &file) &&
           file.st_ino == state.heartbeat.stacks_file.st_ino && file.st_dev == state.heartbeat.stacks_file.st_dev;
}

static void serve_control(void) {
    struct control *control = &journal->control;
    if (control->coordinator_pid != state.heartbeat.ptracer) {
        state.heartbeat.ptracer = control->coordinator_pid;
        prctl(PR_SET_PTRACER, (unsigned long)state.heartbeat.ptracer, 0, 0, 0); /* fails harmlessly without Yama */
    }
    if (OBSERVE(control->request) != state.heartbeat.last_request) {
        state.heartbeat.last_request = control->request;
        sem_post(&state.heartbeat.request_arrived);
    }
    uint32_t wanted_dumps = OBSERVE(control->signal_dump);
    if (wanted_dumps != journal->header.signal_dumps) {
        pid_t tid = control->signal_dump_tid ? (pid_t)control->signal_dump_tid : state.heartbeat.responder_tid;
        if (tid && dump_signal_is_still_ours()) syscall(SYS_tgkill, getpid(), tid, state.heartbeat.dump_signal);
        PUBLISH(journal->header.signal_dumps, wanted_dumps);
    }
}

static void *beat(void *unused) {
    prctl(PR_SET_NAME, "hangdoctor", 0, 0, 0);
    for (;;) {
        if (journal_is_grown() && recorder_copy_is_due()) {
            recorder_copy_sync();
            counters_sample();
        }
        PUBLISH(journal->header.heartbeat_ns, now_ns());
        serve_control();
        nanosleep(&(struct timespec){.tv_nsec = BEAT_NS}, NULL);
    }
    return unused;
}

PyObject *start_heartbeat(PyObject *Py_UNUSED(module), PyObject *args) {
    int dump_signal, stacks_fd;
    if (!PyArg_ParseTuple(args, "ii", &dump_signal, &stacks_fd)) return NULL;
    if (!journal_is_open()) return none_or_errno(EINVAL);
    if (state.heartbeat.started) Py_RETURN_NONE;
    sem_init(&state.heartbeat.request_arrived, 0, 0);
    state.heartbeat.stacks_fd = stacks_fd;
    if (dump_signal && !sigaction(dump_signal, NULL, &state.heartbeat.dump_action) &&
        !fstat(stacks_fd, &state.heartbeat.stacks_file))
        state.heartbeat.dump_signal = dump_signal;
    int error = start_native_thread(beat);
    state.heartbeat.started = !error;
    return none_or_errno(error);
}

/* The responder thread takes only faulthandler's signal. */
static void set_up_responder(void) {
    sigset_t others;
    sigfillset(&others);
    if (state.heartbeat.dump_signal) sigdelset(&others, state.heartbeat.dump_signal);
    pthread_sigmask(SIG_SETMASK, &others, NULL);
    prctl(PR_SET_NAME, "hangdoctor-py", 0, 0, 0);
    state.heartbeat.responder_tid = (pid_t)syscall(SYS_gettid);
}

PyObject *wait_for_request(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned answered;
    if (!PyArg_ParseTuple(args, "I", &answered)) return NULL;
    if (!state.heartbeat.started) return none_or_errno(EINVAL);
    PUBLISH(journal->header.answered, answered);
    Py_BEGIN_ALLOW_THREADS
    if (!state.heartbeat.responder_tid) set_up_responder();
    while (OBSERVE(journal->control.request) == answered) sem_wait(&state.heartbeat.request_arrived);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("II", journal->control.request, journal->control.wanted);
}
