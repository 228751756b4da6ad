/* Drives a model and its drafter through given steps of one sequence, on one rank, and gives the logits of every draft.
 * A wrong drafter only lowers acceptance, so no test of answers can see it.
 *
 *     draft_logits cpu|cuda FOLDER DRAFTER_FOLDER|mtp OUT_FILE [--temperature T] [--seed S] STEP...
 *
 * The step p:K:T,T,... is a chunk of the prompt. It samples and proposes K drafts, unless K is 0 and a chunk follows.
 * d:K:T,T,... decodes the last sample, checks those drafts and proposes K. There a T of "=" is the drafter's own draft,
 * and the list may be empty. As in the daemon, each step is planned before the one before it is collected.
 *
 * It prints a line of JSON for each step. OUT_FILE gets each draft's float32 logits, by the rows of the drafter's head.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/model/drafters/drafter.h"
#include "lib/model/folder.h"

enum { MAX_SEQUENCES = 4, MAX_ROWS = 512, MAX_CONTEXT = 2048 };

/* Each pass overwrites the logits of the one before. So the tool stands between the model and the backend, gives each
 * draft's pass a number of its own, and has it put its logits elsewhere. That also works in a CUDA graph. */
static struct {
    const backend_interface *real;
    backend *device;
    drafting_setup setup;
    batch batches[BATCH_MAX_DRAFTER_BATCHES];
    float *logits;  /* [drafts and a batch's padding, stride] */
    float *current; /* where the running pass puts them; NULL in any other */
    size_t stride;
} spy;

static status spy_pass(void *context, int32_t pass) {
    int32_t draft = spy.setup.block_rows ? 0 : pass - DRAFTER_PROPOSES;
    spy.current = pass < DRAFTER_PROPOSES ? NULL : spy.logits + draft * spy.stride;
    status error = spy.setup.pass(context, MIN_OF(pass, spy.setup.pass_count - 1));
    spy.current = NULL;
    return error;
}

static status spy_prepare(backend *device, const backend_limits *limits, backend_pass *pass, void *context) {
    const network *net = &((const drafter_runner *)limits->drafting.context)->proposer;
    backend_limits changed = *limits;
    changed.drafting.pass = spy_pass;
    if (!limits->drafting.block_rows) {
        changed.drafting.pass_count = DRAFTER_PROPOSES + drafter_describe(&net->model->spec).max_drafts;
    }
    spy.device = device;
    spy.setup = limits->drafting;
    spy.stride = shard_rows(&net->part, architecture_head(net->model)).room;
    size_t rows = (size_t)limits->max_outputs + PLAN_MAX_DRAFT_TOKENS;
    TRY(spy.real->allocate(device, (void **)&spy.logits, rows * spy.stride * sizeof *spy.logits));
    return spy.real->prepare(device, &changed, pass, context);
}

static status spy_submit(backend *device, const batch *step) {
    batch changed = *step;
    changed.drafter_batches = spy.batches;
    for (int32_t i = 0; i < step->drafter_batch_count; i++) {
        batch *copy = memcpy(&spy.batches[i], &step->drafter_batches[i], sizeof *copy);
        copy->pass =
            copy->output_count && !spy.setup.block_rows ? DRAFTER_PROPOSES + copy->outputs[0].draft : copy->pass;
    }
    return spy.real->submit(device, &changed);
}

static status spy_gemm(backend *device, const gemm_op *op) {
    gemm_op changed = *op;
    changed.out.values = spy.current && op->epilogue == GEMM_LOGITS ? spy.current : op->out.values;
    return spy.real->gemm(device, &changed);
}

static status spy_sample(backend *device, const sample_op *op) {
    sample_op changed = *op;
    changed.logits = spy.current ? spy.current : op->logits;
    return spy.real->sample(device, &changed);
}

static status gather_alone(void *context, void *all, const void *mine, size_t bytes) {
    (void)context;
    memcpy(all, mine, bytes);
    return STATUS_OK;
}

typedef struct {
    bool is_chunk, samples;
    int32_t proposes;
    int32_vec tokens; /* of its rows */
} script_step;

typedef struct {
    VEC(script_step) steps;
    sampling_params sampling;
    FILE *out;
    int32_t width; /* of a draft's logits */
    model_runner *model;
    int32_t accepted; /* in all steps that have been collected */
} script;

static int32_t drafts_of(const script_step *step) {
    return step->is_chunk ? 0 : (int32_t)step->tokens.count - 1;
}

