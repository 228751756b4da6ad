/* The folder in which one daemon keeps what outlives a restart: where it is, the lock that keeps other daemons out, and
 * how a file in it is replaced. The caller owns the struct. Every call blocks. Once it is open any thread may use it,
 * but only one at a time may write. */
#pragma once

#include "daemon/config/config.h"

typedef struct {
    char *path;
    int lock;          /* the descriptor that holds it, or -1 */
    status unwritable; /* why there is no lock. The files can then be read, and not written */
} state_folder;

/* Creates and locks it. Fails only if another daemon holds it. `port` is the one that the server really listens on. The
 * caller closes `out`, also after an error. */
MUST_USE status state_folder_open(state_folder *out, const config *settings, int port);
/* Accepts a zeroed one. */
void state_folder_close(state_folder *self);

/* Fails if state_folder_replace could not succeed now. */
MUST_USE status state_folder_check_writable(const state_folder *self);
/* Whenever the process is killed or the machine loses power, the file is whole: the old one, or the new. After success
 * it is the new one. */
MUST_USE status state_folder_replace(const state_folder *self, const char *name, str content);
