/* The native thread: heartbeat, recorder mirror and the coordinator's requests. Never takes the GIL. */
#include "agent.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define BEAT_NS 50000000
#define RELAXED_BEATS 5
#define STACK_BYTES (2048 * 1024) /* untouched pages cost nothing, and the CUDA driver's needs are unknown */

static struct pulse {
    bool started;
    sem_t question_arrived;
    pid_t responder_tid;
    int alarm_signal, stacks_fd;
    struct sigaction alarm_action;
    struct stat stacks_file;
} pulse;

void pulse_forget(void) { pulse = (struct pulse){0}; }

/* The job may since have taken the signal for itself, or closed the file and reused its number. */
static bool alarm_is_still_ours(void) {
    struct sigaction action;
    struct stat file;
    return pulse.alarm_signal && !sigaction(pulse.alarm_signal, NULL, &action) &&
           action.sa_handler == pulse.alarm_action.sa_handler && !fstat(pulse.stacks_fd, &file) &&
           file.st_ino == pulse.stacks_file.st_ino && file.st_dev == pulse.stacks_file.st_dev;
}

static void serve_control(void) {
    static uint32_t question, ptracer;
    struct control *control = &journal->control;
    if (control->coordinator_pid != ptracer) {
        ptracer = control->coordinator_pid;
        prctl(PR_SET_PTRACER, (unsigned long)ptracer, 0, 0, 0); /* fails harmlessly without Yama */
    }
    if (OBSERVE(control->question) != question) {
        question = control->question;
        sem_post(&pulse.question_arrived);
    }
    uint32_t alarm = OBSERVE(control->alarm);
    if (alarm != journal->header.alarmed) {
        pid_t tid = control->alarm_tid ? (pid_t)control->alarm_tid : pulse.responder_tid;
        if (tid && alarm_is_still_ours()) syscall(SYS_tgkill, getpid(), tid, pulse.alarm_signal);
        PUBLISH(journal->header.alarmed, alarm);
    }
}

static void *beat(void *unused) {
    prctl(PR_SET_NAME, "hangdoctor", 0, 0, 0);
    for (unsigned beats = 0;; beats++) {
        if (journal_is_grown() && (mirror_is_urgent() || beats % RELAXED_BEATS == 0)) mirror_sync(), counters_sample();
        PUBLISH(journal->header.heartbeat_ns, now_ns());
        serve_control();
        nanosleep(&(struct timespec){.tv_nsec = BEAT_NS}, NULL);
    }
    return unused;
}

int start_quiet_thread(void *(*run)(void *)) {
    /* The thread inherits this mask, so none of the job's signals is ever delivered to it. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    int error = pthread_create(&thread, &attributes, run, NULL);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

int pulse_start(int alarm_signal, int stacks_fd) {
    if (pulse.started) return 0;
    sem_init(&pulse.question_arrived, 0, 0);
    pulse.stacks_fd = stacks_fd;
    if (alarm_signal && !sigaction(alarm_signal, NULL, &pulse.alarm_action) && !fstat(stacks_fd, &pulse.stacks_file))
        pulse.alarm_signal = alarm_signal;

    int error = start_quiet_thread(beat);
    pulse.started = !error;
    return error;
}

uint32_t pulse_wait_for_question(uint32_t last) {
    if (!pulse.responder_tid) {
        sigset_t others;
        sigfillset(&others);
        if (pulse.alarm_signal) sigdelset(&others, pulse.alarm_signal);
        pthread_sigmask(SIG_SETMASK, &others, NULL);
        prctl(PR_SET_NAME, "hangdoctor-py", 0, 0, 0);
        pulse.responder_tid = (pid_t)syscall(SYS_gettid);
    }
    while (OBSERVE(journal->control.question) == last) sem_wait(&pulse.question_arrived);
    return journal->control.question;
}
