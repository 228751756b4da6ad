/* Queues steps, in the order that drafts.h gives. A batch that only decodes, with or without drafts, replays a CUDA
 * graph, and so does each short batch of the drafter. Any other is long enough to hide its launches. Settling and
 * accepting are launched between the graphs, so a step without them replays the same graph as one with them. */
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

/* Beyond this, too, a step hides its launches. */
enum { MAX_CAPTURED_ROWS = 1024 };

_Static_assert((int)DECODE_MAX_ROWS <= (int)DELTA_SHORT_ROWS, "a bucket has no long runs");

/* 1, 2, 4, 8, 16, 24, 32, 48, 64, then by 32 to 512, then by 64. */
static int32_t next_bucket(int32_t rows) {
    return rows + (rows < 16 ? rows : rows < 32 ? 8 : rows < 64 ? 16 : rows < 512 ? 32 : 64);
}

static int32_t bucket_of(int32_t count, int32_t most) {
    int32_t bucket = count > 0;
    while (bucket < count) {
        bucket = next_bucket(bucket);
    }
    return MIN_OF(bucket, most);
}

static step_slot *latest_slot(step_state *steps) {
    return &steps->slots[(steps->submitted - 1) % BACKEND_STEPS_IN_FLIGHT];
}

/* `arrays` are on the device. */
static device_batch view_of(const step_state *steps, const packed_batch *packed, char *arrays) {
    device_batch view = staging_view(arrays, steps->step_memory + steps->anchor, packed->shape);
    view.is_drafters = packed->key.pass != TARGET_PASS;
    view.drafts = steps->drafts;
    return view;
}

/* The operations work on this batch from here on. */
static void take_batch(step_state *steps, const packed_batch *packed) {
    char *arrays = packed->key.pass == TARGET_PASS ? steps->step_memory + packed->offset : steps->drafter_memory;
    char *staged = latest_slot(steps)->staged;
    steps->batch = view_of(steps, packed, arrays);
    steps->on_host = staging_view(staged + packed->offset, staged + steps->anchor, packed->shape);
    steps->recurrent = staging_view_recurrent(arrays, packed->shape);
    steps->pass_number = packed->key.pass;
    steps->is_brief = packed->key.is_brief;
}

/* A backend_pass, whose context is the backend. */
static status queue_pass(void *context) {
    backend *self = context;
    const drafting_setup *drafting = &self->steps.staging.limits.drafting;
    if (self->steps.pass_number != TARGET_PASS) {
        return drafting->pass(drafting->context, self->steps.pass_number);
    }
    TRY(self->steps.pass(self->steps.context));
    return count_touched_experts(self);
}

/* Runs are settled in place, so a drafter's are first copied to where its graphs find them.
 *
 * The rows of a batch that resumes move by the counts of two steps, but its states only by this step's. That is how
 * the target's next step will move, so the runs are settled on their own, as in a batch of that step. */
static status settle(backend *self, const packed_batch *packed) {
    step_state *steps = &self->steps;
    char *arrays = steps->step_memory + packed->offset;
    device_batch nominal = view_of(steps, packed, arrays);
    size_t start = staging_recurrent_offset(packed->shape), end = staging_bytes(packed->shape);
    if (nominal.is_drafters && end > start) {
        CUDA_TRY(cudaMemcpyAsync(steps->drafter_memory + start, arrays + start, end - start, cudaMemcpyDeviceToDevice,
                                 self->queue.stream));
    }
    CUDA_TRY(
        launch_settle(&steps->batch, &nominal, packed->resumes ? &(delta_work){0} : &steps->recurrent, &self->queue));
    if (packed->resumes) {
        device_batch next = {
            .sequences = staging_view_next(arrays, packed->shape), .rows = nominal.rows, .drafts = steps->drafts};
        CUDA_TRY(launch_settle(&next, &next, &steps->recurrent, &self->queue));
    }
    return STATUS_OK;
}

static status run_batch(backend *self, const packed_batch *packed, bool settles) {
    step_state *steps = &self->steps;
    take_batch(steps, packed);
    TRY(settles ? settle(self, packed) : STATUS_OK);
    if (!packed->has_graph) {
        return queue_pass(self);
    }
    cudaGraphExec_t graph;
    TRY(graphs_get(self, &graph, &packed->key, queue_pass));
    CUDA_TRY(cudaGraphLaunch(graph, self->queue.stream));
    return STATUS_OK;
}

