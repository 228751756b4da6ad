/* What a model computes: a list of typed layers between an embedding and a head. A family fills it in from config.json.
 *
 * It is plain data, which any thread may read. Its bytes are sent to the ranks, and hashed to prove that all nodes run
 * the same model, so it holds no pointer and no padding, and it starts out zeroed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/backend/functions.h"
#include "lib/base/status.h"

enum { MODEL_MAX_LAYERS = 256, MODEL_MAX_HEAD_DIM = 512, MODEL_TYPE_BYTES = 32 };

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

typedef struct {
    norm_kind kind; /* NORM_NONE where the model has none */
    float epsilon;
} norm_spec;

/* A model's rotary embeddings. ROPE_NONE stays zeroed, and turns nothing. Few models have a second rope, which is then
 * that of their layers with a sliding window. */
typedef enum { ROPE_NONE, ROPE_MAIN, ROPE_LOCAL } rope_index;
enum { MODEL_MAX_ROPES = ROPE_LOCAL + 1 };

/* Pair i of a head turns by the angle position * frequencies[i]. */
typedef struct {
    int32_t rotary_dim; /* how many of a head's first elements turn */
    float scale;        /* multiplies the cosine and the sine */
    float frequencies[MODEL_MAX_HEAD_DIM / 2];
    float short_frequencies[MODEL_MAX_HEAD_DIM / 2]; /* longrope's, for a sequence within the model's short_context */
} rope_spec;

/* Causal attention over a paged KV cache, in which several query heads may share a KV head. */
typedef struct {
    int32_t q_heads, kv_heads, head_dim;
    int32_t window; /* the positions that a row sees, its own included; 0 for all */
    rope_index rope;
    norm_spec head_norm; /* of each query and key, before the rope */
    float score_scale;   /* multiplies q . k */
    float score_cap;     /* a scaled score s becomes cap * tanh(s / cap); 0 for none */
    /* If set, a query is multiplied by 1 + growth * log(1 + floor(position / growth_period)). */
    float growth;
    int32_t growth_period;
    bool qkv_bias, output_bias;
    bool interleaved_rope;   /* the rope pairs adjacent elements, and not element i with element i + rotary_dim / 2 */
    bool norms_across_heads; /* head_norm takes all of a row's queries as one vector, and likewise its keys */
    bool sinks;              /* each query head has a learned score, which takes its share of the softmax */
    bool gated;              /* the query's module also gives a vector for each head, whose sigmoid scales its output */
    bool norms_values;       /* each value gets an RMSNorm without gains, with the epsilon of head_norm */
    bool key_as_value;       /* it has no matrix for the values: a value is its key before head_norm and the rope */
    /* It has no keys and values of its own, and reads those of the last earlier layer with its window that has some. */
    bool shares_kv;
    bool sees_block; /* of a DFlash drafter: a row also sees the later rows of its block, so it is not causal there */
    bool unused[2];
} attention_spec;

/* Multi-head latent attention. Each position keeps one latent vector and one rotated key, from which every head's key
 * and value follow. */
typedef struct {
    int32_t heads;
    int32_t
        query_rank; /* the queries pass through a normed vector of this size; 0 if they come straight from the input */
    int32_t latent_dim;
    int32_t plain_dim, rope_dim; /* the two parts of a head's query and key, in that order */
    int32_t value_dim;
    rope_index rope;
    float norm_epsilon; /* of the RMSNorms of the two low-rank vectors */
    float score_scale;
    bool bias;             /* of the two projections to those vectors, and of the output's */
    bool interleaved_rope; /* as in attention_spec */
    bool unused[2];
} latent_spec;

/* Gated DeltaNet: in place of a KV cache, each value head keeps a matrix of fixed size, which every position decays and
 * corrects. Several value heads may share a key head, with its query. lib/backend/delta.h has the recurrence. */
typedef struct {
    int32_t key_heads, value_heads;
    int32_t key_dim, value_dim;
    int32_t taps;           /* of the causal convolution over the queries, keys and values */
    float norm_epsilon;     /* of the RMSNorm of each head's output */
    bool fuses_by_key_head; /* its fused modules hold all that belongs to one key head, then that of the next */
    bool unused[3];
} delta_spec;

/* down(activation(gate(x)) * up(x)), or without the gate down(activation(up(x))). */
typedef struct {
    int32_t width;
    activation_function activation;
    bool gated, bias;
    bool unused[2];
} mlp_spec;

/* A mixture of experts: a router chooses a few of many gated MLPs for each row, and their results are weighed and
 * summed. */
