#include "lib/api/numbers.h"

#include <math.h>

void api_write_count(strbuf *out, size_t count) {
    char digits[20];
    size_t first = sizeof digits;
    do {
        digits[--first] = (char)('0' + count % 10);
        count /= 10;
    } while (count > 0);
    strbuf_add(out, (str){digits + first, sizeof digits - first});
}

void api_write_ids(strbuf *out, const int32_t *ids, size_t count) {
    strbuf_add_char(out, '[');
    for (size_t i = 0; i < count; i++) {
        if (i > 0) {
            strbuf_add_char(out, ',');
        }
        api_write_count(out, (size_t)ids[i]);
    }
    strbuf_add_char(out, ']');
}

void api_write_logprob(strbuf *out, float logprob) {
    double value = fminf(fmaxf(logprob, -9999), 0);
    /* A whole number keeps its point, for clients that decode by type. */
    strbuf_printf(out, value == floor(value) ? "%.1f" : "%.9g", value);
}
