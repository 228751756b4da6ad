/* Text as a pointer and a length, so that it may hold NUL. A str borrows its bytes; a strbuf owns them. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include "lib/base/mem.h"
#include "lib/base/status.h"

typedef struct {
    const char *ptr;
    size_t len;
} str;

#define STR(literal) ((str){"" literal, sizeof(literal) - 1})
#define UTF8_BYTE_ORDER_MARK "\xEF\xBB\xBF"
/* For "%.*s". */
#define STR_ARG(text) (int)(text).len, (text).ptr

str str_of(const char *terminated);
/* A copy that lives as long as `pool`, with a NUL after it. */
str keep_text(arena *pool, str text);
/* Bytes [begin, end). */
str str_slice(str text, size_t begin, size_t end);
bool str_equal(str a, str b);
bool str_is(str text, const char *terminated);
bool str_starts_with(str text, str prefix);
bool str_ends_with(str text, str suffix);
bool str_contains(str text, str part);
/* Without ASCII white space at either end. */
str str_trim(str text);
/* At most `max_bytes` from the start, cut between characters: for quoting input in a message. */
str str_excerpt(str text, size_t max_bytes);
/* The length of the longest prefix that is valid UTF-8. */
size_t str_valid_utf8(str text);
/* NUL-terminated copies that the caller frees. */
char *str_copy(str text);
char *str_format(const char *format, ...) PRINTF_LIKE(1, 2);

/* A zeroed strbuf is empty. Once anything has been added, ptr[len] is NUL. */
typedef struct {
    char *ptr;
    size_t len, capacity;
} strbuf;

void strbuf_add(strbuf *buffer, str text);
void strbuf_add_char(strbuf *buffer, char byte);
void strbuf_printf(strbuf *buffer, const char *format, ...) PRINTF_LIKE(2, 3);
void strbuf_vprintf(strbuf *buffer, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void strbuf_truncate(strbuf *buffer, size_t len);
/* Removes the first `len` bytes. */
void strbuf_consume(strbuf *buffer, size_t len);
/* Its ptr is never NULL. */
str strbuf_view(const strbuf *buffer);
void strbuf_free(strbuf *buffer);
