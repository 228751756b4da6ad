#include "daemon/cluster/process_state.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"

enum { MAX_STAT_BYTES = 4096, FLAGS_AFTER_NAME = 7, PF_EXITING = 4 }; /* see proc_pid_stat(5) */

bool process_is_exiting(int32_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    strbuf text = {0};
    status error = file_read_text(&text, path, MAX_STAT_BYTES);
    const char *field = error || !text.ptr ? NULL : strrchr(text.ptr, ')');
    for (int skipped = 0; field && skipped < FLAGS_AFTER_NAME; skipped++) {
        field = strchr(field + 1, ' ');
    }
    bool is_exiting = field && strtoul(field, NULL, 10) & PF_EXITING;
    status_free(error);
    strbuf_free(&text);
    return is_exiting;
}
