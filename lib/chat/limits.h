/* Bounds on a conversation and on the calls that a model writes. Each is above real use, and docs/api.md lists them. */
#pragma once

enum {
    CHAT_MAX_JSON_VALUES = 1 << 20,
    CHAT_MAX_TOOL_NAME_BYTES = 256,
    CHAT_MAX_HEADER_BYTES = 1024, /* what a model writes around a call's name, or before one of Harmony's messages */
};