static status parse_step(script_step *out, const char *text) {
    bool ok =
        (text[0] == 'p' || text[0] == 'd') && text[1] == ':' && text[2] >= '0' && text[2] <= '7' && text[3] == ':';
    *out = (script_step){.is_chunk = text[0] == 'p', .samples = true, .proposes = ok ? text[2] - '0' : 0};
    if (!out->is_chunk) {
        VEC_PUSH(&out->tokens, PLAN_LAST_SAMPLE);
    }
    for (const char *at = ok ? text + 4 : ""; ok && *at; at += *at == ',') {
        char *end = (char *)at + 1;
        int32_t token = *at == '=' ? PLAN_FIRST_DRAFT - drafts_of(out) : (int32_t)strtol(at, &end, 10);
        VEC_PUSH(&out->tokens, token);
        ok = end > at;
        at = end;
    }
    return ok && out->tokens.count ? STATUS_OK
                                   : status_fail(STATUS_INVALID, "\"%s\" is not p:K:T,T,... or d:K:T,T,...", text);
}

static status parse_arguments(script *self, char **words) {
    for (; *words; words++) {
        if (strcmp(*words, "--temperature") == 0 && words[1]) {
            self->sampling.temperature = strtof(*++words, NULL);
        } else if (strcmp(*words, "--seed") == 0 && words[1]) {
            self->sampling.seed = strtoull(*++words, NULL, 10);
        } else {
            VEC_PUSH(&self->steps, (script_step){0});
            script_step *step = &self->steps.items[self->steps.count - 1];
            TRY(parse_step(step, *words));
            if (self->steps.count > 1 && step->is_chunk && step[-1].is_chunk) {
                step[-1].samples = step[-1].proposes > 0;
            }
        }
    }
    return STATUS_OK;
}

/* The state has the first blocks, and then each page has those of all groups. */
static void list_blocks(step_plan *plan, const plan_limits *limits, plan_sequence *rows) {
    int32_t first = limits->state_blocks;
    for (const plan_group *group = limits->groups; group < limits->groups + limits->group_count; group++) {
        int32_t page = plan_first_page(group, rows->position);
        for (int32_t i = 0; i < plan_live_pages(group, rows->position, plan_reach(limits, rows)) * group->tables; i++) {
            VEC_PUSH(&plan->blocks, first + (page + i / group->tables) * plan_page_blocks(limits) + i % group->tables);
        }
        first += group->tables;
    }
    for (int32_t block = 0; block < limits->state_blocks; block++) {
        VEC_PUSH(&plan->blocks, block);
    }
    rows->block_count = (int32_t)plan->blocks.count;
}

static void make_plan(step_plan *plan, const script *self, const script_step *step, int32_t position) {
    const plan_limits *limits = &model_budget(self->model)->limits;
    plan_sequence rows = {.position = position,
                          .rows = (int32_t)step->tokens.count,
                          .unsettled = step == self->steps.items ? 0 : drafts_of(step - 1),
                          .drafts = drafts_of(step),
                          .drafter = {.follows = limits->drafter.keeps_kv || step->proposes,
                                      .proposes = step->proposes,
                                      .next_token = step->samples ? 0 : step[1].tokens.items[0]}};
    list_blocks(plan, limits, &rows);
    VEC_PUSH(&plan->sequences, rows);
    VEC_APPEND(&plan->tokens, step->tokens.items, step->tokens.count);
    for (int32_t row = rows.rows - 1 - rows.drafts; step->samples && row < rows.rows; row++) {
        VEC_PUSH(&plan->outputs,
                 (plan_output){.row = row, .target = PLAN_SAMPLE, .top_logprobs = -1, .sampling = self->sampling});
    }
    if (limits->state_blocks) {
        VEC_PUSH(&plan->states, (plan_state){.from = position ? 0 : PLAN_NO_STATE,
                                             .from_tentative = rows.unsettled,
                                             .tentative = rows.drafts,
                                             .saves[PLAN_SAVE_OWN].rows = rows.rows});
    }
}

static status submit(script *self, const script_step *step, int32_t position) {
    step_plan plan = {0};
    make_plan(&plan, self, step, position);
    float *row = mem_alloc(self->width, sizeof *row);
    status error = model_submit(self->model, &plan);
    for (int32_t draft = 0; !error && draft < step->proposes; draft++) {
        error = spy.real->read(spy.device, row, spy.logits + draft * spy.stride, self->width * sizeof *row);
        if (!error && fwrite(row, sizeof *row, self->width, self->out) != (size_t)self->width) {
            error = status_fail(STATUS_INVALID, "cannot write the logits: %s", strerror(errno));
        }
    }
    free(row);
    step_plan_free(&plan);
    return error;
}