typedef struct {
    routing_rule routing;
    int32_t width; /* of each expert */
    gate_function gate;
    mlp_spec shared;   /* an MLP that every row passes too, and whose result is added; all zeros for none */
    bool router_bias;  /* is added to the router's logits */
    bool choice_bias;  /* is added to the scores for choosing, and not for weighing */
    bool bias;         /* of each expert's three matrices */
    bool gates_shared; /* the shared MLP's result is multiplied by the sigmoid of one more projection of the row */
    /* As in Gemma 4, the experts and the shared MLP are two branches. The block's `before` is the MLP's norm, and the
     * experts have another like it. Each branch's result gets such a norm too, before they are added. The router has
     * its own as well, its logits are divided by the root of the hidden size, and each expert's weight has a learned
     * factor. */
    bool norms_branches;
    bool unused[3];
} experts_spec;

/* Each has a file in lib/model/blocks. */
typedef enum { BLOCK_ATTENTION, BLOCK_MLP, BLOCK_EXPERTS, BLOCK_LATENT, BLOCK_DELTA } block_kind;

/* residual += after(block(before(residual))) */
typedef struct {
    norm_spec before, after;
    block_kind kind;
    union {
        attention_spec attention;
        latent_spec latent;
        delta_spec delta;
        mlp_spec mlp;
        experts_spec experts;
    };
} block_spec;

typedef struct {
    block_spec mixer;        /* mixes the positions of a sequence */
    block_spec feed_forward; /* works on each position alone */
    /* Both blocks read the same input, under the mixer's norm, and their sum joins the residual. The layer then has no
     * other norm. */
    bool parallel;
    bool scaled; /* a learned factor multiplies the residual at the layer's end */
    bool unused[2];
} layer_spec;

typedef struct {
    float scale;       /* multiplies a token's row; 0 for none */
    int32_t positions; /* the rows of a learned table, of which that of each position is added; 0 for none */
} embedding_spec;

/* Per-layer embeddings. Each token also has an input of `width` elements for every layer: the sum of a row of a second
 * table and of a normed projection of its embedding. A layer adds norm(up(activation(down(residual)) * input)) to the
 * residual after its blocks. */
typedef struct {
    int32_t width;  /* 0 if the model has none */
    int32_t tokens; /* the rows of that table, which are no fewer than the vocabulary's */
    activation_function activation;
    norm_spec norm;
} layer_inputs_spec;

typedef struct {
    norm_spec norm;
    float logit_scale; /* 0 for none */
    float logit_cap;   /* a scaled logit x becomes cap * tanh(x / cap); 0 for none */
    bool tied;         /* config.json says that its matrix is the embedding's */
    bool bias;
    /* The folder is a sentence-transformers model, whose files need not hold the head's matrix. */
    bool optional;
    uint8_t pooling; /* the pooling_mode by which the normed rows become an embedding */
} head_spec;

/* A drafter guesses the next tokens of another model, its target. In these formulas `e` is the embedding of the newest
 * token, `h` is the target's state after its final norm at the position before that token, and [a, b] joins two
 * vectors. lib/model/drafter_tensors.h names the tensors. Each kind has a reader in drafters/. */
typedef enum {
    DRAFTER_NONE,  /* the spec is that of a model that is served */
    DRAFTER_MODEL, /* a small model of any family, with the target's tokenizer */
    /* x = layer(projection [embedding_norm(e), state_norm(h)]), and the logits are head(norm(x)). The next draft takes
     * norm(x) for h. */
    DRAFTER_MTP,
    /* f = projection(taps). The first layer's attention reads [embedding_norm(e), state_norm(f)], has no norm of its
     * own, and adds to the residual f. The logits are head(norm(x)), and the next draft takes x for f. */
    DRAFTER_EAGLE3,
    /* Every layer makes the keys and values of past positions from state_norm(projection(taps)), without its own norm.
     * One block then passes the layers: the newest token and mask tokens, each of which gives the draft for its own
     * position. */
    DRAFTER_DFLASH,
    /* Draft i comes from head i: h passes that head's residual blocks, x += silu(W x + b), and then its matrix. */
    DRAFTER_MEDUSA,
    /* s starts at 0. For each draft s = silu(rnn_input(e) + rnn_state(s)), or s += e without an RNN. Then [h, s] passes
     * the projection if there is one, residual blocks as Medusa's, and the head. */
    DRAFTER_REDRAFTER,
} drafter_kind;

enum {
    DRAFTER_MAX_TAPS = 16,
    DRAFTER_MAX_HEADS = 7,            /* Medusa's further heads are not read */
    DRAFTER_MAX_RESIDUAL_BLOCKS = 16, /* of all heads together */
    DRAFTER_MAX_BLOCK = 64,           /* DFlash's rows */
};

/* How files name a drafter's tensors. drafter.h describes a layout. */
typedef enum {
    LAYOUT_FAMILY, /* as in any model of its family */
    LAYOUT_MTP_DEEPSEEK,
    LAYOUT_MTP_QWEN,
    LAYOUT_EAGLE3,
    LAYOUT_EAGLE3_NUMBERED,
    LAYOUT_DFLASH,
    LAYOUT_MEDUSA,
    LAYOUT_MEDUSA_VLLM,
    LAYOUT_MEDUSA_VLLM_SHARED,
    LAYOUT_REDRAFTER,
    LAYOUT_COUNT,
} drafter_layout_index;

