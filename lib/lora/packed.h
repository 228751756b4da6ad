/* A LoRA adapter as one immutable byte string, the same for every world and backend. Options, file formats and DoRA's
 * norms are all settled before it is made, so a rank only has to cut it. Pure: any thread may call these. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/base/vec.h"

enum { PACKED_HASH_BYTES = 32, PACKED_MAX_RANK = 512 };
#define PACKED_MAX_BYTES ((size_t)4 << 30)

typedef struct {
    void *bytes; /* the owner frees it */
    size_t size;
    uint8_t hash[PACKED_HASH_BYTES];
    int32_t modules, max_rank; /* for reports */
    int32_t vocab_size;        /* its own, or else the model's */
} packed_adapter;

typedef struct {
    size_t offset; /* in the byte string */
    dtype type;
    int32_t rows, columns;
} packed_tensor;

/* A GEMM y = W x becomes gains * (y + scale * b (a x)). A table of tokens counts as [outputs, tokens] here. The rows
 * of b and gains are in the kernels' order. Each part of a fused module is a module of its own, and so is each expert's
 * matrix. */
typedef struct {
    int32_t tensor; /* an index among the architecture's */
    int32_t expert; /* 0 for a tensor that is not an expert's */
    int32_t rank;
    float scale;
    bool shares_a;       /* it is a later part of a fused module, whose `a` is stored only once */
    packed_tensor a;     /* [rank, inputs] */
    packed_tensor b;     /* [outputs, rank] */
    packed_tensor gains; /* f32 [outputs, 1] with DoRA; otherwise it has no rows */
} packed_module;

/* In the order of the architecture's tensors, and then of their experts. The caller frees it, also after an error. */
typedef VEC(packed_module) packed_modules;

/* Whole rows of the embedding or the head, in place of the base's and of the module's term on them. */
typedef struct {
    packed_tensor tokens; /* [rows, 1], rising; they are int32_t, which its type stands for by size */
    packed_tensor biases; /* f32 [rows, 1] */
    packed_tensor values; /* [rows, hidden size] */
} packed_rows;

typedef enum { END_EMBEDDING, END_HEAD, END_COUNT } model_end;

/* An adapter's own vocabulary. Every token beyond the base's has a row at both ends. */
typedef struct {
    int32_t size;       /* 0 if the adapter has the base's tokens and no rows of its own */
    bool shares_values; /* the head has the embedding's tokens and values, which are stored only once */
    packed_rows ends[END_COUNT];
} packed_vocabulary;

static inline const tensor_spec *model_end_tensor(const architecture *model, model_end end) {
    return end == END_HEAD ? architecture_head(model) : architecture_embedding(model);
}

/* With no offsets yet. */
packed_rows packed_rows_make(const architecture *model, int32_t count, dtype type);
/* With the tensors' shapes, f32 as their type, and no offsets yet. */
packed_module packed_module_make(const architecture *model, int32_t tensor, int32_t rank, bool dora);

/* For a module that `shares_a`: how many places before it the part before it stands. A fused matrix of experts is
 * adapted in all of them. */
size_t packed_part_distance(const architecture *model, const packed_module *module);

/* Gives the modules and rows their offsets, and allocates a byte string whose tensors are zeros for the caller to fill.
 */
MUST_USE status packed_create(packed_adapter *out, const architecture *model, packed_modules *modules,
                              packed_vocabulary *vocabulary, size_t max_bytes);
/* BLAKE2b. */
void packed_hash(uint8_t out[PACKED_HASH_BYTES], const void *bytes, size_t size);
/* Proves that the modules fit the model and fill the string exactly. It reads no values, so it is quick. */
MUST_USE status packed_parse(packed_modules *out, const architecture *model, const void *bytes, size_t size);
/* Of a string that packed_parse has accepted. */
packed_vocabulary packed_vocabulary_of(const architecture *model, const void *bytes);
