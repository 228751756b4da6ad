#include "lib/api/openai/logprobs.h"

#include "lib/api/numbers.h"

/* A value is a row of columns: arrays with an item for every token. The last has no items, and only closes it. */
struct logprobs_column {
    const char *opening;
    void (*write_item)(strbuf *out, const api_choice *choice, size_t position);
};

/* A token and the most likely ones in its place, in falling order. It comes last unless it is one of those. */
typedef struct {
    token_value entries[GENERATION_MAX_TOP_LOGPROBS + 1];
    size_t count;
    size_t top_count; /* of them that are there as the most likely */
    size_t own_rank;  /* from 1; 0 if it is not known */
} candidates;

static str bytes_of(const api_choice *choice, int32_t token) {
    return tokenizer_token_bytes(choice->request->model->tokenizer, token);
}

static bool is_first_of_prompt(const api_choice *choice, size_t position) {
    return position == 0 && choice->scored > 0;
}

static void list_candidates(candidates *out, const api_choice *choice, size_t position, int32_t wanted) {
    const api_token *own = &choice->tokens.items[position];
    size_t first = position > 0 ? choice->tokens.items[position - 1].alternatives_end : 0;
    out->count = out->own_rank = 0;
    for (size_t i = first; i < own->alternatives_end; i++) {
        if (out->count < (size_t)wanted) {
            out->entries[out->count++] = choice->alternatives.items[i];
        }
        if (choice->alternatives.items[i].token == own->token) {
            out->own_rank = i - first + 1;
        }
    }
    out->top_count = out->count;
    if (out->own_rank == 0 || out->own_rank > out->top_count) {
        out->entries[out->count++] = (token_value){own->token, own->logprob};
    }
}

static void write_as_id(strbuf *out, int32_t token) {
    strbuf_add(out, STR("\"token_id:"));
    api_write_count(out, (size_t)token);
    strbuf_add_char(out, '"');
}

/* As OpenAI names a token that holds part of a character, such as bytes:\xe6\x97. As text, all would be U+FFFD. */
static void write_as_bytes(strbuf *out, str bytes) {
    static const char digits[] = "0123456789abcdef";
    strbuf_add(out, STR("\"bytes:"));
    for (size_t i = 0; i < bytes.len; i++) {
        unsigned char byte = (unsigned char)bytes.ptr[i];
        bool is_plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
        char escape[] = {'\\', '\\', 'x', digits[byte / 16], digits[byte % 16]};
        strbuf_add(out, is_plain ? (str){bytes.ptr + i, 1} : (str){escape, sizeof escape});
    }
    strbuf_add_char(out, '"');
}

/* A chat has each token's bytes beside its name. */
static void write_name(strbuf *out, const api_options *options, int32_t token, str bytes) {
    if (options->tokens_as_ids) {
        write_as_id(out, token);
    } else if (!options->chat && str_valid_utf8(bytes) < bytes.len) {
        write_as_bytes(out, bytes);
    } else {
        json_write_string(out, bytes);
    }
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
    int32_t token = choice->tokens.items[position].token;
    write_name(out, &choice->request->options, token, bytes_of(choice, token));
}

static bool is_among(str name, const str *names, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (name.len == names[i].len && str_equal(name, names[i])) {
            return true;
        }
    }
    return false;
}

/* Two tokens can have the same bytes, as "A" and <0x41> do. The name is then the token's own, or the likelier one's. */
static void write_alternatives(strbuf *out, const api_choice *choice, size_t position) {
    if (is_first_of_prompt(choice, position)) {
        strbuf_add(out, STR("null"));
        return;
    }
    candidates list;
    list_candidates(&list, choice, position, choice->request->options.listed_logprobs);
    int32_t own = choice->tokens.items[position].token;
    str taken[1 + COUNT_OF(list.entries)];
    taken[0] = bytes_of(choice, own);
    for (size_t i = 0; i < list.count; i++) {
        int32_t token = list.entries[i].token;
        str bytes = taken[i + 1] = bytes_of(choice, token);
        strbuf_add_char(out, i > 0 ? ',' : '{');
        if (token != own && is_among(bytes, taken, i + 1)) {
            write_as_id(out, token);
        } else {
            write_name(out, &choice->request->options, token, bytes);
        }
        strbuf_add_char(out, ':');
        api_write_logprob(out, list.entries[i].value);
    }
    strbuf_add_char(out, '}');
}

