#include "lib/api/anthropic/signature.h"

#include <sodium.h>
#include <stdint.h>

/* "lockstep:" in base64. That needs no padding, so with the rest the signature is base64 too, as Anthropic's are. */
#define PREFIX "bG9ja3N0ZXA6"

void signature_write(strbuf *out, str omitted) {
    size_t size = sodium_base64_encoded_len(omitted.len, sodium_base64_VARIANT_ORIGINAL);
    char *encoded = mem_alloc(size, 1);
    sodium_bin2base64(encoded, size, (const uint8_t *)omitted.ptr, omitted.len, sodium_base64_VARIANT_ORIGINAL);
    strbuf_printf(out, "\"" PREFIX "%s\"", encoded);
    free(encoded);
}

bool signature_read(str *omitted, arena *pool, str signature) {
    *omitted = STR("");
    if (!str_starts_with(signature, STR(PREFIX))) {
        return true;
    }
    str encoded = str_slice(signature, STR(PREFIX).len, signature.len);
    uint8_t *decoded = arena_alloc(pool, encoded.len + 1, 1);
    omitted->ptr = (const char *)decoded;
    return sodium_base642bin(decoded, encoded.len, encoded.ptr, encoded.len, NULL, &omitted->len, NULL,
                             sodium_base64_VARIANT_ORIGINAL) == 0 &&
           str_valid_utf8(*omitted) == omitted->len;
}
