#include "lib/api/turn.h"

api_turn api_turn_start(const api_choice *choice, size_t choice_index, bool only_whole_calls) {
    return (api_turn){.choice = choice,
                      .choice_index = choice_index,
                      .parser = turn_parser_start(&choice->request->turn),
                      .cursor.only_whole_calls = only_whole_calls};
}

void api_turn_free(api_turn *self) {
    turn_parser_free(&self->parser);
}

void api_turn_read(api_turn *self, size_t end, bool is_last) {
    const api_choice *choice = self->choice;
    for (; self->tokens_read < end; self->tokens_read++) {
        bool was_reasoning = turn_parser_is_reasoning(&self->parser);
        bool is_generated = self->tokens_read >= choice->scored;
        if (is_generated) {
            turn_parser_note_token(&self->parser, choice->tokens.items[self->tokens_read].token);
        }
        turn_parser_add(&self->parser, api_choice_text(choice, self->tokens_read, self->tokens_read + 1, false));
        self->reasoning_tokens += is_generated && (was_reasoning || turn_parser_is_reasoning(&self->parser));
    }
    if (is_last) {
        turn_parser_add(&self->parser, api_choice_text(choice, end, end, true));
        self->parser.ending = choice->finish != FINISH_STOP ? ENDED_EARLY
                              : choice->stop_string         ? ENDED_BY_STOP_STRING
                                                            : ENDED_BY_MODEL;
        turn_parser_end(&self->parser);
        self->ended = true;
    }
}

bool api_turn_next(turn_delta *out, api_turn *self) {
    const api_choice *choice = self->choice;
    while (!turn_next_delta(out, &self->cursor, &self->parser.parts)) {
        bool has_token = self->tokens_read < choice->tokens.count;
        if (!has_token && (self->ended || !choice->finish)) {
            return false;
        }
        api_turn_read(self, self->tokens_read + has_token, !has_token);
    }
    return true;
}

call_id api_turn_call_id(const api_turn *self, size_t index) {
    const api_request *request = self->choice->request;
    uint64_t seed[] = {request->stamp.id[0], request->stamp.id[1], self->choice_index, index};
    return turn_call_id(&self->parser, index, MAP_KEY(seed));
}
