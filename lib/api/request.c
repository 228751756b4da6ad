#include "lib/api/request.h"

#include <math.h>
#include <sodium.h>
#include <string.h>

#include "lib/api/constraint.h"
#include "lib/api/prompt.h"
#include "lib/api/protocol.h"
#include "lib/api/token_filter.h"
#include "lib/chat/syntax.h"

enum { COMPLETION_DEFAULT_MAX_TOKENS = 16, MAX_BIAS = 100 };

/* Dividing logits by less than this could overflow them, and sampling is as good as greedy by then. */
static const float MIN_TEMPERATURE = 1e-5F;

static status settle_options(api_request *request, const api_fields *fields) {
    api_options options = fields->options;
    if (fields->best_of != FIELD_UNSET && fields->best_of != 1 && fields->best_of != options.n) {
        return api_unsupported(fields->fault, "best_of", STR("best_of"));
    }
    if (options.chat && !fields->chat_logprobs && options.top_logprobs > 0) {
        return api_refuse(fields->fault, "top_logprobs", "'top_logprobs' needs 'logprobs' to be true.");
    }
    if (options.chat) {
        options.top_logprobs = fields->chat_logprobs ? MAX_OF(options.top_logprobs, 0) : -1;
    }
    if (options.stream && options.prompt_logprobs > 0) {
        return api_refuse(fields->fault, "prompt_logprobs", "A stream has no 'prompt_logprobs'.");
    }
    options.prompt_logprobs = options.stream ? -1 : options.prompt_logprobs;
    options.listed_logprobs = options.top_logprobs;
    options.scores_prompt = options.prompt_logprobs >= 0 || (options.echo && options.listed_logprobs >= 0);
    if (options.prompt_logprobs >= 0) {
        /* A token's rank is known only among the alternatives, and one tells whether it is the most likely. */
        options.top_logprobs = MAX_OF(options.top_logprobs, MAX_OF(options.prompt_logprobs, 1));
    }
    /* A reply that goes on from its prompt is no new text, and a pattern may count on the space. */
    constraint_kind form = fields->constraint.kind;
    options.follows_pattern = form == CONSTRAINT_REGEX || form == CONSTRAINT_CHOICE;
    options.keeps_first_space = !options.chat || fields->talk.ending == ENDING_CONTINUED || options.follows_pattern;
    request->options = options;
    return STATUS_OK;
}

static void settle_sampling(api_request *request, const api_fields *fields) {
    sampling_params sampling = fields->sampling;
    if (sampling.top_k < 0 || sampling.top_k >= request->model->vocab_size) {
        sampling.top_k = 0;
    }
    /* A top_p of 0 keeps the most likely token alone. */
    if (sampling.temperature < MIN_TEMPERATURE || sampling.top_p == 0) {
        sampling.temperature = 0;
        sampling.top_p = 1;
    }
    request->sampling = sampling;
    request->seeded = fields->seeded;
}

static status read_stop_strings(api_request *request, const api_fields *fields) {
    if (!fields->stop) {
        return STATUS_OK;
    }
    json list = json_is(fields->stop, JSON_ARRAY) ? *fields->stop : (json){.items = fields->stop, .count = 1};
    if (list.count > API_MAX_STOP_STRINGS) {
        return api_refuse(fields->fault, "stop", "'stop' may hold at most %d strings.", API_MAX_STOP_STRINGS);
    }
    JSON_EACH (item, &list) {
        if (!json_is(item, JSON_STRING) || item->text.len > API_MAX_STOP_BYTES) {
            return api_refuse(fields->fault, "stop", "'stop' must hold strings of at most %d bytes.",
                              API_MAX_STOP_BYTES);
        }
        if (item->text.len > 0) {
            stop_set_add(&request->stop_strings, item->text);
        }
    }
    return STATUS_OK;
}

