#include "lib/model/blocks/vocabulary.h"

enum { TOKENS, POSITIONS };
enum { HEAD_NORM, HEAD_OUTPUT };

static tensor_spec vocabulary_matrix(const char *role, tensor_use use, const model_spec *model) {
    return (tensor_spec){.role = role,
                         .use = use,
                         .rows = {model->vocab_size, "vocabulary size"},
                         .columns = block_hidden_extent(model),
                         .cut = {.rule = CUT_VOCABULARY, .name = "vocabulary rows"},
                         .adaptable = true};
}

void embedding_declare(tensor_spec *slots, const model_spec *model) {
    slots[TOKENS] = vocabulary_matrix("embedding.tokens", TENSOR_TABLE, model);
    slots[POSITIONS] = (tensor_spec){.role = "embedding.positions",
                                     .use = TENSOR_ADDEND,
                                     .rows = {model->embedding.positions, "number of positions"},
                                     .columns = block_hidden_extent(model),
                                     .cut.rule = CUT_FIRST_RANK};
}

void head_declare(tensor_spec *slots, const model_spec *model) {
    slots[HEAD_NORM] = block_declare_norm("head.norm", model->head.norm, block_hidden_extent(model));
    slots[HEAD_OUTPUT] = vocabulary_matrix("head.output", TENSOR_LINEAR, model);
    slots[HEAD_OUTPUT].has_bias = model->head.bias;
}

int32_t vocabulary_shard_width(const architecture *model, const shard *part) {
    return shard_rows(part, architecture_embedding(model)).room;
}

status embedding_run(const network *net) {
    const weight *weights = net->weights.blocks[BLOCK_INDEX_EMBEDDING].slots;
    embed_op op = {.out = net->buffers.residual,
                   .table = weights[TOKENS].matrix,
                   .first_token = net->part.tp_rank * weights[TOKENS].matrix.rows,
                   .scale = net->model->spec.embedding.scale,
                   .last_tokens = net->buffers.last_tokens,
                   .adapters = weights[TOKENS].adapters,
                   .position_table = weights[POSITIONS].matrix.data};
    return net->interface->embed(net->device, &op);
}

status head_run(const network *net) {
    const weight *weights = net->weights.blocks[BLOCK_INDEX_HEAD].slots;
    const head_spec *spec = &net->model->spec.head;
    gemm_op op = {.out.values = net->buffers.logits,
                  .in.values = net->buffers.residual,
                  .norm = block_norm(spec->norm, &weights[HEAD_NORM]),
                  .normed.values = net->buffers.normed.values,
                  .epilogue = GEMM_LOGITS,
                  .logit_scale = spec->logit_scale,
                  .logit_cap = spec->logit_cap};
    return block_gemm(net, op, &weights[HEAD_OUTPUT]);
}
