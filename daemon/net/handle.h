/* libuv uses a handle until the loop has closed it, so the object that holds one must last until then. */
#pragma once

#include <stdlib.h>
#include <uv.h>

static inline void handle_free_owner(uv_handle_t *handle) {
    free(handle->data);
}

/* Closes any kind of handle, then frees what its `data` points to. */
static inline void handle_close_and_free(void *handle) {
    uv_close(handle, handle_free_owner);
}
