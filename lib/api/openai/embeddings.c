#include "lib/api/protocol.h"

static status read_body(api_fields *fields, const json *body) {
    (void)body;
    return api_unsupported(fields->fault, NULL, STR("this route"));
}

const api_protocol api_embeddings = {.kind = BODY_EMBEDDINGS, .read = read_body, .write_error = api_error_write};
