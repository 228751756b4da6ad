/* `lockstepd check`: plans every rank as it would plan itself, and prints the result without loading any weight. */
#include "daemon/commands/check.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>

#include "daemon/cluster/adapters/reader.h"
#include "daemon/cluster/placement.h"
#include "daemon/front/access/access.h"
#include "daemon/net/credentials.h"
#include "lib/chat/syntax.h"
#include "lib/checkpoint/sentence_model.h"
#include "lib/model/budget.h"

typedef struct {
    shard part;
    budget memory;
    size_t free_bytes; /* its share of its device; SIZE_MAX if that is not at hand */
} rank_plan;

typedef struct {
    const config *settings;
    served_model model;
    placement place;
    gpu_list found;                    /* on the CPU, the machine is the one device */
    status missing_gpus;               /* why there are none, if they are wanted */
    rank_plan ranks[CONFIG_MAX_RANKS]; /* of all replicas */
    const plan_limits *limits;         /* of the replica with the smallest KV cache, whose context is the daemon's */
    const architecture *drafter;       /* the model's, unless there is no room for it */
} survey;

static void print_template(const survey *self) {
    static const char greeting[] = "[{\"role\": \"user\", \"content\": \"Hello\"}]";
    if (!chat_template_source(self->model.chat_template).ptr) {
        printf("template    none, so chat requests will be refused; model.chat_template can supply one\n");
        return;
    }
    arena pool = {0};
    chat_prompt prompt = {0};
    chat_template_input input = {
        .add_generation_prompt = true,
        .default_kwargs = self->settings->model.template_kwargs.object,
    };
    status error = json_parse(&input.messages, &pool, str_of(greeting), sizeof greeting);
    if (!error) {
        error = chat_template_render(&prompt, self->model.chat_template, &input);
    }
    /* A template may insist on a system message or a keyword that its clients send, so this is no reason to fail. */
    if (error) {
        log_warning("the chat template refuses a lone user message: %s", error->message);
    }
    printf("template    %s\n", error ? "loads, but refuses a lone user message" : "renders a chat");
    strbuf calls = {0}, reasoning = {0};
    syntax_describe_calls(&calls, &self->model.chat);
    syntax_describe_reasoning(&reasoning, &self->model.chat);
    printf("tool calls  %s\nreasoning   %s\n", calls.ptr, reasoning.ptr);
    strbuf_free(&calls);
    strbuf_free(&reasoning);
    status_free(error);
    chat_prompt_free(&prompt);
    arena_free(&pool);
}

static void print_experts(const experts_spec *experts, int32_t layers) {
    printf("experts     %d of width %d in %d layer%s, of which a token chooses %d", experts->routing.count,
           experts->width, layers, layers == 1 ? "" : "s", experts->routing.chosen);
    if (experts->shared.width) {
        printf(", and a shared one of width %d", experts->shared.width);
    }
    printf("\n");
}

typedef struct {
    char text[128];
} heads_text;

static heads_text describe_heads(const block_spec *mixer) {
    heads_text out;
    if (mixer->kind == BLOCK_DELTA) {
        snprintf(out.text, sizeof out.text, "gated DeltaNet with %d key heads of %d and %d value heads of %d",
                 mixer->delta.key_heads, mixer->delta.key_dim, mixer->delta.value_heads, mixer->delta.value_dim);
    } else if (mixer->kind == BLOCK_LATENT) {
        snprintf(out.text, sizeof out.text, "%d heads of latent attention over %d + %d values", mixer->latent.heads,
                 mixer->latent.latent_dim, mixer->latent.rope_dim);
    } else {
        snprintf(out.text, sizeof out.text, "%d query and %d KV heads of %d", mixer->attention.q_heads,
                 mixer->attention.kv_heads, mixer->attention.head_dim);
    }
    return out;
}

/* Of the layers whose heads are like those of `layer`: how many there are, or 0 if an earlier one is among them. */
static int32_t count_alike(const model_spec *spec, int32_t layer) {
    heads_text own = describe_heads(&spec->layers[layer].mixer);
    int32_t count = 0;
    for (int32_t other = 0; other < spec->layer_count; other++) {
        bool is_alike = strcmp(own.text, describe_heads(&spec->layers[other].mixer).text) == 0;
        if (is_alike && other < layer) {
            return 0;
        }
        count += is_alike;
    }
    return count;
}

