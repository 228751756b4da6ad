#include "lib/api/stop.h"

#include "lib/base/mem.h"

/* One step of Knuth, Morris and Pratt: how much of the string is matched after one more byte. */
static uint16_t advance(const stop_string *stop, uint16_t matched, char byte) {
    while (matched == stop->text.len || (matched > 0 && stop->text.ptr[matched] != byte)) {
        matched = stop->borders[matched - 1];
    }
    return (uint16_t)(matched + (stop->text.ptr[matched] == byte));
}

void stop_set_add(stop_set *set, str text) {
    stop_string stop = {{str_copy(text), text.len}, mem_alloc(text.len, sizeof(uint16_t))};
    for (size_t i = 1; i < text.len; i++) {
        stop.borders[i] = advance(&stop, stop.borders[i - 1], text.ptr[i]);
    }
    VEC_PUSH(set, stop);
}

size_t stop_set_bytes(const stop_set *set) {
    size_t bytes = 0;
    VEC_EACH (stop, set) {
        bytes += stop->text.len * (1 + sizeof *stop->borders);
    }
    return bytes;
}

void stop_set_free(stop_set *set) {
    VEC_EACH (stop, set) {
        free((char *)stop->text.ptr);
        free(stop->borders);
    }
    VEC_FREE(set);
}

stop_match stop_scan(const stop_set *set, uint16_t *progress, str piece, bool armed) {
    stop_match match = {0};
    while (match.end < piece.len && !match.found) {
        char byte = piece.ptr[match.end++];
        for (size_t i = 0; i < set->count; i++) {
            const stop_string *stop = &set->items[i];
            progress[i] = advance(stop, progress[i], byte);
            if (armed && progress[i] == stop->text.len && (!match.found || stop->text.len > match.found->text.len)) {
                match.found = stop;
            }
        }
    }
    for (size_t i = 0; i < set->count; i++) {
        match.held = MAX_OF(match.held, (size_t)progress[i]);
    }
    return match;
}
