#include "tests/kernels/runner.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/latent_needs.h"
#include "lib/base/mem.h"
#include "tests/kernels/formats.h"
#include "tests/kernels/settling.h"
#include "tests/kernels/weights.h"

enum {
    GUARD_BYTES = 1024,
    MAX_COPIES = 8,
    TIMED_STEPS = 5,
};

static const size_t RUNNER_BYTES = 2048 * MIB;
static const size_t UNCACHED_BYTES = 200 * MIB;

typedef struct {
    runner *runner;
    const scene *scene;
    backend_limits limits;
    void *at[MAX_COPIES][SCENE_MAX_TENSORS];
    int32_t copies, calls;
    size_t used_bytes;
    settler *settler; /* NULL for a scene that is settled */
} scene_run;

/* Rows [first_row, first_row + step.rows) of a scene, as a batch of their own. */
typedef struct {
    batch step;
    batch_sequence sequences[SCENE_MAX_SEQUENCES];
    batch_state states[SCENE_MAX_SEQUENCES];
    int32_t first_row, first_output;
} chunk;

static status gather_alone(void *context, void *all, const void *mine, size_t bytes) {
    (void)context;
    memcpy(all, mine, bytes);
    return STATUS_OK;
}

static status connect_alone(void *context, int *sockets) {
    (void)context;
    sockets[0] = -1;
    return STATUS_OK;
}

status runner_open(runner *self, backend_kind kind) {
    backend_options options = {.tp_size = 1,
                               .ranks_on_device = 1,
                               .host = {.log = log_write, .all_gather = gather_alone, .connect_peers = connect_alone}};
    backend_device devices[BACKEND_MAX_DEVICES];
    int32_t count;
    TRY(backend_find(&self->api, kind));
    TRY(self->api->list_devices(devices, &count));
    TRY(self->api->open(&self->device, &options));
    TRY(self->api->describe(self->device, devices));
    self->facts = (subject_facts){kind, devices->multiplies_fp8, devices->has_hopper_tiles};
    return self->api->allocate(self->device, (void **)&self->memory, RUNNER_BYTES);
}

void runner_close(runner *self) {
    if (self->device) {
        self->api->close(self->device);
    }
}

bool runner_still_works(runner *self) {
    char byte;
    status error = self->api->read(self->device, &byte, self->memory, sizeof byte);
    bool works = !error;
    status_free(error);
    return works;
}

bool runner_supports(backend_kind kind, const shape *wanted) {
    status refusal = wanted->heads.head_dim ? backend_check_head_dim(kind, wanted->heads.head_dim) : NULL;
    refusal = !refusal && wanted->latent.heads ? latent_check(kind, &wanted->latent, wanted->columns) : refusal;
    refusal = !refusal && wanted->delta.value_heads ? backend_check_delta(kind, &wanted->delta) : refusal;
    bool has_weights = wanted->weights != WEIGHTS_F16 && wanted->weights != WEIGHTS_F32;
    bool supported = !refusal && (kind == BACKEND_CPU ? !wanted->gpu_only : has_weights);
    status_free(refusal);
    return supported;
}

static size_t held_bytes(const scene_run *run, int index) {
    const tensor *item = &run->scene->tensors[index];
    size_t units = item->extent == PER_ROW      ? run->limits.max_rows
                   : item->extent == PER_OUTPUT ? run->limits.max_outputs
                                                : 1;
    backend_kind kind = run->runner->api->kind;
    return format_bytes(run->scene, index, kind,
                        kind == BACKEND_CPU && item->cpu_count ? item->cpu_count : units * item->count);
}

static backend_limits limits_for(const scene *from) {
    const batch *step = &from->step;
    int32_t sequences = scene_max_sequences(from);
    head_layout heads = from->shape->heads.head_dim ? from->shape->heads : (head_layout){1, 1, 64, 1, 0};
    backend_limits limits = {.max_sequences = sequences,
                             .max_rows = scene_max_rows(from),
                             .max_outputs = MAX_OF(step->output_count, sequences),
                             .max_blocks = step->block_count,
                             .group_count = from->group_count,
                             .heads = heads,
                             .latent = from->shape->latent,
                             .delta = from->shape->delta,
                             .vector_width = from->vectors ? from->shape->columns : 0,
                             .max_adapter_rank = from->max_adapter_rank};
    if (from->shape->first_heads.head_dim) {
        limits.other_heads = heads;
        limits.heads = from->shape->first_heads;
    }
    if (from->shape->settling || from->shape->steps) {
        limits.max_sequences = MAX_OF(sequences, from->slots);
        limits.max_outputs = limits.max_rows;
    }
    memcpy(limits.groups, from->groups, sizeof limits.groups);
    return limits;
}

