/* What a device must do for the model: hold memory, run the operations of a step, and reach the other ranks.
 *
 * One thread opens a backend and makes every call but `collect` and `upload`, which may each have another. Work
 * takes effect in the order of the calls. Calls marked collective must be made alike by every rank. */
#pragma once

#include <stddef.h>

#include "lib/backend/batch.h"
#include "lib/backend/collective.h"
#include "lib/backend/delta.h"
#include "lib/backend/embed.h"
#include "lib/backend/experts.h"
#include "lib/backend/join.h"
#include "lib/backend/latent.h"
#include "lib/backend/operations.h"
#include "lib/backend/pooling.h"
#include "lib/base/log.h"
#include "lib/base/status.h"

enum {
    BACKEND_ABI = 15,            /* changes with anything that a separately built backend sees */
    BACKEND_STEPS_IN_FLIGHT = 2, /* submitted and not yet collected */
    BACKEND_PIECE_BYTES = 8 << 20,
    BACKEND_MAX_DEVICES = 64,
};

typedef enum { BACKEND_CPU, BACKEND_CUDA } backend_kind;

typedef struct backend backend;

/* What the daemon lends a backend. The two calls are collective, block, and serve only during start-up. */
typedef struct {
    void *context;
    void (*log)(log_level level, const char *format, ...) PRINTF_LIKE(2, 3);
    /* Both span the ranks of all stages, numbered as by backend_world_rank.
     * all[rank * bytes ...] receives each rank's `mine`. */
    status (*all_gather)(void *context, void *all, const void *mine, size_t bytes);
    /* sockets[rank] becomes a connected, blocking stream to each other rank, and -1 for this one. The backend closes
     * them. */
    status (*connect_peers)(void *context, int *sockets);
} backend_host;

/* How GPUs make small collectives: over each other's memory, by NCCL, or by whichever is faster at each size. */
typedef enum { COLLECTIVES_AUTO, COLLECTIVES_NCCL, COLLECTIVES_PEER } collectives_choice;

typedef struct {
    int32_t tp_rank, tp_size;    /* within the pipeline stage, whose ranks share out each of its layers */
    int32_t stage, later_stages; /* how many come before this one, and after it */
    int32_t node;                /* ranks with the same one run on one machine */
    collectives_choice collectives;
    int32_t peer_timeout_ms; /* how long a kernel waits for another rank before the step fails; 0 for a minute */
    int32_t device;          /* the GPU's ordinal */
    int32_t ranks_on_device; /* this one included; CPU ranks of a node all share one device */
    /* 0, or the `peer_sizes` of the world that this one replaces. Peer memory and NCCL round a sum differently, so a
     * recovered world keeps that choice instead of timing them again. The same on every rank. */
    uint32_t peer_sizes;
    backend_host host;
} backend_options;

static inline int32_t backend_world_rank(const backend_options *options) {
    return options->stage * options->tp_size + options->tp_rank;
}

static inline int32_t backend_world_size(const backend_options *options) {
    return (options->stage + 1 + options->later_stages) * options->tp_size;
}

typedef struct {
    char name[96];
    size_t free_bytes, total_bytes;
    bool unified_memory; /* a GPU whose memory is the host's; the two sizes are then the host's too */
    bool multiplies_fp8; /* it has a GEMM for FP8 weights and activations; elsewhere an activation's codes are unused */
    bool has_hopper_tiles; /* only from `describe`: as the choices of kernels are told */
    bool peer_collectives; /* only from `describe`: some reduces go over the other ranks' memory */
    uint32_t peer_sizes;  /* only from `describe`: which sizes of which collectives do, in the backend's own encoding */
    uint64_t peer_access; /* only from `list_devices`: a bit for each other device whose memory it can reach */
} backend_device;

/* As the libraries number them; 0 for one that is absent. */
typedef struct {
    int32_t driver; /* the newest CUDA that it supports */
    int32_t runtime, collectives;
} backend_versions;

/* Calls the operations for one of the drafter's batches, whose `pass` is given. The same number must always make the
 * same calls: a backend may capture them once and replay them. */
typedef status drafter_pass(void *context, int32_t pass);

