/* Llama 3.1 to 4, and the syntaxes of models that were tuned from them. Their calls mostly have no marker. */
#include "lib/chat/syntax/family.h"

const call_family family_llama = {
    .name = "llama3_json",
    .style = CALL_OBJECT,
    .section = "<|python_tag|>",
    .arguments_key = "parameters",
    .bare = true,
    .one_call = true,
    .stops = {"<|eom_id|>", "<|eom|>"},
};

const call_family family_functionary = {
    .name = "functionary",
    .style = CALL_JSON,
    .open = "<function=",
    .middle = ">",
    .close = "</function>",
    .stops = {"<|eom_id|>"},
};

const call_family family_xlam = {
    .name = "xlam",
    .style = CALL_OBJECT,
    .separator = ", ",
    .listed = true,
    .bare = true,
};
