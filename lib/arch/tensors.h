/* A model's spec together with the list of its tensors. Each kind of block declares its tensors once, and that list
 * drives everything else: what a checkpoint must hold, what a rank loads, the memory plan, and what an adapter may
 * target.
 *
 * An architecture is one allocation, which its owner releases with free(). Once a checkpoint has been opened with it,
 * it does not change, and any thread may read it. */
#pragma once

#include "lib/arch/drafter.h"
#include "lib/backend/formats.h"

typedef enum {
    TENSOR_NORM,    /* a vector of gains */
    TENSOR_LINEAR,  /* [outputs, inputs], for a GEMM */
    TENSOR_TABLE,   /* [tokens, outputs], of which a row is looked up */
    TENSOR_ADDEND,  /* [entries, outputs], of which a row is added to the activations, so it is held in their type */
    TENSOR_FLOATS,  /* a vector that an operation takes in float32 */
    TENSOR_ROUTER,  /* like TENSOR_LINEAR, but never held quantized, since a small error would choose another expert */
    TENSOR_GATES,   /* like TENSOR_LINEAR, but never held quantized, since it has too few outputs to gain by that */
    TENSOR_FILTERS, /* a convolution's [channels, taps], held in float32 and stored as [channels, 1, taps] */
} tensor_use;

typedef struct {
    int32_t size;
    const char *name; /* for messages, such as "hidden size" */
} tensor_extent;

typedef enum {
    CUT_NONE,       /* every rank of the stage holds all of it */
    CUT_FIRST_RANK, /* its result is summed over the ranks, so only the first holds it */
    CUT_HEADS,      /* by whole heads, which follow the query heads that they serve */
    CUT_TILES,      /* as evenly as the kernels' tiles allow */
    CUT_EXPERT,     /* the same, but only among the ranks that hold the same experts */
    CUT_VOCABULARY, /* into parts of one size, so that gathered logits are indexed by token */
} cut_rule;

/* How the ranks of a stage share out a tensor. shard.h applies it. */
typedef struct {
    cut_rule rule;
    bool of_columns;  /* otherwise the rows are shared out */
    const char *name; /* of what is shared out, such as "KV heads"; for reports */
    int32_t head_dim; /* CUT_HEADS: the size of a head, */
    int32_t group;    /* and how many query heads each serves */
    int32_t multiple; /* CUT_NONE and CUT_HEADS: a share is padded to a multiple of this; 0 for no padding */
} tensor_cut;

/* Kernels pair element i of a head with element i + rotary_dim / 2. A checkpoint that pairs adjacent elements has the
 * rows of its query and key reordered as they are read. Both move alike, so their products stay the same. */
typedef struct {
    int32_t head_dim;
    int32_t rotary_dim; /* 0 if the rows are stored in the kernels' order */
} row_interleave;

/* How a checkpoint holds a tensor, in all of its experts. All but the format is for a quantized one. */
typedef struct {
    weight_format format;              /* the one that holds it as it is stored */
    int32_t block_rows, block_columns; /* the weights that share a scale; 0 for all */
    dtype scale_type;                  /* holds the scales without loss */
    /* 0 if the columns of a block are neighbours. Otherwise a hash of which block each column is in. */
    uint64_t scatter;
    bool has_zeros;
    bool is_mixed; /* its parts differ so that no one matrix can hold them; `format` is then that of some part */
} tensor_storage;

/* What holds both, one under the other. */
tensor_storage tensor_storage_join(tensor_storage first, tensor_storage second);

/* How many neighbouring inputs share a scale; 0 if all or none do. A cut is best made between two such runs. */
static inline int32_t tensor_storage_run(const tensor_storage *self) {
    return self->scatter ? 0 : self->block_columns;
}

/* One module's weight, and its bias if it has one. The shape is the one in which kernels take it, whatever the stored
 * form is. A vector counts as a matrix of one column. */
typedef struct {
    /* The block declares these. */
    const char *role; /* such as "attention.query"; the family gives each role its module's name */
    tensor_extent rows, columns;
    tensor_cut cut;
    row_interleave interleave;
    tensor_use use;
    int32_t experts; /* how many experts each have such a matrix, and bias; 0 for a tensor that is not an expert's */
    /* The parts of its fused module take this many turns, each with an equal share of its rows. With 0 they lie one
     * after the other. All parts have the same. */
    int32_t turns;
    /* Of a role that a drafter has several times: which one it is, as its name counts, such as head and block. */
    uint8_t numbers[2];
    bool held_wide;    /* a TENSOR_LINEAR that no ordinary GEMM reads, so it is held dequantized */
    bool is_parameter; /* a norm whose name is its gains' own, as that of TENSOR_FLOATS always is */
    bool plain_gains;  /* a norm that multiplies by what is stored, even in a family whose norms add one */
    bool has_bias;     /* [rows] */
    bool adaptable;    /* an adapter may target it */
    /* Of a shared expert that has the shape and the function of the routed ones. Where it can, it lies after the last
     * of them in memory, so that a step may run it as one more. */
    bool may_fold;
    bool stacked; /* in memory it lies under the tensor before it, so that one GEMM computes both */

    /* architecture_add fills in these. */
    bool alternates; /* a fused module's two parts have their rows in turn; tensor_stored_row knows both ways */
    int32_t block;   /* as spec.h counts them */
    int32_t slot;    /* its place among that block's tensors */
    /* A block's tensors whose roles have one name share a fused module, whose earlier parts have `first_row` rows. */
    int32_t first_row, module_rows;
    int32_t part_distance;  /* how many places before it the module's previous part is declared; 0 for the first part */
    int32_t adapter_module; /* how many adaptable tensors come before it */

    tensor_storage stored; /* until a checkpoint is opened, it is what config.json suggests */
} tensor_spec;

