#include "lib/text/grammar.h"

status grammar_check(str source) {
    return source.len == 0 ? STATUS_OK : status_fail(STATUS_UNSUPPORTED, "grammars are not implemented");
}
