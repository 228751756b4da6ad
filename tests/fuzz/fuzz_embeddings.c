/* The input is a body for /v1/embeddings, and then the files of sentence-transformers, as for fuzz_unpack. The settings
 * of the Pooling and the Normalize module are called pooling.json and normalize.json. A request that is accepted is
 * also answered, with vectors whose floats are the input's own bytes. */
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/api/reply.h"
#include "lib/checkpoint/sentence_model.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { MAX_CONTEXT = 64, WIDTH = 24, SLICE_BYTES = 100 };

static const struct {
    const char *alias, *folder, *name;
} nested[] = {{"pooling.json", "1_Pooling", "1_Pooling/config.json"},
              {"normalize.json", "2_Normalize", "2_Normalize/config.json"}};

static int32_vec no_stop_tokens;
static api_model model = {
    .names = (const char *const[]){"tiny"},
    .name_count = 1,
    .stop_tokens = &no_stop_tokens,
    .max_context = MAX_CONTEXT,
    .has_adapters = true,
};

static void remove_folders(void) {
    fuzz_clear_folder();
    for (size_t i = 0; i < COUNT_OF(nested); i++) {
        rmdir(fuzz_path(nested[i].folder));
    }
}

static void set_up(void) {
    model.tokenizer = fuzz_vocabulary(VOCABULARY_BYTE_FALLBACK);
    model.vocab_size = tokenizer_vocab_size(model.tokenizer) - 1;
    for (size_t i = 0; i < COUNT_OF(nested); i++) {
        FUZZ_CHECK(mkdir(fuzz_path(nested[i].folder), S_IRWXU) == 0);
    }
    atexit(remove_folders);
}

static void write_file(const char *name, str content) {
    for (size_t i = 0; i < COUNT_OF(nested); i++) {
        name = strcmp(name, nested[i].alias) == 0 ? nested[i].name : name;
    }
    fuzz_write_file(name, content);
}

/* Files that are refused leave the plainest model, so that the body is still tried. */
static api_embedder read_embedder(arena *pool) {
    sentence_model files;
    status error = sentence_model_read(&files, pool, fuzz_folder());
    FUZZ_CHECK(fuzz_ok(error) == (files.pooling != POOLING_NONE) && files.pooling <= POOLING_MAX);
    FUZZ_CHECK(files.dimensions >= 0 && files.max_tokens >= 0);
    return (api_embedder){.width = WIDTH,
                          .dimensions = files.dimensions ? MIN_OF(files.dimensions, WIDTH) : WIDTH,
                          .max_tokens = files.max_tokens,
                          .end_token = files.appends_eos ? tokenizer_find(model.tokenizer, STR("<|end|>")) : TOKEN_NONE,
                          .prompt = files.prompt,
                          .normalizes = files.normalizes,
                          .truncates_left = files.truncates_left};
}

/* The ranks trust all of this. */
static void check_generation(const generation *work) {
    FUZZ_CHECK(work->embeds && work->max_tokens == 0 && !work->score_prompt && !generation_is_masked(work));
    FUZZ_CHECK(work->prompt_tokens > 0 && work->tokens.count == (size_t)work->prompt_tokens);
    FUZZ_CHECK(work->prompt_tokens <= api_model_input_limit(&model));
    VEC_EACH (id, &work->tokens) {
        FUZZ_CHECK(*id >= 0 && *id < model.vocab_size);
    }
}

/* Unless it is normalised, each number reads back as the float that the ranks gave. */
static void check_vector(const json *written, const float *pooled) {
    if (json_is(written, JSON_STRING)) {
        FUZZ_CHECK(written->text.len > 0 && written->text.len % 4 == 0);
        return;
    }
    FUZZ_CHECK(json_is(written, JSON_ARRAY) && written->count > 0 && written->count <= WIDTH);
    for (size_t i = 0; i < written->count; i++) {
        FUZZ_CHECK(json_is(&written->items[i], JSON_REAL));
        float value = (float)written->items[i].real;
        FUZZ_CHECK(model.embedder.normalizes ? fabsf(value) <= 1 : value == pooled[i]);
    }
}

static void answer(api_request *parsed, arena *pool, const float *pooled) {
    api_reply *reply = api_reply_new(parsed);
    size_t count = api_request_choices(api_reply_request(reply));
    FUZZ_CHECK(count > 0 && count <= API_MAX_CHOICES);
    strbuf out = {0};
    for (size_t choice = count; choice-- > 0;) {
        generation work;
        FUZZ_CHECK(api_request_generation(&work, api_reply_request(reply), choice));
        check_generation(&work);
        FUZZ_CHECK(!api_reply_write(reply, &out, SLICE_BYTES) && out.len == 0);
        str vector = {(const char *)pooled, WIDTH * sizeof *pooled};
        generation_event event = {.kind = EVENT_EMBEDDING, .finish = FINISH_STOP, .embedding = vector};
        FUZZ_CHECK(api_reply_add(reply, choice, &event));
    }
    while (!api_reply_write(reply, &out, out.len + SLICE_BYTES)) {
    }
    const json *data = json_get(fuzz_json(pool, strbuf_view(&out)), "data");
    FUZZ_CHECK(json_is(data, JSON_ARRAY) && data->count == count);
    check_vector(json_get(&data->items[count - 1], "embedding"), pooled);
    strbuf_free(&out);
    api_reply_free(reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!model.tokenizer) {
        set_up();
    }
    float pooled[WIDTH] = {0};
    memcpy(pooled, data, MIN_OF(size, sizeof pooled));
    for (size_t i = 0; i < WIDTH; i++) {
        pooled[i] = isfinite(pooled[i]) ? pooled[i] : 0;
    }
    arena pool = {0};
    str body = fuzz_unpack((str){(const char *)data, size}, write_file);
    model.embedder = read_embedder(&pool);
    api_request request;
    api_fault fault = {0};
    if (fuzz_ok(api_request_parse(&request, &fault, &model, &api_embeddings, body, (api_stamp){0}))) {
        answer(&request, &pool, pooled);
    } else {
        FUZZ_CHECK(fault.http_status >= 400 && fault.http_status < 500);
    }
    arena_free(&pool);
    return 0;
}
