/* The exchanges between ranks, each in place. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"

typedef enum {
    COLLECTIVE_ALL_REDUCE,     /* [count] */
    COLLECTIVE_ALL_GATHER,     /* [ranks, count], of which each rank gives its own row */
    COLLECTIVE_REDUCE_SCATTER, /* [ranks, count], of which each rank gets its own row; the others become undefined */
    COLLECTIVE_BROADCAST,      /* [count], from `peer` */
    COLLECTIVE_SEND,           /* [count], to `peer`; it may wait until that receives */
    COLLECTIVE_RECEIVE,        /* [count], from `peer` */
} collective_kind;

typedef enum { REDUCTION_SUM, REDUCTION_AVG, REDUCTION_MIN, REDUCTION_MAX, REDUCTION_PROD } reduction;

typedef struct {
    collective_kind kind;
    bool all_stages; /* among all ranks, by their global numbers; otherwise among those of this stage */
    void *data;      /* in backend memory */
    size_t count;
    dtype type; /* bf16 or f32 */
    reduction reduction;
    int32_t peer;
} collective_op;