/* Copies the staged step to the device, from `offset` on. */
static status upload(backend *self, const batch *step, size_t offset) {
    step_state *steps = &self->steps;
    const step_slot *slot = latest_slot(steps);
    staging_pack_shared(slot->staged + steps->anchor, step, slot->report);
    CUDA_TRY(cudaMemcpyAsync(steps->step_memory + offset, slot->staged + offset,
                             steps->anchor - offset + staging_shared_bytes(step->block_count), cudaMemcpyHostToDevice,
                             self->queue.stream));
    return STATUS_OK;
}

static staging_bucket decode_bucket(int32_t rows, adapted_matrices adapts) {
    return (staging_bucket){.sequences = rows, .rows = rows, .outputs = rows, .adapts = adapts};
}

static packed_batch place_decodes(const step_state *steps, int32_t rows, adapted_matrices adapts, bool is_brief) {
    packed_batch packed = {.key = {TARGET_PASS, decode_bucket(rows, adapts), is_brief}};
    packed.shape = staging_bucket_shape(&steps->staging, packed.key.bucket);
    packed.offset = steps->anchor - staging_bytes(packed.shape);
    return packed;
}

/* Loads the kernels and lets NCCL connect, which must not wait for a capture or for the first request. */
static status run_on_padding(backend *self, int32_t rows) {
    step_state *steps = &self->steps;
    packed_batch packed = place_decodes(steps, rows, ADAPTS_NOTHING, false);
    staging_pack(&steps->staging, latest_slot(steps)->staged + packed.offset, packed.shape, &(batch){0});
    TRY(upload(self, &(batch){0}, packed.offset));
    TRY(run_batch(self, &packed, false));
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

static status capture_decodes(backend *self, int32_t rows, adapted_matrices adapts, bool is_brief) {
    packed_batch packed = place_decodes(&self->steps, rows, adapts, is_brief);
    take_batch(&self->steps, &packed);
    cudaGraphExec_t graph;
    return graphs_get(self, &graph, &packed.key, queue_pass);
}

static status capture_buckets(backend *self, int32_t most_rows) {
    const backend_limits *limits = &self->steps.staging.limits;
    TRY(most_rows > 0 && self->steps.brief_context > 0 ? capture_decodes(self, 1, ADAPTS_NOTHING, true) : STATUS_OK);
    for (int32_t rows = 1, last = 0; last < most_rows; rows = next_bucket(rows)) {
        last = MIN_OF(rows, most_rows);
        TRY(capture_decodes(self, last, ADAPTS_NOTHING, false));
        if (limits->max_adapter_rank) {
            TRY(capture_decodes(self, last, ADAPTS_ANYTHING, false));
            TRY(limits->has_experts ? capture_decodes(self, last, ADAPTS_ALL_BUT_EXPERTS, false) : STATUS_OK);
        }
    }
    return STATUS_OK;
}

/* `out` points to a pointer. */
static status allocate_zeros(backend *self, void *out, size_t bytes) {
    void **memory = out;
    if (bytes) {
        CUDA_TRY(cudaMalloc(memory, bytes));
        VEC_PUSH(&self->steps.allocations, *memory);
        CUDA_TRY(cudaMemsetAsync(*memory, 0, bytes, self->queue.stream));
    }
    return STATUS_OK;
}

/* Layers attend one after another, so all groups share the scratch, and the drafter does too. */
static status allocate_attention_memory(backend *self, attention_room target, attention_room drafter) {
    step_state *steps = &self->steps;
    staging_shape of_target = staging_largest_shape(&steps->staging);
    staging_shape of_drafter = staging_largest_shape(&steps->drafter_staging);
    size_t floats = 0, arrivals = 0;
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        size_t items = of_target.attention[group].items, drafter_items = of_drafter.attention[group].items;
        floats = MAX_OF(floats, MAX_OF(items * target.item_floats, drafter_items * drafter.item_floats));
        arrivals = MAX_OF(arrivals, MAX_OF(items * target.item_arrivals, drafter_items * drafter.item_arrivals));
    }
    TRY(allocate_zeros(self, &steps->scratch.partials, floats * sizeof(float)));
    TRY(allocate_zeros(self, &steps->scratch.arrivals, arrivals * sizeof(uint32_t)));
    return allocate_zeros(self, &steps->zero_frequencies,
                          MAX_OF(target.head_dim, drafter.head_dim) / 2 * sizeof(float));
}