typedef struct {
    model_spec spec;
    /* Until a checkpoint is opened, these four are what config.json suggests. */
    dtype weight_type;          /* holds the unquantized matrices but the routers without loss: their type, or f32 */
    bool quantizes_activations; /* the checkpoint's scheme quantizes the inputs of its FP8 matrices */
    bool shares_matrix;         /* the head's matrix is the embedding's */
    /* The model gives only embeddings. Its head's matrix is still declared, as if tied, but no rank holds it. */
    bool lacks_head;
    /* A drafter's files lack these, so it takes its target's. They are still declared, and its checkpoint reads them
     * from the target's files, for a rank that does not hold the target's own. */
    bool borrows_embedding, borrows_head;

    /* The rest follows from the spec and the files, so it is made again in each process, and not sent. */
    const model_family *family;
    int32_t tensor_count, adaptable_count;
    tensor_spec tensors[]; /* by block and then by slot; the first is the tokens' embedding */
} architecture;

/* `tensor` points at each in turn. */
#define TENSORS_EACH(tensor, model)                                                                                    \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (__typeof__(&*(model)->tensors) tensor = (model)->tensors;                                                     \
         (tensor) != (model)->tensors + (model)->tensor_count; (tensor)++)

/* Appends a block's tensors, and moves `*self`. A slot without rows is one that this model lacks. */
void architecture_add(architecture **self, int32_t block, const tensor_spec *slots, int32_t slot_count);
architecture *architecture_copy(const architecture *self);

static inline int32_t architecture_index(const architecture *self, const tensor_spec *tensor) {
    return (int32_t)(tensor - self->tensors);
}

static inline const tensor_spec *architecture_embedding(const architecture *self) {
    return self->tensors;
}

/* The head's matrix. */
const tensor_spec *architecture_head(const architecture *self);
/* Whether it is a drafter's tensor that is its target's. */
bool architecture_borrows(const architecture *self, const tensor_spec *tensor);
/* The `down` matrix of the first layer that has experts, or NULL. Every family gives all such layers one shape and one
 * routing rule, so this stands for all. */
const tensor_spec *architecture_experts(const architecture *self);
/* A bit, 1 << format, for each quantized format in which one of the layers' matrices is stored. */
uint32_t architecture_quantized_formats(const architecture *self);

/* The elements of the matrices of all layers. */
typedef struct {
    int64_t dense;   /* all but the experts' */
    int64_t experts; /* of all experts */
    int64_t chosen;  /* of the experts that one row chooses */
} weight_count;

weight_count architecture_layer_weights(const architecture *self);

static inline bool tensor_is_in_layer(const tensor_spec *tensor) {
    return tensor->block >= BLOCK_INDEX_LAYERS;
}

/* Whether `model.quantization` applies to it. */
static inline bool tensor_is_quantizable(const tensor_spec *tensor) {
    return tensor->use == TENSOR_LINEAR && !tensor->held_wide && tensor_is_in_layer(tensor);
}

/* Its elements, over all of its experts. */
static inline int64_t tensor_weights(const tensor_spec *tensor) {
    return (int64_t)tensor->rows.size * tensor->columns.size * (tensor->experts ? tensor->experts : 1);
}

static inline bool tensor_is_multiplied(const tensor_spec *tensor) {
    return tensor->use == TENSOR_LINEAR || tensor->use == TENSOR_ROUTER || tensor->use == TENSOR_GATES;
}

/* A table's rows are its inputs, since looking one up is a GEMM with a one-hot vector. */
static inline tensor_extent tensor_inputs(const tensor_spec *tensor) {
    return tensor_is_multiplied(tensor) ? tensor->columns : tensor->rows;
}

static inline tensor_extent tensor_outputs(const tensor_spec *tensor) {
    return tensor_is_multiplied(tensor) ? tensor->rows : tensor->columns;
}

/* The row of its module that holds the tensor's row `row`. A module of one expert is never fused, and needs no such
 * map. */
int32_t tensor_stored_row(const tensor_spec *tensor, int32_t row);

typedef struct {
    char text[96];
} module_name;

/* Each form that files have, the usual one first: those of the family, or of a drafter's layout. */
const name_prefixes *architecture_prefixes(const architecture *self);
/* Such as "model.layers.3.self_attn.q_proj". `prefixes` is one of those. */
module_name tensor_module_name(const architecture *model, const name_prefixes *prefixes, const tensor_spec *tensor);

/* One name under which files may hold a tensor. */
typedef struct {
    module_name module;
    /* The name is the weight's own, and "_bias" is added for its bias. Otherwise ".weight" and ".bias" are added. */
    bool is_parameter;
    /* Of an expert's tensor: the module holds this one matrix of one expert. Otherwise it holds those of all, along a
     * first dimension, with `module_rows` rows each and in the family's `fused_experts` layout. */
    bool of_one_expert;
} stored_name;

/* Counting `form` from 0, it gives each such name, and then returns false. tensor_module_name's is among them. `expert`
 * matters only to a name `of_one_expert`. */
bool tensor_stored_name(stored_name *out, const architecture *model, const name_prefixes *prefixes,
                        const tensor_spec *tensor, int32_t form, int32_t expert);
/* Those of the family's prefixes that a stored tensor's name shows, or NULL if it shows none. */
const name_prefixes *tensor_name_prefixes(const architecture *model, str name);
/* Whether a stored tensor is none of this model's business. It belongs to another model in the same files, which is
 * one for images or an MTP layer, or it makes keys or values in a layer that reads those of another. For a drafter it
 * may also be its target's, or serve only for training. */
bool tensor_name_is_foreign(const architecture *model, str name);