/* Heads that differ between layers get a line for each kind. Of MLPs that differ, it names the last. */
static void print_shape(const model_spec *spec) {
    const experts_spec *experts = NULL;
    int32_t layers_with_experts = 0;
    char mlp[32] = "";
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        const block_spec *block = &spec->layers[layer].feed_forward;
        if (block->kind == BLOCK_EXPERTS) {
            experts = &block->experts;
            layers_with_experts++;
        } else {
            snprintf(mlp, sizeof mlp, " MLP %d,", block->mlp.width);
        }
    }
    bool is_uniform = count_alike(spec, 0) == spec->layer_count;
    printf("shape       %s, %d layers, hidden %d,%s ", spec->model_type, spec->layer_count, spec->hidden_size, mlp);
    if (is_uniform) {
        printf("%s, ", describe_heads(&spec->layers[0].mixer).text);
    }
    printf("vocabulary %d\n", spec->vocab_size);
    for (int32_t layer = 0; !is_uniform && layer < spec->layer_count; layer++) {
        int32_t count = count_alike(spec, layer);
        if (count > 0) {
            printf("%-10s  %d layer%s %s\n", layer == 0 ? "heads" : "", count, count == 1 ? " has" : "s have",
                   describe_heads(&spec->layers[layer].mixer).text);
        }
    }
    if (experts) {
        print_experts(experts, layers_with_experts);
    }
}

static void print_weights(const survey *self) {
    const architecture *shape = self->model.architecture;
    uint32_t formats = architecture_quantized_formats(shape);
    /* A config.json that names no type counts as f32, which few checkpoints are. */
    bool knows_type = self->model.checkpoint || shape->weight_type != DTYPE_F32;
    printf("weights     %s", knows_type ? dtype_name(shape->weight_type) : "of a type that their files will show");
    const char *joint = " with projections stored in ";
    for (weight_format format = 0; format < FORMAT_COUNT; format++) {
        if (formats >> format & 1) {
            printf("%s%s", joint, format == FORMAT_FP8_ROWS ? "fp8" : format_info_of(format)->name);
            joint = " and ";
        }
    }
    if (budget_quantizes_weights(shape, &self->settings->engine)) {
        printf("%s quantized to fp8", formats ? " and the other projections" : " with projections");
    } else if (self->settings->engine.quantization == PRECISION_FP8) {
        printf(", which model.quantization leaves as they are");
    }
    printf(", %s\n", self->model.checkpoint ? "all tensors present" : "not downloaded yet, so not checked");
}

static void print_embeddings(const served_model *model) {
    const api_embedder *embedder = &model->embedder;
    if (embedder->fault) {
        printf("embeddings  none: %s\n", embedder->fault);
    }
    if (embedder->width == 0) {
        return;
    }
    printf("embeddings  %d dimensions, pooled by %s, %s", embedder->dimensions,
           sentence_model_mode_name(model->architecture->spec.head.pooling),
           embedder->normalizes ? "normalised" : "not normalised");
    if (embedder->max_tokens) {
        printf(", of at most %d tokens", embedder->max_tokens);
    }
    printf("%s\n", embedder->prompt.len > 0 ? ", with a default prompt" : "");
}

static void print_drafter_shape(const architecture *drafter) {
    const model_spec *spec = &drafter->spec;
    const drafter_spec *own = &spec->drafter;
    printf("            ");
    if (spec->layer_count) {
        printf("%d layer%s, hidden %d", spec->layer_count, spec->layer_count == 1 ? "" : "s", spec->hidden_size);
    } else {
        printf("%d head%s of %d residual block%s", own->heads, own->heads == 1 ? "" : "s", own->depth,
               own->depth == 1 ? "" : "s");
    }
    for (int32_t tap = 0; tap < own->tap_count; tap++) {
        printf("%s%d", tap ? ", " : "; reads what enters the model's layers ", own->taps[tap]);
    }
    if (own->block_rows) {
        printf("; a block of %d", own->block_rows);
    }
    if (own->kind != DRAFTER_MEDUSA) {
        printf("; %s embedding", drafter->borrows_embedding ? "the model's" : "its own");
    }
    if (drafter->borrows_head) {
        printf("; the model's head\n");
    } else {
        printf("; its own head over %d tokens\n", own->head_tokens);
    }
}

