#include "lib/chat/turn.h"

bool turn_next_delta(turn_delta *out, turn_cursor *cursor, const turn_parts *parts) {
    while (!cursor->begun && cursor->index < parts->count && parts->items[cursor->index].state == PART_WITHDRAWN) {
        cursor->index++;
    }
    if (cursor->index == parts->count) {
        return false;
    }
    const turn_part *part = &parts->items[cursor->index];
    *out = (turn_delta){.part = part, .index = cursor->index};
    if (!cursor->begun) {
        cursor->begun = !cursor->only_whole_calls || part->kind != PART_CALL || part->state == PART_WHOLE;
        out->kind = DELTA_BEGIN;
        return cursor->begun;
    }
    if (part->state != PART_WITHDRAWN && cursor->sent < part->text.len) {
        out->kind = DELTA_TEXT;
        out->text = str_slice(strbuf_view(&part->text), cursor->sent, part->text.len);
        cursor->sent = part->text.len;
        return true;
    }
    if (part->state == PART_GROWING) {
        return false;
    }
    *cursor = (turn_cursor){.only_whole_calls = cursor->only_whole_calls, .index = cursor->index + 1};
    out->kind = DELTA_END;
    return true;
}
