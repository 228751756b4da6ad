/* What each scheme's file gives the table in scheme.c, and what they share for reading settings. */
#pragma once

#include "lib/checkpoint/schemes/claim.h"

enum { SCHEME_MAX_BLOCK = 1 << 20, SCHEME_QUOTED_BYTES = 120 };

/* Settings while they are being read. */
typedef struct {
    scheme *out;
    module_rules *rules;
    arena *pool;
} scheme_reader;

typedef struct {
    const char *method;   /* its quant_method */
    const char *own_file; /* where its tool saves the settings, which early releases have only there; or NULL */
    const char *codes;    /* what a module has in place of "weight" if its codes are packed; or NULL */
    /* Reads the settings into a zeroed scheme, or refuses one of them by name. */
    status (*read)(scheme_reader *self, const json *settings);
    /* `out->weight` is the module's `codes` if `is_packed`, and otherwise its "weight". This takes all that belongs to
     * that, and sets the format. It leaves a module alone that is not quantized. */
    status (*claim)(stored_module *out, const module_claim *claim, bool is_packed);
} scheme_type;

extern const scheme_type awq_scheme, compressed_tensors_scheme, fp8_scheme, gptq_scheme, modelopt_scheme, mxfp4_scheme;

/* Whether a value is this string, in any case. It accepts NULL. */
bool scheme_is_word(const json *value, const char *word);
/* The coding of a format that fixes its own blocks. */
coding scheme_fixed_coding(weight_format format);
/* Reads a member that is a group size, with -1 for whole rows, which becomes 0. */
MUST_USE status scheme_read_group_size(int32_t *size, const json *settings, const char *key);
/* Reads [rows, columns], and makes `out` FP8 in such blocks. */
MUST_USE status scheme_read_fp8_blocks(coding *out, const json *sizes, const char *key);

/* States that some modules have this coding. `pattern` is NUL-terminated, or empty if `choice` has no use for it. */
MUST_USE status scheme_add(scheme_reader *self, module_choice choice, str pattern, coding how);
/* The same for a list of names, which may be NULL. One that starts with "re:" is a regular expression. */
MUST_USE status scheme_add_named(scheme_reader *self, const json *names, coding how);