/* What `prepare` is told about drafts. All zeros if no step has any. */
typedef struct {
    /* As in the target's sample_op. They are NULL before the last stage, where a draft is a row like any other. */
    int32_t *last_tokens;
    uint32_t *marks;
    int32_t slot_marks; /* tp_size * shard_width */
    /* The rest is all zeros without a drafter. */
    int32_t pass_count; /* its batches' `pass` is below this */
    drafter_pass *pass;
    void *context;
    head_layout heads, other_heads; /* as in backend_limits. Its layers are all in cache groups without a window */
    latent_layout latent;
    /* With recurrent layers, each batch that runs them has `states`. Either all of its sequences are `after_accepted`,
     * or none is. If they are, they save nothing, and `kept` grows by this step's count alone: they start from what an
     * earlier batch of the step saved, which has moved already. */
    delta_layout delta;
    int32_t block_rows; /* the most that a sequence has in a batch with `sees_block` */
} drafting_setup;

typedef struct {
    int32_t max_sequences, max_rows, max_outputs; /* of any one batch, the drafter's too */
    int32_t max_blocks;                           /* in one batch's `blocks` */
    head_layout heads;
    int32_t max_adapter_rank; /* 0 without a pool of adapters */
    bool has_experts;         /* so that a step whose adapters all spare them is worth preparing for */
    int32_t vector_width;     /* 0 for a pass without `pooling`, whose batches have no pooled sequence */
    int32_t group_count;      /* of the KV cache; 0 for a pass without attention */
    batch_group groups[BATCH_MAX_GROUPS];
    /* Each of these is all zeros for a pass without such layers, as is `heads`. */
    head_layout other_heads; /* of the layers whose heads differ from `heads`; no pass has a third kind */
    latent_layout latent;
    delta_layout delta;
    drafting_setup drafting;
} backend_limits;

/* A part of the weights, of at most BACKEND_PIECE_BYTES. */
typedef struct {
    void *to;
    size_t bytes;
} backend_piece;

/* Fills all of `buffer`, in host memory, with piece `index`. Several threads call it at once. */
typedef status backend_reader(void *context, size_t index, void *buffer);

/* Calls a step's operations. It must make the same calls every time: a backend may capture them once and replay them.
 */
typedef status backend_pass(void *context);

