#include "lib/api/openai/logprobs.h"

#include "lib/api/numbers.h"

/* The value is an object of arrays, each with an item for every token. */
typedef struct {
    const char *opening;
    void (*write_item)(strbuf *out, const api_choice *choice, size_t position);
} column;

static str bytes_of(const api_choice *choice, int32_t token) {
    return tokenizer_token_bytes(choice->request->model->tokenizer, token);
}

static bool is_first_of_prompt(const api_choice *choice, size_t position) {
    return position == 0 && choice->scored > 0;
}

static size_t first_alternative(const api_choice *choice, size_t position) {
    return position > 0 ? choice->tokens.items[position - 1].alternatives_end : 0;
}

static void write_offset(strbuf *out, const api_choice *choice, size_t position) {
    api_write_count(out, choice->tokens.items[position].text_offset);
}

static void write_logprob(strbuf *out, const api_choice *choice, size_t position) {
    if (is_first_of_prompt(choice, position)) {
        strbuf_add(out, STR("null"));
    } else {
        api_write_logprob(out, choice->tokens.items[position].logprob);
    }
}

static void write_token(strbuf *out, const api_choice *choice, size_t position) {
    json_write_string(out, bytes_of(choice, choice->tokens.items[position].token));
}

static bool is_among(const strbuf *out, text_span key, const text_span *keys, size_t count) {
    str text = strbuf_view(out);
    for (size_t i = 0; i < count; i++) {
        if (str_equal(str_slice(text, key.begin, key.end), str_slice(text, keys[i].begin, keys[i].end))) {
            return true;
        }
    }
    return false;
}

/* The alternatives, then the token itself. They are in falling order, so of those that print alike the first stays. */
static void write_alternatives(strbuf *out, const api_choice *choice, size_t position) {
    if (is_first_of_prompt(choice, position)) {
        strbuf_add(out, STR("null"));
        return;
    }
    const api_token *own = &choice->tokens.items[position];
    text_span keys[GENERATION_MAX_TOP_LOGPROBS + 1];
    size_t count = 0;
    for (size_t i = first_alternative(choice, position); i <= own->alternatives_end; i++) {
        token_value entry =
            i < own->alternatives_end ? choice->alternatives.items[i] : (token_value){own->token, own->logprob};
        strbuf_add_char(out, count > 0 ? ',' : '{');
        text_span key = {.begin = out->len};
        json_write_string(out, bytes_of(choice, entry.token));
        key.end = out->len;
        if (is_among(out, key, keys, count)) {
            strbuf_truncate(out, key.begin - 1);
            continue;
        }
        keys[count++] = key;
        strbuf_add_char(out, ':');
        api_write_logprob(out, entry.value);
    }
    strbuf_add_char(out, '}');
}

/* Leaves the object open. */
static void write_chat_token(strbuf *out, const api_choice *choice, token_value entry) {
    str bytes = bytes_of(choice, entry.token);
    strbuf_add(out, STR("{\"token\":"));
    json_write_string(out, bytes);
    strbuf_add(out, STR(",\"logprob\":"));
    api_write_logprob(out, entry.value);
    strbuf_add(out, STR(",\"bytes\":["));
    for (size_t i = 0; i < bytes.len; i++) {
        strbuf_add(out, i > 0 ? STR(",") : STR(""));
        api_write_count(out, (unsigned char)bytes.ptr[i]);
    }
    strbuf_add_char(out, ']');
}

static void write_chat_item(strbuf *out, const api_choice *choice, size_t position) {
    const api_token *own = &choice->tokens.items[position];
    write_chat_token(out, choice, (token_value){own->token, own->logprob});
    strbuf_add(out, STR(",\"top_logprobs\":["));
    size_t first = first_alternative(choice, position);
    for (size_t i = first; i < own->alternatives_end; i++) {
        strbuf_add(out, i > first ? STR(",") : STR(""));
        write_chat_token(out, choice, choice->alternatives.items[i]);
        strbuf_add_char(out, '}');
    }
    strbuf_add(out, STR("]}"));
}

static const column chat_columns[] = {{"{\"content\":[", write_chat_item}, {"]}", NULL}};

static const column completion_columns[] = {
    {"{\"text_offset\":[", write_offset},
    {"],\"token_logprobs\":[", write_logprob},
    {"],\"tokens\":[", write_token},
    {"],\"top_logprobs\":[", write_alternatives},
    {"]}", NULL},
};

bool logprobs_write(logprobs_writer *writer, strbuf *out, size_t enough) {
    const api_options *options = &writer->choice->request->options;
    if (options->top_logprobs < 0) {
        strbuf_add(out, STR("null"));
        return true;
    }
    while (out->len < enough) {
        const column *current = &(options->chat ? chat_columns : completion_columns)[writer->column];
        strbuf_add(out, writer->written == 0 ? str_of(current->opening) : STR(","));
        if (!current->write_item) {
            return true;
        }
        if (writer->first < writer->end) {
            current->write_item(out, writer->choice, writer->first + writer->written);
        }
        if (writer->first + ++writer->written >= writer->end) {
            writer->column++;
            writer->written = 0;
        }
    }
    return false;
}