static status place_copy(scene_run *run) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        if (run->scene->tensors[i].name) {
            run->at[run->copies][i] = run->runner->memory + run->used_bytes;
            run->used_bytes += ROUND_UP(held_bytes(run, i) + GUARD_BYTES, BACKEND_ALIGN_BYTES);
        }
    }
    run->copies++;
    return run->used_bytes > RUNNER_BYTES ? status_fail(STATUS_LIMIT, "the case does not fit") : STATUS_OK;
}

static status pass(void *context) {
    const scene_run *run = context;
    for (int32_t i = 0; i < run->calls; i++) {
        TRY(run->scene->shape->operation->call(run->scene, run->runner->api, run->runner->device,
                                               run->at[i % run->copies]));
    }
    return STATUS_OK;
}

/* A sequence that is cut needs a save to go on from. It has only two, so the cut moves to one of its own if it can. */
static int32_t end_of_chunk(const scene *from, int32_t first_row, int32_t rows) {
    int32_t end = MIN_OF(first_row + rows, from->step.rows);
    for (size_t i = 0; i < COUNT_OF(from->step_ends); i++) {
        end = from->step_ends[i] > first_row ? MIN_OF(end, from->step_ends[i]) : end;
    }
    const batch_sequence *last = scene_sequence_of(from, end - 1);
    if (from->states[last - from->sequences].tentative) { /* those rows must be of one step */
        return last->first_row + last->rows;
    }
    for (int32_t i = 0; end < last->first_row + last->rows && i < BATCH_STATE_SAVES; i++) {
        int32_t saved = last->first_row + from->states[last - from->sequences].saves[i].rows;
        end = saved > MAX_OF(first_row, last->first_row) ? MIN_OF(end, saved) : end;
    }
    return end;
}

/* Of rows [first, end) of a sequence. */
static batch_state cut_state(const scene *from, int32_t sequence, int32_t first, int32_t end) {
    const batch_state *whole = &from->states[sequence];
    int32_t carrier = from->carriers[sequence % SCENE_CARRIERS];
    batch_state part = {
        .from = first ? carrier : whole->from, .tentative = whole->tentative, .kept = first ? 0 : whole->kept};
    for (int32_t i = 0; i < BATCH_STATE_SAVES; i++) {
        int32_t saved = whole->saves[i].rows;
        part.from = first && saved == first ? whole->saves[i].to : part.from;
        part.saves[i].rows = saved > first && saved <= end ? saved - first : 0;
        part.saves[i].to = whole->saves[i].to;
    }
    if (end < from->sequences[sequence].rows && !part.saves[0].rows && !part.saves[1].rows) {
        part.saves[0].rows = end - first;
        part.saves[0].to = carrier;
    }
    return part;
}

static void cut_chunk(chunk *out, const scene *from, int32_t first_row, int32_t rows, batch_output *outputs) {
    *out = (chunk){.step = from->step, .first_row = first_row};
    batch *step = &out->step;
    int32_t end = end_of_chunk(from, first_row, rows);
    step->rows = end - first_row;
    step->tokens += first_row;
    step->sequences = out->sequences;
    step->states = step->states ? out->states : NULL;
    step->outputs = outputs;
    step->sequence_count = step->output_count = 0;
    for (int32_t i = 0; i < from->step.sequence_count; i++) {
        batch_sequence part = from->sequences[i];
        int32_t begin = MAX_OF(part.first_row, first_row);
        part.rows = MIN_OF(part.first_row + part.rows, end) - begin;
        part.position += begin - part.first_row;
        part.first_row = begin - first_row;
        if (part.rows > 0) {
            int32_t earlier = begin - from->sequences[i].first_row;
            out->states[step->sequence_count] = cut_state(from, i, earlier, earlier + part.rows);
            out->sequences[step->sequence_count++] = part;
        }
    }
    for (int32_t i = 0; i < from->step.output_count && from->outputs[i].row < end; i++) {
        if (from->outputs[i].row < first_row) {
            out->first_output++;
        } else {
            outputs[step->output_count] = from->outputs[i];
            outputs[step->output_count++].row -= first_row;
        }
    }
}

typedef struct {
    size_t first, count;
} elements;

static elements elements_in(const chunk *part, const tensor *item) {
    if (item->extent == FIXED) {
        return (elements){0, item->count};
    }
    return item->extent == PER_ROW
               ? (elements){part->first_row * item->count, part->step.rows * item->count}
               : (elements){part->first_output * item->count, part->step.output_count * item->count};
}