static status read_stop_tokens(api_request *request, const api_fields *fields) {
    const api_model *model = request->model;
    int32_vec *ids = &request->stop_tokens;
    if (fields->stop_token_ids) {
        if (fields->stop_token_ids->count > API_MAX_STOP_TOKENS) {
            return api_refuse(fields->fault, "stop_token_ids", "'stop_token_ids' may hold at most %d ids.",
                              API_MAX_STOP_TOKENS);
        }
        TRY(api_fields_read_ids(ids, fields->fault, "stop_token_ids", fields->stop_token_ids, model->vocab_size));
    }
    request->own_stop_tokens = ids->count;
    VEC_EACH (id, model->stop_tokens) {
        if (!fields->ignore_eos && *id >= 0 && *id < model->vocab_size && ids->count < GENERATION_MAX_STOP_TOKENS) {
            VEC_PUSH(ids, *id);
        }
    }
    if (request->options.min_tokens > 0 && ids->count >= (size_t)model->vocab_size) {
        return api_refuse(fields->fault, "stop_token_ids", "'stop_token_ids' leaves no token for 'min_tokens'.");
    }
    return STATUS_OK;
}

static status read_bias(token_value_vec *biases, const api_fields *fields, const json *member) {
    str key = member->key;
    int64_t token = key.len > 0 && key.len <= 10 ? 0 : -1;
    for (size_t i = 0; i < key.len && token >= 0; i++) {
        token = key.ptr[i] >= '0' && key.ptr[i] <= '9' ? token * 10 + (key.ptr[i] - '0') : -1;
    }
    if (token < 0 || token >= fields->model->vocab_size) {
        return api_refuse(fields->fault, "logit_bias", "The key '%.*s' of 'logit_bias' is no token id from 0 to %d.",
                          STR_ARG(str_excerpt(key, 40)), fields->model->vocab_size - 1);
    }
    if (!json_is_number(member)) {
        return api_refuse(fields->fault, "logit_bias", "The values of 'logit_bias' must be numbers, not %s.",
                          json_type_name(member->type));
    }
    token_value bias = {(int32_t)token, (float)fmax(-MAX_BIAS, fmin(json_number(member), MAX_BIAS))};
    VEC_EACH (earlier, biases) {
        if (earlier->token == bias.token) {
            *earlier = bias;
            return STATUS_OK;
        }
    }
    VEC_PUSH(biases, bias);
    return STATUS_OK;
}

static status read_biases(api_request *request, const api_fields *fields) {
    if (!fields->logit_bias) {
        return STATUS_OK;
    }
    if (fields->logit_bias->count > GENERATION_MAX_BIASES) {
        return api_refuse(fields->fault, "logit_bias", "'logit_bias' may hold at most %d tokens.",
                          GENERATION_MAX_BIASES);
    }
    JSON_EACH (member, fields->logit_bias) {
        TRY(read_bias(&request->biases, fields, member));
    }
    return STATUS_OK;
}

/* A cache hit shows in the usage and in the timing, so a cache that keys shared would let one test what another has
 * sent. The sender keys the hash, so no choice of salt leads into another sender's cache. */
static status read_cache_salt(api_request *request, const api_fields *fields) {
    str salt = fields->cache_salt ? fields->cache_salt->text : STR("");
    /* Most likely a secret that failed to load, and its clients would share a cache without knowing. */
    if (fields->cache_salt && salt.len == 0) {
        return api_refuse(fields->fault, "cache_salt", "'cache_salt' must not be empty.");
    }
    crypto_generichash(request->cache_salt.bytes, CONTENT_HASH_BYTES, (const uint8_t *)salt.ptr, salt.len,
                       request->stamp.sender.bytes, CONTENT_HASH_BYTES);
    return STATUS_OK;
}

/* A default is what fits: in the context, and for a chat in the request's own limits too. */
static int64_t default_max_tokens(const api_request *request, const api_fields *fields, int64_t prompt_tokens) {
    const api_options *options = &request->options;
    int64_t room = request->model->max_context - prompt_tokens;
    if (options->chat || fields->lowers_max_tokens) {
        room = MIN_OF(room, API_MAX_TOKENS / options->n - prompt_tokens);
        int64_t scored = options->scores_prompt ? prompt_tokens : 0;
        room = MIN_OF(room, API_MAX_ALTERNATIVES / options->n / MAX_OF(options->top_logprobs, 1) - scored);
    } else {
        room = MIN_OF(room, MAX_OF(COMPLETION_DEFAULT_MAX_TOKENS, options->min_tokens));
    }
    return MAX_OF(room, 1);
}

