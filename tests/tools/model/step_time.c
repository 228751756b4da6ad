/* Times steps of one rank without the daemon, so that the device's share of a benchmark can be told from the rest.
 *
 *     step_time cpu|cuda FOLDER [--fp8] [--adapter FOLDER] [--drafter FOLDER|mtp] CASE...
 *
 * A case is SEQUENCESxROWS@POSITION: 64x1@1024 decodes 64 streams at that position, and 1x2048@0 is a prefill.
 * 64x1@256/32 spreads the sequences over 32 copies of the adapter, in turn. --fp8 is for both weights and KV.
 * 16x4@256+3 checks three drafts in each of 16 streams, and proposes three more. A drafter follows in every case. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "lib/base/mem.h"
#include "lib/lora/layout.h"
#include "lib/lora/peft.h"
#include "lib/model/folder.h"
#include "lib/model/model.h"

enum { WARM_STEPS = 3, LEAST_STEPS = 3, USUAL_MAX_RANK = 64 };
#define CASE_SECONDS 0.3

typedef struct {
    packed_adapter packed;
    int32_t units, copies; /* they lie one after the other */
} adapter_set;

static double now_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static status gather_alone(void *context, void *all, const void *mine, size_t bytes) {
    (void)context;
    memcpy(all, mine, bytes);
    return STATUS_OK;
}

static status parse_case(step_plan *plan, const char *text, const plan_limits *limits, int32_t vocab_size,
                         const adapter_set *adapters) {
    char *end;
    long sequences = strtol(text, &end, 10);
    long rows = *end == 'x' ? strtol(end + 1, &end, 10) : 0;
    long position = *end == '@' ? strtol(end + 1, &end, 10) : -1;
    long proposes = *end == '+' ? strtol(end + 1, &end, 10) : -1;
    long copies = *end == '/' ? strtol(end + 1, &end, 10) : 0;
    if (*end || rows < 1 || position < 0 || copies < 0 || copies > adapters->copies) {
        return status_fail(STATUS_INVALID,
                           "\"%s\" is not SEQUENCESxROWS@POSITION[+DRAFTS], or that and /COPIES with --adapter", text);
    }
    int32_t drafts = proposes < 0 ? 0 : (int32_t)rows - 1;
    plan_sequence each = {.position = (int32_t)position,
                          .rows = (int32_t)rows,
                          .block_count = limits->state_blocks,
                          .unsettled = drafts,
                          .drafts = drafts,
                          .drafter = {limits->drafter.keeps_kv || proposes > 0, (int32_t)MAX_OF(proposes, 0)}};
    for (const plan_group *group = limits->groups; group < limits->groups + limits->group_count; group++) {
        each.block_count += plan_live_pages(group, each.position, plan_reach(limits, &each)) * group->tables;
    }
    for (; each.slot < sequences; each.slot++) {
        if (limits->state_blocks > 0) {
            VEC_PUSH(&plan->states, (plan_state){.from = position > 0 ? 0 : PLAN_NO_STATE,
                                                 .from_tentative = drafts,
                                                 .tentative = drafts,
                                                 .saves[PLAN_SAVE_OWN].rows = each.rows});
        }
        each.adapter = copies ? 1 + (int32_t)(each.slot % copies) * adapters->units : PLAN_NO_ADAPTER;
        VEC_PUSH(&plan->sequences, each);
        for (int32_t row = each.rows - 1 - drafts; row < each.rows; row++) {
            VEC_PUSH(&plan->outputs,
                     (plan_output){.sequence = each.slot, .row = row, .target = PLAN_SAMPLE, .top_logprobs = -1});
        }
    }
    for (long i = 0; i < sequences * rows; i++) {
        VEC_PUSH(&plan->tokens, (int32_t)(random() % vocab_size));
    }
    for (int32_t block = 0; block < sequences * each.block_count; block++) {
        VEC_PUSH(&plan->blocks, block);
    }
    return STATUS_OK;
}

/* As in the daemon, the next step is queued before the last is collected. */
static status time_plan(model_runner *net, const step_plan *plan, step_results *results, double *step_seconds) {
    double start = 0;
    int timed = -WARM_STEPS;
    TRY(model_submit(net, plan));
    for (; timed < LEAST_STEPS || now_seconds() - start < CASE_SECONDS; timed++) {
        start = timed == 0 ? now_seconds() : start;
        TRY(model_submit(net, plan));
        TRY(model_collect(net, results));
    }
    *step_seconds = (now_seconds() - start) / timed;
    return model_collect(net, results);
}

