/* A growing array of any type. A zeroed vec is empty; its owner frees it. The macros evaluate `vec` more than once,
 * and growth moves the items. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "lib/base/mem.h"

#define VEC(type)                                                                                                      \
    struct {                                                                                                           \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                                          \
        size_t count, capacity;                                                                                        \
    }

typedef VEC(int32_t) int32_vec;

/* For the macros below. */
__attribute__((returns_nonnull)) void *vec_grow(void *items, size_t *capacity, size_t needed, size_t item_size);
void vec_copy_in(void *items, size_t *count, const void *from, size_t added, size_t item_size);

/* Makes room for `extra` more items. */
#define VEC_RESERVE(vec, extra)                                                                                        \
    ((vec)->items = vec_grow((vec)->items, &(vec)->capacity, (vec)->count + (extra), sizeof *(vec)->items))
#define VEC_PUSH(vec, ...) (VEC_RESERVE(vec, 1), (void)((vec)->items[(vec)->count++] = (__VA_ARGS__)))
#define VEC_APPEND(vec, from, added)                                                                                   \
    (VEC_RESERVE(vec, added), vec_copy_in((vec)->items, &(vec)->count, from, added, sizeof *(vec)->items))
/* Gives a vec that was copied as a struct its own items. */
#define VEC_DETACH(vec)                                                                                                \
    ((vec)->capacity = (vec)->count,                                                                                   \
     (void)((vec)->items = (vec)->count ? mem_copy((vec)->items, (vec)->count, sizeof *(vec)->items) : NULL))
#define VEC_FREE(vec) (free((vec)->items), (vec)->items = NULL, (void)((vec)->count = (vec)->capacity = 0))
/* `item` points at each item in turn. */
#define VEC_EACH(item, vec)                                                                                            \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (__typeof__(&*(vec)->items) item = (vec)->items; (item) && (item) != (vec)->items + (vec)->count; (item)++)
