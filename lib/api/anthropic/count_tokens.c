#include "lib/api/anthropic/count_tokens.h"

status api_count_tokens(strbuf *out, api_adapter_name *adapter, api_fault *fault, const api_model *model, str body) {
    (void)out, (void)adapter, (void)model, (void)body;
    return api_unsupported(fault, NULL, STR("this route"));
}