static status upload(const scene_run *run, const chunk *part, int index) {
    const tensor *item = &run->scene->tensors[index];
    elements span = item->storage == AS_BYTES && item->role == SCRATCH ? (elements){0} : elements_in(part, item);
    const backend_interface *api = run->runner->api;
    size_t bytes = held_bytes(run, index) + GUARD_BYTES;
    size_t live_bytes = format_bytes(run->scene, index, api->kind, span.count);
    char *encoded = mem_resize(NULL, bytes, 1);
    format_encode(encoded, run->scene, index, api->kind, item->values + span.first, span.count);
    memset(encoded + live_bytes, SCENE_POISON, bytes - live_bytes);
    status result = STATUS_OK;
    for (int32_t copy = 0; !result && copy < run->copies; copy++) {
        result = (item->storage == AS_POOL ? api->upload : api->write)(run->runner->device, run->at[copy][index],
                                                                       encoded, bytes);
    }
    free(encoded);
    return result;
}

/* No operation changes it, so it is uploaded only once. Weights must be, since they are then arranged. */
static bool is_constant(const tensor *item) {
    return item->role == INPUT && item->extent == FIXED;
}

static status upload_all(const scene_run *run, const chunk *part) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        const tensor *item = &run->scene->tensors[i];
        if (item->name && !is_constant(item) && (item->extent != FIXED || part->first_row == 0)) {
            TRY(upload(run, part, i));
        }
    }
    return STATUS_OK;
}

static status check_guard(const scene_run *run, int index) {
    unsigned char guard[GUARD_BYTES];
    TRY(run->runner->api->read(run->runner->device, guard, (char *)run->at[0][index] + held_bytes(run, index),
                               sizeof guard));
    for (size_t i = 0; i < sizeof guard; i++) {
        if (guard[i] != SCENE_POISON) {
            return status_fail(STATUS_INVALID, "byte %zu after %s was overwritten", i, run->scene->tensors[index].name);
        }
    }
    return STATUS_OK;
}

static status download(const scene_run *run, const chunk *part, int index, outcome *out) {
    elements span = elements_in(part, &run->scene->tensors[index]);
    size_t bytes = format_bytes(run->scene, index, run->runner->api->kind, span.count);
    char *encoded = mem_resize(NULL, bytes, 1);
    status result = bytes ? run->runner->api->read(run->runner->device, encoded, run->at[0][index], bytes) : STATUS_OK;
    if (!result) {
        format_decode(out->values[index] + span.first, run->scene, index, run->runner->api->kind, encoded, span.count);
    }
    free(encoded);
    return result;
}

static status run_step(const scene_run *run, const batch *step, const batch_result **results) {
    int32_t count;
    TRY(run->runner->api->submit(run->runner->device, step));
    if (step->samples_late) {
        sample_op op = sample_op_of(run->scene, run->at[0]);
        TRY(run->runner->api->sample_late(run->runner->device, step, &op));
    }
    TRY(run->runner->api->collect(run->runner->device, results, &count));
    return count == step->output_count ? STATUS_OK
                                       : status_fail(STATUS_INVALID, "%d results, not %d", count, step->output_count);
}

static void keep_vectors(const scene_run *run, const batch *step, outcome *out) {
    size_t width = run->limits.vector_width;
    const float *next = run->runner->api->vectors(run->runner->device);
    for (const batch_sequence *each = step->sequences; each < step->sequences + step->sequence_count; each++) {
        if (each->pooled) {
            memcpy(out->values[run->scene->vectors] + each->slot * width, next, width * sizeof *next);
            next += width;
        }
    }
}

static status play_chunk(const scene_run *run, const chunk *part, outcome *out) {
    const batch_result *results = NULL;
    const runner *on = run->runner;
    TRY(run->settler ? settler_prime(run->settler, &part->step) : STATUS_OK);
    TRY(upload_all(run, part));
    uint64_t touched_before = run->scene->audit ? on->api->touched_experts(on->device) : 0;
    const operation *subject = run->scene->shape->operation;
    TRY(subject->play  ? subject->play(run->scene, on->api, on->device, run->at[0], &run->limits)
        : run->settler ? settler_play(run->settler, &part->step)
                       : run_step(run, &part->step, &results));
    for (int32_t i = 0; results && run->scene->has_results && i < part->step.output_count; i++) {
        out->results[part->first_output + i] = results[i];
    }
    if (run->scene->vectors) {
        keep_vectors(run, &part->step, out);
    }
    bool is_last = part->first_row + part->step.rows == run->scene->step.rows;
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        const tensor *item = &run->scene->tensors[i];
        if (item->name) {
            TRY(check_guard(run, i));
        }
        bool is_on_host = i > 0 && i == run->scene->vectors;
        if (item->role >= OUTPUT && (item->extent != FIXED || is_last) && !is_on_host) {
            TRY(download(run, part, i, out));
        }
    }
    if (!run->scene->audit) {
        return STATUS_OK;
    }
    return run->scene->audit(run->scene, out, part->first_row, part->step.rows,
                             on->api->touched_experts(on->device) - touched_before);
}

