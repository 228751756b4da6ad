/* A checkpoint's quantization scheme: what its settings say of how the weights are stored. A scheme names and packs
 * tensors; how they then lie in a backend's memory is a format (lib/backend/formats.h), and several schemes may give
 * the same one. Each scheme is one file of this folder and a row of the table in scheme.c.
 *
 * The settings say only which codings the checkpoint may have. Which one a module has is decided from its own tensors,
 * so precision may vary by layer. Any thread may call these. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/vec.h"
#include "lib/checkpoint/module.h"

enum { SCHEME_MAX_CODINGS = 16 };

/* One way to quantize a matrix. All zeros for a matrix that is not quantized. */
typedef struct {
    weight_format format;
    int32_t block_rows, block_columns; /* the weights that share a scale; 0 for all */
    bool has_zeros;
    bool is_scattered; /* the columns of a block need not be neighbours */
    bool unused[2];
} coding;

/* All zeros for a checkpoint without one. Its bytes are sent to the ranks and hashed, so it has no pointer and no
 * padding. */
typedef struct {
    int32_t method;   /* its row in the table, counted from 1 */
    int32_t own_file; /* likewise the row whose own file held the settings; 0 if config.json did */
    zero_storage zero_storage;
    int32_t coding_count;
    coding codings[SCHEME_MAX_CODINGS];
    bool quantizes_activations; /* the inputs of all its FP8 matrices */
    bool scales_divide;         /* those of its FP8 matrices; otherwise they multiply */
    bool unused[2];
} scheme;

typedef enum {
    MODULES_OF_LAYERS, /* all their matrices but the routers */
    MODULES_OF_EXPERTS,
    MODULES_NAMED,    /* `pattern` is a run of whole parts of the name, such as "mlp.gate", and may have wildcards */
    MODULES_MATCHING, /* `pattern` is a Python regular expression that matches the name's start */
} module_choice;

/* What the settings claim of some modules. It serves only to plan memory before the weights are at hand. */
typedef struct {
    module_choice choice;
    str pattern; /* also NUL-terminated */
    coding coding;
} module_rule;

/* Of two rules that choose a module, the later holds. */
typedef VEC(module_rule) module_rules;

/* Reads the settings in `root`, which is the config.json of `folder`, or else in a scheme's own file there. It refuses
 * any other scheme by name. The rules borrow from `root` and `pool`; the caller frees the list, also after an error. */
MUST_USE status scheme_read(scheme *out, module_rules *rules, arena *pool, const char *folder, const json *root);

/* The name of the file that held the settings, or NULL if config.json did. */
const char *scheme_own_file(const scheme *self);
/* Counting from 0, each file in which some scheme may have its settings, and then NULL. */
const char *scheme_file_at(int32_t index);

/* Whether a tensor holds the calibrated scale of an input or of the KV cache. */
bool scheme_is_calibration(str tensor_name);
