/* From a source, as source.c writes it, to a program. */
#include "lib/text/grammar.h"
#include "lib/text/grammar/markers.h"
#include "lib/text/grammar/regex.h"
#include "lib/text/grammar/values.h"

enum { MAX_SOURCE_VALUES = 1 << 18, MAX_SPACES = 4, BYTE_VALUES = 256 };

/* A part that has a label, and may prove to take nothing. */
typedef struct {
    int32_t start;
    const json *part;
    const json *narrowed; /* the keyword that may be the cause, if it is ours and not the schema's */
} labelled_part;

/* The loose schemas that take every object, because an earlier attempt to compile them failed. */
typedef struct {
    map parts; /* by their address */
    bool all;
} given_up;

typedef struct {
    builder build;
    value_compiler values;
    VEC(labelled_part) labelled;
    const given_up *dropped;
    bool has_loose;    /* schemas that are not given up */
    const json *fault; /* the one of them that the error is about, if any */
} compiler;

static int32_t add_part(compiler *self, const json *part, int32_t next);

static int32_t add_sequence(compiler *self, const json *part, int32_t next) {
    for (size_t i = part->count; i-- > 1;) {
        next = add_part(self, &part->items[i], next);
    }
    return next;
}

static int32_t add_choice(compiler *self, const json *part, int32_t next) {
    int32_t start = NOWHERE;
    for (size_t i = 1; i < part->count; i++) {
        start = build_fork(&self->build, start, add_part(self, &part->items[i], next));
    }
    return start;
}

static int32_t add_optional(compiler *self, const json *part, int32_t next) {
    return build_fork(&self->build, add_sequence(self, part, next), next);
}

static int32_t add_repeat(compiler *self, const json *part, int32_t next) {
    int32_t start = build_label(&self->build);
    build_link(&self->build, start, build_fork(&self->build, add_sequence(self, part, start), next));
    return start;
}

static int32_t add_text(compiler *self, const json *part, int32_t next) {
    return build_text(&self->build, part->items[1].text, next);
}

static int32_t add_token(compiler *self, const json *part, int32_t next) {
    return build_token(&self->build, part->items[1].integer, next);
}

static int32_t add_space(compiler *self, const json *part, int32_t next) {
    (void)part;
    builder *build = &self->build;
    int32_t start = next;
    for (int32_t i = 0; i < MAX_SPACES; i++) {
        int32_t blank = build_fork(build, build_bytes(build, '\t', '\n', start), build_text(build, STR("\r"), start));
        start = build_fork(build, build_fork(build, blank, build_text(build, STR(" "), start)), next);
    }
    return start;
}

static bool is_loose(const json *part) {
    return json_is_text(&part->items[0], "loose arguments");
}

static int32_t add_value(compiler *self, const json *part, int32_t next) {
    static const json ANY_VALUE = {.type = JSON_BOOL, .boolean = true};
    bool is_dropped = is_loose(part) && (self->dropped->all || map_get(&self->dropped->parts, MAP_KEY(part)));
    value_request request = {.schema = is_dropped ? &ANY_VALUE : &part->items[2],
                             .notation = part->count > 3 ? &part->items[3] : NULL,
                             .label = part->items[1].text,
                             .only_objects = !json_is_text(&part->items[0], "schema"),
                             .is_loose = is_loose(part)};
    bool may_drop = request.is_loose && !is_dropped && !self->build.error;
    int32_t start = values_compile(&self->values, &request, next);
    VEC_PUSH(&self->labelled, (labelled_part){start, part, self->values.reader.narrowed});
    self->has_loose |= may_drop;
    self->fault = may_drop && self->build.error ? part : self->fault;
    return start;
}

static int32_t add_regex(compiler *self, const json *part, int32_t next) {
    builder *build = &self->build;
    if (build->error) {
        return NOWHERE;
    }
    const dfa *texts = regex_compile_whole(build, part->items[2].text);
    int32_t start = dfa_emit(build, texts, (interval){0, UNBOUNDED}, SPELT_RAW, next);
    build->error = status_context(build->error, "In %.*s", STR_ARG(str_excerpt(part->items[1].text, 200)));
    VEC_PUSH(&self->labelled, (labelled_part){start, part, NULL});
    return start;
}

static int32_t add_free_text(compiler *self, const json *part, int32_t next) {
    return markers_free_text(&self->build, &part->items[1], &part->items[2], next);
}