static void print_drafter(const survey *self) {
    const served_drafter *drafter = &self->model.drafter;
    if (!drafter->architecture) {
        printf("drafter     none%s\n",
               self->settings->engine.speculation == SPECULATION_OFF ? "" : ", so n-grams draft");
        return;
    }
    printf("drafter     %s in %s, %s\n", drafter_kind_name(drafter->architecture->spec.drafter.kind),
           drafter->folder ? drafter->folder : "the model's own files",
           drafter->has_weights ? "all tensors present"
           : drafter->folder    ? "not downloaded yet, so not checked"
                                : "if they turn out to hold it");
    print_drafter_shape(drafter->architecture);
}

static void print_model(const survey *self) {
    const served_model *model = &self->model;
    const architecture *shape = model->architecture;
    printf("model       %s\n", self->settings->model.names.items[0]);
    printf("folder      %s\n", model->folder);
    print_shape(&shape->spec);
    print_weights(self);
    print_embeddings(model);
    printf("tokenizer   %d tokens", tokenizer_vocab_size(model->tokenizer));
    if (shape->lacks_head) {
        printf("\ngeneration  %s\n", model->checkpoint ? "none, since the weights have no head"
                                                       : "none, unless the weights turn out to have a head");
        return;
    }
    for (size_t index = 0; index < model->stop_tokens.count; index++) {
        printf("%s %d", index ? "," : "; a reply stops at", model->stop_tokens.items[index]);
    }
    printf("\n");
    print_template(self);
    if (model->sampling_defaults.len > 0) {
        printf("sampling    by default %s\n", model->sampling_defaults.ptr);
    }
    print_drafter(self);
}

/* Planning for another machine leaves open how much memory its replicas share. */
static status list_nothing(gpu_list *out) {
    (void)out;
    return STATUS_OK;
}

static status place_ranks(survey *self) {
    config settings = *self->settings;
    if (settings.world.backend == CONFIG_BACKEND_CUDA) {
        /* One may plan for another machine's GPUs. Only their number cannot be guessed. */
        self->missing_gpus = placement_list_gpus(&self->found);
        if (settings.world.tensor_parallel == 0) {
            settings.world.tensor_parallel = placement_fill(&settings, self->missing_gpus ? 1 : self->found.count);
        }
        return placement_resolve_with(&self->place, &settings, self->missing_gpus ? list_nothing : placement_list_gpus);
    }
    TRY(placement_resolve(&self->place, &settings));
    if (self->place.backend == BACKEND_CUDA) {
        return placement_list_gpus(&self->found);
    }
    return placement_list_cpu(&self->found);
}

static status plan_rank(survey *self, const placement *place, int32_t rank) {
    rank_plan *plan = &self->ranks[placement_global_rank(place, rank)];
    int32_t device = placement_device_of(place, rank);
    budget_request request = {.settings = self->settings->engine,
                              .drafter = self->drafter,
                              .ranks_on_device = placement_ranks_on_device(place, rank),
                              .world_ranks_on_device = placement_world_ranks_on_device(place, rank),
                              .allowed_bytes = placement_allowed_bytes(place, rank)};
    if (self->missing_gpus) {
        plan->free_bytes = SIZE_MAX;
    } else if (device < self->found.count) {
        plan->free_bytes = budget_share(&self->found.devices[device], place->backend, &request);
        request.unified_memory = self->found.devices[device].unified_memory;
        request.lacks_fp8_gemm = !self->found.devices[device].multiplies_fp8;
    } else {
        return status_fail(STATUS_INVALID, "it needs GPU %d, but this machine shows %d", device, self->found.count);
    }
    shard_grid grid = placement_grid(place);
    TRY(shard_make(&plan->part, self->model.architecture, grid, rank));
    return budget_make(&plan->memory, self->model.architecture, &plan->part, place->backend, &request,
                       plan->free_bytes);
}

static status plan_replica(survey *self, const placement *place) {
    rank_plan *ranks = &self->ranks[placement_global_rank(place, 0)];
    int32_t kv_blocks = INT32_MAX;
    for (int32_t rank = 0; rank < place->world_size; rank++) {
        TRY(status_context(plan_rank(self, place, rank), "rank %d", placement_global_rank(place, rank)));
        kv_blocks = MIN_OF(kv_blocks, ranks[rank].memory.limits.kv_blocks);
    }
    budget_request request = {.settings = self->settings->engine, .drafter = self->drafter};
    for (int32_t rank = 0; rank < place->world_size; rank++) {
        TRY(budget_agree(&ranks[rank].memory, &request, kv_blocks));
    }
    if (!self->limits || kv_blocks < self->limits->kv_blocks) {
        self->limits = &ranks[0].memory.limits;
    }
    return STATUS_OK;
}

