/* A hash table from two numbers to two numbers, for the inner loops of encoding. Only the model's files choose its
 * keys, so the hash needs no secret. A zeroed table is empty. One thread at a time, or any number that only read. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t key; /* 0 in a free slot */
    int32_t id;
    uint32_t rank;
} pair_entry;

typedef struct {
    pair_entry *entries;
    size_t count, capacity;
} pair_table;

/* Both are non-negative. */
static inline uint64_t pair_key(int32_t first, int32_t second) {
    return ((uint64_t)first << 32 | (uint64_t)second) + 1;
}

static inline uint32_t pair_hash(uint64_t key) {
    return (uint32_t)(((key ^ key >> 21) * UINT64_C(0x9E3779B97F4A7C15)) >> 32);
}

/* The entry with this key, or the free slot where it belongs. The table has slots. */
static inline pair_entry *pair_table_slot(const pair_table *table, uint64_t key) {
    for (size_t index = pair_hash(key);; index++) {
        pair_entry *entry = &table->entries[index & (table->capacity - 1)];
        if (entry->key == key || !entry->key) {
            return entry;
        }
    }
}

/* NULL if absent. */
static inline const pair_entry *pair_table_get(const pair_table *table, uint64_t key) {
    const pair_entry *entry = table->count ? pair_table_slot(table, key) : NULL;
    return entry && entry->key ? entry : NULL;
}

/* Inserts or replaces. */
void pair_table_put(pair_table *table, pair_entry entry);
void pair_table_free(pair_table *table);
