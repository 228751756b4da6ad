/* Open addressing with linear probing. Removal shifts entries back, so that churn leaves no tombstones. */
#include "lib/base/map.h"

#include <assert.h>
#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>

#include "lib/base/mem.h"

enum { MAP_MIN_CAPACITY = 8 };

struct map_entry {
    uint64_t hash;
    char *key;
    size_t key_len;
    void *value; /* NULL in an empty slot */
};

static unsigned char secret[crypto_shorthash_KEYBYTES];
static pthread_once_t secret_once = PTHREAD_ONCE_INIT;

static void choose_secret(void) {
    if (sodium_init() < 0) {
        abort();
    }
    crypto_shorthash_keygen(secret);
}

static uint64_t hash_of(str key) {
    pthread_once(&secret_once, choose_secret);
    uint64_t hash;
    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)(key.len ? key.ptr : ""), key.len, secret);
    return hash;
}

/* The key's entry, or the empty slot where it would go. */
static struct map_entry *find(const map *table, str key, uint64_t hash) {
    size_t mask = table->capacity - 1;
    for (size_t slot = hash & mask;; slot = (slot + 1) & mask) {
        struct map_entry *entry = &table->entries[slot];
        if (!entry->value || (entry->hash == hash && str_equal((str){entry->key, entry->key_len}, key))) {
            return entry;
        }
    }
}

static void grow(map *table) {
    map old = *table;
    table->capacity = old.capacity ? 2 * old.capacity : MAP_MIN_CAPACITY;
    table->entries = mem_alloc(table->capacity, sizeof *table->entries);
    for (size_t slot = 0; slot < old.capacity; slot++) {
        const struct map_entry *entry = &old.entries[slot];
        if (entry->value) {
            *find(table, (str){entry->key, entry->key_len}, entry->hash) = *entry;
        }
    }
    free(old.entries);
}

void *map_get(const map *table, str key) {
    return table->count ? find(table, key, hash_of(key))->value : NULL;
}

void map_put(map *table, str key, void *value) {
    assert(value);
    if (4 * (table->count + 1) > 3 * table->capacity) {
        grow(table);
    }
    uint64_t hash = hash_of(key);
    struct map_entry *entry = find(table, key, hash);
    if (!entry->value) {
        *entry = (struct map_entry){.hash = hash, .key = str_copy(key), .key_len = key.len};
        table->count++;
    }
    entry->value = value;
}

/* Moves back each later entry of the run that probing would no longer reach. */
static void close_gap(map *table, size_t gap) {
    size_t mask = table->capacity - 1;
    for (size_t slot = (gap + 1) & mask; table->entries[slot].value; slot = (slot + 1) & mask) {
        if (((slot - table->entries[slot].hash) & mask) >= ((slot - gap) & mask)) {
            table->entries[gap] = table->entries[slot];
            gap = slot;
        }
    }
    table->entries[gap] = (struct map_entry){0};
}

void *map_remove(map *table, str key) {
    if (!table->count) {
        return NULL;
    }
    struct map_entry *entry = find(table, key, hash_of(key));
    void *value = entry->value;
    if (value) {
        free(entry->key);
        close_gap(table, (size_t)(entry - table->entries));
        table->count--;
    }
    return value;
}

void *map_next(const map *table, size_t *cursor) {
    while (*cursor < table->capacity) {
        void *value = table->entries[(*cursor)++].value;
        if (value) {
            return value;
        }
    }
    return NULL;
}

void map_free(map *table) {
    for (size_t slot = 0; slot < table->capacity; slot++) {
        free(table->entries[slot].key);
    }
    free(table->entries);
    *table = (map){0};
}
