#include "lib/api/choice.h"

#include "lib/api/characters.h"

enum { LEAST_GROWTH_TOKENS = 16 };

static size_t tokens_to_score(const api_request *request, const api_prompt *prompt) {
    return request->options.scores_prompt ? prompt->tokens.count : 0;
}

static size_t alternatives_of(const api_options *options, size_t tokens) {
    return tokens * (size_t)MAX_OF(options->top_logprobs, 0);
}

void api_choice_start(api_choice *choice, const api_request *request, size_t index) {
    const api_options *options = &request->options;
    const api_prompt *prompt = api_request_prompt(request, index);
    size_t continued = options->keeps_first_space ? prompt->tokens.count : 0;
    *choice = (api_choice){
        .request = request,
        .prompt = prompt,
        .characters = options->echo ? (uint32_t)prompt->offsets.items[prompt->tokens.count] : 0,
        .decoder =
            detokenizer_start(request->model->tokenizer, options->skip_special_tokens, prompt->tokens.items, continued),
        .stop_progress = mem_alloc(request->stop_strings.count, sizeof(uint16_t)),
        .stop_token = TOKEN_NONE,
    };
    if (options->follows_pattern) {
        detokenizer_keep_first_space(&choice->decoder);
    }
    if (tokens_to_score(request, prompt) > 0) {
        /* Nothing predicts the first token, so no event brings it. */
        VEC_PUSH(&choice->tokens, (api_token){.token = prompt->tokens.items[0]});
        choice->scored = 1;
    }
}

/* The memory of replies is limited, and a vec's doubling would take up to twice what is counted. So the scores get
 * exactly their room, and that for generated tokens grows by a quarter. */
static void make_room(api_choice *choice) {
    size_t generated = choice->generated_room;
    size_t wanted = MIN_OF(generated + MAX_OF(generated / 4, LEAST_GROWTH_TOKENS), (size_t)choice->prompt->max_tokens);
    choice->generated_room = MAX_OF(wanted, generated + 1);
    size_t tokens = tokens_to_score(choice->request, choice->prompt) + choice->generated_room;
    choice->tokens.items = mem_resize(choice->tokens.items, tokens, sizeof(api_token));
    choice->tokens.capacity = tokens;
    /* A stream needs room for more only while its client lags. */
    const api_options *options = &choice->request->options;
    size_t unwritten = options->stream ? MIN_OF(choice->generated_room, LEAST_GROWTH_TOKENS) : choice->generated_room;
    size_t alternatives = alternatives_of(options, tokens_to_score(choice->request, choice->prompt) + unwritten);
    if (alternatives > choice->alternatives.capacity) {
        choice->alternatives.items = mem_resize(choice->alternatives.items, alternatives, sizeof(token_value));
        choice->alternatives.capacity = alternatives;
    }
}

static void record(api_choice *choice, const generation_event *event, uint32_t text_offset, size_t text_end) {
    if (choice->generated_room == 0 || choice->tokens.count == choice->tokens.capacity) {
        make_room(choice);
    }
    if (event->top_count > 0) {
        VEC_APPEND(&choice->alternatives, event->top, (size_t)event->top_count);
    }
    api_token token = {event->token, event->logprob, text_offset, (uint32_t)text_end,
                       (uint32_t)choice->alternatives.count};
    VEC_PUSH(&choice->tokens, token);
}

static void note_stop_token(api_choice *choice, int32_t token) {
    for (size_t i = 0; i < choice->request->own_stop_tokens; i++) {
        if (choice->request->stop_tokens.items[i] == token) {
            choice->stop_token = token;
        }
    }
}

/* Where the last `count` bytes before `end` begin. A marker's byte is no part of the text that a client sees. */
static size_t step_back(const strbuf *text, size_t end, size_t count) {
    while (count > 0) {
        count -= !is_marker_byte(text->ptr[--end]);
    }
    return end;
}

