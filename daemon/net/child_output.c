#include "daemon/net/child_output.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "daemon/net/handle.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

enum {
    READ_BYTES = 64 << 10, /* all that a pipe holds */
    MAX_LINE_BYTES = 16 << 10,
};

struct child_output {
    uv_poll_t poll;
    int descriptor;
    int32_t rank;
    strbuf unfinished;
};

static void log_lines(child_output *self, bool to_the_end) {
    str rest = strbuf_view(&self->unfinished);
    for (const char *end; (end = memchr(rest.ptr, '\n', rest.len));) {
        size_t length = (size_t)(end - rest.ptr);
        log_from_child(self->rank, str_slice(rest, 0, length));
        rest = str_slice(rest, length + 1, rest.len);
    }
    if (to_the_end || rest.len > MAX_LINE_BYTES) {
        log_from_child(self->rank, rest);
        rest.len = 0;
    }
    strbuf_consume(&self->unfinished, self->unfinished.len - rest.len);
}

void child_output_drain(child_output *self) {
    char arrived[READ_BYTES];
    ssize_t bytes = read(self->descriptor, arrived, sizeof arrived);
    if (bytes == 0) {
        uv_poll_stop(&self->poll);
    }
    if (bytes >= 0) {
        strbuf_add(&self->unfinished, (str){arrived, (size_t)bytes});
        log_lines(self, bytes == 0);
    }
}

static void on_readable(uv_poll_t *poll, int failure, int events) {
    (void)failure;
    (void)events;
    child_output_drain(poll->data);
}

status child_output_open(child_output **out, int *write_end, uv_loop_t *loop, int32_t rank) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) {
        return status_errno("cannot create a pipe for a child's output");
    }
    child_output *self = mem_alloc(1, sizeof *self);
    int code = uv_poll_init(loop, &self->poll, ends[0]); /* which makes it non-blocking */
    if (code) {
        close(ends[0]);
        close(ends[1]);
        free(self);
        return status_fail(STATUS_IO, "cannot watch a child's output: %s", uv_strerror(code));
    }
    self->poll.data = self;
    self->descriptor = ends[0];
    self->rank = rank;
    uv_poll_start(&self->poll, UV_READABLE, on_readable);
    log_expect(rank);
    *out = self;
    *write_end = ends[1];
    return STATUS_OK;
}

void child_output_close(child_output *self) {
    child_output_drain(self);
    log_from_child(self->rank, strbuf_view(&self->unfinished));
    strbuf_free(&self->unfinished);
    handle_close_and_free(&self->poll);
    close(self->descriptor);
}