/* How much of the marker the text ends with, when it ended with `matched` bytes of it before `byte`. */
static size_t match_byte(str marker, size_t matched, int byte) {
    for (size_t kept = MIN_OF(matched + 1, marker.len); kept > 0; kept--) {
        if ((uint8_t)marker.ptr[kept - 1] == byte &&
            str_ends_with(str_slice(marker, 0, matched), str_slice(marker, 0, kept - 1))) {
            return kept;
        }
    }
    return 0;
}

static int32_t add_until(compiler *self, const json *part, int32_t next) {
    builder *build = &self->build;
    str marker = part->items[1].text;
    if (marker.len > MAX_MARKER_BYTES) {
        build_fail(build, STATUS_LIMIT, "a marker is longer than %d bytes", MAX_MARKER_BYTES);
    }
    int32_t labels[MAX_MARKER_BYTES + 1] = {0}, by_token = build_token(build, part->items[2].integer, next);
    size_t states = MAX_OF(marker.len, 1);
    if (!build_spend(build, states * states * BYTE_VALUES)) {
        return NOWHERE;
    }
    for (size_t matched = 0; matched <= states; matched++) {
        labels[matched] = matched < states ? build_label(build) : next;
    }
    for (size_t matched = 0; matched < states; matched++) {
        int32_t start = by_token;
        for (int first = 0, byte = 0; byte < BYTE_VALUES; byte++) {
            size_t target = match_byte(marker, matched, byte);
            if (byte + 1 == BYTE_VALUES || match_byte(marker, matched, byte + 1) != target) {
                start = build_fork(build, start, build_bytes(build, (uint8_t)first, (uint8_t)byte, labels[target]));
                first = byte + 1;
            }
        }
        build_link(build, labels[matched], start);
    }
    return labels[0];
}

static int32_t add_anything(compiler *self, const json *part, int32_t next) {
    (void)part;
    builder *build = &self->build;
    int32_t start = build_label(build);
    int32_t token = build_node(build, (grammar_node){.kind = NODE_TOKEN, .next = start, .first = OTHER_TOKENS});
    build_link(build, start, build_fork(build, build_fork(build, build_bytes(build, 0, 0xFF, start), token), next));
    return start;
}

static const struct {
    const char *name;
    int32_t (*add)(compiler *self, const json *part, int32_t next);
    const char *arguments; /* a text, a number, an array, an object or any value for each; NULL for parts */
} PARTS[] = {
    {"sequence", add_sequence, NULL}, {"choice", add_choice, NULL},    {"optional", add_optional, NULL},
    {"repeat", add_repeat, NULL},     {"text", add_text, "t"},         {"token", add_token, "n"},
    {"space", add_space, ""},         {"schema", add_value, "tv"},     {"object", add_value, "tv"},
    {"until", add_until, "tn"},       {"anything", add_anything, ""},  {"regex", add_regex, "tt"},
    {"free", add_free_text, "oa"},    {"arguments", add_value, "tvv"}, {"loose arguments", add_value, "tvv"},
};

static bool has_arguments(const json *part, const char *arguments) {
    static const char LETTERS[] = {[JSON_STRING] = 't', [JSON_INTEGER] = 'n', [JSON_ARRAY] = 'a', [JSON_OBJECT] = 'o'};
    bool fits = !arguments || part->count == str_of(arguments).len + 1;
    for (size_t i = 0; fits && arguments && arguments[i]; i++) {
        fits = arguments[i] == 'v' || arguments[i] == LETTERS[part->items[i + 1].type];
    }
    return fits;
}

static int32_t add_part(compiler *self, const json *part, int32_t next) {
    for (size_t row = 0; part->type == JSON_ARRAY && part->count > 0 && row < COUNT_OF(PARTS); row++) {
        if (json_is_text(&part->items[0], PARTS[row].name) && has_arguments(part, PARTS[row].arguments)) {
            return PARTS[row].add(self, part, next);
        }
    }
    build_fail(&self->build, STATUS_INVALID, "a grammar's source has a malformed part");
    return NOWHERE;
}

