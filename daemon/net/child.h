/* This program, run again as a child process with a link to its parent. The child is executed from the running
 * executable, and inherits the pinned CUDA backend, so installing another release does not change it. It has a session
 * of its own, so that a terminal's signals reach only the parent. Only the loop's thread may touch a child, and the
 * child dies with that thread. */
#pragma once

#include "daemon/net/link.h"

/* The descriptors that a child starts with, after the standard three. */
enum {
    CHILD_LINK_FD = 3,
    CHILD_LISTENER_FD,
    CHILD_ADAPTERS_FD,
    CHILD_CUDA_LIBRARY_FD,
    CHILD_FIRST_FILE_FD, /* those of child_spawn_with_files, in order */
};

#define CHILD_COMMAND_RANK "internal-rank"
#define CHILD_COMMAND_LIST_GPUS "internal-list-gpus"

typedef struct child child;

typedef struct {
    const char *command, *argument; /* the latter is the rank under which its output is logged, or NULL */
    char **environment;             /* NULL for the parent's */
    int listener, adapters;         /* sockets to share with the child, or -1 */

    void *context;
    /* As for a link_handler. Messages may still arrive after `exited`. */
    status (*received)(void *context, message *incoming);
    void (*lost)(void *context, status cause);
    /* `how` is NULL for exit status 0, and otherwise such as "was killed by signal 9 (Killed)". */
    void (*exited)(void *context, const char *how);
} child_options;

MUST_USE status child_spawn(child **out, uv_loop_t *loop, const child_options *options);
/* The same, sharing more descriptors, which stay the caller's. */
MUST_USE status child_spawn_with_files(child **out, uv_loop_t *loop, const child_options *options, const int *files,
                                       size_t file_count);
/* Closes the link and stops watching the process. No callback follows, and the loop frees it. NULL is ignored. */
void child_release(child *self);

int32_t child_pid(const child *self);
/* These do nothing once the link is lost, or the process has exited. */
void child_send(child *self, const message *outgoing);
void child_kill(child *self);

/* In the child, first of all: takes `name` for ps and top, and arranges to be killed when the parent ends. Fails if
 * the parent is gone already, or did not start this process through child_spawn. */
MUST_USE status child_begin(const char *name);
/* From now on the child itself answers for exiting when its link closes. */
void child_outlast_parent(void);
