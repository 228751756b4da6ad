/* Encodes words. A SentencePiece-style model has no pre-tokenizer, so its one word is the whole prompt. A word is
 * therefore cut wherever no merge can cross, which changes no token and keeps each queue small. */
#include "lib/base/mem.h"
#include "lib/text/tokenizer/bpe.h"
#include "lib/text/tokenizer/unicode.h"

#define NO_MERGE UINT32_MAX
enum { NO_SYMBOL = -1, LONG_WORD_SYMBOLS = 4096, BAND_BITS = 5, BANDS = 32 << BAND_BITS };

static void queue_push(bpe_encoder *self, uint64_t entry) {
    if (self->queue.count == self->queue.capacity) {
        VEC_RESERVE(&self->queue, 1);
    }
    uint64_t *heap = self->queue.items;
    size_t slot = self->queue.count++;
    for (; slot && heap[(slot - 1) / 2] > entry; slot = (slot - 1) / 2) {
        heap[slot] = heap[(slot - 1) / 2];
    }
    heap[slot] = entry;
}

static uint64_t queue_pop(bpe_encoder *self) {
    uint64_t *heap = self->queue.items;
    size_t count = --self->queue.count, slot = 0;
    uint64_t first = heap[0], moved = heap[count];
    for (size_t child = 1; child < count; child = 2 * slot + 1) {
        child += heap[child + 1] < heap[child]; /* past the end lies `moved` itself, which stops the loop */
        if (heap[child] >= moved) {
            break;
        }
        heap[slot] = heap[child];
        slot = child;
    }
    heap[slot] = moved;
    return first;
}

/* Grows with the rank. Low ranks, which are the frequent merges, have the narrowest bands. */
static uint32_t band_of(uint32_t rank) {
    uint32_t shift = 31 - BAND_BITS - __builtin_clz(rank | 1u << BAND_BITS);
    return (shift << BAND_BITS) + (rank >> shift);
}

static void add_entry(bpe_encoder *self, uint32_t rank, int32_t position) {
    uint64_t entry = (uint64_t)rank << 32 | (uint64_t)position;
    if (self->bands && band_of(rank) > self->band) {
        VEC_PUSH(&self->bands[band_of(rank)], entry);
    } else {
        queue_push(self, entry);
    }
}

static bool is_avoided(const bpe_encoder *self, int32_t id) {
    return self->avoids_special && self->model->tokens->tokens.items[id].special;
}

/* Queues the merge of a symbol with its right neighbour. An older entry for it is void from here on. */
static void propose_merge(bpe_encoder *self, int32_t position) {
    bpe_symbol *symbol = &self->symbols.items[position];
    symbol->rank = NO_MERGE;
    if (symbol->next == NO_SYMBOL) {
        return;
    }
    uint64_t pair = pair_key(symbol->id, self->symbols.items[symbol->next].id);
    const pair_entry *merge = pair_table_get(&self->model->merges, pair);
    if (merge && !is_avoided(self, merge->id)) {
        symbol->rank = merge->rank;
        symbol->merged_id = merge->id;
        add_entry(self, merge->rank, position);
    }
}

static void merge_with_next(bpe_encoder *self, int32_t position) {
    bpe_symbol *symbols = self->symbols.items, *left = &symbols[position], *right = &symbols[left->next];
    right->rank = NO_MERGE;
    left->id = left->merged_id;
    left->next = right->next;
    if (left->next != NO_SYMBOL) {
        symbols[left->next].previous = position;
    }
    if (left->previous != NO_SYMBOL) {
        propose_merge(self, left->previous);
    }
    propose_merge(self, position);
}

static bool is_current(const bpe_encoder *self, uint64_t entry) {
    return self->symbols.items[entry & UINT32_MAX].rank == entry >> 32;
}

static void merge_queued(bpe_encoder *self) {
    while (self->queue.count) {
        uint64_t entry = queue_pop(self);
        if (is_current(self, entry)) {
            merge_with_next(self, (int32_t)(entry & UINT32_MAX));
        }
    }
}

/* One heap for all of a long word would outgrow the processor's caches. The order of merges is the same. */
static void merge_bands(bpe_encoder *self) {
    for (self->band = 1; self->band < BANDS; self->band++) {
        VEC_EACH (entry, &self->bands[self->band]) {
            if (is_current(self, *entry)) {
                queue_push(self, *entry);
            }
        }
        VEC_FREE(&self->bands[self->band]);
        merge_queued(self);
    }
    free(self->bands);
    self->bands = NULL;
}

bool bpe_emit(bpe_encoder *self, int32_t id) {
    VEC_PUSH(self->ids, id);
    return self->ids->count <= self->max_count;
}

