/* A scene is one operation with its batch and inputs, in host memory and independent of any backend. An outcome is what
 * a backend, or the reference, leaves behind. The main thread owns both. */
#pragma once

#include "lib/backend/backend.h"
#include "lib/backend/kernel_choice.h"
#include "lib/base/str.h"

enum { SCENE_MAX_TENSORS = 28, SCENE_MAX_SEQUENCES = 256, SCENE_MAX_STEPS = 8, SCENE_CARRIERS = 2 };

enum { SCENE_POISON = 0xff }; /* NaN in every type, so that reading a guard or a padding row shows too */

typedef enum {
    AS_ACTIVATION,
    AS_WEIGHT,
    AS_FLOAT,
    AS_INTEGER,
    AS_BYTES,  /* the values are the very bytes that any backend holds; scratch has none, and starts as poison */
    AS_POOL,   /* the values are a pool of adapters with float activations */
    AS_FP8_KV, /* the values are float pages that FP8 holds exactly; a head of NaN stands for garbage */
} storage;

typedef enum { FIXED, PER_ROW, PER_OUTPUT } extent;

typedef enum {
    INPUT,
    SCRATCH, /* undefined afterwards */
    OUTPUT,
    STATE, /* an output in which NaN must stay where the twin has it, and appear nowhere else */
} role;

typedef struct {
    const char *name; /* NULL: the operation is given NULL */
    role role;
    storage storage;
    extent extent;
    size_t count;         /* of elements: for each row or output, or in all if FIXED */
    size_t compare_width; /* errors are judged for each run of this many; 0 for `count` */
    float *values;        /* 32-bit integers if AS_INTEGER */
    size_t cpu_count;     /* of scratch that the CPU needs in another size than the subject; otherwise 0 */
    /* Of the first tensor of some matrices (weights.h), whose pointers here are to the scene's own values. */
    matrix weight;
    int32_t matrices;
} tensor;

typedef struct scene scene;

typedef struct {
    float *values[SCENE_MAX_TENSORS]; /* of outputs and state */
    batch_result *results;
} outcome;

typedef struct {
    const char *name;
    /* Fills in the scene from its shape and variant. */
    void (*build)(scene *self);
    /* `at` holds the tensors' addresses in the backend. */
    status (*call)(const scene *self, const backend_interface *api, backend *device, void *const *at);
    /* Plain double-precision arithmetic, on an outcome that starts as the scene's own values. */
    void (*reference)(const scene *self, outcome *out);
    /* NULL, or takes the place of `call`: it prepares the backend, and runs steps of its own making. */
    status (*play)(const scene *self, const backend_interface *api, backend *device, void *const *at,
                   const backend_limits *limits);
} operation;

extern const operation EMBED, GEMM, CHAIN, ATTEND, WIDE_NORM, REDUCE, FEEDING_REDUCE, SAMPLE, ROUTE, EXPERTS, MIXTURE,
    POOLING, LATENT, JOIN, DELTA, COPY, SPECULATE;
/* Of a scene of SAMPLE, for the samples that are late. */
sample_op sample_op_of(const scene *self, void *const *at);

/* `repeat` sequences (at least one), each `step` positions further along than the one before. */
typedef struct {
    int32_t rows, position, repeat, step;
} sequence_run;

/* Whether the batch is played with nominal positions, and as whose; see settling.h. */
typedef enum { SETTLED, IN_TARGET, IN_DRAFTER } settling_kind;
typedef enum { LOGITS_RANDOM, LOGITS_TIED, LOGITS_FLAT, LOGITS_NOT_FINITE } logit_pattern;
typedef enum { HISTORY_NONE, HISTORY_MIXED, HISTORY_ALL_BANNED } history_pattern;
typedef enum { ROUTES_SPREAD, ROUTES_SKEWED, ROUTES_SAME } route_pattern;
typedef enum { ORDINARY_ROWS, REPEATED_KEYS, SUDDEN_DECAY, HUGE_VALUES, TINY_VALUES } recurrence_pattern;

typedef enum {
    WEIGHTS_BF16,
    WEIGHTS_F16,
    WEIGHTS_F32,
    WEIGHTS_FP8,
    WEIGHTS_FP8_BLOCKS,
    WEIGHTS_INT4,
    WEIGHTS_INT8,
    WEIGHTS_MXFP4,
    WEIGHTS_NVFP4,
} weights_kind;

