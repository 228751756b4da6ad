#include "lib/lora/peft.h"

#include <ctype.h>
#include <fcntl.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/checkpoint/slices.h"
#include "lib/lora/peft/base.h"
#include "lib/lora/peft/folder.h"
#include "lib/lora/peft/own_rows.h"
#include "lib/lora/peft/stacked.h"
#include "lib/lora/peft/tensors.h"

enum { MAX_CONFIG_BYTES = 4 << 20, MAX_CONFIG_VALUES = 1 << 18, CHECKED_AT_ONCE = 2048, QUOTED_BYTES = 200 };

typedef struct {
    const peft_request *request;
    folder_file config_file, weights_file;
    folder_file companions[COMPANION_COUNT]; /* zeroed if the folder lacks it */
    arena pool;
    peft_options options;
    safetensors *weights;
    peft_names names;
    peft_selection selection;
    peft_tensors tensors;
    own_rows *own_rows;
} reader;

static status explain_missing_weights(const peft_request *request) {
    folder_file pickle;
    status absent = folder_open(&pickle, request, PEFT_PICKLE_FILE);
    status error = absent ? status_fail(STATUS_INVALID, "%s has no " PEFT_WEIGHTS_FILE, request->path)
                          : status_fail(STATUS_UNSUPPORTED, "%s " PEFT_PICKLE_COMPLAINT, pickle.path);
    status_free(absent);
    folder_close(&pickle);
    return error;
}

static status open_companions(reader *self) {
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        status error = folder_open(&self->companions[file], self->request, companion_name(file));
        if (error && error->code != STATUS_NOT_FOUND) {
            return error;
        }
        if (error) {
            status_free(error);
            folder_close(&self->companions[file]);
            self->companions[file] = (folder_file){0};
        }
    }
    return STATUS_OK;
}

static status read_companions(const reader *self, companions *out) {
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        const folder_file *from = &self->companions[file];
        out->exists[file] = from->path;
        if (!from->path) {
            continue;
        }
        /* A tokenizer is large and nearly always a copy of a known one. Parsing checks one that is not. */
        TRY(file == COMPANION_TOKENIZER
                ? folder_read_unchecked(&out->texts[file], from, companion_max_bytes(file))
                : file_read_descriptor(&out->texts[file], from->descriptor, from->path, companion_max_bytes(file)));
    }
    return STATUS_OK;
}

static status open_files(reader *self) {
    TRY(folder_open(&self->config_file, self->request, PEFT_CONFIG_FILE));
    status error = folder_open(&self->weights_file, self->request, PEFT_WEIGHTS_FILE);
    if (error && error->code == STATUS_NOT_FOUND) {
        status_free(error);
        return explain_missing_weights(self->request);
    }
    return error ? error : open_companions(self);
}

static status parse_options(reader *self, str text) {
    const json *root = NULL;
    TRY(json_parse(&root, &self->pool, text, MAX_CONFIG_VALUES));
    return peft_options_read(&self->options, root);
}

static status read_config(reader *self) {
    const folder_file *file = &self->config_file;
    strbuf text = {0};
    status error = file_read_descriptor(&text, file->descriptor, file->path, MAX_CONFIG_BYTES);
    error = error ? error : status_context(parse_options(self, strbuf_view(&text)), "%s", file->path);
    strbuf_free(&text);
    return error;
}

/* PEFT records the base as the trainer wrote it: a hub id, which has one slash and starts with a word, or a path. */
static str without_folders(str base) {
    str name = file_name_of(base);
    size_t before = (size_t)(name.ptr - base.ptr);
    bool is_id = before && isalnum((unsigned char)base.ptr[0]) && memchr(base.ptr, '/', before) == name.ptr - 1;
    return is_id ? str_slice(base, 0, before + name.len) : name;
}

