/* A program under construction, private to the compiler. Nodes are added from the end backwards: each function takes
 * the node that follows, and returns the one to start at.
 *
 * The first error sticks. From then on nothing more can be spent and all that is built is NOWHERE, so a caller need
 * only stop its loops. Everything whose size an input chooses is paid for, which bounds both time and memory. */
#pragma once

#include "lib/base/map.h"
#include "lib/base/mem.h"
#include "lib/text/grammar/program.h"

typedef struct {
    grammar_program program;
    arena pool;
    int64_t spent; /* in units of a few nanoseconds, or of a byte or two */
    bool is_brief; /* it may spend only a small part of the usual */
    bool ran_out;  /* of that part, and that is its error */
    status error;
} builder;

void build_fail(builder *self, status_code code, const char *format, ...) PRINTF_LIKE(3, 4);
/* False once there is an error. */
bool build_spend(builder *self, size_t units);
/* Drops the error, unless nothing is left to spend. False if it stays. What was built meanwhile must not be used. */
bool build_recover(builder *self);
/* From the pool, and paid for. */
__attribute__((returns_nonnull)) void *build_alloc(builder *self, size_t count, size_t size);

int32_t build_node(builder *self, grammar_node node);
/* A node that leads nowhere until build_link gives it its way on: for loops. */
int32_t build_label(builder *self);
void build_link(builder *self, int32_t label, int32_t next);
int32_t build_fork(builder *self, int32_t one, int32_t other);
int32_t build_bytes(builder *self, uint8_t first, uint8_t last, int32_t next);
int32_t build_text(builder *self, str text, int32_t next);
int32_t build_character(builder *self, const interval *ranges, size_t count, int32_t next);
int32_t build_token(builder *self, int64_t id, int32_t next);
int32_t build_call(builder *self, int32_t entry, int32_t next);
/* These two count where there is anything to count for. `row` is as in a NODE_COUNT. */
int32_t build_count(builder *self, interval bounds, int32_t row, int32_t next);
int32_t build_at_least(builder *self, int32_t count, int32_t next);
/* `kind` is NODE_MARK, NODE_MARKED or NODE_UNMARKED. */
int32_t build_mark(builder *self, node_kind kind, size_t mark, int32_t next);
int32_t build_needs(builder *self, int32_t needed, int32_t next);

/* Makes a NODE_DEAD of each node that cannot get to an end or a return. */
void build_prune(builder *self);

/* A map from byte strings to numbers that are not negative. The first returns -1 for a new key. */
int32_t memo_get(builder *self, const map *table, str key);
void memo_put(builder *self, map *table, str key, int32_t value);
