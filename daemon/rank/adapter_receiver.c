#include "daemon/rank/adapter_receiver.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "lib/base/mem.h"
#include "lib/lora/packed.h"
#include "proto/message.h"

enum { MAX_HEADER_BYTES = 64 };

/* False if the socket has ended. That is no failure here: the rank is stopping, or its link shows that the front is
 * gone. */
static bool receive(adapter_receiver *self, void *to, size_t bytes) {
    for (size_t done = 0; done < bytes; self->ticks++) {
        ssize_t count = recv(self->socket, (char *)to + done, MIN_OF(bytes - done, MIB), 0);
        if (count == 0 || (count < 0 && errno != EINTR)) {
            return false;
        }
        done += MAX_OF(count, 0);
    }
    return true;
}

/* Leaves `out` zeroed if the socket has ended. */
static status receive_header(adapter_message *out, adapter_receiver *self) {
    *out = (adapter_message){0};
    char frame[MAX_HEADER_BYTES];
    if (!receive(self, frame, FRAME_HEADER_BYTES)) {
        return STATUS_OK;
    }
    size_t length = message_frame_length(frame);
    if (length > sizeof frame) {
        return status_fail(STATUS_INVALID, "a message of %zu bytes where an adapter's belongs", length);
    }
    if (!receive(self, frame, length)) {
        return STATUS_OK;
    }
    message header;
    TRY(message_decode(&header, (str){frame, length}));
    if (header.type != MESSAGE_ADAPTER || header.adapter.bytes == 0 || header.adapter.bytes > PACKED_MAX_BYTES) {
        message_free(&header);
        return status_fail(STATUS_INVALID, "an unexpected %s message", message_name(header.type));
    }
    *out = header.adapter;
    return STATUS_OK;
}

static status place_next(bool *placed, adapter_receiver *self) {
    *placed = false;
    adapter_message header;
    TRY(receive_header(&header, self));
    if (header.bytes == 0) {
        return STATUS_OK;
    }
    self->busy = true;
    /* Not from the heap, which might keep it. */
    void *packed = mmap(NULL, header.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (packed == MAP_FAILED) {
        return status_fail(STATUS_LIMIT, "no host memory for its %zu MiB", (size_t)DIVIDE_UP(header.bytes, MIB));
    }
    /* The leader retires a step when one rank has its results, and this rank's may still read what lay at the unit. */
    *placed = receive(self, packed, header.bytes) && steps_await_collected(self->queue, header.after_steps);
    status error =
        *placed ? model_put_adapter(self->runner, header.unit, packed, header.bytes, &self->ticks) : STATUS_OK;
    munmap(packed, header.bytes);
    self->busy = false;
    return error;
}

static void *run(void *context) {
    adapter_receiver *self = context;
    pthread_setname_np(pthread_self(), "adapter");
    bool placed;
    status error;
    while (!(error = place_next(&placed, self)) && placed) {
        self->placed++;
        self->notify(self->context, STATUS_OK);
    }
    if (error) {
        self->notify(self->context, status_context(error, "placing an adapter"));
    }
    return NULL;
}

status adapter_receiver_start(adapter_receiver *self, int socket, model_runner *runner, steps *queue,
                              steps_notify *notify, void *context) {
    self->socket = socket;
    self->runner = runner;
    self->queue = queue;
    self->notify = notify;
    self->context = context;
    int code = pthread_create(&self->thread, NULL, run, self);
    return code ? status_fail(STATUS_LIMIT, "cannot start a thread: %s", strerror(code)) : STATUS_OK;
}

void adapter_receiver_stop(adapter_receiver *self) {
    shutdown(self->socket, SHUT_RDWR);
    pthread_join(self->thread, NULL);
}