/* Names prove nothing, since a model has many, so they only explain an adapter that does not fit. */
static status name_both_bases(const reader *self, status misfit) {
    str trained_on = self->options.trained_on;
    const char *running = self->request->base_name;
    if (!misfit || misfit->code == STATUS_IO || !trained_on.len || !running || str_is(trained_on, running)) {
        return misfit;
    }
    trained_on = self->request->hides_paths ? without_folders(trained_on) : trained_on;
    status error = status_fail(misfit->code, "%s. It was trained on %.*s; this server runs %s", misfit->message,
                               STR_ARG(str_excerpt(trained_on, QUOTED_BYTES)), running);
    status_free(misfit);
    return error;
}

static status check_finite(const char *data, dtype type, size_t count, const safetensor *source) {
    float values[CHECKED_AT_ONCE];
    int finite = 1;
    for (size_t done = 0; done < count; done += CHECKED_AT_ONCE) {
        size_t now = MIN_OF(count - done, (size_t)CHECKED_AT_ONCE);
        dtype_convert(values, DTYPE_F32, data + done * dtype_size(type), type, now);
#pragma omp simd reduction(& : finite)
        for (size_t i = 0; i < now; i++) {
            finite &= fabsf(values[i]) <= FLT_MAX;
        }
    }
    return finite ? STATUS_OK
                  : status_fail(STATUS_INVALID, "%s holds values that are not finite (NaN or infinity)",
                                peft_tensor_name(source));
}

/* `base` is set for a tensor that has a row for each of the base's outputs, which it then follows. */
static status copy_tensor(char *packed, const packed_tensor *to, const safetensor *from, const tensor_spec *base) {
    char *data = packed + to->offset;
    safetensor_slice all = {0, to->rows, 0, to->columns};
    TRY(base ? slice_read_rows(from, base, data, to->type, to->columns, all)
             : safetensor_read(from, data, to->type, to->columns, all));
    return check_finite(data, to->type, (size_t)to->rows * to->columns, from);
}

/* The factor that has a column or a row for each token. Tokens that only one of the two vocabularies has get no term.
 */
static status copy_resized(char *packed, const packed_tensor *to, const safetensor *from) {
    char *data = packed + to->offset;
    safetensor_slice shared = {0, MIN_OF(to->rows, from->shape[0]), 0, MIN_OF(to->columns, from->shape[1])};
    TRY(safetensor_read(from, data, to->type, to->columns, shared));
    return check_finite(data, to->type, (size_t)to->rows * to->columns, from);
}

static status copy_module(const reader *self, char *packed, const packed_module *to, const module_source *from) {
    const architecture *model = self->request->model;
    if (model->tensors[to->tensor].cut.rule == CUT_VOCABULARY && self->tensors.vocab_size != model->spec.vocab_size) {
        TRY(copy_resized(packed, &to->a, from->a));
        return copy_resized(packed, &to->b, from->b); /* with DoRA the module would have been dropped */
    }
    const tensor_spec *base = from->form == FACTORS_OF_MODULE ? &self->request->model->tensors[to->tensor] : NULL;
    TRY(to->shares_a ? STATUS_OK : copy_tensor(packed, &to->a, from->a, NULL));
    TRY(copy_tensor(packed, &to->b, from->b, base));
    return from->magnitudes ? copy_tensor(packed, &to->gains, from->magnitudes, base) : STATUS_OK;
}

/* The caller frees `*out`, also after an error. */
static status read_whole(char **out, const safetensor *from) {
    int64_t rows = from->shape[0], columns = from->shape[1];
    *out = malloc((size_t)from->bytes);
    if (!*out) {
        return status_fail(STATUS_LIMIT, "too little memory to read %s", peft_tensor_name(from));
    }
    TRY(safetensor_read(from, *out, from->type, (size_t)columns, (safetensor_slice){0, rows, 0, columns}));
    return check_finite(*out, from->type, (size_t)(rows * columns), from);
}

/* Fills the modules from `*next` on that come from the same stacked factors, and moves it past them. */
static status copy_stack(const reader *self, char *packed, size_t *next) {
    const peft_selection *selection = &self->selection;
    const module_source *from = &selection->sources.items[*next];
    char *a = NULL, *b = NULL;
    status error = read_whole(&a, from->a);
    error = error ? error : read_whole(&b, from->b);
    while (!error && *next < selection->modules.count && selection->sources.items[*next].a == from->a) {
        const packed_module *first = &selection->modules.items[*next];
        const tensor_spec *base = &self->request->model->tensors[first->tensor];
        stack_unpack(packed, first, base, a, b, self->tensors.transposes_stacks);
        *next += base->experts;
    }
    free(b);
    free(a);
    return error;
}

