/* The Python regular expressions of one adapter's configuration, matched against module names within one bound on time.
 * A matcher belongs to the thread that made it. */
#pragma once

#include "lib/base/str.h"

typedef struct name_matcher name_matcher;

__attribute__((returns_nonnull)) name_matcher *name_matcher_create(void);
void name_matcher_free(name_matcher *self);

/* As Python's re.match(before + expression + after, name). Errors quote the expression. */
MUST_USE status name_matcher_test(bool *matches, name_matcher *self, const char *before, str expression,
                                  const char *after, const char *name);
