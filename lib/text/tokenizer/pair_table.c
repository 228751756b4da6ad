#include "lib/text/tokenizer/pair_table.h"

#include <stdlib.h>

#include "lib/base/mem.h"

enum { FIRST_CAPACITY = 64 };

static void grow(pair_table *table) {
    pair_table old = *table;
    table->capacity = MAX_OF(2 * old.capacity, FIRST_CAPACITY);
    table->entries = mem_alloc(table->capacity, sizeof *table->entries);
    for (size_t index = 0; index < old.capacity; index++) {
        if (old.entries[index].key) {
            *pair_table_slot(table, old.entries[index].key) = old.entries[index];
        }
    }
    free(old.entries);
}

void pair_table_put(pair_table *table, pair_entry entry) {
    if (2 * table->count >= table->capacity) {
        grow(table);
    }
    pair_entry *slot = pair_table_slot(table, entry.key);
    table->count += !slot->key;
    *slot = entry;
}

void pair_table_free(pair_table *table) {
    free(table->entries);
    *table = (pair_table){0};
}
