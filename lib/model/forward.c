#include "lib/model/forward.h"

#include "lib/model/blocks/layer_end.h"
#include "lib/model/blocks/vocabulary.h"

/* A block that is about to run. */
typedef struct {
    int32_t index;      /* as spec.h counts blocks */
    bool is_normed;     /* the reduce before it has applied its norm, and left the result in `normed` */
    int32_t end;        /* the first block that does not run now, so that the residual before it must be whole */
    const gemm_op *own; /* NULL, or the start of its first GEMM, if that reads something else than the residual */
} block_input;

static const block_spec *spec_of(const network *net, int32_t block) {
    return spec_block(&net->model->spec, block);
}

static const weight *weights_of(const network *net, int32_t block) {
    return net->weights.blocks[block].slots;
}

static void advance(block_input *input, int32_t next, bool is_normed) {
    *input = (block_input){.index = next, .is_normed = is_normed, .end = input->end};
}

/* How many of the drafter's taps are at the start of a layer from `first` up to `end`. */
static int32_t count_taps(const network *net, int32_t first, int32_t end) {
    int32_t count = 0;
    for (int32_t tap = 0; net->reader && tap < net->reader->tap_count; tap++) {
        count += net->reader->taps[tap] >= first && net->reader->taps[tap] < end;
    }
    return count;
}

/* Copies the residual that enters `layer` to wherever the drafter wants it. */
static status tap(const network *net, int32_t layer) {
    int32_t width = net->model->spec.hidden_size;
    for (int32_t index = 0; net->reader && index < net->reader->tap_count; index++) {
        copy_op op = {.out = network_column(net, net->buffers.taps, index * width),
                      .in = net->buffers.residual,
                      .width = width,
                      .out_stride = net->reader->tap_count * width,
                      .in_stride = width};
        TRY(net->reader->taps[index] == layer ? net->interface->copy(net->device, &op) : STATUS_OK);
    }
    return STATUS_OK;
}

static status embed(const network *net) {
    TRY(embedding_run(net, net->buffers.residual));
    return net->buffers.layer_inputs ? embedding_run_layer_inputs(net) : STATUS_OK;
}

/* Only the first stage has the embedding from which the layers' inputs are made, so they travel with the residual. So
 * do the taps, from the first stage that has one. */
static status relay(const network *net, bool receives) {
    const model_spec *spec = &net->model->spec;
    relay_op residual = {net->buffers.residual, spec->hidden_size, receives};
    relay_op inputs = {net->buffers.layer_inputs, spec->layer_count * spec->layer_inputs.width, receives};
    TRY(net->interface->relay(net->device, &residual));
    TRY(inputs.width ? net->interface->relay(net->device, &inputs) : STATUS_OK);
    if (count_taps(net, 0, net->part.layers.first + (receives ? 0 : net->part.layers.count)) == 0) {
        return STATUS_OK;
    }
    relay_op taps = {net->buffers.taps, net->reader->tap_count * spec->hidden_size, receives};
    return net->interface->relay(net->device, &taps);
}

static norm_params norm_before(const network *net, int32_t block) {
    return block_norm(spec_of(net, block)->before, &weights_of(net, block)[SLOT_NORM_BEFORE]);
}

/* Where a reduce leaves a block's normed input. It has codes if a GEMM that reads it takes them: the block's first, or
 * in a parallel layer that of the other block. */
static activation normed_for(const network *net, int32_t block) {
    activation normed = block_activation_for(net->buffers.normed, &weights_of(net, block)[SLOT_FIRST_OWN]);
    if (!normed.codes && net->model->spec.layers[spec_layer_of(block)].parallel) {
        return block_activation_for(net->buffers.normed, &weights_of(net, block + 1)[SLOT_FIRST_OWN]);
    }
    return normed;
}

/* The start of a GEMM that reads a block's input. */
static gemm_op read_input(const network *net, block_input input) {
    if (input.own) {
        return *input.own;
    }
    if (input.is_normed) {
        return (gemm_op){.in = normed_for(net, input.index)};
    }
    return (gemm_op){
        .in.values = net->buffers.residual, .norm = norm_before(net, input.index), .normed = net->buffers.normed};
}

static block_call start_call(const network *net, int32_t block, block_input input) {
    return (block_call){.net = net,
                        .spec = spec_of(net, block),
                        .weights = weights_of(net, block),
                        .layer = spec_layer_of(block),
                        .first = read_input(net, input)};
}

/* Runs a block, whose last GEMM stores its result in `out` or adds it there. */
static status run_block(const network *net, int32_t block, block_input input, void *out, gemm_epilogue epilogue) {
    block_call call = start_call(net, block, input);
    call.last = (gemm_op){.out.values = out, .epilogue = epilogue};
    return block_type_of(call.spec)->run(&call);
}

/* Adds the sum of the ranks' `partial` to the residual, and moves `input` on to the block after `block`.
 *
 * Among several ranks the reduce also applies that block's RMSNorm, which saves a pass, but may leave each rank only a
 * share of the residual. So it does not before a tap, nor at the end, where the relay or the head needs all of it. */
