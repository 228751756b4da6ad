#include "tests/fuzz/vocabularies.h"

#include "tests/fuzz/fuzz.h"

static const char SHARED[] =
    "\"added_tokens\": [{\"content\": \"<|start|>\", \"special\": true}, {\"content\": \"<|end|>\", \"special\": true},"
    " {\"content\": \"<|unused|>\", \"special\": true}, {\"content\": \"<think>\"}, {\"content\": \"</think>\"},"
    " {\"content\": \"<tool_call>\"}, {\"content\": \"</tool_call>\"}]";

/* Each ends inside its vocabulary. */
static const char *const DESCRIPTIONS[VOCABULARY_KINDS] = {
    [VOCABULARY_BYTE_LEVEL] =
        "\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
        " \"decoder\": {\"type\": \"ByteLevel\"}, \"model\": {\"type\": \"BPE\","
        " \"merges\": [\"a a\", \"a b\", \"aa ab\", \"Ġ a\", \"Ġ Ġ\", \"Ã ©\", \"© Ã\"],"
        " \"vocab\": {\"aa\": 256, \"ab\": 257, \"aaab\": 258, \"Ġa\": 259, \"ĠĠ\": 260, \"Ã©\": 261, \"©Ã\": 262",
    [VOCABULARY_BYTE_FALLBACK] =
        "\"normalizer\": {\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": \"▁\"},"
        " \"decoder\": {\"type\": \"Sequence\", \"decoders\": [{\"type\": \"Replace\","
        " \"pattern\": {\"String\": \"▁\"}, \"content\": \" \"}, {\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}]},"
        " \"model\": {\"type\": \"BPE\", \"byte_fallback\": true, \"merges\": [\"a a\", \"▁ a\", \"▁ ▁\", \"a é\"],"
        " \"vocab\": {\"a\": 256, \"▁\": 257, \"é\": 258, \"aa\": 259, \"▁a\": 260, \"▁▁\": 261, \"aé\": 262",
};

tokenizer *fuzz_vocabulary(vocabulary_kind kind) {
    strbuf file = {0};
    strbuf_printf(&file, "{%s, %s", SHARED, DESCRIPTIONS[kind]);
    /* The byte-level alphabet spells a byte that does not print as the next character from U+0100 on. */
    for (int byte = 0, spare = 0x100; byte <= UINT8_MAX; byte++) {
        bool prints = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        if (kind == VOCABULARY_BYTE_LEVEL) {
            strbuf_printf(&file, ", \"\\u%04x\": %d", prints ? byte : spare++, byte);
        } else {
            strbuf_printf(&file, ", \"<0x%02X>\": %d", byte, byte);
        }
    }
    strbuf_add(&file, STR("}}}"));
    fuzz_write_file("tokenizer.json", strbuf_view(&file));
    strbuf_free(&file);
    tokenizer *loaded;
    fuzz_require(tokenizer_load(&loaded, fuzz_folder()));
    return loaded;
}
