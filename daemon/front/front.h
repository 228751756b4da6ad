/* The front process: the HTTP listener, the text side of every request, and the owner of this node's ranks. It runs a
 * libuv loop on the calling thread, and hands the parsing of large requests to worker threads. */
#pragma once

#include "daemon/config/config.h"

/* Binds server.listen, opens the model's files, starts the ranks and serves. Returns success once SIGTERM or SIGINT
 * has ended the open requests and stopped the ranks, and otherwise the reason why the start or the ranks failed.
 * SIGHUP reads `sources` again. */
MUST_USE status front_serve(const config *settings, const config_sources *sources);
