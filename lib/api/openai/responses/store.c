#include "lib/api/openai/responses/store.h"

response_store *response_store_new(void) {
    return NULL;
}

void response_store_free(response_store *self) {
    free(self);
}
