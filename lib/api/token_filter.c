#include "lib/api/token_filter.h"

enum { MASKS_OF_A_CHOICE = 3 }; /* what is allowed at all, for the next token, and for the one before */

static const char ALLOWED[] = "allowed_token_ids", BAD_WORDS[] = "bad_words";

static int compare_ids(const void *left, const void *right) {
    int32_t one = *(const int32_t *)left, other = *(const int32_t *)right;
    return (one > other) - (one < other);
}

static void make_set(int32_vec *ids) {
    if (ids->count == 0) {
        return;
    }
    qsort(ids->items, ids->count, sizeof *ids->items, compare_ids);
    size_t kept = 1;
    for (size_t i = 1; i < ids->count; i++) {
        ids->items[kept] = ids->items[i];
        kept += ids->items[i] != ids->items[kept - 1];
    }
    ids->items = mem_resize(ids->items, kept, sizeof *ids->items);
    ids->count = ids->capacity = kept;
}

static bool set_has(const int32_vec *set, int32_t id) {
    return set->count > 0 && bsearch(&id, set->items, set->count, sizeof id, compare_ids);
}

static status add_run(api_request *request, const api_fields *fields, str text) {
    int32_vec *runs = &request->bad_words;
    size_t first = runs->count;
    TRY(api_blame(fields->fault, BAD_WORDS,
                  tokenizer_encode(fields->model->tokenizer, runs, text, (encode_options){0})));
    if (runs->count > first) {
        VEC_PUSH(runs, TOKEN_NONE);
    }
    if (runs->count > API_MAX_BAD_WORD_TOKENS) {
        return api_refuse(fields->fault, BAD_WORDS,
                          "'bad_words' may have at most %d tokens, counted with and without a space before each word.",
                          API_MAX_BAD_WORD_TOKENS);
    }
    return STATUS_OK;
}

/* A word has other tokens after a space than at the start of a line, and both are banned. */
static status add_word(api_request *request, const api_fields *fields, str word) {
    str trimmed = str_trim(word);
    if (trimmed.len == 0) {
        return add_run(request, fields, word);
    }
    word = str_slice(word, (size_t)(trimmed.ptr - word.ptr), word.len);
    TRY(add_run(request, fields, word));
    strbuf spaced = {0};
    strbuf_add_char(&spaced, ' ');
    strbuf_add(&spaced, word);
    status error = add_run(request, fields, strbuf_view(&spaced));
    strbuf_free(&spaced);
    return error;
}

static status read_bad_words(api_request *request, const api_fields *fields) {
    if (fields->bad_words->count > API_MAX_BAD_WORDS) {
        return api_refuse(fields->fault, BAD_WORDS, "'bad_words' may hold at most %d strings.", API_MAX_BAD_WORDS);
    }
    JSON_EACH (word, fields->bad_words) {
        if (!json_is(word, JSON_STRING) || word->text.len == 0 || word->text.len > API_MAX_BAD_WORD_BYTES) {
            return api_refuse(fields->fault, BAD_WORDS, "'bad_words' must hold strings of 1 to %d bytes.",
                              API_MAX_BAD_WORD_BYTES);
        }
        TRY(add_word(request, fields, word->text));
    }
    return STATUS_OK;
}

/* Whether some allowed token is not in `banned`. */
static bool leaves_a_token(const api_request *request, int32_vec *banned) {
    const int32_vec *allowed = &request->allowed_tokens;
    make_set(banned);
    size_t lost = 0;
    VEC_EACH (id, banned) {
        lost += allowed->count > 0 ? set_has(allowed, *id) : *id < request->model->vocab_size;
    }
    return lost < (allowed->count > 0 ? allowed->count : (size_t)request->model->vocab_size);
}

static status check_first_token(const api_request *request, api_fault *fault) {
    const int32_vec *runs = &request->bad_words;
    int32_vec banned = {0};
    for (size_t i = 0; i + 1 < runs->count; i++) {
        if (runs->items[i + 1] == TOKEN_NONE && (i == 0 || runs->items[i - 1] == TOKEN_NONE)) {
            VEC_PUSH(&banned, runs->items[i]);
        }
    }
    status error = STATUS_OK;
    if (!leaves_a_token(request, &banned)) {
        error = api_refuse(fault, BAD_WORDS, "'bad_words' bans every token that is allowed.");
    } else if (request->options.min_tokens > 0 && request->stop_tokens.count > 0) {
        VEC_APPEND(&banned, request->stop_tokens.items, request->stop_tokens.count);
        const char *param = request->allowed_tokens.count > 0 ? ALLOWED : BAD_WORDS;
        error = leaves_a_token(request, &banned)
                    ? STATUS_OK
                    : api_refuse(fault, param, "'%s' leaves only stop tokens, which 'min_tokens' forbids.", param);
    }
    VEC_FREE(&banned);
    return error;
}

static bool has_filter(const api_request *request) {
    return request->allowed_tokens.count + request->bad_words.count > 0;
}

status api_token_filter_read(api_request *request, const api_fields *fields) {
    if (fields->allowed_token_ids) {
        TRY(api_fields_read_ids(&request->allowed_tokens, fields->fault, ALLOWED, fields->allowed_token_ids,
                                fields->model->vocab_size));
        make_set(&request->allowed_tokens);
    }
    TRY(fields->bad_words ? read_bad_words(request, fields) : STATUS_OK);
    return has_filter(request) ? check_first_token(request, fields->fault) : STATUS_OK;
}

size_t api_token_filter_mask_bytes(const api_request *request) {
    return has_filter(request) ? MASKS_OF_A_CHOICE * (size_t)request->model->vocab_size / 8 : 0;
}
