/* A response and its output items as JSON, the same in events, in a whole reply and when it is fetched later. Internal
 * to lib/api. The outbox borrows the strings of the response and its items. */
#pragma once

#include "lib/api/openai/responses/outbox.h"
#include "lib/api/openai/responses/store.h"

typedef struct {
    const response_record *response;
    const api_choice *scores; /* the choice whose logprobs its messages show, or NULL */
} output_source;

/* The one part of a message's or a reasoning item's content or summary. Unless `is_done`, it and the item are written
 * as they begin, without text. */
void output_write_part(outbox *out, output_source source, const response_item *item, bool is_done);
void output_write_item(outbox *out, output_source source, const response_item *item, size_t index, bool is_done);
/* `error` is JSON. */
void output_write_response(outbox *out, output_source source, item_list output, str error);
