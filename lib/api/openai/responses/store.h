#pragma once

#include "lib/api/model.h"

response_store *response_store_new(void);
/* Accepts NULL. */
void response_store_free(response_store *self);