/* A row of the table of cases. Each operation reads its own fields. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the fields are grouped by meaning */
typedef struct {
    const operation *operation;
    const char *name;
    sequence_run sequences[4];
    int32_t variants; /* of the operation's list, from first_variant on; 0 means one */
    int32_t first_variant;
    bool nan_sequence; /* the second sequence's input is NaN */
    bool gpu_only;     /* slow, and at no border of the CPU's */
    settling_kind settling;
    int32_t steps; /* of SPECULATE */

    int32_t weight_rows, columns;
    weights_kind weights;
    int32_t block_columns; /* where the format lets a matrix choose; 0 means 128 */
    bool zeros, scattered; /* of the integer formats */
    bool quantizes;        /* its input is given codes, or is asked to be quantized in blocks */
    activation_function function;
    bool ungated;    /* GEMM_ACTIVATED takes the place of GEMM_GATED */
    bool layer_norm; /* and LayerNorm that of RMSNorm */
    bool head_bias;
    float scale; /* of an embedding or of logits */
    bool learned_positions;
    float cap;       /* of logits or scores */
    int32_t repeats; /* of a join */

    /* Sequences take turns among `adapters` of them and, with `base`, none. Either field makes a pool. */
    int32_t adapters;
    bool base;
    int32_t rank;  /* 0 for a mixture */
    int32_t parts; /* of a GEMM's stacked matrix; 0 for as many as its variant has */
    /* Most adapters have a vocabulary of their own, with a row for this percentage of the tokens. In a scene of SAMPLE,
     * every other sequence has one that fills the shard. */
    int32_t own_percent;

    /* Of a mixture of experts, whose hidden size is `columns`. Its router's logits follow the pattern in `logits`. */
    routing_rule rule;
    bool choice_bias, expert_scales;
    bool folds_shared, gates_shared, normed_gains; /* only for ROUTE */
    float mean_logit;                              /* with a bias */
    int32_t width;
    int32_t experts_before, experts_after; /* that other ranks hold */
    gate_function gate;
    route_pattern routes;
    bool down_differs; /* it has down_weights, and not `weights` */
    weights_kind down_weights;

    head_layout heads;
    head_layout first_heads; /* if not zeros, those of the pass's other layers, which the limits name first */
    int32_t window, unrotated;
    int32_t tables;     /* of the layer's cache group; 0 means one */
    int32_t groups;     /* how many there are, of which the layer's is the last; 0 means one */
    bool in_full_group; /* although the layer has a window */
    bool head_norm, sinks;
    float rope_scale;
    bool no_rope; /* its frequencies are all zero */
    query_growth growth;
    bool fp8_kv;
    bool uneven_heads; /* their magnitudes differ by many powers of two */
    attend_sources sources;
    bool norms_values, gated;
    bool only_stores, sees_block; /* of either kind of attention, in a drafter's batch */
    bool spaced_blocks;           /* another layer's pages lie between this one's */
    latent_layout latent;
    bool halved_rope; /* of latent attention, whose rope otherwise pairs adjacent elements */

    delta_layout delta;
    recurrence_pattern recurrence;
    int32_t earlier_decodes; /* steps of one row in place, which every sequence takes before the shape's own */
    const char *chain;       /* NULL, or the steps that every sequence takes with tentative rows; see delta.c */
    bool is_one_step;        /* for timing: no step makes its states, and none reads what it saves */

    int32_t vocab_size, shard_width;
    logit_pattern logits;
    history_pattern history;
    bool masked, late;
} shape;

/* Each ends with a NULL operation. */
extern const shape PLAIN_SHAPES[], ADAPTED_SHAPES[], FP8_SHAPES[], FAMILY_SHAPES[], FUNCTION_SHAPES[],
    ATTENTION_SHAPES[], LATENT_SHAPES[], DELTA_SHAPES[], PACKED_SHAPES[], EXPERTS_SHAPES[], DRAFT_SHAPES[],
    TIMED_SHAPES[];

/* The backend whose cases are played. */
typedef struct {
    backend_kind kind;
    bool multiplies_fp8, has_hopper_tiles;
} subject_facts;

struct scene {
    const shape *shape;
    int32_t variant;
    strbuf name;
    strbuf method; /* the kernels that a GPU chooses, for the report of a failure */
    backend_kind subject;
    bool multiplies_fp8, has_hopper_tiles; /* of the subject */
    dtype precision;                       /* in which activations are exact */
    uint64_t random_state;

    batch step;
    int32_t *tokens, *blocks;
    int32_t group_count;
    batch_group groups[BATCH_MAX_GROUPS];
    batch_sequence sequences[SCENE_MAX_SEQUENCES];
    batch_output *outputs;
    int32_t slots;
    /* Of a recurrent layer. Its sequences may use each other's states, so the runner ends a step at each of these rows,
     * which are in no order. Where it cuts a sequence, that goes on through one of the carriers, which are spare
     * states. */
    batch_state states[SCENE_MAX_SEQUENCES];
    int32_t step_ends[SCENE_MAX_STEPS - 1], carriers[SCENE_CARRIERS];

