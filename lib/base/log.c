#include "lib/base/log.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/log/line.h"
#include "lib/base/log/sink.h"
#include "lib/base/mem.h"

/* The console's, the front's file's, and those of the ranks' files. */
enum { CONSOLE = 0, FIRST_FILE = 1, RANK_0_FILE = FIRST_FILE - LOG_FRONT, SINK_COUNT = RANK_0_FILE + LOG_MAX_RANKS };

static struct {
    pthread_mutex_t lock;
    char source[32];
    bool is_child;
    log_level level, file_level;
    log_format format;
    char *directory;
    bool expected[SINK_COUNT];
    _Atomic(log_sink *) sinks[SINK_COUNT]; /* each is set once, and may be read without the lock */
} state = {.lock = PTHREAD_MUTEX_INITIALIZER, .source = "lockstepd", .level = LOG_LEVEL_INFO};

static void write_directly(str text) {
    while (write(STDERR_FILENO, text.ptr, text.len) < 0 && errno == EINTR) {
    }
}

static void emit(int32_t rank, log_line line) {
    pthread_mutex_lock(&state.lock);
    log_sink *console = state.sinks[CONSOLE];
    log_sink *file = state.directory && line.level >= state.file_level ? state.sinks[RANK_0_FILE + rank] : NULL;
    bool shown = line.level >= state.level;
    char rank_name[32];
    snprintf(rank_name, sizeof rank_name, "rank %d", rank);
    line.source = rank == LOG_FRONT ? state.source : rank_name;
    strbuf text = {0};
    if (state.is_child) {
        log_line_write_for_parent(&text, &line);
    } else if (shown || file) {
        log_line_write(&text, &line, state.format);
    }
    if (file) {
        log_sink_add(file, strbuf_view(&text));
    }
    if (shown && console) {
        log_sink_add(console, strbuf_view(&text));
    } else if (shown) {
        write_directly(strbuf_view(&text));
    }
    pthread_mutex_unlock(&state.lock);
    strbuf_free(&text);
}

static void complain(const char *message) {
    log_fields(LOG_LEVEL_WARNING, message, NULL, 0);
}

/* With the lock held, like the next. */
static void open_file(int32_t rank) {
    size_t index = RANK_0_FILE + rank;
    if (!state.sinks[index] && state.directory && state.expected[index]) {
        state.sinks[index] = log_sink_create(false, complain);
    }
    if (!state.sinks[index]) {
        return;
    }
    char *path = NULL;
    if (state.directory) {
        path = rank == LOG_FRONT ? str_format("%s/front.log", state.directory)
                                 : str_format("%s/rank-%d.log", state.directory, rank);
    }
    log_sink_open(state.sinks[index], path);
    free(path);
}

static void open_files(void) {
    for (int32_t rank = LOG_FRONT; rank < LOG_MAX_RANKS; rank++) {
        open_file(rank);
    }
}

void log_setup(const char *source, log_level threshold) {
    pthread_mutex_lock(&state.lock);
    snprintf(state.source, sizeof state.source, "%s", source);
    state.level = threshold;
    pthread_mutex_unlock(&state.lock);
}

void log_configure(const log_options *options) {
    pthread_mutex_lock(&state.lock);
    state.level = options->level;
    state.file_level = options->file_level;
    state.format = options->format;
    free(state.directory);
    state.directory = options->directory ? str_copy(str_of(options->directory)) : NULL;
    if (!state.sinks[CONSOLE]) {
        state.sinks[CONSOLE] = log_sink_create(true, complain);
    }
    state.expected[FIRST_FILE] = true;
    open_files();
    pthread_mutex_unlock(&state.lock);
}

void log_reopen(void) {
    pthread_mutex_lock(&state.lock);
    open_files();
    pthread_mutex_unlock(&state.lock);
}

/* The files share a disk, so one that is stuck speaks for all. The console is last, since it hears of their failures.
 */
void log_flush(void) {
    for (size_t index = FIRST_FILE; index < SINK_COUNT; index++) {
        if (state.sinks[index] && !log_sink_flush(state.sinks[index])) {
            break;
        }
    }
    if (state.sinks[CONSOLE]) {
        log_sink_flush(state.sinks[CONSOLE]);
    }
}

uint64_t log_lost_lines(void) {
    uint64_t count = 0;
    for (size_t index = 0; index < SINK_COUNT; index++) {
        count += state.sinks[index] ? log_sink_lost_lines(state.sinks[index]) : 0;
    }
    return count;
}

void log_write(log_level level, const char *format, ...) {
    int callers_errno = errno;
    strbuf message = {0};
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&message, format, arguments);
    va_end(arguments);
    emit(LOG_FRONT, (log_line){.level = level, .message = strbuf_view(&message)});
    strbuf_free(&message);
    for (size_t index = CONSOLE; index <= FIRST_FILE && level > LOG_LEVEL_DEBUG; index++) {
        if (state.sinks[index]) {
            log_sink_await(state.sinks[index]);
        }
    }
    errno = callers_errno;
}

void log_fields(log_level level, const char *message, const log_field *fields, size_t count) {
    emit(LOG_FRONT, (log_line){.level = level, .message = str_of(message), .fields = fields, .field_count = count});
}

void log_to_parent(void) {
    /* NCCL prints with stdio, which would hold a pipe's lines back, and lose them in a crash. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    pthread_mutex_lock(&state.lock);
    state.is_child = true;
    state.level = LOG_LEVEL_DEBUG;
    pthread_mutex_unlock(&state.lock);
}

void log_expect(int32_t rank) {
    pthread_mutex_lock(&state.lock);
    if (!state.expected[RANK_0_FILE + rank]) {
        state.expected[RANK_0_FILE + rank] = true;
        open_file(rank);
    }
    pthread_mutex_unlock(&state.lock);
}

void log_from_child(int32_t rank, str line) {
    if (str_trim(line).len > 0) {
        emit(rank, log_line_of_child(line));
    }
}
