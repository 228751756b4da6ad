#include "daemon/rank/rank.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/net/child.h"
#include "daemon/rank/process.h"
#include "lib/backend/backend.h"

static status find_gpus(strbuf *frames, backend_device *devices, int32_t *count) {
    const backend_interface *cuda;
    TRY(backend_find(&cuda, BACKEND_CUDA));
    backend_versions found = cuda->versions();
    message_encode(frames, &(message){MESSAGE_VERSIONS, .versions = {found.driver, found.runtime, found.collectives}});
    return cuda->list_devices(devices, count);
}

static int report_gpus(void) {
    backend_device devices[BACKEND_MAX_DEVICES];
    int32_t count = 0;
    strbuf frame = {0};
    status error = find_gpus(&frame, devices, &count);
    message answer = {.type = MESSAGE_DEVICES};
    if (error) {
        answer = (message){.type = MESSAGE_FAILURE, .failure.cause = str_of(error->message)};
    }
    for (int32_t i = 0; i < count && !error; i++) {
        VEC_PUSH(&answer.devices,
                 (device_message){str_of(devices[i].name), devices[i].free_bytes, devices[i].total_bytes,
                                  devices[i].peer_access, devices[i].unified_memory, devices[i].multiplies_fp8});
    }
    message_encode(&frame, &answer);
    bool sent = write(CHILD_LINK_FD, frame.ptr, frame.len) == (ssize_t)frame.len;
    strbuf_free(&frame);
    message_free(&answer);
    status_free(error);
    return sent ? EXIT_SUCCESS : EXIT_FAILURE;
}

bool rank_is_command(int argc, char **argv) {
    return (argc == 3 && strcmp(argv[1], CHILD_COMMAND_RANK) == 0) ||
           (argc == 2 && strcmp(argv[1], CHILD_COMMAND_LIST_GPUS) == 0);
}

/* A rank's argument is its number, for those who read the process list. It learns all else from the front. */
int rank_main(int argc, char **argv) {
    bool is_rank = argc == 3;
    char name[16];
    snprintf(name, sizeof name, "lockstep-%s%s", is_rank ? "rank" : "gpus", is_rank ? argv[2] : "");
    log_setup(name, LOG_LEVEL_WARNING);
    status error = child_begin(name);
    if (error) {
        log_error("%s", error->message);
        status_free(error);
        return EXIT_FAILURE;
    }
    return is_rank ? rank_process_run() : report_gpus();
}