static status settle_max_tokens(api_prompt *prompt, const api_request *request, const api_fields *fields) {
    int64_t prompt_tokens = (int64_t)prompt->tokens.count;
    int64_t wanted = fields->max_tokens;
    if (wanted == FIELD_UNSET) {
        wanted = default_max_tokens(request, fields, prompt_tokens);
    } else if (fields->lowers_max_tokens) {
        wanted = MIN_OF(wanted, default_max_tokens(request, fields, prompt_tokens));
    }
    if (prompt_tokens + wanted > request->model->max_context) {
        return api_prompt_overflow(fields, prompt_tokens, wanted);
    }
    if (request->options.min_tokens > wanted) {
        return api_refuse(fields->fault, "min_tokens", "'min_tokens' is %d, but at most %d tokens can be generated.",
                          request->options.min_tokens, (int)wanted);
    }
    prompt->max_tokens = (int32_t)wanted;
    return STATUS_OK;
}

/* -1 asks for as much of the prompt as leaves room for the reply. */
static void settle_truncation(api_fields *fields) {
    int32_t reply = fields->max_tokens;
    if (reply == FIELD_UNSET) {
        reply = MAX_OF(fields->options.min_tokens, fields->options.chat ? 1 : COMPLETION_DEFAULT_MAX_TOKENS);
    }
    if (fields->truncate_to < 0) {
        fields->truncate_to = MAX_OF(fields->model->max_context - reply, 1);
    }
}

typedef struct {
    int64_t tokens, alternatives;
} workload;

static status add_workload(workload *total, const api_prompt *prompt, const api_options *options, api_fault *fault) {
    int64_t length = (int64_t)prompt->tokens.count + prompt->max_tokens;
    total->tokens += options->n * length;
    total->alternatives += options->n * (options->scores_prompt ? length : prompt->max_tokens) * options->top_logprobs;
    if (total->tokens > API_MAX_TOKENS) {
        return api_refuse(fault, "n", "The choices' prompts and 'max_tokens' add up to more than %d tokens.",
                          API_MAX_TOKENS);
    }
    if (total->alternatives > API_MAX_ALTERNATIVES) {
        return api_refuse(fault, "logprobs", "The reply could hold more than %d top logprobs.", API_MAX_ALTERNATIVES);
    }
    return STATUS_OK;
}

static status add_prompt(api_request *request, const api_fields *fields, workload *total, const json *source) {
    VEC_PUSH(&request->prompts, (api_prompt){0});
    api_prompt *prompt = &request->prompts.items[request->prompts.count - 1];
    TRY(source ? api_prompt_read(prompt, fields, source) : api_prompt_read_chat(prompt, &request->turn, fields));
    TRY(settle_max_tokens(prompt, request, fields));
    return add_workload(total, prompt, &request->options, fields->fault);
}

static status read_prompts(api_request *request, const api_fields *fields) {
    workload total = {0};
    if (request->options.chat) {
        return add_prompt(request, fields, &total, NULL);
    }
    json list = api_prompt_list(fields->prompt);
    if (list.count * (size_t)fields->options.n > API_MAX_CHOICES) {
        return api_refuse(fields->fault, fields->prompt_field, "The number of prompts times 'n' may be at most %d.",
                          API_MAX_CHOICES);
    }
    JSON_EACH (source, &list) {
        TRY(add_prompt(request, fields, &total, source));
    }
    return STATUS_OK;
}

static status read_request(api_request *request, api_fields *fields) {
    TRY(api_constraint_read(fields));
    TRY(settle_options(request, fields));
    settle_sampling(request, fields);
    TRY(read_stop_strings(request, fields));
    TRY(read_stop_tokens(request, fields));
    TRY(read_biases(request, fields));
    TRY(api_token_filter_read(request, fields));
    TRY(read_cache_salt(request, fields));
    settle_truncation(fields);
    TRY((request->protocol->read_prompts ? request->protocol->read_prompts : read_prompts)(request, fields));
    return api_constraint_settle(request, fields);
}