    tensor tensors[SCENE_MAX_TENSORS];
    adapter_site site;                   /* without its pool */
    size_t a_lengths[ADAPTER_MAX_PARTS]; /* of each part, as in pool_layout */
    int32_t adapted_experts;             /* as in pool_layout */
    int32_t max_adapter_rank;
    int vectors; /* 0, or the tensor [slots, columns] into which the runner puts each pooled sequence's vector */
    bool has_results;
    bool is_replayed; /* a GPU plays it twice, since its kernels leave something behind for the next step */
    /* NULL, or is shown the rows of each step, and how many experts the backend says that it touched. It may make what
     * the operation leaves open the same in every outcome. */
    status (*audit)(const scene *self, outcome *out, int32_t first_row, int32_t rows, uint64_t touched_experts);
    /* NULL, or is given a copy of the bytes of tensor `inspected` after the last step. */
    status (*inspect)(const scene *self, backend_kind kind, unsigned char *bytes);
    int inspected;
    double bf16_tolerance; /* of a row's RMS error, relative to its RMS */
    double least_rms;      /* stands in for the RMS of a short row that happens to be small */
    double bytes, flops;   /* the least that the operation moves and computes */
};

/* The batch gets one output for each sequence, shuffled slots, and no blocks. */
void scene_build(scene *self, const shape *from, int32_t variant, subject_facts subject);
void scene_free(scene *self);

/* Adds a tensor full of NaN, or of zeros if AS_INTEGER, and returns its values. */
float *scene_add(scene *self, int index, tensor description);
/* Adds a tensor of values spread evenly around `mean`, and exact in the type that will hold them. */
float *scene_add_random(scene *self, int index, tensor description, float mean, float deviation);
/* Adds a tensor of zeroed bytes, and returns them. */
void *scene_add_bytes(scene *self, int index, tensor description);
void scene_add_scratch(scene *self, int index, const char *name, size_t bytes);
/* If the shape asks for it, fills the second sequence's rows of a tensor with NaN. Returns whether it did. */
bool scene_spoil_sequence(scene *self, int index);
/* Gives an output to every `stride`-th row of a sequence, counting back from its last. */
void scene_spread_outputs(scene *self, int32_t stride);
/* Writes values as scene_add_random makes them. */
void scene_fill(scene *self, float *values, size_t count, dtype type, float mean, float deviation);
const batch_sequence *scene_sequence_of(const scene *self, int32_t row);
int32_t scene_random(scene *self, int32_t bound);
void scene_shuffle(scene *self, int32_t *values, int32_t count);
size_t scene_elements(const scene *self, int index);
dtype scene_type(const scene *self, int index);
weight_format scene_format(const scene *self);
/* The backend's limits, which leave it room to pad the batch. */
int32_t scene_max_sequences(const scene *self);
int32_t scene_max_rows(const scene *self);
/* What a GPU's choice of kernels knows of the step, for an operation on so many rows before any padding. */
step_facts scene_step_facts(const scene *self, int32_t rows);
/* Fills at[SCENE_MAX_TENSORS] with the scene's own values, to make an operation that is only shown to a choice. */
void scene_host_addresses(const scene *self, void **at);

/* Whether the subject quantizes the scene's activations, so that the twin and the reference must too. */
bool scene_quantizes(const scene *self);
/* If the shape quantizes, adds codes for rows of `width` at `index`, and their scales after it. */
void scene_add_codes(scene *self, int index, size_t width);
/* `codes` points to the addresses of those two. A GPU gets them whenever the shape has them, and the CPU only if
 * scene_quantizes. */
activation scene_activation(const scene *self, backend_kind kind, void *values, void *const *codes);
/* Gives each run of `block` values of a row a largest one of its own, and moves the others away from where FP8's
 * rounding changes: far enough that holding them in bf16 after a norm with these gains, or NULL, cannot flip one. */
void scene_clear_of_borders(scene *self, float *row, const float *gains, size_t count, size_t block);

void outcome_start(outcome *self, const scene *from);
void outcome_free(outcome *self);

typedef enum { SAME_BITS, WITHIN_F32, WITHIN_BF16 } strictness;

/* Fails with the first differences. Raises `worst` to the largest error seen, as a share of its bound. */
MUST_USE status outcome_compare(const scene *from, const outcome *actual, const outcome *expected, strictness level,
                                double *worst);

/* One row's vocabulary, for reference_sample. The output says whether the marks and the mask count. */
typedef struct {
    int32_t count;
    uint32_t *marks; /* it counts the sample in these */
    const float *biases;
    const uint32_t *mask;
    const int32_t *token_map; /* or NULL */
} reference_sampler;

/* By sorting. The logits are finite. */
int32_t reference_sample(const reference_sampler *self, const float *logits, const batch_output *output);
/* out = norm ? RMSNorm(in) * norm : in */
void reference_norm(double *out, const float *in, const float *norm, size_t count, double epsilon);
/* `bias` may be NULL. */
void reference_layer_norm(double *out, const float *in, const float *gains, const float *bias, size_t count,
                          double epsilon);
/* The nearest value of a type, from its definition and not from dtype_convert. */
double reference_round(double value, dtype type);
double reference_activation(double x, activation_function function);
/* cap * tanh(value / cap), or the value itself for a cap of 0. */
double reference_cap(double value, double cap);
double reference_dot(const double *input, const float *weights, size_t count);
/* To FP8, under the row's own scale. `out` may be `input`. */
void reference_quantize_row(double *out, const double *input, size_t count);
/* The same with a scale for each block of 128. */
void reference_quantize_blocks(double *out, const double *input, size_t count);
