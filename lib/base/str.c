#include "lib/base/str.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "lib/base/mem.h"
#include "lib/base/vec.h"

str str_of(const char *terminated) {
    return (str){terminated, strlen(terminated)};
}

str keep_text(arena *pool, str text) {
    char *copy = arena_alloc(pool, text.len + 1, 1);
    return (str){text.len ? memcpy(copy, text.ptr, text.len) : copy, text.len};
}

str str_slice(str text, size_t begin, size_t end) {
    assert(begin <= end && end <= text.len);
    return (str){begin ? text.ptr + begin : text.ptr, end - begin};
}

bool str_equal(str a, str b) {
    return a.len == b.len && (a.len == 0 || memcmp(a.ptr, b.ptr, a.len) == 0);
}

bool str_is(str text, const char *terminated) {
    return str_equal(text, str_of(terminated));
}

bool str_starts_with(str text, str prefix) {
    return text.len >= prefix.len && str_equal(str_slice(text, 0, prefix.len), prefix);
}

bool str_contains(str text, str part) {
    return part.len == 0 || (text.len > 0 && memmem(text.ptr, text.len, part.ptr, part.len));
}

bool str_ends_with(str text, str suffix) {
    return text.len >= suffix.len && str_equal(str_slice(text, text.len - suffix.len, text.len), suffix);
}

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

str str_trim(str text) {
    size_t begin = 0, end = text.len;
    while (begin < end && is_space(text.ptr[begin])) {
        begin++;
    }
    while (end > begin && is_space(text.ptr[end - 1])) {
        end--;
    }
    return str_slice(text, begin, end);
}

str str_excerpt(str text, size_t max_bytes) {
    if (text.len <= max_bytes) {
        return text;
    }
    size_t end = max_bytes;
    while (end > 0 && (text.ptr[end] & 0xC0) == 0x80) {
        end--;
    }
    return str_slice(text, 0, end);
}

size_t str_valid_utf8(str text) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.ptr;
    size_t valid = 0;
    while (valid < text.len) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width =
            bytes[valid] < 0x80 ? 1 : utf8proc_iterate(bytes + valid, (utf8proc_ssize_t)(text.len - valid), &character);
        if (width < 0) {
            break;
        }
        valid += (size_t)width;
    }
    return valid;
}

char *str_copy(str text) {
    char *copy = mem_alloc(text.len + 1, 1);
    return text.len ? memcpy(copy, text.ptr, text.len) : copy;
}

char *str_format(const char *format, ...) {
    strbuf buffer = {0};
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&buffer, format, arguments);
    va_end(arguments);
    return buffer.ptr;
}

/* Makes room for `extra` bytes and the terminator. */
static void reserve(strbuf *buffer, size_t extra) {
    /* A streamed token takes a dozen small appends, so the usual case makes no call. */
    if (!buffer->ptr || buffer->capacity <= buffer->len + extra) {
        buffer->ptr = vec_grow(buffer->ptr, &buffer->capacity, buffer->len + extra + 1, 1);
    }
}

void strbuf_add(strbuf *buffer, str text) {
    reserve(buffer, text.len);
    if (text.len > 0) {
        memcpy(buffer->ptr + buffer->len, text.ptr, text.len);
    }
    buffer->len += text.len;
    buffer->ptr[buffer->len] = '\0';
}

void strbuf_add_char(strbuf *buffer, char byte) {
    reserve(buffer, 1);
    buffer->ptr[buffer->len++] = byte;
    buffer->ptr[buffer->len] = '\0';
}

void strbuf_printf(strbuf *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(buffer, format, arguments);
    va_end(arguments);
}

void strbuf_vprintf(strbuf *buffer, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    reserve(buffer, strlen(format));
    size_t room = buffer->capacity - buffer->len;
    int printed = vsnprintf(buffer->ptr + buffer->len, room, format, arguments);
    size_t added = printed > 0 ? (size_t)printed : 0;
    if (added >= room) {
        reserve(buffer, added);
        vsnprintf(buffer->ptr + buffer->len, added + 1, format, again);
    }
    va_end(again);
    buffer->len += added;
    buffer->ptr[buffer->len] = '\0';
}

void strbuf_truncate(strbuf *buffer, size_t len) {
    if (len < buffer->len) {
        buffer->len = len;
        buffer->ptr[len] = '\0';
    }
}

void strbuf_consume(strbuf *buffer, size_t len) {
    assert(len <= buffer->len);
    if (len) {
        buffer->len -= len;
        memmove(buffer->ptr, buffer->ptr + len, buffer->len + 1);
    }
}

str strbuf_view(const strbuf *buffer) {
    return (str){buffer->ptr ? buffer->ptr : "", buffer->len};
}

void strbuf_free(strbuf *buffer) {
    free(buffer->ptr);
    *buffer = (strbuf){0};
}