/* `start` is the step's position if no draft had ever been accepted. */
static status collect(script *self, const script_step *step, int32_t start) {
    step_results results = {0};
    TRY(model_collect(self->model, &results));
    plan_outcome outcome = results.outcomes.count ? results.outcomes.items[0] : (plan_outcome){0};
    printf("{\"position\": %d, \"accepted\": %d, \"tokens\": [", start + self->accepted, outcome.accepted);
    for (int32_t i = 0; step->samples && i <= outcome.accepted; i++) {
        printf("%s%d", i ? ", " : "", results.outputs.items[i].token);
    }
    printf("], \"drafts\": [");
    for (int32_t i = 0; i < step->proposes; i++) {
        printf("%s%d", i ? ", " : "", outcome.drafts[i]);
    }
    printf("], \"width\": %d}\n", self->width);
    self->accepted += outcome.accepted;
    step_results_free(&results);
    return STATUS_OK;
}

static status run_steps(script *self) {
    int32_t start = 0, before = 0;
    for (size_t i = 0; i <= self->steps.count; i++) {
        const script_step *step = self->steps.items + i;
        TRY(i < self->steps.count ? submit(self, step, start + self->accepted) : STATUS_OK);
        TRY(i > 0 ? collect(self, step - 1, before) : STATUS_OK);
        before = start;
        start += i < self->steps.count ? (int32_t)step->tokens.count - drafts_of(step) : 0;
    }
    return STATUS_OK;
}

static status run(script *self, backend_kind kind, const checkpoint *source) {
    TRY(backend_find(&spy.real, kind));
    backend_interface interface = *spy.real;
    interface.prepare = spy_prepare;
    interface.submit = spy_submit;
    interface.gemm = spy_gemm;
    interface.sample = spy_sample;
    model_progress progress = {0};
    model_options options = {
        .interface = &interface,
        .backend = {.tp_size = 1, .ranks_on_device = 1, .host = {.log = log_write, .all_gather = gather_alone}},
        .request.settings = {.max_context = MIN_OF(checkpoint_architecture(source)->spec.max_context, MAX_CONTEXT),
                             .max_sequences = MAX_SEQUENCES,
                             .max_batch_tokens = MAX_ROWS,
                             .speculation = SPECULATION_DRAFTER},
        .progress = &progress};
    self->width = checkpoint_architecture(checkpoint_drafter(source))->spec.drafter.head_tokens;
    TRY(model_open(&self->model, source, &options));
    TRY(run_steps(self)); /* after an error a step may be in flight, so the model is not closed */
    model_close(self->model);
    return STATUS_OK;
}

static status start(script *self, checkpoint **source, char **argv) {
    TRY(parse_arguments(self, argv + 5));
    TRY(model_folder_open(source, argv[2], NULL));
    TRY(model_folder_add_drafter(*source, strcmp(argv[3], "mtp") == 0 ? NULL : argv[3], false));
    self->out = fopen(argv[4], "wb");
    if (!self->out) {
        return status_fail(STATUS_INVALID, "cannot create %s: %s", argv[4], strerror(errno));
    }
    status error = run(self, strcmp(argv[1], "cuda") == 0 ? BACKEND_CUDA : BACKEND_CPU, *source);
    if (fclose(self->out) != 0 && !error) {
        return status_fail(STATUS_INVALID, "cannot write %s: %s", argv[4], strerror(errno));
    }
    return error;
}

int main(int argc, char **argv) {
    if (argc < 6) {
        fprintf(stderr, "usage: draft_logits cpu|cuda FOLDER DRAFTER_FOLDER|mtp OUT_FILE [--temperature T] [--seed S] "
                        "p:K:T,T,...|d:K:T,T,...\n");
        return EXIT_FAILURE;
    }
    script self = {.sampling = {.top_p = 1, .repetition_penalty = 1}};
    checkpoint *source = NULL;
    status error = start(&self, &source, argv);
    checkpoint_close(source);
    VEC_EACH (step, &self.steps) {
        VEC_FREE(&step->tokens);
    }
    VEC_FREE(&self.steps);
    if (error) {
        fprintf(stderr, "draft_logits: %s\n", error->message);
        status_free(error);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