/* Leaves the object open. */
static void write_chat_token(strbuf *out, const api_choice *choice, token_value entry) {
    str bytes = bytes_of(choice, entry.token);
    strbuf_add(out, STR("{\"token\":"));
    write_name(out, &choice->request->options, entry.token, bytes);
    strbuf_add(out, STR(",\"logprob\":"));
    api_write_logprob(out, entry.value);
    strbuf_add(out, STR(",\"bytes\":["));
    for (size_t i = 0; i < bytes.len; i++) {
        if (i > 0) {
            strbuf_add_char(out, ',');
        }
        api_write_count(out, (unsigned char)bytes.ptr[i]);
    }
    strbuf_add_char(out, ']');
}

static void write_chat_item(strbuf *out, const api_choice *choice, size_t position) {
    const api_token *own = &choice->tokens.items[position];
    write_chat_token(out, choice, (token_value){own->token, own->logprob});
    strbuf_add(out, STR(",\"top_logprobs\":["));
    candidates list;
    list_candidates(&list, choice, position, choice->request->options.listed_logprobs);
    for (size_t i = 0; i < list.top_count; i++) {
        write_chat_token(out, choice, list.entries[i]);
        strbuf_add(out, i + 1 < list.top_count ? STR("},") : STR("}"));
    }
    strbuf_add(out, STR("]}"));
}

static void write_prompt_entry(strbuf *out, const api_choice *choice, token_value entry, size_t rank) {
    strbuf_add_char(out, '"');
    api_write_count(out, (size_t)entry.token);
    strbuf_add(out, STR("\":{\"logprob\":"));
    api_write_logprob(out, entry.value);
    strbuf_add(out, STR(",\"rank\":"));
    if (rank > 0) {
        api_write_count(out, rank);
    } else {
        strbuf_add(out, STR("null"));
    }
    strbuf_add(out, STR(",\"decoded_token\":"));
    json_write_string(out, bytes_of(choice, entry.token));
    strbuf_add_char(out, '}');
}

/* The token itself comes first, and clients rely on that. */
static void write_prompt_item(strbuf *out, const api_choice *choice, size_t position) {
    if (is_first_of_prompt(choice, position)) {
        strbuf_add(out, STR("null"));
        return;
    }
    const api_token *own = &choice->tokens.items[position];
    candidates list;
    list_candidates(&list, choice, position, choice->request->options.prompt_logprobs);
    strbuf_add_char(out, '{');
    write_prompt_entry(out, choice, (token_value){own->token, own->logprob}, list.own_rank);
    for (size_t i = 0; i < list.top_count; i++) {
        if (list.entries[i].token != own->token) {
            strbuf_add_char(out, ',');
            write_prompt_entry(out, choice, list.entries[i], i + 1);
        }
    }
    strbuf_add_char(out, '}');
}

static const logprobs_column prompt_columns[] = {{",\"prompt_logprobs\":[", write_prompt_item}, {"]", NULL}};
static const logprobs_column chat_columns[] = {{"{\"content\":[", write_chat_item}, {"],\"refusal\":null}", NULL}};

static const logprobs_column completion_columns[] = {
    {"{\"text_offset\":[", write_offset},
    {"],\"token_logprobs\":[", write_logprob},
    {"],\"tokens\":[", write_token},
    {"],\"top_logprobs\":[", write_alternatives},
    {"]}", NULL},
};

logprobs_writer logprobs_start(const api_choice *choice, size_t first, size_t end) {
    const api_options *options = &choice->request->options;
    const logprobs_column *columns = options->chat ? chat_columns : completion_columns;
    return (logprobs_writer){choice, options->listed_logprobs < 0 ? NULL : columns,
                             options->echo ? first : MAX_OF(first, choice->scored), end, 0};
}

logprobs_writer prompt_logprobs_start(const api_choice *choice) {
    bool is_wanted = choice->request->options.prompt_logprobs >= 0;
    return (logprobs_writer){choice, is_wanted ? prompt_columns : NULL, 0, choice->scored, 0};
}

bool logprobs_write(logprobs_writer *writer, strbuf *out, size_t enough) {
    while (writer->column && out->len < enough) {
        const logprobs_column *current = writer->column;
        strbuf_add(out, writer->written == 0 ? str_of(current->opening) : STR(","));
        if (!current->write_item) {
            writer->column = NULL;
            break;
        }
        if (writer->first < writer->end) {
            current->write_item(out, writer->choice, writer->first + writer->written);
        }
        if (writer->first + ++writer->written >= writer->end) {
            writer->column++;
            writer->written = 0;
        }
    }
    return !writer->column;
}