static status run_case(model_runner *net, const char *text, int32_t vocab_size, const adapter_set *adapters) {
    step_plan plan = {0};
    step_results results = {0};
    double seconds = 0;
    status result = parse_case(&plan, text, &model_budget(net)->limits, vocab_size, adapters);
    result = result ? result : time_plan(net, &plan, &results, &seconds);
    if (!result) {
        printf("%-16s %9.3f ms %9.0f tokens/s\n", text, seconds * 1e3, (double)plan.tokens.count / seconds);
    }
    step_results_free(&results);
    step_plan_free(&plan);
    return result;
}

static status read_adapter(adapter_set *out, backend_kind kind, const checkpoint *source, const char *folder,
                           char **cases) {
    const architecture *model = checkpoint_architecture(source);
    double start = now_seconds();
    TRY(peft_read(&out->packed,
                  &(peft_request){.path = folder, .model = model, .base = source, .max_rank = PACKED_MAX_RANK}));
    printf("%-16s %9.3f s\n", "read adapter", now_seconds() - start);
    out->copies = 1;
    for (; *cases; cases++) {
        const char *slash = strchr(*cases, '/');
        int32_t copies = slash ? (int32_t)strtol(slash + 1, NULL, 10) : 0;
        out->copies = MAX_OF(out->copies, copies);
    }
    return layout_units(&out->units, model, (shard_grid){1, 1, 0, 0}, kind, out->packed.bytes, out->packed.size);
}

static status put_adapters(model_runner *net, const adapter_set *adapters) {
    double start = now_seconds();
    for (int32_t copy = 0; copy < adapters->copies; copy++) {
        TRY(model_put_adapter(net, 1 + copy * adapters->units, adapters->packed.bytes, adapters->packed.size, NULL));
    }
    printf("%-16s %9.3f ms %9.1f MB\n", "put adapter", (now_seconds() - start) * 1e3 / adapters->copies,
           adapters->units * 1e-6 * ADAPTER_UNIT_BYTES);
    return STATUS_OK;
}

static status run(backend_kind kind, bool fp8, const checkpoint *source, const adapter_set *adapters, char **cases) {
    precision_choice precision = fp8 ? PRECISION_FP8 : PRECISION_FULL;
    model_progress progress = {0};
    model_options options = {
        .backend = {.tp_size = 1, .ranks_on_device = 1, .host = {.log = log_write, .all_gather = gather_alone}},
        /* As in a daemon, the limit on ranks may be above the adapter's own. */
        .request.settings = {.has_adapters = adapters->copies > 0,
                             .max_adapter_rank = MAX_OF(adapters->packed.max_rank, USUAL_MAX_RANK),
                             .adapter_mb = (int32_t)DIVIDE_UP(
                                 (size_t)adapters->copies * adapters->units * ADAPTER_UNIT_BYTES, MIB),
                             .speculation = SPECULATION_AUTO,
                             .quantization = precision,
                             .kv_dtype = precision},
        .progress = &progress};
    TRY(backend_find(&options.interface, kind));
    double start = now_seconds();
    model_runner *net;
    TRY(model_open(&net, source, &options));
    printf("%-16s %9.3f s\n", "open", now_seconds() - start);
    status result = adapters->copies ? put_adapters(net, adapters) : STATUS_OK;
    for (; *cases && !result; cases++) {
        result = run_case(net, *cases, checkpoint_architecture(source)->spec.vocab_size, adapters);
    }
    model_close(net);
    return result;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: step_time cpu|cuda FOLDER [--fp8] [--adapter FOLDER] [--drafter FOLDER|mtp] "
                        "SEQUENCESxROWS@POSITION[+DRAFTS][/COPIES]...\n");
        return EXIT_FAILURE;
    }
    backend_kind kind = strcmp(argv[1], "cuda") == 0 ? BACKEND_CUDA : BACKEND_CPU;
    bool fp8 = false;
    const char *adapter_folder = NULL, *drafter = NULL;
    char **cases = argv + 3;
    for (; *cases; cases++) {
        if (strcmp(*cases, "--fp8") == 0) {
            fp8 = true;
        } else if (strcmp(*cases, "--adapter") == 0 && cases[1]) {
            adapter_folder = *++cases;
        } else if (strcmp(*cases, "--drafter") == 0 && cases[1]) {
            drafter = *++cases;
        } else {
            break;
        }
    }
    checkpoint *source = NULL;
    adapter_set adapters = {0};
    status result = model_folder_open(&source, argv[2], NULL);
    if (!result && drafter) {
        result = model_folder_add_drafter(source, strcmp(drafter, "mtp") == 0 ? NULL : drafter, false);
    }
    if (!result && adapter_folder) {
        result = read_adapter(&adapters, kind, source, adapter_folder, cases);
    }
    result = result ? result : run(kind, fp8, source, &adapters, cases);
    free(adapters.packed.bytes);
    checkpoint_close(source);
    if (result) {
        fprintf(stderr, "step_time: %s\n", result->message);
        status_free(result);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
