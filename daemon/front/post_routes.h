/* The routes with a body. Each parses it through the parse queue, and then acts on the loop's thread, maybe after
 * waiting for an adapter. The world is ready when one of these is called. */
#pragma once

#include "daemon/front/service.h"

typedef void post_handler(service *self, http_exchange *exchange);

post_handler post_request, post_count_tokens, post_input_tokens, post_tokenize, post_detokenize, post_load_adapter,
    post_unload_adapter;