/* Looks for stop strings in the text from `before` on, and returns how many bytes of the text may be shown. */
static size_t apply_stop_strings(api_choice *choice, size_t before) {
    const api_request *request = choice->request;
    bool armed = api_choice_generated(choice) >= (size_t)request->options.min_tokens;
    strbuf *text = &choice->text;
    stop_match match = {0};
    for (size_t begin = before, end = before; !match.found && end <= text->len; begin = ++end) {
        while (end < text->len && !is_marker_byte(text->ptr[end])) {
            end++;
        }
        match =
            stop_scan(&request->stop_strings, choice->stop_progress, str_slice(strbuf_view(text), begin, end), armed);
        match.end += begin;
    }
    if (match.found) {
        strbuf_truncate(text, step_back(text, match.end, request->options.include_stop ? 0 : match.found->text.len));
        choice->stop_string = match.found;
        choice->finish = FINISH_STOP;
    }
    if (choice->finish || request->options.include_stop || match.held == 0) {
        choice->held_bytes = 0;
        return text->len;
    }
    /* Hidden markers may lie between the bytes that are held, in any number. So this goes forward from what was shown.
     */
    size_t shown = choice->tokens.count > 0 ? choice->tokens.items[choice->tokens.count - 1].text_end : 0;
    for (size_t at = before; at < text->len; at++) {
        choice->held_bytes += !is_marker_byte(text->ptr[at]);
    }
    for (; choice->held_bytes > match.held; shown++) {
        choice->held_bytes -= !is_marker_byte(text->ptr[shown]);
    }
    return shown;
}

/* Tells the turn's parser of a special token, which the text may not show. One that ends the turn is in no argument. */
static void note_marker(api_choice *choice, const generation_event *event) {
    char byte = turn_rules_marker(&choice->request->turn, event->token);
    if (byte && ((uint8_t)byte != MARKER_SKIPPED_BYTE || event->finish != FINISH_STOP)) {
        detokenizer_flush(&choice->decoder, &choice->text);
        strbuf_add_char(&choice->text, byte);
    }
}

static void add_generated(api_choice *choice, const generation_event *event) {
    size_t before = choice->text.len;
    if (event->finish == FINISH_STOP) {
        note_stop_token(choice, event->token);
    }
    if (event->finish != FINISH_STOP || choice->request->options.include_stop) {
        note_marker(choice, event);
        detokenizer_push(&choice->decoder, &choice->text, event->token);
    }
    if (event->finish) {
        detokenizer_flush(&choice->decoder, &choice->text);
    }
    uint32_t text_offset = choice->characters;
    choice->characters += (uint32_t)count_characters(str_slice(strbuf_view(&choice->text), before, choice->text.len));
    record(choice, event, text_offset, apply_stop_strings(choice, before));
}

void api_choice_add(api_choice *choice, const generation_event *event) {
    choice->finish = event->finish;
    choice->cached_tokens = (size_t)event->cached_tokens;
    if (event->kind == EVENT_TOKEN) {
        add_generated(choice, event);
    } else if (event->kind == EVENT_PROMPT_SCORE && choice->scored < tokens_to_score(choice->request, choice->prompt)) {
        size_t position = choice->scored++;
        record(choice, event, choice->request->options.echo ? (uint32_t)choice->prompt->offsets.items[position] : 0, 0);
    }
}

static size_t text_end_before(const api_choice *choice, size_t position) {
    return position > 0 ? choice->tokens.items[position - 1].text_end : 0;
}

/* An end without a token releases what was held back for a stop string. */
str api_choice_text(const api_choice *choice, size_t first, size_t end, bool is_last) {
    return str_slice(strbuf_view(&choice->text), text_end_before(choice, first),
                     is_last ? choice->text.len : text_end_before(choice, end));
}

size_t api_choice_generated(const api_choice *choice) {
    return choice->tokens.count - choice->scored;
}

void api_choice_forget_alternatives(api_choice *choice) {
    if (choice->alternatives.count > 0) {
        choice->alternatives.count = 0;
        choice->tokens.items[choice->tokens.count - 1].alternatives_end = 0;
    }
}

size_t api_choice_score_bytes(const api_request *request, const api_prompt *prompt) {
    size_t tokens = tokens_to_score(request, prompt);
    return tokens * sizeof(api_token) + alternatives_of(&request->options, tokens) * sizeof(token_value);
}

/* The front also keeps each token for a recovery, and a chat's turn parser has its own copy of the text. */
size_t api_choice_generated_bytes(const api_choice *choice) {
    const api_options *options = &choice->request->options;
    size_t of_scores = alternatives_of(options, tokens_to_score(choice->request, choice->prompt));
    size_t alternatives = choice->alternatives.capacity - MIN_OF(choice->alternatives.capacity, of_scores);
    return choice->generated_room * (sizeof(api_token) + sizeof(int32_t)) + alternatives * sizeof(token_value) +
           choice->text.capacity * (options->chat ? 2 : 1);
}

void api_choice_free(api_choice *choice) {
    VEC_FREE(&choice->tokens);
    VEC_FREE(&choice->alternatives);
    strbuf_free(&choice->text);
    free(choice->stop_progress);
}