/* `prepare` may run the pass, which needs valid tables and weights, and may change what the step then starts from. */
static status prepare(scene_run *run, chunk *whole, batch_output *outputs) {
    const tensor *tensors = run->scene->tensors;
    cut_chunk(whole, run->scene, 0, run->scene->step.rows, outputs);
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        if (tensors[i].name && (is_constant(&tensors[i]) || tensors[i].storage == AS_INTEGER)) {
            TRY(upload(run, whole, i));
        }
    }
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        for (int32_t copy = 0;
             tensors[i].matrices && format_is_quantized(tensors[i].weight.format) && copy < run->copies; copy++) {
            matrix first = weights_matrix(run->scene, i, run->at[copy]);
            TRY(run->runner->api->arrange(run->runner->device, &first, tensors[i].matrices));
        }
    }
    if (run->settler) {
        return settler_prepare(run->settler, run->limits, run->runner->memory + run->used_bytes);
    }
    return run->scene->shape->operation->play ? STATUS_OK
                                              : run->runner->api->prepare(run->runner->device, &run->limits, pass, run);
}

static status inspect(const scene_run *run) {
    const backend_interface *api = run->runner->api;
    size_t bytes = held_bytes(run, run->scene->inspected);
    unsigned char *copy = mem_resize(NULL, bytes, 1);
    status result = api->read(run->runner->device, copy, run->at[0][run->scene->inspected], bytes);
    result = result ? result : run->scene->inspect(run->scene, api->kind, copy);
    free(copy);
    return result;
}

status runner_play(runner *self, const scene *from, int32_t chunk_rows, outcome *out) {
    scene_run run = {.runner = self, .scene = from, .limits = limits_for(from), .calls = 1};
    TRY(place_copy(&run));
    batch_output *outputs = mem_alloc(from->step.output_count, sizeof *outputs);
    if (from->shape->settling) {
        run.settler = mem_copy(&(settler){self, from, pass, .context = &run}, 1, sizeof(settler));
    }
    chunk_rows = from->shape->settling || from->shape->steps ? from->step.rows : chunk_rows;
    chunk part;
    status result = prepare(&run, &part, outputs);
    if (!result && from->is_replayed && self->api->kind == BACKEND_CUDA) {
        result = status_context(play_chunk(&run, &part, out), "in the first of two steps");
    }
    for (int32_t row = 0; !result && row < from->step.rows; row += part.step.rows) {
        cut_chunk(&part, from, row, chunk_rows, outputs);
        result = play_chunk(&run, &part, out);
    }
    free(outputs);
    free(run.settler);
    return result || !from->inspect ? result : inspect(&run);
}

/* A call may read only a part of its scene, as that of experts does. */
static bool is_worth_another_copy(const scene_run *run) {
    double each = (double)run->used_bytes / run->copies,
           read = run->scene->bytes ? fmin(run->scene->bytes, each) : each;
    return read * run->copies < (double)UNCACHED_BYTES && each * (run->copies + 1) <= (double)RUNNER_BYTES;
}

status runner_time(runner *self, const scene *from, double *seconds) {
    scene_run run = {.runner = self, .scene = from, .limits = limits_for(from)};
    do {
        TRY(place_copy(&run));
    } while (run.copies < MAX_COPIES && is_worth_another_copy(&run));
    run.calls = self->api->kind == BACKEND_CUDA ? 4 * MAX_COPIES : run.copies;
    batch_output *outputs = mem_alloc(from->step.output_count, sizeof *outputs);
    chunk whole;
    status result = prepare(&run, &whole, outputs);
    result = result ? result : upload_all(&run, &whole);
    *seconds = INFINITY;
    for (int i = 0; !result && i < TIMED_STEPS; i++) {
        const batch_result *results;
        double start = omp_get_wtime();
        result = run_step(&run, &whole.step, &results);
        *seconds = fmin(*seconds, (omp_get_wtime() - start) / run.calls);
    }
    free(outputs);
    return result;
}
