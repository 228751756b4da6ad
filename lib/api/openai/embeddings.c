/* OpenAI's embeddings. Each input is a choice of the reply, whose one event brings the ranks' pooled vector. What
 * sentence-transformers does around the pooling happens here: the prompt and special tokens before it, and the
 * normalisation after it. */
#include <assert.h>
#include <gnutls/gnutls.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/api/prompt.h"
#include "lib/api/reply.h"

#define INPUT "input"
#define TRUNCATE "truncate_prompt_tokens"

/* An input is counted up to this many times the limit, so that the usual overflow can say by how much. */
enum { LIMITS_COUNTED = 2 };
/* As the value of truncate_prompt_tokens: the model's limit. */
enum { TRUNCATE_TO_LIMIT = -1 };

/* The request's state. */
typedef struct {
    int32_t dimensions; /* of each vector in the reply */
    int32_t measured;   /* how many of a vector's first values are normalised together, before it is cut */
    int32_t truncation; /* the most tokens that are kept of an input; 0 to refuse one that is too long */
    bool truncates_left, base64;
} embedding_options;

/* Reading. */

static status read_dimensions(embedding_options *out, api_fields *fields, const json *body) {
    const api_embedder *model = &fields->model->embedder;
    int32_t asked = 0;
    TRY(api_field_integer(&asked, fields, body, "dimensions", 1, model->width));
    /* OpenAI's `dimensions` gives a unit vector. A model's own truncate_dim cuts after the normalisation. */
    out->dimensions = asked ? asked : model->dimensions;
    out->measured = asked ? asked : model->width;
    return STATUS_OK;
}

static status read_format(embedding_options *out, api_fields *fields, const json *body) {
    const json *format = NULL;
    TRY(api_field_get(&format, fields, body, "encoding_format", JSON_STRING));
    out->base64 = json_is_text(format, "base64");
    return !format || out->base64 || json_is_text(format, "float")
               ? STATUS_OK
               : api_refuse(fields->fault, "encoding_format", "'encoding_format' must be float or base64.");
}

static status read_truncation(embedding_options *out, api_fields *fields, const json *body) {
    int32_t limit = api_model_input_limit(fields->model);
    TRY(api_field_integer(&out->truncation, fields, body, TRUNCATE, TRUNCATE_TO_LIMIT, limit));
    if (out->truncation == 0 && json_get(body, TRUNCATE)) {
        return api_refuse(fields->fault, TRUNCATE, "'" TRUNCATE "' must be -1, or from 1 to %d.", limit);
    }
    out->truncation = out->truncation == TRUNCATE_TO_LIMIT ? limit : out->truncation;
    const json *side = json_get(body, "truncation_side");
    out->truncates_left = side ? json_is_text(side, "left") : fields->model->embedder.truncates_left;
    return !side || out->truncates_left || json_is_text(side, "right")
               ? STATUS_OK
               : api_refuse(fields->fault, "truncation_side", "'truncation_side' must be left or right.");
}

static bool is_flag(const json *value, bool flag) {
    return json_is(value, JSON_BOOL) && value->boolean == flag;
}

/* vLLM's other fields that would change a vector. */
static status refuse_variants(api_fields *fields, const json *body) {
    const api_embedder *model = &fields->model->embedder;
    const json *order = json_get(body, "endianness");
    const struct {
        const char *name;
        bool changes_nothing;
    } variants[] = {
        {"messages", false},
        {"normalize", is_flag(json_get(body, "normalize"), model->normalizes)},
        {"use_activation", is_flag(json_get(body, "use_activation"), model->normalizes)},
        {"embed_dtype", json_is_text(json_get(body, "embed_dtype"), "float32")},
        {"endianness", json_is_text(order, "native") || json_is_text(order, "little")},
    };
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        if (json_get(body, variants[i].name) && !variants[i].changes_nothing) {
            return api_unsupported(fields->fault, variants[i].name, str_of(variants[i].name));
        }
    }
    return STATUS_OK;
}