status api_request_parse(api_request *out, api_fault *fault, const api_model *model, const api_protocol *protocol,
                         str body, api_stamp stamp) {
    *out = (api_request){.model = model, .protocol = protocol, .stamp = stamp};
    api_fields fields;
    status error = api_fields_read(&fields, fault, model, protocol->kind, body);
    fields.stamp = &out->stamp;
    error = error || protocol->kind == BODY_EMBEDDINGS ? error : api_model_check_generates(fault, model);
    error = error ? error : protocol->read(&fields, fields.body);
    out->state = fields.state;
    out->state_bytes = fields.state_bytes;
    error = error ? error : read_request(out, &fields);
    api_fields_free(&fields);
    out->stamp.ran_out = NULL;
    if (error) {
        api_request_free(out);
    }
    return error;
}

void api_request_free(api_request *request) {
    VEC_EACH (prompt, &request->prompts) {
        VEC_FREE(&prompt->tokens);
        VEC_FREE(&prompt->offsets);
        strbuf_free(&prompt->text);
    }
    VEC_FREE(&request->prompts);
    stop_set_free(&request->stop_strings);
    VEC_FREE(&request->stop_tokens);
    VEC_FREE(&request->biases);
    VEC_FREE(&request->allowed_tokens);
    VEC_FREE(&request->bad_words);
    strbuf_free(&request->grammar);
    turn_rules_free(&request->turn);
    if (request->state) {
        request->protocol->free_state(request->state);
        request->state = NULL;
    }
}

static bool may_bring_work(str key) {
    static const char *const keys[] = {
        "tools",
        "response_format",
        "output_format",
        "format", /* inside another field of Responses and of Anthropic's messages */
        "previous_response_id",
        "id", /* by which a short body of Responses names long stored items */
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (str_is(key, keys[i])) {
            return true;
        }
    }
    /* An escape could spell any of them. */
    return api_constraint_has_field(key) || memchr(key.ptr, '\\', key.len);
}

static size_t skip_space(str text, size_t at) {
    while (at < text.len && (unsigned char)text.ptr[at] <= ' ') {
        at++;
    }
    return at;
}

/* Only keys count, so that a prompt may say anything. If the body is no JSON, either answer will do. */
bool api_request_may_compile(str body) {
    for (size_t at = 0; at < body.len;) {
        if (body.ptr[at++] != '"') {
            continue;
        }
        size_t begin = at;
        while (at < body.len && body.ptr[at] != '"') {
            at += body.ptr[at] == '\\' ? 2 : 1;
        }
        size_t end = at;
        at = skip_space(body, at + 1);
        if (at < body.len && body.ptr[at] == ':' && may_bring_work(str_slice(body, begin, end)) &&
            !str_starts_with(str_slice(body, skip_space(body, at + 1), body.len), STR("null"))) {
            return true;
        }
    }
    return false;
}

size_t api_request_choices(const api_request *request) {
    return request->prompts.count * (size_t)request->options.n;
}

const api_prompt *api_request_prompt(const api_request *request, size_t choice) {
    return &request->prompts.items[choice / (size_t)request->options.n];
}

bool api_request_generation(generation *out, const api_request *request, size_t choice) {
    const api_options *options = &request->options;
    const api_prompt *prompt = api_request_prompt(request, choice);
    *out = (generation){
        .priority = options->priority,
        .tokens = prompt->tokens,
        .prompt_tokens = (int32_t)prompt->tokens.count,
        .max_tokens = prompt->max_tokens,
        .min_tokens = options->min_tokens,
        .stop_tokens = request->stop_tokens,
        .biases = request->biases,
        .sampling = request->sampling,
        .top_logprobs = options->top_logprobs,
        .score_prompt = options->scores_prompt && prompt->tokens.count > 1,
        .embeds = request->protocol->kind == BODY_EMBEDDINGS,
        .cache_salt = request->cache_salt,
        .grammar = {.items = request->grammar.ptr, .count = request->grammar.len},
        .vocab_size = request->model->vocab_size,
        .allowed_tokens = request->allowed_tokens,
        .bad_words = request->bad_words,
    };
    /* With a seed each prompt gets what it would get alone. Without one, equal prompts must still differ. */
    out->sampling.choice = (uint32_t)(request->seeded ? choice % (size_t)options->n : choice);
    if (!request->seeded) {
        out->sampling.seed = request->stamp.seed;
    }
    return out->max_tokens > 0 || out->score_prompt || out->embeds;
}