static status allocate_draft_memory(backend *self, size_t drafter_bytes) {
    step_state *steps = &self->steps;
    const backend_limits *limits = &steps->staging.limits;
    steps->drafts = (draft_memory){.last_tokens = limits->drafting.last_tokens,
                                   .marks = limits->drafting.marks,
                                   .slot_marks = limits->drafting.slot_marks};
    TRY(allocate_zeros(self, &steps->drafts.slots, limits->max_sequences * sizeof(slot_drafts)));
    TRY(allocate_zeros(self, &steps->drafts.tokens, limits->max_rows * sizeof(int32_t)));
    TRY(allocate_zeros(self, &steps->drafts.samples, limits->max_rows * sizeof(int32_t)));
    TRY(allocate_zeros(self, &steps->caps, limits->max_sequences * sizeof(int32_t)));
    return allocate_zeros(self, &steps->drafter_memory, drafter_bytes);
}

static status allocate_step_memory(backend *self) {
    step_state *steps = &self->steps;
    const backend_limits *limits = &steps->staging.limits;
    size_t drafter_bytes = staging_bytes(staging_largest_shape(&steps->drafter_staging)), rows = limits->max_rows;
    steps->anchor = BATCH_MAX_DRAFTER_BATCHES * drafter_bytes + staging_bytes(staging_largest_shape(&steps->staging));
    size_t step_bytes = steps->anchor + staging_shared_bytes(limits->max_blocks);
    steps->shrunk.max_rank = ROUND_UP(limits->max_adapter_rank, ADAPTER_RANK_MULTIPLE);
    size_t shrunk = MAX_OF(rows, SHRINK_SPLIT_ROWS) * ADAPTER_MAX_PARTS * steps->shrunk.max_rank;
    TRY(allocate_zeros(self, &steps->step_memory, step_bytes));
    TRY(allocate_draft_memory(self, drafter_bytes));
    TRY(allocate_zeros(self, &steps->shrunk.values, shrunk * sizeof(float)));
    TRY(allocate_zeros(self, &steps->terms, shrunk ? MAX_ROW_TERMS * sizeof(row_term) : 0));
    size_t packets = MIN_OF(rows, FUSED_ROUTE_ROWS) * EXPERTS_MAX_COUNT;
    TRY(allocate_zeros(self, &steps->routes.packets, packets * sizeof(uint32_t)));
    TRY(allocate_zeros(self, &steps->routes.touched, (size_t)(COUNTED_ROUTES + 1) * EXPERTS_MAX_COUNT));
    TRY(allocate_zeros(self, &steps->routes.touched_total, sizeof(uint64_t)));
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        step_report *report = &slot->report;
        CUDA_TRY(cudaMallocHost((void **)&slot->staged, step_bytes));
        CUDA_TRY(cudaMallocHost((void **)&report->results, MAX_OF(limits->max_outputs, 1) * sizeof *report->results));
        CUDA_TRY(cudaMallocHost((void **)&report->outcomes, limits->max_sequences * sizeof *report->outcomes));
        CUDA_TRY(cudaMallocHost((void **)&report->touched_experts, sizeof *report->touched_experts));
        *report->touched_experts = 0;
        CUDA_TRY(cudaEventCreateWithFlags(&slot->done, cudaEventBlockingSync | cudaEventDisableTiming));
    }
    return STATUS_OK;
}

static status allocate_pooling_memory(backend *self) {
    step_state *steps = &self->steps;
    size_t sequences = steps->staging.limits.max_sequences, width = steps->staging.limits.vector_width;
    TRY(allocate_zeros(self, &steps->pooled_runs, sequences * sizeof(pooled_run)));
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        CUDA_TRY(cudaMallocHost((void **)&slot->staged_runs, sequences * sizeof(pooled_run)));
        CUDA_TRY(cudaMallocHost((void **)&slot->vectors, sequences * width * sizeof(float)));
    }
    return STATUS_OK;
}

/* All zeros without a drafter. */
static backend_limits drafter_limits_of(const backend_limits *target) {
    const drafting_setup *drafting = &target->drafting;
    if (!drafting->pass_count) {
        return (backend_limits){0};
    }
    backend_limits limits = *target;
    limits.heads = drafting->heads;
    limits.other_heads = drafting->other_heads;
    limits.latent = drafting->latent;
    limits.delta = drafting->delta;
    limits.max_adapter_rank = 0;
    limits.group_count = drafting->heads.group || drafting->latent.heads ? limits.group_count : 0;
    return limits;
}

static attention_room start_staging(const backend *self, staging *out, const backend_limits *limits, bool is_drafters) {
    /* Ranks that share a GPU run at once under MPS, and each would fill it with blocks that have no work. */
    int32_t multiprocessors =
        MAX_OF(self->properties.multiProcessorCount / MAX_OF(self->options.ranks_on_device, 1), 1);
    attention_room room = (limits->latent.heads ? latent_room_for : attention_room_for)(limits, multiprocessors);
    staging_init(out, limits, is_drafters, room.wave_items);
    return room;
}