static status check_model(api_fields *fields) {
    const api_embedder *model = &fields->model->embedder;
    if (model->width > 0) {
        return STATUS_OK;
    }
    *fields->fault = (api_fault){400, "model", "model_not_supported"};
    return status_fail(STATUS_UNSUPPORTED, "The model `%s` gives no embeddings: %s.", fields->model->names[0],
                       model->fault ? model->fault
                                    : "it has no modules.json of sentence-transformers. Send this request to a server "
                                      "with an embedding model, such as Qwen/Qwen3-Embedding-0.6B");
}

static status read_body(api_fields *fields, const json *body) {
    TRY(check_model(fields));
    embedding_options *options = fields->state = mem_alloc(1, sizeof *options);
    TRY(refuse_variants(fields, body));
    TRY(read_dimensions(options, fields, body));
    TRY(read_format(options, fields, body));
    TRY(read_truncation(options, fields, body));
    const json *input = json_get(body, INPUT);
    if (!input) {
        return api_missing(fields->fault, INPUT);
    }
    size_t count = api_prompt_list(input).count;
    if (count > API_MAX_CHOICES) {
        return api_refuse(fields->fault, INPUT, "'" INPUT "' may hold at most %d inputs.", API_MAX_CHOICES);
    }
    fields->state_bytes = (count * (size_t)options->dimensions + (size_t)options->measured) * sizeof(float);
    return STATUS_OK;
}

/* Turns a request's inputs into tokens, one after another. */
typedef struct {
    const api_fields *fields;
    int32_t truncation;
    bool truncates_left;
    int32_vec around; /* the special tokens before a text, and then those after it */
    size_t before;    /* how many are the former */
    strbuf text;      /* scratch */
    int32_vec ids;    /* of the input at hand, without those around it */
} input_reader;

/* The empty text has only the special tokens, and any other parts from it where the text goes. */
static status find_special_tokens(input_reader *self) {
    const api_model *model = self->fields->model;
    encode_options options = {.add_special_tokens = true};
    TRY(tokenizer_encode(model->tokenizer, &self->around, STR(""), options));
    TRY(tokenizer_encode(model->tokenizer, &self->ids, STR("a"), options));
    while (self->before < self->around.count && self->around.items[self->before] == self->ids.items[self->before]) {
        self->before++;
    }
    int32_t end = model->embedder.end_token;
    bool has_end = self->around.count > self->before && self->around.items[self->around.count - 1] == end;
    if (end != TOKEN_NONE && !has_end) {
        VEC_PUSH(&self->around, end);
    }
    return STATUS_OK;
}

/* Gateways recognise the error by its first words. */
static status too_long(const input_reader *self, size_t index, const char *bound, size_t tokens) {
    *self->fields->fault = (api_fault){400, INPUT, "context_length_exceeded"};
    return status_fail(STATUS_LIMIT,
                       "This model's maximum context length is %d tokens. However, you requested %s%zu tokens in input "
                       "%zu. Please reduce the length of the input%s.",
                       api_model_input_limit(self->fields->model), bound, tokens, index,
                       self->truncation ? "" : ", or set '" TRUNCATE "' to -1");
}

static status encode_text(input_reader *self, size_t index, str text) {
    const api_model *model = self->fields->model;
    if (model->embedder.prompt.len > 0) {
        strbuf_truncate(&self->text, 0);
        strbuf_add(&self->text, model->embedder.prompt);
        strbuf_add(&self->text, text);
        text = strbuf_view(&self->text);
    }
    size_t counted = self->truncation ? API_MAX_TOKENIZED : LIMITS_COUNTED * (size_t)api_model_input_limit(model);
    status error = tokenizer_encode(model->tokenizer, &self->ids, text, (encode_options){.max_tokens = counted});
    if (error && error->code == STATUS_LIMIT) {
        status_free(error);
        return too_long(self, index, "more than ", counted);
    }
    return api_blame(self->fields->fault, INPUT, error);
}

