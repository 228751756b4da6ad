/* resolve NAME REVISION MODE: prints what hub_resolve gives, as JSON. MODE is "serve", "plan" to skip the weights,
 * "veto" to reject the small files, or "adapter" for hub_resolve_adapter. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/json.h"
#include "lib/hub/hub.h"

static status veto(void *context, const char *folder) {
    (void)context;
    arena pool = {0};
    const json *tokenizer = NULL;
    status error = json_parse_file(&tokenizer, &pool, arena_format(&pool, "%s/tokenizer.json", folder));
    arena_free(&pool);
    return error ? error : status_fail(STATUS_UNSUPPORTED, "the tokenizer was read and vetoed");
}

int main(int argc, char **argv) {
    if (argc != 4) {
        return 2;
    }
    hub_request request = {.name = argv[1],
                           .revision = argv[2],
                           .skip_weights = strcmp(argv[3], "plan") == 0,
                           .check_small_files = strcmp(argv[3], "veto") == 0 ? veto : NULL};
    hub_model model = {.has_weights = true};
    status error = strcmp(argv[3], "adapter") == 0 ? hub_resolve_adapter(&model.folder, argv[1], (hub_watcher){0})
                                                   : hub_resolve(&model, &request);
    if (error) {
        fprintf(stderr, "%s\n", error->message);
        status_free(error);
        return 1;
    }
    strbuf folder = {0};
    json_write_string(&folder, str_of(model.folder));
    printf("{\"folder\": %s, \"has_weights\": %s}\n", folder.ptr, model.has_weights ? "true" : "false");
    strbuf_free(&folder);
    free(model.folder);
    return 0;
}