static int compare_tokens(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static void sort_named_tokens(int32_vec *named) {
    size_t kept = 0;
    if (named->count > 0) {
        qsort(named->items, named->count, sizeof *named->items, compare_tokens);
    }
    VEC_EACH (token, named) {
        named->items[kept] = *token;
        kept += kept == 0 || named->items[kept - 1] != *token;
    }
    named->count = kept;
}

/* Parts are added backwards, so the first schema that proves empty is not so for want of what follows it. */
static void finish(compiler *self) {
    builder *build = &self->build;
    grammar_program *program = &build->program;
    build_prune(build);
    const grammar_node *nodes = program->nodes.items;
    VEC_EACH (each, &self->labelled) {
        str label = str_excerpt(each->part->items[1].text, 200);
        if (nodes[each->start].kind != NODE_DEAD || build->error) {
            continue;
        }
        if (each->narrowed) {
            build_fail(
                build, STATUS_UNSUPPORTED,
                "In %.*s: '%.*s' cannot be enforced: no value that can be written is sure to satisfy the schema.",
                STR_ARG(label), STR_ARG(each->narrowed->key));
        }
        build_fail(build, STATUS_INVALID, "No value satisfies %.*s.", STR_ARG(label));
        self->fault = is_loose(each->part) && !map_get(&self->dropped->parts, MAP_KEY(each->part)) ? each->part : NULL;
    }
    if (nodes[program->start].kind == NODE_DEAD) {
        build_fail(build, STATUS_INVALID, "No reply satisfies the grammar.");
    }
    sort_named_tokens(&program->named_tokens);
}

static status parse_source(const json **out, arena *pool, str source) {
    if (source.len > GRAMMAR_MAX_SOURCE_BYTES) {
        return status_fail(STATUS_LIMIT, "The schemas are too large: %zu bytes, where the limit is %d.", source.len,
                           GRAMMAR_MAX_SOURCE_BYTES);
    }
    strbuf whole = {0};
    grammar_open(&whole, GRAMMAR_SEQUENCE);
    grammar_add_source(&whole, source);
    grammar_close(&whole);
    status error = json_parse(out, pool, strbuf_view(&whole), MAX_SOURCE_VALUES);
    strbuf_free(&whole);
    return status_context(error, "The schemas cannot be read");
}

/* Leaves only the program, or the error. */
static void attempt(compiler *self, const json *whole) {
    builder *build = &self->build;
    VEC_PUSH(&build->program.nodes, (grammar_node){.kind = NODE_DEAD});
    values_init(&self->values, build);
    build->program.start = add_part(self, whole, build_node(build, (grammar_node){.kind = NODE_END}));
    if (!build->error) {
        finish(self);
    }
    values_free(&self->values);
    VEC_FREE(&self->labelled);
    arena_free(&build->pool);
    if (build->error) {
        grammar_program_free(&build->program);
    }
}

/* It is brief if there is a `ran_out` to set. After a failure, the loose schema at fault is given up, and it starts
 * again with what is left to spend. Once that is gone they all are, for one last attempt. */
static status compile(grammar_program *out, str source, bool *ran_out) {
    enum { MAX_ATTEMPTS = 16 };
    arena pool = {0};
    given_up dropped = {0};
    const json *whole = NULL;
    compiler self = {.build.error = parse_source(&whole, &pool, source)};
    for (int attempts = 1; whole && !self.build.error; attempts++) {
        self = (compiler){.build = {.spent = self.build.spent, .is_brief = ran_out}, .dropped = &dropped};
        attempt(&self, whole);
        bool is_limit = self.build.error && self.build.error->code == STATUS_LIMIT;
        if (!self.build.error || self.build.ran_out || !self.has_loose || !(self.fault || is_limit)) {
            break;
        }
        if (build_recover(&self.build) && self.fault && attempts < MAX_ATTEMPTS) {
            map_put(&dropped.parts, MAP_KEY(self.fault), &dropped);
        } else {
            dropped.all = true;
            self.build.spent = 0;
            build_recover(&self.build);
        }
    }
    map_free(&dropped.parts);
    arena_free(&pool);
    if (ran_out) {
        *ran_out = self.build.ran_out;
    }
    *out = self.build.program;
    return self.build.error;
}

status grammar_compile(grammar_program *out, str source) {
    return compile(out, source, NULL);
}

status grammar_check_briefly(str source, bool *ran_out) {
    grammar_program program = {0};
    TRY(source.len > 0 ? compile(&program, source, ran_out) : STATUS_OK);
    grammar_program_free(&program);
    return STATUS_OK;
}

status grammar_check(str source) {
    return grammar_check_briefly(source, NULL);
}

size_t grammar_program_bytes(const grammar_program *self) {
    return self->nodes.capacity * sizeof(grammar_node) +
           (self->ranges.capacity + self->bounds.capacity) * sizeof(interval) +
           (self->remainders.capacity + self->named_tokens.capacity) * sizeof(int32_t);
}

void grammar_program_free(grammar_program *self) {
    VEC_FREE(&self->nodes);
    VEC_FREE(&self->ranges);
    VEC_FREE(&self->bounds);
    VEC_FREE(&self->remainders);
    VEC_FREE(&self->named_tokens);
}