typedef struct {
    int32_t abi;
    backend_kind kind;
    /* The collective library's version, on which ranks must agree; 0 if there is none. */
    int32_t (*collectives_version)(void);
    /* Only of the CUDA backend. It needs no GPU. */
    backend_versions (*versions)(void);
    /* Lists up to BACKEND_MAX_DEVICES. Finding none is an error that says why. */
    status (*list_devices)(backend_device *devices, int32_t *count);

    /* Collective: takes the device, and proves that the ranks reach each other. */
    status (*open)(backend **out, const backend_options *options);
    /* Also frees what `allocate` gave. Every step has been collected. */
    void (*close)(backend *self);
    status (*describe)(backend *self, backend_device *out);

    /* Zeroed, and aligned to BACKEND_ALIGN_BYTES. */
    status (*allocate)(backend *self, void **out, size_t bytes);
    /* Collective, with the same size on each rank of a stage: a zeroed buffer for what `reduce`, `sample` and `relay`
     * exchange, registered with the collective library. It is a returned one if one fits; making a new one is refused
     * once a step has been submitted. */
    status (*take_buffer)(backend *self, void **out, size_t bytes);
    void (*return_buffer)(backend *self, void *buffer);
    /* Reads the pieces in parallel, and returns when all are in place. */
    status (*load)(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context);
    /* Once for each quantized matrix, when all of its arrays are loaded and before any GEMM reads it: puts it, and the
     * `count` - 1 that follow it as by matrix_at, into the order that the backend's kernels read, in place. */
    status (*arrange)(backend *self, const matrix *first, int32_t count);
    /* `from` may be reused at once; steps that were submitted earlier still see the old bytes. */
    status (*write)(backend *self, void *to, const void *from, size_t bytes);
    /* Beside the steps, and without delaying them: no step in flight may touch `to`. Returns when it is in place. */
    status (*upload)(backend *self, void *to, const void *from, size_t bytes);
    /* Waits for all earlier work. */
    status (*read)(backend *self, void *to, const void *from, size_t bytes);

    /* Collective, between steps: sets the pass that every later step runs, and may capture it or run it on padding.
     * After this, a step allocates nothing, unless it is the first of its shape to have drafts or a drafter. */
    status (*prepare)(backend *self, const backend_limits *limits, backend_pass *pass, void *context);
    /* Collective: runs the pass on a batch of at least one row. It may return before the work is done. */
    status (*submit)(backend *self, const batch *step);
    /* Completes the step just submitted, if that samples late, and is given the same batch and the pass's `op`. Only
     * `write` may come between the two, and only the batch's `caps` may have changed. */
    status (*sample_late)(backend *self, const batch *step, const sample_op *op);
    /* Waits for the oldest step that is completely submitted, and gives its results, one for each output, or none
     * before the last stage. They stay valid until the second `submit` after that step's own. */
    status (*collect)(backend *self, const batch_result **results, int32_t *count);
    /* For the thread that collects: how many different experts each `route` of the target chose, summed over all
     * collected steps. */
    uint64_t (*touched_experts)(backend *self);
    /* Likewise: [pooled sequences, vector_width] of the step that was collected last, valid as long as its results. */
    const float *(*vectors)(backend *self);
    /* Likewise: one for each sequence of the target, if that step checked or proposed any draft. Otherwise, and before
     * the last stage, the count is 0. */
    const batch_outcome *(*outcomes)(backend *self, int32_t *count);

    /* Collective, within the pass or between steps. It may return before the work is done, which `read` waits for. */
    status (*collective)(backend *self, const collective_op *op);

    /* Only within a pass. GEMM_LOGITS and `sample` do nothing for a batch without outputs. */
    status (*embed)(backend *self, const embed_op *op);
    status (*gemm)(backend *self, const gemm_op *op);
    status (*quantize)(backend *self, const quantize_op *op);
    status (*wide_norm)(backend *self, const wide_norm_op *op);
    status (*attend)(backend *self, const attend_op *op);
    status (*latent)(backend *self, const latent_op *op);
    status (*delta)(backend *self, const delta_op *op);
    status (*join)(backend *self, const join_op *op);
    status (*copy)(backend *self, const copy_op *op);
    /* Whether this step should run a shared expert as one more routed one, if the two lie and work alike. */
    bool (*folds_shared_expert)(const backend *self, bool is_gated);
    status (*route)(backend *self, const route_op *op);
    status (*experts)(backend *self, const experts_op *op);
    status (*reduce)(backend *self, const reduce_op *op);
    status (*relay)(backend *self, const relay_op *op);
    status (*pooling)(backend *self, const pooling_op *op);
    status (*sample)(backend *self, const sample_op *op);
} backend_interface;

/* The CPU backend is linked in. The CUDA backend is a shared object, so that the daemon starts without NVIDIA's
 * libraries; if it cannot be loaded, the error says what is missing. */
MUST_USE status backend_find(const backend_interface **out, backend_kind kind);

const char *backend_name(backend_kind kind);
/* The type of activations, norms, biases and KV. */
dtype backend_activation_type(backend_kind kind);
/* The format in which a matrix is held, given the type in which the checkpoint stores it unquantized. */
weight_format backend_weight_format(backend_kind kind, dtype stored);
/* What a GEMM needs as its `weight_scratch`. `input_has_codes` is true only on a device with `multiplies_fp8`. */
size_t backend_weight_scratch_bytes(backend_kind kind, const matrix *weight, bool input_has_codes);
size_t backend_block_scratch_bytes(backend_kind kind, int32_t max_rows, int32_t columns);
size_t backend_experts_scratch_bytes(backend_kind kind, const experts_shape *shape);
/* The pieces of one layer's state, and the scratch of a delta_op. */
int32_t backend_delta_pieces(backend_kind kind, const delta_layout *heads);
size_t backend_delta_scratch_bytes(backend_kind kind, const delta_layout *heads, int32_t max_rows);
/* Fails, naming the sizes that work, if the backend has no kernel for heads of this size. */
MUST_USE status backend_check_delta(backend_kind kind, const delta_layout *heads);
/* These fail, naming the sizes that work, if the backend has no attention kernel for this one. */
MUST_USE status backend_check_head_dim(backend_kind kind, int32_t head_dim);
MUST_USE status backend_check_capped_head_dim(backend_kind kind, int32_t head_dim);