static status plan_ranks(survey *self) {
    for (int32_t replica = 0; replica < self->place.replicas; replica++) {
        placement place = placement_of_replica(&self->place, replica);
        TRY(plan_replica(self, &place));
    }
    return STATUS_OK;
}

/* As the ranks do, it leaves out a drafter that the operator did not ask for, if that is in the way. */
static status plan_world(survey *self) {
    self->drafter = self->model.drafter.architecture;
    status error = plan_ranks(self);
    if (!error || !self->drafter || !self->drafter->spec.drafter.is_optional) {
        return error;
    }
    self->drafter = NULL;
    status without = plan_ranks(self);
    if (!without) {
        printf("%-10s  left unused, so n-grams draft: %s\n", "", error->message);
    }
    status_free(error);
    return without;
}

static bool knows_kv_size(const survey *self) {
    return !self->missing_gpus || self->settings->engine.kv_cache_mb > 0;
}

static int32_t rank_count(const survey *self) {
    return self->place.replicas * self->place.world_size;
}

static void print_replicas(const survey *self) {
    const placement *place = &self->place;
    if (place->replicas == 1) {
        return;
    }
    printf("replicas    %d of %d rank%s", place->replicas, place->world_size, place->world_size == 1 ? "" : "s");
    if (placement_spans_nodes(place)) {
        printf(", each on %d nodes", place->nodes / place->replicas);
    } else if (place->nodes > 1) {
        printf(", %d on each node", place->replicas / place->nodes);
    }
    printf("; the limits below are those of one\n");
}

static void print_limits(const survey *self) {
    const plan_limits *limits = self->limits;
    int32_t world_size = self->place.world_size;
    printf("backend     %s, %d rank%s\n", backend_name(self->place.backend), rank_count(self),
           rank_count(self) == 1 ? "" : "s");
    print_replicas(self);
    shard_grid grid = placement_grid(&self->place);
    if (grid.stages > 1) {
        printf("pipeline    %d stages of %d rank%s, with", grid.stages, grid.tp_size, grid.tp_size == 1 ? "" : "s");
        for (int32_t rank = 0; rank < world_size; rank += grid.tp_size) {
            printf("%s %d", rank ? " +" : "", self->ranks[rank].part.layers.count);
        }
        printf(" layers\n");
    }
    if (grid.tp_size > 1 && architecture_experts(self->model.architecture)) {
        int32_t runs = self->ranks[0].part.expert_parallel;
        printf("dealing     world.expert_parallel is %d%s, so an expert lies on %d rank%s\n", runs,
               grid.expert_parallel ? "" : " by default", grid.tp_size / runs, grid.tp_size == runs ? "" : "s");
    }
    printf("%-10s  at most %d sequences and %d tokens\n", grid.stages > 1 ? "in flight" : "step", limits->max_sequences,
           limits->max_rows);
    printf("context     %d tokens", limits->max_context);
    if (!self->settings->engine.max_context && limits->max_context < self->model.architecture->spec.max_context) {
        printf(", lowered from the model's %d to what the KV cache holds", self->model.architecture->spec.max_context);
    }
    const char *precision = self->settings->engine.kv_dtype == PRECISION_FP8 ? "fp8, " : "";
    if (knows_kv_size(self)) {
        int32_t pages = plan_cache_pages(limits);
        printf("\nKV cache    %s%d tokens, in %d pages\n", precision, pages * PLAN_PAGE_TOKENS, pages);
        printf("sequences   %lld of the whole context fit in the KV cache\n", (long long)kv_whole_sequences(limits));
    } else {
        printf(", if the KV cache holds as many\nKV cache    %ssized from free memory at the start\n", precision);
    }
}

static void print_windows(const survey *self) {
    const budget *memory = &self->ranks[0].memory;
    int32_t layer_count = self->model.architecture->spec.layer_count;
    for (int32_t group = 0; group < memory->limits.group_count; group++) {
        int32_t layers = 0, window = memory->limits.groups[group].window;
        for (int32_t layer = 0; layer < layer_count; layer++) {
            layers += memory->kv.places[layer].group == group;
        }
        if (window) {
            printf(
                "window      %d of %d layers keep only their last %d tokens, so longer sequences cost less a token\n",
                layers, layer_count, window);
        }
    }
}

