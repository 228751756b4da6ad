/* What the fuzz targets share. A target is one file, fuzz_NAME.c, that defines LLVMFuzzerTestOneInput and aborts when a
 * property fails. It runs on one thread, under libFuzzer or under replay.c. */
#pragma once

#include <stdint.h>

#include "lib/base/json.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FUZZ_CHECK(property) ((property) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #property))
_Noreturn void fuzz_fail(const char *file, int line, const char *property);

/* Consumes `error`, which must have a code and one readable message. True for success. */
bool fuzz_ok(status error);
/* For what must succeed. */
void fuzz_require(status error);
bool fuzz_is_utf8(str text);
/* `text` must be JSON. */
const json *fuzz_json(arena *pool, str text);
/* Moves `rest` past its first line, which is returned without its end. */
str fuzz_take_line(str *rest);

/* A private folder, removed at exit. */
const char *fuzz_folder(void);
/* Its ptr lasts until the next call. */
const char *fuzz_path(const char *name);
void fuzz_clear_folder(void);
void fuzz_write_file(const char *name, str content);

/* One input stands for several files: a line "-- NAME --" starts each. Empties the folder, hands each file to `write`,
 * and returns what precedes the first. */
str fuzz_unpack(str input, void (*write)(const char *name, str content));
/* Whether a file of that name was written since the folder was emptied. */
bool fuzz_has_file(const char *name);