status steps_prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context) {
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    steps_close(self);
    self->steps = (step_state){.pass = pass, .context = context};
    backend_limits drafter_limits = drafter_limits_of(limits);
    attention_room target = start_staging(self, &self->steps.staging, limits, false);
    attention_room drafter = start_staging(self, &self->steps.drafter_staging, &drafter_limits, true);
    self->steps.brief_context = target.brief_context;
    self->steps.drafter_brief_context = drafter.brief_context;
    TRY(allocate_attention_memory(self, target, drafter));
    TRY(allocate_step_memory(self));
    TRY(limits->vector_width ? allocate_pooling_memory(self) : STATUS_OK);

    int32_t most =
        MIN_OF(MIN_OF(limits->max_sequences, limits->max_rows), MIN_OF(limits->max_outputs, MAX_CAPTURED_ROWS));
    self->steps.most_decodes = most;
    if (most > 0) {
        TRY(run_on_padding(self, 1));
        TRY(run_on_padding(self, most));
        TRY(self->uses_peers ? peers_check(self) : STATUS_OK);
    }
    /* On a shared GPU, the times would be those of the other ranks' work. */
    matmul_allow_timing(self, self->options.ranks_on_device == 1);
    TRY(capture_buckets(self, most));
    matmul_allow_timing(self, false);
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

/* Sets pooled_count. It queues nothing for a batch without pooled sequences. */
static status upload_pooled_runs(backend *self, step_slot *slot, const batch *step) {
    step_state *steps = &self->steps;
    steps->pooled_count = 0;
    for (int32_t i = 0; slot->staged_runs && i < step->sequence_count; i++) {
        const batch_sequence *in = &step->sequences[i];
        if (in->pooled) {
            slot->staged_runs[steps->pooled_count++] = (pooled_run){in->slot, in->position, in->first_row, in->rows};
        }
    }
    if (steps->pooled_count) {
        CUDA_TRY(cudaMemcpyAsync(steps->pooled_runs, slot->staged_runs, steps->pooled_count * sizeof(pooled_run),
                                 cudaMemcpyHostToDevice, self->queue.stream));
    }
    return STATUS_OK;
}

/* Returns whether the batch, which was planned last, replays a graph. Stages relay the padding rows too, so nothing
 * that differs between them may decide this. Only the last knows of pooled sequences, but those lack outputs. */
static bool choose_bucket(const step_state *steps, staging_bucket *out, const staging *planned, const batch *step) {
    const backend_limits *limits = &planned->limits;
    bool only_decodes = planned->is_drafters || (step->output_count == step->rows && !steps->pooled_count);
    if (!only_decodes || !attention_has_only_items(step) || planned->shape.has_own_vocabulary) {
        return false;
    }
    if (!planned->is_drafters && !planned->has_drafts) {
        *out = decode_bucket(bucket_of(step->rows, steps->most_decodes), planned->adapts);
        return step->sequence_count == step->rows && step->rows <= out->rows;
    }
    *out = (staging_bucket){.sequences = bucket_of(step->sequence_count, limits->max_sequences),
                            .rows = bucket_of(step->rows, limits->max_rows),
                            .outputs = bucket_of(step->output_count, limits->max_outputs),
                            .has_several_rows = step->rows > step->sequence_count,
                            .marks_drafts = planned->shape.marks_drafts,
                            .adapts = planned->adapts};
    return step->rows <= MAX_CAPTURED_ROWS;
}

/* Plans a batch, and packs it into the staged step so that its arrays end at `end`. */
static packed_batch pack_batch(step_state *steps, const batch *step, int32_t pass, size_t end) {
    staging *planned = pass == TARGET_PASS ? &steps->staging : &steps->drafter_staging;
    staging_plan(planned, step);
    const batch_sequence *first = step->sequences;
    int32_t farthest = first->position + first->unsettled + (first->after_accepted ? BATCH_MAX_DRAFTS : 0);
    int32_t brief_context = pass == TARGET_PASS ? steps->brief_context : steps->drafter_brief_context;
    packed_batch packed = {.key.pass = pass, .resumes = first->after_accepted && planned->shape.next_sequences};
    packed.has_graph = choose_bucket(steps, &packed.key.bucket, planned, step);
    packed.key.is_brief = step->rows == 1 && farthest < brief_context && planned->adapts == ADAPTS_NOTHING;
    packed.shape = packed.has_graph ? staging_bucket_shape(planned, packed.key.bucket) : planned->shape;
    packed.offset = end - staging_bytes(packed.shape);
    staging_pack(planned, latest_slot(steps)->staged + packed.offset, packed.shape, step);
    return packed;
}

/* All that follows the samples. */
static status finish_step(backend *self, const batch *step) {
    step_state *steps = &self->steps;
    bool is_capped = step->samples_late && steps->needs.checks;
    TRY(is_capped ? memory_write(self, steps->caps, step->caps, step->sequence_count * sizeof *step->caps) : STATUS_OK);
    if (steps->needs.accepts) {
        CUDA_TRY(launch_accept(&steps->batch, is_capped ? steps->caps : NULL, &self->queue));
    }
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        TRY(run_batch(self, &steps->drafter_batches[i], true));
    }
    CUDA_TRY(cudaEventRecord(latest_slot(steps)->done, self->queue.stream));
    return STATUS_OK;
}

