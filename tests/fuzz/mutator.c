/* Nearly every change to the bytes of JSON breaks its syntax, and never reaches the code that reads it. So where an
 * input has members, half of the mutations replace one's value or add one. Only libFuzzer's builds link this. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

enum { KEPT_MEMBERS = 512, ROOM_BYTES = 32 };

static const char *const edge_values[] = {
    "null",
    "true",
    "false",
    "0",
    "1",
    "-1",
    "2",
    "3",
    "8",
    "0.5",
    "1.0",
    "1e-320",
    "1e39",
    "-1e308",
    "65536",
    "2147483647",
    "2147483648",
    "9223372036854775807",
    "-9223372036854775808",
    "\"\"",
    "\" \"",
    "\"\\u0000\"",
    "\"\\ud83d\"",
    "\"é\"",
    "[]",
    "{}",
    "[[]]",
    "[null]",
    "[0]",
    "[\"\"]",
    "[{}]",
    "{\"\":0}",
};

/* Of earlier inputs, each from its key's opening quote. */
static strbuf kept[KEPT_MEMBERS];

static size_t below(unsigned *seed, size_t bound) {
    return (size_t)rand_r(seed) % bound;
}

/* Up to the comma or bracket that follows it. */
static str value_at(str text, size_t begin) {
    size_t end = begin;
    bool quoted = false;
    for (int depth = 0; end < text.len; end++) {
        char byte = text.ptr[end];
        if (quoted || byte == '"') {
            end += byte == '\\';
            quoted ^= byte == '"';
            continue;
        }
        depth += (byte == '[' || byte == '{') - (byte == ']' || byte == '}');
        if (depth < 0 || (depth == 0 && byte == ',')) {
            break;
        }
    }
    return str_slice(text, begin, MIN_OF(end, text.len));
}

static str value_of(str member) {
    const char *key_end = memmem(member.ptr, member.len, "\":", 2);
    return str_slice(member, key_end ? (size_t)(key_end - member.ptr) + 2 : 0, member.len);
}

/* Empty if none follows a random place. */
static str pick_member(str text, unsigned *seed) {
    size_t from = below(seed, text.len + 1);
    const char *key_end = memmem(text.ptr + from, text.len - from, "\":", 2);
    const char *key = key_end ? memrchr(text.ptr, '"', (size_t)(key_end - text.ptr)) : NULL;
    return key ? value_at(text, (size_t)(key - text.ptr)) : STR("");
}

/* libFuzzer's own mutations and dictionary, inside the quotes or brackets of one value. */
static void add_mutated(strbuf *out, str value) {
    value = str_trim(value);
    size_t edge = value.len > 1 && strchr("\"[{", value.ptr[0]);
    uint8_t *inner = mem_alloc(value.len + ROOM_BYTES, 1);
    memcpy(inner, value.ptr + edge, value.len - 2 * edge);
    size_t size = LLVMFuzzerMutate(inner, value.len - 2 * edge, value.len + ROOM_BYTES);
    strbuf_add(out, str_slice(value, 0, edge));
    strbuf_add(out, (str){(const char *)inner, size});
    strbuf_add(out, str_slice(value, value.len - edge, value.len));
    free(inner);
}

static void add_changed(strbuf *out, str member, unsigned *seed) {
    strbuf *slot = &kept[below(seed, KEPT_MEMBERS)];
    str other = slot->len ? strbuf_view(slot) : member, value = value_of(member);
    size_t choice = below(seed, 5);
    strbuf_add(out, str_slice(member, 0, member.len - value.len));
    if (choice == 0) {
        strbuf_add(out, str_of(edge_values[below(seed, COUNT_OF(edge_values))]));
    } else if (choice == 1) {
        strbuf_add(out, value_of(other));
    } else if (choice == 2) {
        strbuf_add(out, value);
        strbuf_add_char(out, ',');
        strbuf_add(out, other);
    } else {
        add_mutated(out, value);
    }
    strbuf_truncate(slot, 0);
    strbuf_add(slot, member);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    str text = {(const char *)data, size}, member = pick_member(text, &seed);
    if (!member.len || below(&seed, 2)) {
        return LLVMFuzzerMutate(data, size, max_size);
    }
    size_t begin = (size_t)(member.ptr - text.ptr);
    strbuf out = {0};
    strbuf_add(&out, str_slice(text, 0, begin));
    add_changed(&out, member, &seed);
    strbuf_add(&out, str_slice(text, begin + member.len, size));
    size = MIN_OF(out.len, max_size);
    memcpy(data, out.ptr, size);
    strbuf_free(&out);
    return size;
}