static status add_partial(const network *net, int32_t block, block_input *input) {
    int32_t next = block + 1, layer = spec_layer_of(next);
    bool is_tapped = next == spec_block_index(layer) && count_taps(net, layer, layer + 1) > 0;
    const norm_spec *after = &spec_of(net, block)->after;
    bool norms_next = net->part.tp_size > 1 && after->kind == NORM_NONE && next < input->end && !is_tapped &&
                      spec_of(net, next)->before.kind == NORM_RMS;
    reduce_op op = {.residual = net->buffers.residual,
                    .partial = net->buffers.partial,
                    .width = net->model->spec.hidden_size,
                    .sum_norm = block_norm(*after, &weights_of(net, block)[SLOT_NORM_AFTER])};
    if (norms_next) {
        op.norm = norm_before(net, next);
        op.normed = normed_for(net, next);
    }
    advance(input, next, norms_next);
    return net->interface->reduce(net->device, &op);
}

/* With nothing to sum and no norm after it, the block's own GEMM adds to the residual. */
static status run_in_turn(const network *net, block_input *input) {
    int32_t block = input->index;
    if (net->part.tp_size > 1 || spec_of(net, block)->after.kind != NORM_NONE) {
        TRY(run_block(net, block, *input, net->buffers.partial, GEMM_STORE));
        return add_partial(net, block, input);
    }
    TRY(run_block(net, block, *input, net->buffers.residual, GEMM_ADD));
    advance(input, block + 1, false);
    return STATUS_OK;
}

/* In a parallel layer both blocks read the mixer's input, so the residual must stay as it is until both have run. Their
 * results meet in `partial`, and one reduce serves both. */
static status run_layer(const network *net, int32_t layer, block_input *input) {
    int32_t mixer = spec_block_index(layer), feed_forward = mixer + 1;
    if (net->model->spec.layers[layer].scaled) {
        TRY(run_in_turn(net, input));
        TRY(run_block(net, feed_forward, *input, net->buffers.partial, GEMM_STORE));
        advance(input, feed_forward + 1, false);
        return layer_end_run(net, layer);
    }
    if (!net->model->spec.layers[layer].parallel) {
        TRY(run_in_turn(net, input));
        return run_in_turn(net, input);
    }
    TRY(run_block(net, mixer, *input, net->buffers.partial, GEMM_STORE));
    TRY(run_block(net, feed_forward, *input, net->buffers.partial, GEMM_ADD));
    return add_partial(net, feed_forward, input);
}

sample_op forward_sample_op(const network *net) {
    const buffers *in = &net->buffers;
    return (sample_op){.logits = in->logits,
                       .gathered = in->gathered,
                       .shard_width = vocabulary_shard_width(net->model, &net->part),
                       .vocab_size = net->model->spec.vocab_size,
                       .last_tokens = in->last_tokens,
                       .marks = in->marks,
                       .biases = in->biases,
                       .masks = in->masks,
                       .own_vocab_room = shard_vocabulary_room(&net->part, net->model),
                       .own_masks = in->own_masks};
}

static status sample(const network *net) {
    TRY(head_run(net, net->buffers.residual, 0));
    sample_op op = forward_sample_op(net);
    return net->interface->sample(net->device, &op);
}

static status pool_rows(const network *net) {
    const model_spec *spec = &net->model->spec;
    pooling_op op = {.in = net->buffers.residual,
                     .normed = net->buffers.normed.values,
                     .totals = net->buffers.pooled_totals,
                     .norm = head_norm(net),
                     .width = spec->hidden_size,
                     .mode = (pooling_mode)spec->head.pooling};
    return net->interface->pooling(net->device, &op);
}

status forward_layers(const network *net) {
    int32_t first = net->part.layers.first, end = first + net->part.layers.count;
    block_input input = {.index = spec_block_index(first), .end = spec_block_index(end)};
    TRY(net->part.embeds ? embed(net) : relay(net, true));
    for (int32_t layer = first; layer < end; layer++) {
        TRY(tap(net, layer));
        TRY(run_layer(net, layer, &input));
        net->progress->ticks++;
    }
    return net->part.samples ? tap(net, end) : relay(net, false);
}

status forward_pass(void *context) {
    const network *net = context;
    TRY(forward_layers(net));
    TRY(rank_pools(net->model, &net->part) ? pool_rows(net) : STATUS_OK);
    return rank_samples(net->model, &net->part) ? sample(net) : STATUS_OK;
}

status forward_blocks(const network *net, int32_t first, int32_t end, const gemm_op *own_input) {
    block_input input = {.index = first, .end = end, .own = own_input};
    while (input.index < end) {
        TRY(run_in_turn(net, &input));
    }
    return STATUS_OK;
}

status forward_store(const network *net, int32_t layer, const gemm_op *own_input) {
    int32_t mixer = spec_block_index(layer);
    block_call call = start_call(net, mixer, (block_input){.index = mixer, .own = own_input});
    call.only_stores = true;
    return block_type_of(call.spec)->run(&call);
}