status steps_submit(backend *self, const batch *step) {
    step_state *steps = &self->steps;
    TRY(step_check(&steps->staging.limits, step));
    steps->submitted++;
    steps->needs = drafts_needs_of(&steps->staging.limits, step);
    step_slot *slot = latest_slot(steps);
    slot->result_count = self->options.later_stages ? 0 : step->output_count;
    slot->outcome_count = steps->needs.reports ? step->sequence_count : 0;
    TRY(upload_pooled_runs(self, slot, step));
    packed_batch target = pack_batch(steps, step, TARGET_PASS, steps->anchor);
    size_t offset = target.offset;
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        const batch *next = &step->drafter_batches[i];
        steps->drafter_batches[i] = pack_batch(steps, next, next->pass, offset);
        offset = steps->drafter_batches[i].offset;
    }
    TRY(upload(self, step, offset));
    TRY(run_batch(self, &target, steps->needs.settles));
    return step->samples_late ? STATUS_OK : finish_step(self, step);
}

status steps_sample_late(backend *self, const batch *step, const sample_op *op) {
    self->queue.after_collective = true;
    TRY(sample_outputs(self, op, true));
    return finish_step(self, step);
}

status steps_collect(backend *self, const batch_result **results, int32_t *count) {
    const step_slot *slot = &self->steps.slots[self->steps.collected++ % BACKEND_STEPS_IN_FLIGHT];
    CUDA_TRY(cudaSetDevice(self->options.device));
    TRY(cuda_check(cudaEventSynchronize(slot->done), "running a step"));
    self->steps.touched_experts = *slot->report.touched_experts;
    *results = slot->report.results;
    *count = slot->result_count;
    return self->uses_peers ? peers_check(self) : STATUS_OK;
}

uint64_t steps_touched_experts(backend *self) {
    return self->steps.touched_experts;
}

const float *steps_vectors(backend *self) {
    return self->steps.slots[(self->steps.collected - 1) % BACKEND_STEPS_IN_FLIGHT].vectors;
}

const batch_outcome *steps_outcomes(backend *self, int32_t *count) {
    const step_slot *slot = &self->steps.slots[(self->steps.collected - 1) % BACKEND_STEPS_IN_FLIGHT];
    *count = slot->outcome_count;
    return slot->report.outcomes;
}

/* The norm is the one that a GEMM's input gets, of all rows: that costs less than a layer's two norms. */
status steps_pooling(backend *self, const pooling_op *op) {
    step_state *steps = &self->steps;
    if (!steps->pooled_count) {
        return STATUS_OK;
    }
    gemm_op input = {.in.values = (void *)op->in, .weight.columns = op->width, .norm = op->norm};
    float *vectors = latest_slot(steps)->vectors;
    CUDA_TRY(launch_norm(&input, (activation){.values = op->normed}, steps->batch.row_count, NULL, &self->queue));
    CUDA_TRY(launch_pooling(op, steps->pooled_runs, steps->pooled_count, vectors, &self->queue));
    return STATUS_OK;
}

void steps_close(backend *self) {
    step_state *steps = &self->steps;
    graphs_close(self);
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        if (slot->done) {
            cudaEventDestroy(slot->done);
        }
        cudaFreeHost(slot->report.touched_experts);
        cudaFreeHost(slot->report.results);
        cudaFreeHost(slot->report.outcomes);
        cudaFreeHost(slot->staged);
        cudaFreeHost(slot->staged_runs);
        cudaFreeHost(slot->vectors);
    }
    VEC_EACH (memory, &steps->allocations) {
        cudaFree(*memory);
    }
    VEC_FREE(&steps->allocations);
    staging_free(&steps->staging);
    staging_free(&steps->drafter_staging);
}
