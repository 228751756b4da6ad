#include "lib/model/blocks/vocabulary.h"

#include <math.h>

enum { TOKENS, POSITIONS, LAYER_TOKENS, LAYER_PROJECTION, LAYER_NORM };
enum { HEAD_NORM, HEAD_OUTPUT };

static tensor_spec vocabulary_matrix(const char *role, tensor_use use, const model_spec *model) {
    return (tensor_spec){.role = role,
                         .use = use,
                         .rows = {model->vocab_size, "vocabulary size"},
                         .columns = block_hidden_extent(model),
                         .cut = {.rule = CUT_VOCABULARY, .name = "vocabulary rows"},
                         .adaptable = true};
}

/* Every rank has the whole projection, which spares a gather. */
static void declare_layer_inputs(tensor_spec *slots, const model_spec *model) {
    const layer_inputs_spec *spec = &model->layer_inputs;
    tensor_extent all = {model->layer_count * spec->width, "width of all layers' inputs"};
    slots[LAYER_TOKENS] = (tensor_spec){.role = "embedding.layer_tokens",
                                        .use = TENSOR_TABLE,
                                        .rows = {spec->tokens, "vocabulary size of the layers' inputs"},
                                        .columns = all,
                                        .cut.rule = CUT_VOCABULARY};
    slots[LAYER_PROJECTION] = (tensor_spec){.role = "embedding.layer_projection",
                                            .use = TENSOR_LINEAR,
                                            .rows = all,
                                            .columns = block_hidden_extent(model),
                                            .adaptable = true};
    slots[LAYER_NORM] = block_declare_norm("embedding.layer_norm", spec->norm,
                                           (tensor_extent){spec->width, "width of a layer's input"});
}

void embedding_declare(tensor_spec *slots, const model_spec *model) {
    slots[TOKENS] = vocabulary_matrix("embedding.tokens", TENSOR_TABLE, model);
    slots[POSITIONS] = (tensor_spec){.role = "embedding.positions",
                                     .use = TENSOR_ADDEND,
                                     .rows = {model->embedding.positions, "number of positions"},
                                     .columns = block_hidden_extent(model),
                                     .cut.rule = CUT_FIRST_RANK};
    if (model->layer_inputs.width) {
        declare_layer_inputs(slots, model);
    }
}

void head_declare(tensor_spec *slots, const model_spec *model) {
    slots[HEAD_NORM] = block_declare_norm("head.norm", model->head.norm, block_hidden_extent(model));
    slots[HEAD_OUTPUT] = vocabulary_matrix("head.output", TENSOR_LINEAR, model);
    slots[HEAD_OUTPUT].has_bias = model->head.bias;
}

int32_t vocabulary_shard_width(const architecture *model, const shard *part) {
    return shard_rows(part, architecture_head(model)).room;
}

status embedding_run(const network *net, void *out) {
    const weight *weights = net->weights.blocks[BLOCK_INDEX_EMBEDDING].slots;
    embed_op op = {.out = out,
                   .table = weights[TOKENS].matrix,
                   .first_token = net->part.tp_rank * weights[TOKENS].matrix.rows,
                   .scale = net->model->spec.embedding.scale,
                   .last_tokens = net->buffers.last_tokens,
                   .adapters = weights[TOKENS].adapters,
                   .position_table = net->model->spec.embedding.positions ? weights[POSITIONS].matrix.data : NULL};
    TRY(net->interface->embed(net->device, &op));
    return block_sum_ranks(net, out, net->model->spec.hidden_size);
}

/* The model divides the projection by the root of the hidden size before its norm. A norm undoes any scale but for its
 * epsilon, so that is multiplied by the hidden size instead. */
status embedding_run_layer_inputs(const network *net) {
    const model_spec *model = &net->model->spec;
    const layer_inputs_spec *spec = &model->layer_inputs;
    const weight *weights = net->weights.blocks[BLOCK_INDEX_EMBEDDING].slots;
    void *inputs = net->buffers.layer_inputs;
    embed_op lookup = {.out = inputs,
                       .table = weights[LAYER_TOKENS].matrix,
                       .first_token = net->part.tp_rank * weights[LAYER_TOKENS].matrix.rows,
                       .scale = sqrtf((float)spec->width),
                       .last_tokens = net->buffers.last_tokens};
    TRY(net->interface->embed(net->device, &lookup));
    TRY(block_sum_ranks(net, inputs, lookup.table.columns));
    gemm_op projection = {.out.values = net->buffers.wide, .in.values = net->buffers.residual, .epilogue = GEMM_STORE};
    TRY(block_gemm(net, projection, &weights[LAYER_PROJECTION]));
    join_op sum = {.out = inputs,
                   .in = net->buffers.wide,
                   .other = inputs,
                   .width = spec->width,
                   .other_stride = spec->width,
                   .norm = block_norm(spec->norm, &weights[LAYER_NORM]),
                   .join = JOIN_ADD,
                   .scale = (float)M_SQRT1_2,
                   .repeats = model->layer_count};
    sum.norm.epsilon *= (float)model->hidden_size;
    return net->interface->join(net->device, &sum);
}

norm_params head_norm(const network *net) {
    return block_norm(net->model->spec.head.norm, &net->weights.blocks[BLOCK_INDEX_HEAD].slots[HEAD_NORM]);
}

status head_run(const network *net, const void *in, int32_t index) {
    const weight *weights = net->weights.blocks[BLOCK_INDEX_HEAD].slots;
    const head_spec *spec = &net->model->spec.head;
    gemm_op op = {.out.values = net->buffers.logits,
                  .in.values = (void *)in,
                  .norm = head_norm(net),
                  .normed.values = net->buffers.normed.values,
                  .epilogue = GEMM_LOGITS,
                  .logit_scale = spec->logit_scale,
                  .logit_cap = spec->logit_cap};
    return block_gemm(net, op, &weights[HEAD_OUTPUT + index]);
}
