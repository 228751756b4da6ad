/* DeepSeek's syntaxes: JSON between tokens up to V3.1, and then DSML, whose tags say which values are strings. */
#include "lib/chat/syntax/family.h"

#define TOKENS                                                                                                         \
    .style = CALL_JSON, .section = "<｜tool▁calls▁begin｜>", .section_end = "<｜tool▁calls▁end｜>",                    \
    .open = "<｜tool▁call▁begin｜>", .close = "<｜tool▁call▁end｜>"

/* Also R1's. */
const call_family family_deepseek_v3 = {
    .name = "deepseek_v3",
    TOKENS,
    .separator = "\n",
    .head = "function<｜tool▁sep｜>",
    .middle = "\n```json\n",
    .tail = "\n```",
};

const call_family family_deepseek_v31 = {.name = "deepseek_v31", TOKENS, .middle = "<｜tool▁sep｜>"};

#define DSML(prefix, calls)                                                                                            \
    .style = CALL_PARAMETERS, .section = "<" prefix calls ">\n", .section_end = "\n</" prefix calls ">",               \
    .separator = "\n", .head = "<" prefix "invoke name=\"", .middle = "\">\n", .tail = "</" prefix "invoke>",          \
    .head_opens = true, .key = "<" prefix "parameter name=\"", .before_text = "\" string=\"true\">",                   \
    .before_value = "\" string=\"false\">", .after_value = "</" prefix "parameter>\n"

const call_family family_deepseek_v32 = {.name = "deepseek_v32", DSML("｜DSML｜", "function_calls")};
const call_family family_deepseek_v4 = {.name = "deepseek_v4", DSML("｜DSML｜", "tool_calls")};
const call_family family_deepseek_v41 = {.name = "deepseek_v41", DSML("｜DSML｜ ", "calls")};
