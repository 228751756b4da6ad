#include "lib/model/buffers.h"

#include "lib/backend/draw.h"
#include "lib/model/carver.h"

size_t buffers_carve(buffers *out, void *memory, const model_config *config, const shard *part, int32_t world_size,
                     backend_kind kind, const plan_limits *limits) {
    carver from = {.base = memory};
    size_t element = dtype_size(backend_activation_type(kind));
    size_t rows = limits->max_rows, outputs = limits->max_outputs, slots = limits->max_sequences;
    size_t q_width = (size_t)part->q_heads.count * config->head_dim;
    size_t kv_width = (size_t)part->kv_heads.count * config->head_dim;
    size_t vocab_width = (size_t)world_size * part->vocab_width;
    bool alone = world_size == 1;

    out->residual = carve(&from, rows, config->hidden_size, element);
    out->partial = alone ? NULL : carve(&from, rows, config->hidden_size, element);
    out->normed = carve(&from, rows, config->hidden_size, element);
    out->qkv = carve(&from, rows, q_width + 2 * kv_width, element);
    out->attended = carve(&from, rows, q_width, element);
    out->product = carve(&from, rows, MAX_OF(2 * part->mlp_width, config->hidden_size), element);
    out->activated = carve(&from, rows, part->mlp_width, element);
    out->logits = carve(&from, outputs, part->vocab_width, sizeof(float));
    out->gathered = alone ? NULL : carve(&from, outputs, vocab_width, sizeof(float));
    out->rope_frequencies = carve(&from, 1, config->head_dim / 2, sizeof(float));
    out->last_tokens = carve(&from, slots, 1, sizeof(int32_t));
    out->marks = carve(&from, slots, vocab_width, sizeof(uint32_t));
    out->biases = carve(&from, slots, DRAW_BIAS_SLOTS, sizeof(float));
    return from.used_bytes;
}
