/* What to tell an operator who writes one of vLLM's options, as a flag or as a key. None is accepted in place of our
 * key, since units and meanings differ. docs/from-vllm.md has the same table for people. */
#include <fnmatch.h>
#include <string.h>

#include "daemon/config/keys.h"

typedef struct {
    const char *names; /* between spaces; * stands for any text */
    const char *key;   /* ours, or NULL if there is none */
    const char *value; /* an example */
    const char *note;
} vllm_option;

/* The first row that matches wins. */
static const vllm_option options[] = {
    {"model model_tag", "model.path", "PATH_OR_HUB_ID", NULL},
    {"revision", "model.revision", "REVISION", NULL},
    {"served_model_name", "model.name", "NAME", NULL},
    {"max_model_len", "model.max_context", "N", NULL},
    {"rope_scaling hf_overrides", "model.rope_scaling", "JSON", NULL},
    {"chat_template", "model.chat_template", "FILE", NULL},
    {"tool_call_parser", "model.tool_syntax", "NAME", "which by default is learnt from the chat template"},
    {"default_chat_template_kwargs", "model.template_kwargs", "JSON", NULL},
    {"generation_config override_generation_config", "model.generation_config", "JSON", NULL},
    {"quantization q quantization_config", "model.quantization", "fp8", NULL},
    {"kv_cache_dtype", "model.kv_dtype", "fp8", NULL},

    {"host", "server.listen", "HOST:PORT", NULL},
    {"port", "server.listen", "127.0.0.1:PORT", NULL},
    {"api_key api_keys", "server.api_key_file", "FILE", "a file with one key a line"},
    {"allowed_origins", "server.allowed_origins", "ORIGIN", NULL},
    {"ssl_certfile", "server.tls_cert", "FILE", NULL},
    {"ssl_keyfile", "server.tls_key", "FILE", NULL},
    {"max_num_queued_reqs", "server.max_queue", "N", NULL},
    {"shutdown_timeout", "server.drain_seconds", "N", NULL},

    {"device", "world.backend", "cuda", NULL},
    {"device_ids", "world.devices", "0,1", NULL},
    {"tensor_parallel_size tp", "world.tensor_parallel", "N", NULL},
    {"pipeline_parallel_size pp", "world.pipeline_parallel", "N", NULL},
    {"data_parallel_size dp", "world.replicas", "N", NULL},
    {"enable_expert_parallel ep", "world.expert_parallel", "N", "which by default follows from the model's shapes"},
    {"nnodes", "world.nodes", "N", NULL},
    {"node_rank", "world.node_rank", "N", NULL},
    {"master_addr master_port", "world.rendezvous", "HOST:PORT", NULL},
    {"distributed_timeout_seconds", "world.join_timeout_seconds", "N", NULL},
    {"disable_custom_all_reduce", "world.collectives", "nccl", NULL},

    {"gpu_memory_utilization", "world.memory_share", "FRACTION", "which by default is all that is free"},
    {"kv_cache_memory_bytes num_gpu_blocks_override", "scheduler.kv_cache_mb", "MIB",
     "in MiB on each GPU; by default the KV cache takes what remains"},
    {"max_num_seqs", "scheduler.max_sequences", "N", NULL},
    {"max_num_batched_tokens max_num_scheduled_tokens", "scheduler.max_batch_tokens", "N", NULL},
    {"enable_prefix_caching", "scheduler.prefix_cache", "false", "which is on by default"},
    {"speculative_* spec_model", "model.drafter", "PATH_OR_HUB_ID",
     "whose kind is read from its files; an MTP layer and n-grams need no setting"},
    {"num_speculative_tokens spec_tokens spec_method", "scheduler.speculation", "auto",
     "which chooses the number of drafts for each step"},

    {"enable_lora lora_modules lora_path", "adapter.NAME.path", "FOLDER", NULL},
    {"allow_runtime_lora_updating lora_resolver_cache_dir", "lora.directory", "FOLDER", NULL},
    {"max_lora_rank", "lora.max_rank", "N", NULL},
    {"lora_extra_vocab_size", "lora.max_added_tokens", "N", NULL},
    {"max_loras", "lora.memory_mb", "MIB", "a size in place of a count"},
    {"max_cpu_loras", "lora.host_memory_mb", "MIB", "a size in place of a count"},

    {"logging_level uvicorn_log_level *able_log_requests disable_uvicorn_access_log", "log.level", "LEVEL", NULL},

    {"enable_auto_tool_choice tool_parser_plugin reasoning_parser chat_template_content_format",
     .note = "the chat template decides"},
    {"enable_chunked_prefill enable_prompt_tokens_details enable_request_id_headers enable_tokenizer_info_endpoint "
     "async_scheduling",
     .note = "that is always on"},
    {"scheduling_policy long_prefill_token_threshold max_*_partial_prefills",
     .note = "the scheduler needs no tuning, and always heeds a request's priority"},
    {"dtype lora_dtype block_size enforce_eager compilation_config *cudagraph*",
     .note = "GPUs compute in bf16, with pages of 32 tokens and CUDA graphs"},
    {"data_parallel_*", .note = "one front routes among all world.replicas; for several machines set world.nodes"},
    {"enable_sleep_mode server_dev_mode", .note = "/sleep and /wake_up are always there, and take an admin key"},
    {"distributed_executor_backend", .note = "the daemon starts its own ranks; for several machines set world.nodes"},
    {"download_dir", .note = "set HF_HOME in the environment"},
    {"hf_token", .note = "set HF_TOKEN in the environment"},
    {"allowed_methods allowed_headers allow_credentials", .note = "CORS has only server.allowed_origins"},
    {"enable_ssl_refresh", .note = "SIGHUP reads the certificate again"},
    {"ssl_*", .note = "TLS has only server.tls_cert and server.tls_key"},
    {"trust_remote_code code_revision", .note = "a model's code is never run"},
    {"tokenizer tokenizer_* load_format config_format", .note = "all files come from model.path"},
    {"seed", .note = "each request has its own seed"},
    {"swap_space cpu_offload_* offload_*", .note = "nothing is moved to host memory"},
    {"mm_* limit_mm_per_prompt language_model_only", .note = "only text is served"},
    {"disable_log_stats", .note = "statistics are in /metrics, and not in the log"},
};