/* As in transformers, truncation leaves the special tokens in place. `specials` is 0 or the count of `around`. */
static status assemble(int32_vec *out, const input_reader *self, size_t index, size_t specials) {
    const api_fields *fields = self->fields;
    size_t kept = self->ids.count, before = specials ? self->before : 0;
    if (self->truncation && kept + specials > (size_t)self->truncation) {
        if (specials >= (size_t)self->truncation) {
            return api_refuse(fields->fault, TRUNCATE, "'" TRUNCATE "' leaves no room beside the %zu special tokens.",
                              specials);
        }
        kept = (size_t)self->truncation - specials;
    }
    if (kept + specials > (size_t)api_model_input_limit(fields->model)) {
        return too_long(self, index, "", kept + specials);
    }
    if (kept + specials == 0) {
        return api_refuse(fields->fault, INPUT, "Input %zu is empty: it needs at least one token.", index);
    }
    size_t first = self->truncates_left ? self->ids.count - kept : 0;
    out->count = out->capacity = kept + specials;
    out->items = mem_alloc(out->count, sizeof *out->items);
    for (size_t at = 0; at < out->count; at++) {
        out->items[at] = at < before          ? self->around.items[at]
                         : at < before + kept ? self->ids.items[first + at - before]
                                              : self->around.items[at - kept];
    }
    return STATUS_OK;
}

static status read_input(int32_vec *out, input_reader *self, size_t index, const json *source) {
    const api_model *model = self->fields->model;
    api_fault *fault = self->fields->fault;
    self->ids.count = 0;
    if (json_is(source, JSON_ARRAY)) {
        TRY(api_fields_read_ids(&self->ids, fault, INPUT, source, model->vocab_size));
        return assemble(out, self, index, 0);
    }
    if (!json_is(source, JSON_STRING)) {
        return api_refuse(fault, INPUT, "Each input must be a string or an array of token ids, not %s.",
                          json_type_name(source->type));
    }
    TRY(encode_text(self, index, source->text));
    TRY(assemble(out, self, index, self->around.count));
    VEC_EACH (id, out) {
        if (*id >= model->vocab_size) {
            return api_refuse(fault, INPUT, "Input %zu holds the token %.*s (id %d), but this model's ids end at %d.",
                              index, STR_ARG(tokenizer_token_name(model->tokenizer, *id)), *id, model->vocab_size - 1);
        }
    }
    return STATUS_OK;
}

static status read_inputs(api_request *request, input_reader *self) {
    TRY(self->fields->add_special_tokens == OPTION_NO ? STATUS_OK : find_special_tokens(self));
    json list = api_prompt_list(json_get(self->fields->body, INPUT));
    size_t total = 0;
    for (size_t index = 0; index < list.count; index++) {
        VEC_PUSH(&request->prompts, (api_prompt){0});
        int32_vec *tokens = &request->prompts.items[index].tokens;
        TRY(read_input(tokens, self, index, &list.items[index]));
        total += tokens->count;
        if (total > API_MAX_TOKENS) {
            return api_refuse(self->fields->fault, INPUT, "The inputs add up to more than %d tokens.", API_MAX_TOKENS);
        }
    }
    return STATUS_OK;
}

static status read_prompts(api_request *request, const api_fields *fields) {
    const embedding_options *options = request->state;
    input_reader reader = {
        .fields = fields, .truncation = options->truncation, .truncates_left = options->truncates_left};
    status error = read_inputs(request, &reader);
    VEC_FREE(&reader.around);
    VEC_FREE(&reader.ids);
    strbuf_free(&reader.text);
    return error;
}

/* Writing. */

typedef struct {
    const api_reply *reply;
    const embedding_options *options;
    float *pooled;  /* [measured] scratch */
    float *vectors; /* [inputs, dimensions] */
    size_t count, written;
} vector_writer;

static void *writer_new(const api_reply *reply) {
    const api_request *request = api_reply_request(reply);
    vector_writer *self = mem_alloc(1, sizeof *self);
    *self = (vector_writer){.reply = reply, .options = request->state, .count = api_request_choices(request)};
    self->pooled = mem_alloc((size_t)self->options->measured, sizeof(float));
    self->vectors = mem_alloc(self->count * (size_t)self->options->dimensions, sizeof(float));
    return self;
}

static void writer_free(void *writer) {
    vector_writer *self = writer;
    free(self->vectors);
    free(self->pooled);
    free(self);
}

/* With torch's floor, so that a vector of zeros stays one. */
static double length_of(const float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    return fmax(sqrt(squares), 1e-12);
}