static void print_layers_without_pages(const survey *self) {
    int32_t layer_count = self->model.architecture->spec.layer_count, sharing = 0, recurrent = 0;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        sharing += self->ranks[0].memory.kv.places[layer].kind == KV_SHARED_PAGES;
        recurrent += self->ranks[0].memory.kv.places[layer].kind == KV_STATE;
    }
    if (sharing > 0) {
        printf("shared KV   %d of %d layers read the KV of earlier ones, and keep none\n", sharing, layer_count);
    }
    const plan_limits *limits = &self->ranks[0].memory.limits;
    if (limits->state_blocks > 0) {
        printf("state       %d of %d layers are recurrent%s; each sequence's state takes the KV cache of %d tokens\n",
               recurrent, layer_count, limits->drafter.recurs ? ", and some of the drafter's" : "",
               DIVIDE_UP(limits->state_blocks * PLAN_PAGE_TOKENS, MAX_OF(plan_page_blocks(limits), 1)));
    }
}

static void print_rank(const survey *self, int32_t rank) {
    if (self->place.backend == BACKEND_CUDA) {
        printf("%4d  cuda:%-2d", rank, self->place.node_devices[rank % placement_ranks_per_node(&self->place)]);
    } else {
        printf("%4d  %-7s", rank, "cpu");
    }
}

static int column_width(const shard_share *share) {
    return MAX_OF((int)strlen(share->name), 15);
}

static void print_range(range rows, int width) {
    char text[32] = "-";
    if (rows.count > 0) {
        snprintf(text, sizeof text, "%d-%d", rows.first, rows.first + rows.count - 1);
    }
    printf("  %*s", width, text);
}

static void print_shards(const survey *self) {
    for (int32_t rank = 0; rank < rank_count(self); rank++) {
        shard_shares shares = shard_describe(&self->ranks[rank].part, self->model.architecture);
        if (rank == 0) {
            printf("\nShards (first-last)\nrank  device ");
            VEC_EACH (share, &shares) {
                printf("  %*s", column_width(share), share->name);
            }
            printf("\n");
        }
        print_rank(self, rank);
        VEC_EACH (share, &shares) {
            print_range(share->held, column_width(share));
        }
        printf("\n");
        VEC_FREE(&shares);
    }
}

static void print_size(size_t bytes) {
    if (bytes == SIZE_MAX) {
        printf("  %10s", "?");
    } else {
        printf("  %10.1f", in_mib(bytes));
    }
}

static void print_memory(const survey *self) {
    bool has_pool = self->settings->engine.has_adapters;
    printf("\nMemory (MiB)\nrank  device   %10s%s%s  %10s  %10s  %10s  %10s  %10s  %13s\n", "weights",
           self->drafter ? "     drafter" : "", has_pool ? "    adapters" : "", "buffers", "reserve", "KV cache",
           "total", "free", "KV per token");
    for (int32_t rank = 0; rank < rank_count(self); rank++) {
        const budget *memory = &self->ranks[rank].memory;
        size_t kv_bytes = knows_kv_size(self) ? budget_kv_bytes(memory) : 0;
        print_rank(self, rank);
        print_size(memory->weight_bytes - memory->drafter_bytes);
        if (self->drafter) {
            print_size(memory->drafter_bytes);
        }
        if (has_pool) {
            print_size(memory->adapter_bytes);
        }
        print_size(memory->buffer_bytes);
        print_size(memory->reserve_bytes);
        print_size(knows_kv_size(self) ? kv_bytes : SIZE_MAX);
        print_size(memory->weight_bytes + memory->adapter_bytes + memory->buffer_bytes + memory->reserve_bytes +
                   kv_bytes);
        print_size(self->ranks[rank].free_bytes);
        printf("  %7zu bytes\n", budget_page_bytes(memory) / PLAN_PAGE_TOKENS);
    }
}