static status copy_tensors(const reader *self, char *packed) {
    for (size_t next = 0; next < self->selection.modules.count;) {
        const module_source *from = &self->selection.sources.items[next];
        TRY(peft_go_on(self->request));
        TRY(from->form == FACTORS_STACKED ? copy_stack(self, packed, &next)
                                          : copy_module(self, packed, &self->selection.modules.items[next++], from));
    }
    return STATUS_OK;
}

static float element(const char *packed, const packed_tensor *tensor, size_t row, size_t column) {
    float value;
    dtype_convert(&value, DTYPE_F32,
                  packed + tensor->offset + (row * tensor->columns + column) * dtype_size(tensor->type), tensor->type,
                  1);
    return value;
}

static bool are_transposes(const char *packed, const packed_tensor *tall, const packed_tensor *wide) {
    bool same = tall->columns == wide->rows;
    for (int32_t y = 0; same && y < tall->rows; y++) {
        for (int32_t x = 0; x < tall->columns; x++) {
            same &= element(packed, tall, y, x) == element(packed, wide, x, y);
        }
    }
    return same;
}

/* PEFT loads tied factors into shared memory unless it casts them, so what unequal ones mean depends on the type. */
static status check_tie(const reader *self, const char *packed) {
    if (!self->options.ties_head || self->selection.modules.count < 2) {
        return STATUS_OK;
    }
    const packed_module *embedding = &self->selection.modules.items[0], *head = embedding + 1;
    const architecture *model = self->request->model;
    bool tied = &model->tensors[embedding->tensor] == architecture_embedding(model) &&
                &model->tensors[head->tensor] == architecture_head(model);
    if (!tied || (are_transposes(packed, &head->b, &embedding->a) && are_transposes(packed, &embedding->b, &head->a))) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID,
                       "ensure_weight_tying is true, but the factors of lm_head are not those of %s; to use "
                       "each as it is, set it to false and name both in target_modules",
                       family_module(model->family, architecture_embedding(model)->role));
}

static status choose_modules(reader *self) {
    const architecture *model = self->request->model;
    TRY(peft_settle_ends(&self->options, model, &self->names));
    TRY(peft_settle_tie(&self->options, model, &self->names));
    return peft_targets(&self->selection, &self->options, model, &self->names, self->request->max_rank);
}

static status read_files(reader *self, packed_adapter *out) {
    const peft_request *request = self->request;
    TRY(read_config(self));
    TRY(safetensors_adopt(&self->weights, fcntl(self->weights_file.descriptor, F_DUPFD_CLOEXEC, 0),
                          self->weights_file.path));
    TRY(peft_names_init(&self->names, self->weights, request->model));
    TRY(status_context(choose_modules(self), "%s", self->config_file.path));
    TRY(name_both_bases(self, peft_tensors_find(&self->tensors, &self->selection, &self->names, &self->options,
                                                request->model, request->added_tokens)));
    packed_vocabulary vocabulary = {0};
    TRY(own_rows_plan(&self->own_rows, &vocabulary, &self->selection, request, &self->options, &self->tensors));
    TRY(packed_create(out, request->model, &self->selection.modules, &vocabulary, request->max_bytes));
    TRY(copy_tensors(self, out->bytes));
    TRY(check_tie(self, out->bytes));
    return own_rows_fill(self->own_rows, out->bytes, &vocabulary);
}

static status hash_files(const reader *self) {
    const peft_request *request = self->request;
    peft_binding found = {.is_bound = self->options.dora || own_rows_depend_on_base(self->own_rows)};
    if (request->hashes || (request->binding && found.is_bound)) {
        TRY(folder_hash(found.hashes.config, &self->config_file, request));
        TRY(folder_hash(found.hashes.weights, &self->weights_file, request));
    }
    if (request->hashes) {
        *request->hashes = found.hashes;
    }
    if (request->binding) {
        *request->binding = found;
    }
    return STATUS_OK;
}