/* EAGLE-3's norm before its projection: one over all taps together, or one for each. */
typedef enum { TAP_NORM_NONE, TAP_NORM_JOINT, TAP_NORM_EACH } tap_norm_kind;

/* What a drafter has besides the layers, embedding and head of its model_spec. All of these norms are like the head's.
 * Medusa and ReDrafter have no layers and no norms. */
typedef struct {
    drafter_kind kind;
    drafter_layout_index layout;
    int32_t target_size; /* the target's hidden size, which only an EAGLE-3 drafter's own may differ from */
    /* The rows of its head. If the drafter `maps_tokens`, each stands for the token that checkpoint_token_map gives.
     * Otherwise row i is token i, and a small model may have a few more or fewer than the target, as padding. */
    int32_t head_tokens;
    int32_t most_drafts;  /* that it can give for one step; 0 if it can go on for ever */
    int32_t usual_drafts; /* that its files recommend; 0 if they do not say */

    /* EAGLE-3 and DFlash read the target's residual as it enters these layers, joined in this order, which need not
     * ascend and may repeat. The target's layer_count stands for the residual before the final norm. */
    int32_t tap_count, taps[DRAFTER_MAX_TAPS];
    tap_norm_kind tap_norm;

    int32_t first_layer;            /* MTP: the number that its layer has in the files */
    int32_t block_rows, mask_token; /* DFlash: the rows of the block that it was trained with */
    int32_t heads;                  /* Medusa's; ReDrafter has 1 */
    int32_t depth, width;           /* Medusa and ReDrafter: the residual blocks of each head, and their size */

    bool maps_tokens;
    bool norms_residual; /* EAGLE-3: the residual starts as state_norm(f) */
    bool feeds_normed;   /* EAGLE-3: the next draft takes norm(x) for f */
    bool anchor_drafts;  /* DFlash: each row, the first too, gives the draft for the position after its own */
    bool has_rnn;        /* ReDrafter */
    bool residual_bias;  /* the residual blocks have their b */
    bool shares_output;  /* Medusa: all heads end in the first one's matrix */
    /* The operator did not ask for it, so a world that cannot hold it starts without it. */
    bool is_optional;
} drafter_spec;

typedef struct {
    char model_type[MODEL_TYPE_BYTES]; /* names its family */
    int32_t layer_count, hidden_size, vocab_size;
    int32_t max_context;   /* the longest that the model supports, after rope scaling */
    int32_t short_context; /* with longrope, the longest sequence that takes the short frequencies; otherwise 0 */
    /* How many layers for multi-token prediction the checkpoint may hold, numbered on from the last of `layers`. The
     * first may become its drafter. */
    int32_t mtp_layers;
    embedding_spec embedding;
    layer_inputs_spec layer_inputs;
    head_spec head;
    drafter_spec drafter; /* zeroed unless this model is a drafter */
    rope_spec ropes[MODEL_MAX_ROPES];
    layer_spec layers[MODEL_MAX_LAYERS];
} model_spec;

#pragma GCC diagnostic pop

/* These types can describe more than the forward pass computes. This refuses the rest, which would give wrong tokens.
 */
MUST_USE status spec_check(const model_spec *spec);

static inline bool spec_shares_kv(const model_spec *spec, int32_t layer) {
    return spec->layers[layer].mixer.kind == BLOCK_ATTENTION && spec->layers[layer].mixer.attention.shares_kv;
}

/* The layer that stores the keys and values which `layer` reads: itself unless it shares them, and -1 if none does. */
int32_t spec_kv_source(const model_spec *spec, int32_t layer);

/* Where a model's weights are counted, the embedding and the head are blocks too. The layers' blocks follow, in the
 * order in which they run. */
enum { BLOCK_INDEX_EMBEDDING, BLOCK_INDEX_HEAD, BLOCK_INDEX_LAYERS };

static inline int32_t spec_block_count(const model_spec *spec) {
    return BLOCK_INDEX_LAYERS + 2 * spec->layer_count;
}

/* That of the layer's mixer. Its feed-forward block has the next. */
static inline int32_t spec_block_index(int32_t layer) {
    return BLOCK_INDEX_LAYERS + 2 * layer;
}

/* -1 for the embedding and the head. */
static inline int32_t spec_layer_of(int32_t block) {
    return block < BLOCK_INDEX_LAYERS ? -1 : (block - BLOCK_INDEX_LAYERS) / 2;
}

/* Only for a layer's blocks. */
static inline const block_spec *spec_block(const model_spec *spec, int32_t block) {
    const layer_spec *layer = &spec->layers[spec_layer_of(block)];
    return block == spec_block_index(spec_layer_of(block)) ? &layer->mixer : &layer->feed_forward;
}
