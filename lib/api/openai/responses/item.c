#include "lib/api/openai/responses/item.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { ITEM_STRINGS = 4, WORD_DIGITS = 16, ID_DIGITS = 2 * WORD_DIGITS, INDEX_DIGITS = 8 };

size_t response_item_bytes(const response_item *item) {
    return sizeof *item + item->text.len + item->call_id.len + item->name.len + item->space.len + ITEM_STRINGS;
}

/* The room is zeroed, so the copy ends in a NUL, as the strings of a JSON tree do. */
static void move_string(str *text, char **room) {
    if (text->ptr) {
        text->ptr = memcpy(*room, text->ptr, text->len);
        *room += text->len + 1;
    }
}

item_list item_list_copy(item_list from, size_t *bytes) {
    size_t size = 0;
    VEC_EACH (item, &from) {
        size += response_item_bytes(item);
    }
    item_list copy = {mem_alloc(size, 1), from.count};
    char *room = (char *)(copy.items + copy.count);
    for (size_t i = 0; i < from.count; i++) {
        response_item *item = &copy.items[i];
        *item = from.items[i];
        move_string(&item->text, &room);
        move_string(&item->call_id, &room);
        move_string(&item->name, &room);
        move_string(&item->space, &room);
    }
    *bytes += size;
    return copy;
}

id_text response_id_text(response_id id) {
    id_text out;
    snprintf(out.text, sizeof out.text, "resp_%016" PRIx64 "%016" PRIx64, id.words[0], id.words[1]);
    return out;
}

id_text item_id_text(response_id id, item_kind kind, size_t index) {
    static const char prefixes[][4] = {[ITEM_MESSAGE] = "msg",
                                       [ITEM_REASONING] = "rs",
                                       [ITEM_CALL] = "fc",
                                       [ITEM_CUSTOM_CALL] = "ctc",
                                       [ITEM_RESULT] = "fco"};
    id_text out;
    snprintf(out.text, sizeof out.text, "%.3s_%016" PRIx64 "%016" PRIx64 "%08" PRIx32, prefixes[kind], id.words[0],
             id.words[1], (uint32_t)index);
    return out;
}

static bool parse_hex(uint64_t *out, const char *digits, size_t count) {
    *out = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_letter = digits[i] >= 'a' && digits[i] <= 'f';
        if (!is_letter && (digits[i] < '0' || digits[i] > '9')) {
            return false;
        }
        *out = *out << 4 | (uint64_t)(is_letter ? digits[i] - 'a' + 10 : digits[i] - '0');
    }
    return true;
}

static bool parse_words(response_id *out, const char *digits) {
    return parse_hex(&out->words[0], digits, WORD_DIGITS) &&
           parse_hex(&out->words[1], digits + WORD_DIGITS, WORD_DIGITS);
}

bool response_id_parse(response_id *out, str text) {
    str prefix = STR("resp_");
    return text.len == prefix.len + ID_DIGITS && str_starts_with(text, prefix) &&
           parse_words(out, text.ptr + prefix.len);
}

bool item_id_parse(response_id *out, size_t *index, str text) {
    if (text.len < ID_DIGITS + INDEX_DIGITS) {
        return false;
    }
    const char *place = text.ptr + text.len - INDEX_DIGITS;
    uint64_t value = 0;
    bool parsed = parse_words(out, place - ID_DIGITS) && parse_hex(&value, place, INDEX_DIGITS);
    *index = value;
    return parsed;
}
