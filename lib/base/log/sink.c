#include "lib/base/log/sink.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

enum {
    QUEUE_BYTES = 1 << 20,
    AWAIT_MS = 50,
    FLUSH_MS = 1000,
    SLOW_FOR_MS = 60 * 1000,
};

struct log_sink {
    pthread_mutex_t lock;
    pthread_cond_t has_work, did_work;
    strbuf queue;
    char *next_path;
    bool reopens;
    uint64_t asked, done; /* the calls that gave the thread work, and how many of them it has dealt with */
    uint64_t lost_lines;
    int64_t slow_until_ms;

    /* The thread's own. */
    bool is_console, failing;
    log_sink_complaint *complain;
    char *path;
    int descriptor;
    uint64_t reported_lines;
};

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Rotation renames or deletes the file. Noticing that here spares it a signal, and SIGHUP would reload much else. A
 * path that cannot be looked at for another reason could not be opened either, so the open file stays. */
static bool was_rotated(const log_sink *self) {
    struct stat named, opened;
    if (stat(self->path, &named)) {
        return errno == ENOENT;
    }
    return fstat(self->descriptor, &opened) == 0 && (named.st_dev != opened.st_dev || named.st_ino != opened.st_ino);
}

/* Returns an errno. */
static int open_current_file(log_sink *self) {
    if (!self->is_console && self->descriptor >= 0 && was_rotated(self)) {
        close(self->descriptor);
        self->descriptor = -1;
    }
    if (self->descriptor < 0) {
        file_create_parents(self->path, 0750);
        self->descriptor = open(self->path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0640);
    }
    return self->descriptor < 0 ? errno : 0;
}

/* A disk fills up in the middle of a line, which would later run into the next. */
static void remove_torn_line(const log_sink *self, str written) {
    const char *end = memrchr(written.ptr, '\n', written.len);
    off_t torn = written.ptr + written.len - (end ? end + 1 : written.ptr);
    while (torn > 0 && ftruncate(self->descriptor, lseek(self->descriptor, 0, SEEK_CUR) - torn) && errno == EINTR) {
    }
}

static uint64_t count_lines(str text) {
    uint64_t count = 0;
    for (size_t at = 0; at < text.len; at++) {
        count += text.ptr[at] == '\n';
    }
    return count;
}

static void report(log_sink *self, int failure, uint64_t lost_lines) {
    const char *name = self->is_console ? "standard error" : self->path;
    char *message = NULL;
    if (failure && !self->failing) {
        message = str_format("cannot write the log to %s: %s. Serving goes on without it", name, strerror(failure));
    } else if (!failure && lost_lines > self->reported_lines) {
        message = str_format("the log in %s lost %" PRIu64 " lines", name, lost_lines - self->reported_lines);
        self->reported_lines = lost_lines;
    }
    self->failing = failure;
    if (message) {
        self->complain(message);
        free(message);
    }
}

static void write_lines(log_sink *self, str lines) {
    size_t written = 0;
    int failure = open_current_file(self);
    failure = failure ? failure : file_write_all(self->descriptor, lines, &written);
    if (failure && !self->is_console) {
        remove_torn_line(self, str_slice(lines, 0, written));
    }
    pthread_mutex_lock(&self->lock);
    self->lost_lines += count_lines(str_slice(lines, written, lines.len));
    uint64_t lost_lines = self->lost_lines;
    pthread_mutex_unlock(&self->lock);
    report(self, failure, lost_lines);
}

static void change_file(log_sink *self, char *path) {
    if (self->descriptor >= 0) {
        close(self->descriptor);
    }
    free(self->path);
    self->path = path;
    self->descriptor = -1;
    self->failing = false;
}

static void *run(void *context) {
    log_sink *self = context;
    pthread_setname_np(pthread_self(), "log");
    pthread_mutex_lock(&self->lock);
    for (;;) {
        while (self->done == self->asked) {
            pthread_cond_wait(&self->has_work, &self->lock);
        }
        uint64_t taken = self->asked;
        strbuf lines = self->queue;
        char *path = self->next_path;
        bool reopens = self->reopens;
        self->queue = (strbuf){0};
        self->next_path = NULL;
        self->reopens = false;
        pthread_mutex_unlock(&self->lock);

        if (reopens) {
            change_file(self, path);
        }
        if (self->is_console || self->path) {
            write_lines(self, strbuf_view(&lines));
        }
        strbuf_free(&lines);

        pthread_mutex_lock(&self->lock);
        self->done = taken;
        pthread_cond_broadcast(&self->did_work);
    }
    return NULL;
}

log_sink *log_sink_create(bool is_console, log_sink_complaint *complain) {
    log_sink *self = mem_alloc(1, sizeof *self);
    *self = (log_sink){.is_console = is_console, .complain = complain, .descriptor = is_console ? STDERR_FILENO : -1};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->did_work, NULL);
    /* So SIGPIPE, and SIGXFSZ from a limit on file sizes, are only errors of a write. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        free(self);
        return NULL;
    }
    pthread_detach(thread);
    return self;
}

static void wake_and_unlock(log_sink *self) {
    self->asked++;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
}

void log_sink_open(log_sink *self, const char *path) {
    pthread_mutex_lock(&self->lock);
    free(self->next_path);
    self->next_path = path ? str_copy(str_of(path)) : NULL;
    self->reopens = true;
    wake_and_unlock(self);
}

void log_sink_add(log_sink *self, str line) {
    pthread_mutex_lock(&self->lock);
    if (self->queue.len < QUEUE_BYTES) {
        strbuf_add(&self->queue, line);
    } else {
        self->lost_lines++;
    }
    wake_and_unlock(self);
}

/* With the lock held. */
static bool await_queue(log_sink *self, int64_t wait_ms) {
    int64_t deadline_ms = now_ms() + wait_ms;
    struct timespec deadline = {deadline_ms / 1000, deadline_ms % 1000 * 1000000};
    for (uint64_t wanted = self->asked; self->done < wanted;) {
        if (pthread_cond_clockwait(&self->did_work, &self->lock, CLOCK_MONOTONIC, &deadline)) {
            self->slow_until_ms = deadline_ms + SLOW_FOR_MS;
            return false;
        }
    }
    return true;
}

void log_sink_await(log_sink *self) {
    pthread_mutex_lock(&self->lock);
    if (now_ms() >= self->slow_until_ms) {
        await_queue(self, AWAIT_MS);
    }
    pthread_mutex_unlock(&self->lock);
}

bool log_sink_flush(log_sink *self) {
    pthread_mutex_lock(&self->lock);
    bool flushed = await_queue(self, FLUSH_MS);
    pthread_mutex_unlock(&self->lock);
    return flushed;
}

uint64_t log_sink_lost_lines(log_sink *self) {
    pthread_mutex_lock(&self->lock);
    uint64_t count = self->lost_lines;
    pthread_mutex_unlock(&self->lock);
    return count;
}
