/* A hash table from byte strings to pointers. It copies its keys, and hashes them with a secret, so clients cannot
 * choose keys that collide. A zeroed map is empty. One thread at a time, or any number that only read. */
#pragma once

#include "lib/base/str.h"

typedef struct {
    struct map_entry *entries;
    size_t count, capacity;
} map;

/* The bytes of an integer or other plain lvalue, as a key. */
#define MAP_KEY(lvalue) ((str){(const char *)&(lvalue), sizeof(lvalue)})

/* NULL if absent. */
void *map_get(const map *table, str key);
/* Inserts or replaces. `value` is not NULL, and stays the caller's. */
void map_put(map *table, str key, void *value);
/* Returns the value that was there, or NULL. */
void *map_remove(map *table, str key);
/* Visits each value once, then returns NULL. Start with *cursor = 0, and leave the table unchanged meanwhile. */
void *map_next(const map *table, size_t *cursor);
void map_free(map *table);