/* With one group and no state, "KV per token" says it all. */
static void print_groups(const survey *self) {
    const plan_limits *limits = &self->ranks[0].memory.limits;
    if (limits->group_count == 1 && limits->state_blocks == 0) {
        return;
    }
    printf("\nKV cache groups (bytes)\nrank  device ");
    for (int32_t group = 0; group < limits->group_count; group++) {
        char name[48] = "full, per token";
        if (limits->groups[group].window) {
            snprintf(name, sizeof name, "window %d, per token", limits->groups[group].window);
        }
        printf("  %24s", name);
    }
    printf("%s\n", limits->state_blocks > 0 ? "       state, per sequence" : "");
    for (int32_t rank = 0; rank < rank_count(self); rank++) {
        const budget *memory = &self->ranks[rank].memory;
        print_rank(self, rank);
        for (int32_t group = 0; group < limits->group_count; group++) {
            printf("  %24zu", kv_block_bytes(&memory->kv) * limits->groups[group].tables / PLAN_PAGE_TOKENS);
        }
        if (limits->state_blocks > 0) {
            printf("  %24zu", budget_state_bytes(memory));
        }
        printf("\n");
    }
}

/* As a JSON string, since a folder's name may hold anything. */
static void print_adapter(const char *name, adapter_content *content) {
    strbuf quoted = {0};
    json_write_string(&quoted, str_of(name));
    printf("%4d  %8d  %10.1f  %s\n", content->packed.max_rank, content->packed.modules,
           (double)content->units * ADAPTER_UNIT_BYTES / (double)MIB, quoted.ptr);
    strbuf_free(&quoted);
    adapter_content_free(content);
}

/* The daemon would start with a bad adapter in the directory, so that is only a warning. */
static status check_directory(const adapter_reader *reader) {
    const char *directory = reader->settings->lora.directory;
    struct dirent **entries;
    int count = scandir(directory, &entries, NULL, alphasort);
    if (count < 0) {
        return status_errno("lora.directory is %s", directory);
    }
    for (int index = 0; index < count; index++) {
        const char *name = entries[index]->d_name;
        if (adapter_is_in_directory(reader, name)) {
            adapter_content content;
            status error = adapter_read_confined(&content, reader, name, name, NULL);
            if (error) {
                log_warning("in lora.directory, %s", error->message);
            } else {
                print_adapter(name, &content);
            }
            status_free(error);
        }
        free(entries[index]);
    }
    free(entries);
    return STATUS_OK;
}

static status list_adapters(const adapter_reader *reader) {
    const config *settings = reader->settings;
    printf("\nAdapters (MiB in each rank's pool)\nrank  matrices        size  name\n");
    VEC_EACH (wanted, &settings->adapters) {
        adapter_content content;
        TRY(adapter_read_configured(&content, reader, wanted, NULL));
        print_adapter(wanted->name, &content);
    }
    return settings->lora.directory ? check_directory(reader) : STATUS_OK;
}

static status check_adapters(const survey *self) {
    adapter_reader reader;
    status error = adapter_reader_init(&reader, self->settings, &self->model, &self->place);
    error = error ? error : list_adapters(&reader);
    adapter_reader_free(&reader);
    return error;
}

static status check_update_directory(const config *settings) {
    const char *path = settings->model.update_directory;
    DIR *folder = path ? opendir(path) : NULL;
    if (folder) {
        closedir(folder);
    }
    return folder || !path ? STATUS_OK : status_errno("model.update_directory is %s", path);
}

static status survey_and_print(survey *self) {
    uint8_t secret[MESSAGE_DIGEST_BYTES];
    TRY(credentials_load_secret(secret, self->settings->world.secret_file));
    access_rules rules;
    TRY(access_prepare(&rules, self->settings, NULL));
    access_free(&rules);
    TRY(check_update_directory(self->settings));
    TRY(served_model_inspect(&self->model, self->settings));
    print_model(self);
    TRY(place_ranks(self));
    TRY(plan_world(self));
    print_limits(self);
    print_windows(self);
    print_layers_without_pages(self);
    print_shards(self);
    print_memory(self);
    print_groups(self);
    if (self->missing_gpus) {
        printf("\nThe plan could not be compared with free memory: %s\n", self->missing_gpus->message);
    }
    return self->settings->engine.has_adapters ? check_adapters(self) : STATUS_OK;
}

status check_run(const config *settings) {
    survey self = {.settings = settings};
    status error = survey_and_print(&self);
    status_free(self.missing_gpus);
    served_model_close(&self.model);
    return error;
}