static bool is_among(const char *name, const char *patterns) {
    bool found = false;
    while (*patterns && !found) {
        size_t length = strcspn(patterns, " ");
        char *pattern = str_copy((str){patterns, length});
        found = fnmatch(pattern, name, 0) == 0;
        free(pattern);
        patterns += length + strspn(patterns + length, " ");
    }
    return found;
}

static const char *past(const char *name, const char *prefix) {
    return str_starts_with(str_of(name), str_of(prefix)) ? name + strlen(prefix) : name;
}

static const vllm_option *find(str written) {
    char *folded = str_copy(str_excerpt(written, CONFIG_QUOTED_BYTES));
    for (char *letter = folded; *letter; letter++) {
        *letter = (char)config_fold(*letter);
    }
    /* A flag has dashes in front, and may be negated. A variable of the environment starts with VLLM_. */
    const char *name = past(past(folded + strspn(folded, "_"), "no_"), "vllm_");
    const vllm_option *found = NULL;
    for (size_t index = 0; index < COUNT_OF(options) && !found; index++) {
        found = is_among(name, options[index].names) ? &options[index] : NULL;
    }
    free(folded);
    return found;
}

char *config_advise_on_vllm_option(str written, bool as_flag) {
    const vllm_option *option = find(written);
    if (!option) {
        return NULL;
    }
    if (!option->key) {
        return str_format("that is vLLM's, and has no setting here: %s", option->note);
    }
    strbuf advice = {0};
    if (as_flag) {
        strbuf_printf(&advice, "the nearest is --set %s=%s", option->key, option->value);
    } else {
        strbuf_printf(&advice, "the nearest is %s", option->key);
    }
    if (option->note) {
        strbuf_printf(&advice, ", %s", option->note);
    }
    return advice.ptr;
}
