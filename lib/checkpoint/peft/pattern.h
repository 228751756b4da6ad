/* The Python regular expressions of one adapter's configuration, matched against module names within one bound on time.
 * A matcher belongs to the thread that made it. */
#pragma once

#include "lib/base/str.h"

typedef struct matcher matcher;

__attribute__((returns_nonnull)) matcher *matcher_create(void);
void matcher_free(matcher *self);

/* As Python's re.match(before + expression + after, name). Errors quote the expression. */
MUST_USE status matcher_test(bool *matches, matcher *self, const char *before, str expression, const char *after,
                             const char *name);
