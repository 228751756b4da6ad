/* Typed members of a configuration file. Each reader leaves `*value`, which holds the default, alone when the member is
 * absent or null, and names the key in its error. Pure: any thread may call these. */
#pragma once

#include "lib/base/json.h"

/* From `min` to `max`; 8.0 counts as 8. */
MUST_USE status field_integer(int32_t *value, const json *object, const char *key, int32_t min, int32_t max);
/* Finite, and not negative. */
MUST_USE status field_number(double *value, const json *object, const char *key);
MUST_USE status field_bool(bool *value, const json *object, const char *key);
/* Whether the member is there, and null. For some keys that means "none", where absence means a default. */
bool field_is_null(const json *object, const char *key);

/* "<key> is <the value, cut short>, but <rule>". */
MUST_USE __attribute__((returns_nonnull)) status field_refuse(status_code code, const char *key, const json *value,
                                                              const char *rule, ...) PRINTF_LIKE(4, 5);