/* Merges the symbols gathered so far, and emits them. */
static bool flush_symbols(bpe_encoder *self) {
    int32_t count = (int32_t)self->symbols.count;
    if (!count) {
        return true;
    }
    self->symbols.count = 0;
    bpe_symbol *symbols = self->symbols.items;
    symbols[count - 1].next = NO_SYMBOL;
    self->bands = count > LONG_WORD_SYMBOLS ? mem_alloc(BANDS, sizeof *self->bands) : NULL;
    self->band = 0;
    for (int32_t position = 0; position < count; position++) {
        propose_merge(self, position);
    }
    merge_queued(self);
    if (self->bands) {
        merge_bands(self);
    }
    for (int32_t position = 0; position != NO_SYMBOL; position = symbols[position].next) {
        if (!bpe_emit(self, symbols[position].id)) {
            return false;
        }
    }
    return true;
}

static bool add_atom(bpe_encoder *self, bpe_atom atom) {
    if (self->symbols.count && !bpe_model_may_join(self->model, self->last_character, atom.first) &&
        !flush_symbols(self)) {
        return false;
    }
    self->last_character = atom.last;
    if (self->symbols.count == self->symbols.capacity) {
        /* No token takes in more symbols than the longest name has characters. */
        if (self->ids->count + self->symbols.count / self->model->longest_name > self->max_count ||
            self->symbols.count > INT32_MAX / 4) {
            return false;
        }
        VEC_RESERVE(&self->symbols, 1);
    }
    int32_t position = (int32_t)self->symbols.count++;
    self->symbols.items[position] = (bpe_symbol){.id = atom.id, .previous = position - 1, .next = position + 1};
    return true;
}

/* A character's bytes, if the vocabulary has a fallback token for each; otherwise nothing. */
static str fallback_bytes(bpe_encoder *self, int32_t character) {
    strbuf_truncate(&self->spelling, 0);
    utf8_add(&self->spelling, character);
    for (size_t index = 0; index < self->spelling.len; index++) {
        if (self->model->fallback[(uint8_t)self->spelling.ptr[index]].id == TOKEN_NONE) {
            return STR("");
        }
    }
    return strbuf_view(&self->spelling);
}

/* As in `tokenizers`, an unknown token waits for the next known character, and so follows any fallback bytes between
 * the two; and a model without an unknown token drops the character. */
static bool add_missing_character(bpe_encoder *self, int32_t character, bool *unknown_waits) {
    const bpe_model *model = self->model;
    str bytes = fallback_bytes(self, character);
    for (size_t index = 0; index < bytes.len; index++) {
        if (!add_atom(self, model->fallback[(uint8_t)bytes.ptr[index]])) {
            return false;
        }
    }
    if (bytes.len || model->unknown.id == TOKEN_NONE) {
        return true;
    }
    bool displaces = *unknown_waits && !model->fuse_unknown;
    *unknown_waits = true;
    return !displaces || add_atom(self, model->unknown);
}

/* The id of a word that is a token as it stands, or TOKEN_NONE. */
static int32_t find_whole_word(bpe_encoder *self, str word) {
    const bpe_model *model = self->model;
    if (model->byte_level) {
        if (word.len > model->longest_name) {
            return TOKEN_NONE;
        }
        strbuf_truncate(&self->spelling, 0);
        for (size_t index = 0; index < word.len; index++) {
            utf8_add(&self->spelling, alphabet_character((uint8_t)word.ptr[index]));
        }
        word = strbuf_view(&self->spelling);
    }
    int32_t id = vocabulary_find(model->tokens, word);
    return id != TOKEN_NONE && model->tokens->tokens.items[id].in_model && !is_avoided(self, id) ? id : TOKEN_NONE;
}

bool bpe_encode_word(bpe_encoder *self, str word) {
    const bpe_model *model = self->model;
    int32_t whole = model->ignore_merges ? find_whole_word(self, word) : TOKEN_NONE;
    if (whole != TOKEN_NONE) {
        return bpe_emit(self, whole);
    }
    bool fits = true, unknown_waits = false;
    for (size_t offset = 0; fits && offset < word.len;) {
        int32_t character =
            model->byte_level ? alphabet_character((uint8_t)word.ptr[offset++]) : utf8_next(word, &offset);
        const pair_entry *known = pair_table_get(&model->characters, pair_key(0, character));
        if (known) {
            fits = (!unknown_waits || add_atom(self, model->unknown)) &&
                   add_atom(self, (bpe_atom){known->id, character, character});
            unknown_waits = false;
        } else {
            fits = add_missing_character(self, character, &unknown_waits);
        }
    }
    return fits && (!unknown_waits || add_atom(self, model->unknown)) && flush_symbols(self);
}

void bpe_encoder_free(bpe_encoder *self) {
    VEC_FREE(&self->symbols);
    VEC_FREE(&self->queue);
    strbuf_free(&self->spelling);
}
