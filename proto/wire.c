#include "proto/wire.h"

#include <string.h>

#include "lib/base/mem.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied to the wire as they lie in memory");

/* The next `len` bytes of the input, or none. */
static str take(wire *self, size_t len) {
    if (self->failed || len > self->input.len) {
        self->failed = true;
        return STR("");
    }
    str taken = {self->input.ptr, len};
    self->input = (str){self->input.ptr + len, self->input.len - len};
    return taken;
}

void wire_bytes(wire *self, void *bytes, size_t len) {
    if (len == 0) {
        return;
    }
    if (self->output) {
        strbuf_add(self->output, (str){bytes, len});
        return;
    }
    str taken = take(self, len);
    if (self->failed) {
        memset(bytes, 0, len);
    } else {
        memcpy(bytes, taken.ptr, len);
    }
}

void wire_small(wire *self, uint32_t *value, uint8_t max) {
    uint8_t byte = (uint8_t)*value;
    WIRE_PLAIN(self, byte);
    if (!self->output) {
        self->failed |= byte > max;
        *value = self->failed ? 0 : byte;
    }
}

void wire_bool(wire *self, bool *value) {
    uint32_t number = *value;
    wire_small(self, &number, 1);
    if (!self->output) {
        *value = number;
    }
}

void wire_require(wire *self, bool condition) {
    self->failed |= !self->output && !condition;
}

void wire_require_bool(wire *self, const bool *flag) {
    wire_require(self, *(const uint8_t *)flag <= 1);
}

void wire_text(wire *self, str *text) {
    uint32_t len = (uint32_t)text->len;
    WIRE_PLAIN(self, len);
    if (!self->output) {
        *text = take(self, len);
    } else if (len) {
        strbuf_add(self->output, *text);
    }
}

void *wire_count(wire *self, void *items, size_t *count, size_t *capacity, size_t item_size, size_t min_wire_bytes) {
    uint32_t number = (uint32_t)*count;
    WIRE_PLAIN(self, number);
    if (self->output || number == 0) {
        return items;
    }
    if (number > self->input.len / min_wire_bytes) {
        self->failed = true;
        return items;
    }
    *count = *capacity = number;
    return mem_alloc(number, item_size);
}