peft_stamp peft_stamp_now(const peft_request *request) {
    peft_stamp stamp = {.config = folder_stamp_now(request, PEFT_CONFIG_FILE),
                        .weights = folder_stamp_now(request, PEFT_WEIGHTS_FILE)};
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        stamp.companions[file] = folder_stamp_now(request, companion_name(file));
    }
    return stamp;
}

bool peft_stamps_equal(const peft_stamp *one, const peft_stamp *other) {
    return memcmp(one, other, sizeof *one) == 0;
}

/* Whatever was read from files that changed meanwhile, an error included, may be a mix of two versions. */
static status read_one_version(reader *self, packed_adapter *out) {
    const peft_request *request = self->request;
    TRY(open_files(self));
    folder_let_settle(&self->config_file);
    folder_let_settle(&self->weights_file);
    peft_stamp opened = {.config = folder_stamp(&self->config_file), .weights = folder_stamp(&self->weights_file)};
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        folder_let_settle(&self->companions[file]);
        opened.companions[file] = folder_stamp(&self->companions[file]);
    }
    status error = read_files(self, out);
    if (!error && request->companions) {
        error = read_companions(self, request->companions);
    }
    error = error ? error : hash_files(self);
    peft_stamp now = peft_stamp_now(request);
    if (request->stamp) {
        *request->stamp = opened;
    }
    if (peft_stamps_equal(&opened, &now)) {
        return error;
    }
    status_free(error);
    return status_fail(STATUS_INVALID, "%s changed while it was being read; load it again once it is saved",
                       request->path);
}

typedef struct {
    const reader *source;
    char *packed;
    VEC(float) magnitudes; /* of all modules. The gains replace them, and the adapter's file may change from here on */
    status error;
} dora_pass;

static status compute_gains(void *context) {
    dora_pass *pass = context;
    const float *next = pass->magnitudes.items;
    VEC_EACH (module, &pass->source->selection.modules) {
        memcpy(pass->packed + module->gains.offset, next, (size_t)module->gains.rows * sizeof *next);
        next += module->gains.rows;
    }
    status_free(pass->error);
    pass->error = peft_finish_gains(pass->source->request, pass->packed, &pass->source->selection.modules);
    return STATUS_OK;
}

/* The base's files may have been overwritten since the start, and gains from other weights would give wrong tokens. */
static status finish_dora(const reader *self, packed_adapter *out) {
    const peft_request *request = self->request;
    if (!request->base_digest) {
        return peft_finish_gains(request, out->bytes, &self->selection.modules);
    }
    dora_pass pass = {.source = self, .packed = out->bytes};
    VEC_EACH (module, &self->selection.modules) {
        VEC_APPEND(&pass.magnitudes, pass.packed + module->gains.offset, (size_t)module->gains.rows);
    }
    status error = digest_guard(request->base_digest, compute_gains, &pass, request->cancelled);
    VEC_FREE(&pass.magnitudes);
    if (!error) {
        return pass.error;
    }
    status_free(pass.error);
    return status_context(peft_blame_base(request, error), "DoRA needs the weights of %s", request->base_name);
}

status peft_read(packed_adapter *out, const peft_request *request) {
    *out = (packed_adapter){0};
    reader self = {.request = request};
    status error = read_one_version(&self, out);
    if (!error && self.options.dora && request->base) {
        error = finish_dora(&self, out);
    }
    if (error) {
        free(out->bytes);
        *out = (packed_adapter){0};
    } else {
        packed_hash(out->hash, out->bytes, out->size);
    }
    own_rows_free(self.own_rows);
    VEC_FREE(&self.selection.sources);
    VEC_FREE(&self.selection.modules);
    peft_names_free(&self.names);
    safetensors_close(self.weights);
    arena_free(&self.pool);
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        folder_close(&self.companions[file]);
    }
    folder_close(&self.weights_file);
    folder_close(&self.config_file);
    return error;
}