static void take_vector(void *writer, size_t choice, const generation_event *event) {
    vector_writer *self = writer;
    size_t measured = (size_t)self->options->measured, dimensions = (size_t)self->options->dimensions;
    const api_embedder *model = &api_reply_request(self->reply)->model->embedder;
    assert(event->kind == EVENT_EMBEDDING && event->embedding.len == (size_t)model->width * sizeof(float));
    memcpy(self->pooled, event->embedding.ptr, measured * sizeof(float));
    double scale = model->normalizes ? 1 / length_of(self->pooled, measured) : 1;
    for (size_t i = 0; i < dimensions; i++) {
        self->vectors[choice * dimensions + i] = (float)(self->pooled[i] * scale);
    }
}

/* Of the floats as they lie in memory, which is little-endian on every machine that this builds for. libsodium's
 * encoder, which takes constant time, is four times as slow. */
static void write_base64(strbuf *out, float *values, size_t count) {
    gnutls_datum_t bytes = {(unsigned char *)values, (unsigned)(count * sizeof *values)}, text;
    if (gnutls_base64_encode2(&bytes, &text) != GNUTLS_E_SUCCESS) {
        abort(); /* out of memory, as in mem_alloc */
    }
    strbuf_add_char(out, '"');
    strbuf_add(out, (str){(const char *)text.data, text.size});
    strbuf_add_char(out, '"');
    gnutls_free(text.data);
}

/* With nine significant digits, which give the same float back. A reply has millions of these, and printf would take
 * longer over a short input's than a GPU takes to compute them. */
static void write_float(strbuf *out, float value) {
    double magnitude = fabsf(value), scale = 10;
    if (magnitude < 1e-6 || magnitude >= 1e7) {
        strbuf_printf(out, "%.8e", (double)value);
        return;
    }
    int decimals = 1;
    for (; magnitude * scale < 1e8; scale *= 10) {
        decimals++;
    }
    char text[24], *first = text + sizeof text;
    for (uint64_t digits = (uint64_t)llrint(magnitude * scale); digits > 0 || decimals >= 0; digits /= 10) {
        *--first = (char)('0' + digits % 10);
        if (--decimals == 0) {
            *--first = '.';
        }
    }
    if (value < 0) {
        *--first = '-';
    }
    strbuf_add(out, (str){first, (size_t)(text + sizeof text - first)});
}

static void write_entry(const vector_writer *self, strbuf *out, size_t index) {
    size_t dimensions = (size_t)self->options->dimensions;
    float *values = self->vectors + index * dimensions;
    strbuf_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", index ? "," : "", index);
    if (self->options->base64) {
        write_base64(out, values, dimensions);
    } else {
        for (size_t i = 0; i < dimensions; i++) {
            strbuf_add_char(out, i ? ',' : '[');
            write_float(out, values[i]);
        }
        strbuf_add_char(out, ']');
    }
    strbuf_add_char(out, '}');
}

static write_progress write_reply(void *writer, strbuf *out, size_t enough) {
    vector_writer *self = writer;
    if (!api_reply_complete(self->reply)) {
        return WRITE_WAITING;
    }
    if (self->written == 0) {
        const api_options *options = &api_reply_request(self->reply)->options;
        strbuf_add(out, STR("{\"object\":\"list\",\"model\":"));
        json_write_string(out, api_options_model(options));
        strbuf_add(out, STR(",\"data\":["));
    }
    while (self->written < self->count) {
        write_entry(self, out, self->written++);
        if (self->written == self->count) {
            api_usage usage = api_reply_usage(self->reply);
            strbuf_printf(out,
                          "],\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu,"
                          "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}}",
                          usage.prompt_tokens, usage.prompt_tokens, usage.cached_tokens);
        } else if (out->len >= enough) {
            return WRITE_PAUSED;
        }
    }
    return WRITE_ENDED;
}

/* A reply is never streamed, so it needs neither `write_failure` nor `keep_alive`. */
const api_protocol api_embeddings = {.kind = BODY_EMBEDDINGS,
                                     .read = read_body,
                                     .read_prompts = read_prompts,
                                     .free_state = free,
                                     .writer_new = writer_new,
                                     .writer_free = writer_free,
                                     .note = take_vector,
                                     .write = write_reply,
                                     .write_error = api_error_write};
