/* Validators disagree about \d, \w and \s: to ECMA-262 the first two are ASCII, and to Python and Rust all are Unicode.
 * So a class is read in both dialects, and holds only the characters on which they agree. In a negative
 * lookahead, where more is stricter, it holds those of either. */
#include "lib/text/grammar/regex_parse.h"

#include <ctype.h>
#include <string.h>

#include "lib/text/grammar/charset.h"
#include "lib/text/tokenizer/unicode.h"

enum { MAX_DEPTH = 64, MAX_TIMES = 1 << 20, CATEGORY_COST = 1 << 15, RANGE_COST = 32, NO_CHARACTER = -1 };

typedef struct {
    builder *build;
    str text;
    size_t at;
    int depth;
    bool unicode;      /* the dialect */
    bool dialect_told; /* it has made a difference */
    bool looking;      /* inside a lookahead */
    bool forbidding;   /* inside a negative one */
    int later_lookaheads;
} parser;

static void malformed(parser *self, const char *cause) {
    build_fail(self->build, STATUS_INVALID, "%s at byte %zu", cause, self->at);
}

static void unsupported(parser *self, const char *what) {
    build_fail(self->build, STATUS_UNSUPPORTED, "%s cannot be enforced", what);
}

static bool has_more(const parser *self) {
    return self->at < self->text.len && !self->build->error;
}

static bool sees(const parser *self, const char *text) {
    return str_starts_with(str_slice(self->text, self->at, self->text.len), str_of(text));
}

static bool take(parser *self, const char *text) {
    bool found = sees(self, text);
    self->at += found ? strlen(text) : 0;
    return found;
}

static void add_category(parser *self, interval_vec *set, str name) {
    if (build_spend(self->build, CATEGORY_COST) && !charset_add_category(set, name)) {
        build_fail(self->build, STATUS_UNSUPPORTED, "the property '%.*s' cannot be enforced; categories such as Lu can",
                   STR_ARG(str_excerpt(name, 40)));
    }
}

static void add_property(parser *self, interval_vec *set) {
    str rest = str_slice(self->text, self->at, self->text.len);
    const char *close = memchr(rest.ptr, '}', rest.len);
    if (!take(self, "{") || !close) {
        malformed(self, "\\p needs a name in braces");
        return;
    }
    str name = str_slice(rest, 1, (size_t)(close - rest.ptr));
    self->at += name.len + 1;
    add_category(self, set, str_is(name, "Letter") ? STR("L") : name);
}

static void add_shorthand(parser *self, interval_vec *set, int letter, bool negated) {
    static const interval WORD[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const interval SPACE[] = {{9, 13},          {' ', ' '},       {0xA0, 0xA0},
                                     {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                                     {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    static const interval UNICODE_SPACE[] = {{0x1C, 0x1F}, {0x85, 0x85}}, ECMA_SPACE[] = {{0xFEFF, 0xFEFF}};
    static const char *const UNICODE_WORD[] = {"Nd", "L", "N", "M", "Pc"};
    self->dialect_told |= letter == 's' || negated || self->forbidding;
    if (letter == 's') {
        VEC_APPEND(set, SPACE, COUNT_OF(SPACE));
        VEC_APPEND(set, self->unicode ? UNICODE_SPACE : ECMA_SPACE, self->unicode ? 2 : 1);
        return;
    }
    VEC_APPEND(set, WORD, letter == 'd' ? 1 : COUNT_OF(WORD));
    for (size_t i = 0; self->unicode && i < (letter == 'd' ? 1 : COUNT_OF(UNICODE_WORD)); i++) {
        add_category(self, set, str_of(UNICODE_WORD[i]));
    }
}

static int32_t read_hex(parser *self, size_t least, size_t most) {
    int32_t value = 0;
    size_t digits = 0;
    for (; digits < most && has_more(self) && isxdigit((uint8_t)self->text.ptr[self->at]); digits++) {
        int digit = tolower(self->text.ptr[self->at++]);
        value = value * 16 + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
    }
    if (digits < least || value > LAST_CHARACTER) {
        malformed(self, "a bad hexadecimal escape");
    }
    return value;
}

static int32_t read_unicode_escape(parser *self) {
    if (take(self, "{")) {
        int32_t value = read_hex(self, 1, 6);
        if (!take(self, "}")) {
            malformed(self, "a missing }");
        }
        return value;
    }
    int32_t value = read_hex(self, 4, 4);
    size_t after = self->at;
    if (value >= FIRST_SURROGATE && value < FIRST_LOW_SURROGATE && !sees(self, "\\u{") && take(self, "\\u")) {
        int32_t low = read_hex(self, 4, 4);
        if (low >= FIRST_LOW_SURROGATE && low <= LAST_SURROGATE) {
            return 0x10000 + ((value - FIRST_SURROGATE) << 10) + low - FIRST_LOW_SURROGATE;
        }
        self->at = after;
    }
    return value;
}

static void add_class_escape(parser *self, interval_vec *set, int letter, bool in_negation) {
    interval_vec own = {0};
    if (tolower(letter) == 'p') {
        add_property(self, &own);
    } else {
        add_shorthand(self, &own, tolower(letter), in_negation || isupper(letter));
    }
    if (isupper(letter)) {
        charset_invert(&own);
    }
    build_spend(self->build, own.count * RANGE_COST);
    VEC_APPEND(set, own.items, own.count);
    VEC_FREE(&own);
}

typedef enum { OUTSIDE_CLASS, IN_CLASS, IN_NEGATED_CLASS } place;

/* Returns one character, or adds a class such as \d to the set and returns NO_CHARACTER. */
static int32_t read_member(parser *self, interval_vec *set, place where) {
    static const char LETTERS[] = "tnrfv0b", CONTROLS[] = "\t\n\r\f\v\0\b";
    if (where != OUTSIDE_CLASS && sees(self, "[:")) {
        unsupported(self, "'[:' in a class, as in [[:alpha:]],");
    }
    bool escaped = take(self, "\\");
    if (!has_more(self)) {
        malformed(self, "an early end");
        return NO_CHARACTER;
    }
    int32_t character = utf8_next(self->text, &self->at);
    if (!escaped || character > 0x7F || !isalnum(character)) {
        return character;
    }
    if (strchr("dDwWsSpP", character)) {
        add_class_escape(self, set, character, where == IN_NEGATED_CLASS);
    } else if (character == 'x') {
        return read_hex(self, 2, 2);
    } else if (character == 'u') {
        return read_unicode_escape(self);
    } else if (character == 'B' || (character == 'b' && where == OUTSIDE_CLASS)) {
        unsupported(self, "a word boundary");
    } else if (strchr(LETTERS, character)) {
        return CONTROLS[strchr(LETTERS, character) - LETTERS];
    } else if (isdigit(character) || character == 'k') {
        unsupported(self, "a backreference");
    } else {
        build_fail(self->build, STATUS_UNSUPPORTED, "the escape \\%c cannot be enforced", character);
    }
    return NO_CHARACTER;
}

static void add_character(interval_vec *set, int32_t character) {
    if (character != NO_CHARACTER) {
        VEC_PUSH(set, (interval){character, character});
    }
}

/* To Python and Rust a leading ] is a member. Where no other follows, only ECMA-262's [] and [^] can be meant. */
static bool sees_bracket_as_member(const parser *self) {
    if (!sees(self, "]")) {
        return false;
    }
    size_t at = self->at + 1;
    while (at < self->text.len && self->text.ptr[at] != ']') {
        at += self->text.ptr[at] == '\\' ? 2 : 1;
    }
    return at < self->text.len;
}

static void read_class(parser *self, interval_vec *set) {
    place where = take(self, "^") ? IN_NEGATED_CLASS : IN_CLASS;
    for (bool goes_on = sees_bracket_as_member(self);
         (goes_on || !take(self, "]")) && build_spend(self->build, RANGE_COST); goes_on = false) {
        int32_t low = read_member(self, set, where);
        if (low == NO_CHARACTER || sees(self, "-]") || !take(self, "-")) {
            add_character(set, low);
            continue;
        }
        int32_t high = read_member(self, set, where);
        if (high == NO_CHARACTER) {
            add_character(set, low);
            add_character(set, '-');
        } else if (high < low) {
            malformed(self, "a range out of order");
        } else {
            VEC_PUSH(set, (interval){low, high});
        }
    }
    if (where == IN_NEGATED_CLASS) {
        charset_invert(set);
    }
}

static void read_set_in_dialect(parser *self, interval_vec *set, bool unicode) {
    static const interval LINE_ENDS[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    self->unicode = unicode;
    if (take(self, ".")) {
        VEC_APPEND(set, LINE_ENDS, self->forbidding ? 1 : COUNT_OF(LINE_ENDS));
        charset_invert(set);
    } else if (take(self, "[")) {
        read_class(self, set);
    } else {
        add_character(set, read_member(self, set, OUTSIDE_CLASS));
    }
}

/* Spoils `other`. */
static void keep_common(interval_vec *set, interval_vec *other) {
    charset_invert(set);
    charset_invert(other);
    VEC_APPEND(set, other->items, other->count);
    charset_invert(set);
}

static void read_set(parser *self, regex *node) {
    interval_vec set = {0}, other = {0};
    size_t start = self->at;
    self->dialect_told = false;
    read_set_in_dialect(self, &set, false);
    if (self->dialect_told && !self->build->error) {
        self->at = start;
        read_set_in_dialect(self, &other, true);
        if (self->forbidding) {
            VEC_APPEND(&set, other.items, other.count);
        } else {
            keep_common(&set, &other);
        }
    }
    charset_tidy(&set);
    interval *ranges = build_alloc(self->build, set.count, sizeof *ranges);
    for (size_t i = 0; i < set.count; i++) {
        ranges[i] = set.items[i];
    }
    *node = (regex){.kind = REGEX_SET, .ranges = ranges, .range_count = set.count};
    VEC_FREE(&other);
    VEC_FREE(&set);
}

static regex *new_node(parser *self, regex_kind kind) {
    regex *node = build_alloc(self->build, 1, sizeof *node);
    node->kind = kind;
    return node;
}

static void add_part(regex *whole, regex *part) {
    part->previous = whole->last_part;
    whole->last_part = part;
}

static bool read_count(parser *self, int32_t *count) {
    size_t start = self->at;
    int32_t value = 0;
    for (; has_more(self) && isdigit((uint8_t)self->text.ptr[self->at]); self->at++) {
        value = MIN_OF(value * 10 + (self->text.ptr[self->at] - '0'), MAX_TIMES);
    }
    *count = self->at > start ? value : *count;
    return self->at > start;
}

/* A brace that starts no quantifier is a character. */
static bool read_quantifier(parser *self, interval *times) {
    size_t start = self->at;
    *times = (interval){sees(self, "+"), sees(self, "?") ? 1 : UNBOUNDED};
    if (take(self, "*") || take(self, "+") || take(self, "?")) {
        return true;
    }
    if (take(self, "{")) {
        bool has_least = read_count(self, &times->low);
        bool has_most = take(self, ",") ? read_count(self, &times->high) : (times->high = times->low, false);
        if ((has_least || has_most) && take(self, "}")) {
            return true;
        }
    }
    self->at = start;
    return false;
}

static regex *read_choice(parser *self);

static regex *read_rest_of_group(parser *self) {
    if (++self->depth > MAX_DEPTH) {
        build_fail(self->build, STATUS_LIMIT, "its groups are nested more than %d deep", MAX_DEPTH);
    }
    regex *inner = read_choice(self);
    self->depth--;
    if (!take(self, ")")) {
        malformed(self, "a missing )");
    }
    return inner;
}

/* From its question mark on. */
static regex *read_lookahead(parser *self) {
    if (self->looking) {
        unsupported(self, "a lookahead inside another");
    }
    self->looking = true;
    self->forbidding = !take(self, "?=") && take(self, "?!");
    regex *node = new_node(self, self->forbidding ? REGEX_NOT_AHEAD : REGEX_AHEAD);
    add_part(node, read_rest_of_group(self));
    self->looking = self->forbidding = false;
    return node;
}

static regex *read_group(parser *self) {
    if (sees(self, "?=") || sees(self, "?!")) {
        self->later_lookaheads++;
        return read_lookahead(self);
    }
    if (sees(self, "?<=") || sees(self, "?<!")) {
        unsupported(self, "a lookbehind");
    } else if (take(self, "?<") || take(self, "?P<")) {
        while (has_more(self) && !take(self, ">")) {
            self->at++;
        }
    } else if (!take(self, "?:") && sees(self, "?")) {
        unsupported(self, "a flag or special group");
    }
    return read_rest_of_group(self);
}

/* Python's $ also matches before a last line end, which it leaves for the rest of the pattern. */
static regex *lenient_end(parser *self) {
    static const interval LINE_END = {'\n', '\n'};
    regex *set = new_node(self, REGEX_SET), *rest = new_node(self, REGEX_SEQUENCE);
    regex *ahead = new_node(self, REGEX_AHEAD), *either = new_node(self, REGEX_CHOICE);
    set->ranges = &LINE_END;
    set->range_count = 1;
    add_part(rest, set);
    add_part(rest, new_node(self, REGEX_END));
    add_part(ahead, rest);
    add_part(either, ahead);
    add_part(either, new_node(self, REGEX_END));
    return either;
}

static regex *read_atom(parser *self) {
    if (take(self, "(")) {
        return read_group(self);
    }
    if (self->forbidding && take(self, "$")) {
        return lenient_end(self);
    }
    regex *node = new_node(self, REGEX_START);
    interval times;
    if (take(self, "$") || take(self, "\\Z") || take(self, "\\z")) {
        node->kind = REGEX_END;
    } else if (read_quantifier(self, &times)) {
        malformed(self, "nothing to repeat");
    } else if (!take(self, "^") && !take(self, "\\A")) {
        read_set(self, node);
    } else if (self->later_lookaheads > 0) {
        unsupported(self, "a ^ in or after a lookahead that does not directly follow the pattern's first ^");
    }
    return node;
}

static regex *read_term(parser *self) {
    int lookaheads_before = self->later_lookaheads;
    regex *atom = read_atom(self);
    interval times;
    if (!read_quantifier(self, &times)) {
        return atom;
    }
    if (times.low > times.high) {
        malformed(self, "counts out of order");
    }
    if (times.high > 1 && self->later_lookaheads > lookaheads_before) {
        unsupported(self, "a lookahead that is repeated");
    }
    take(self, "?"); /* a lazy one matches the same texts */
    regex *repeat = new_node(self, REGEX_REPEAT);
    repeat->times = times;
    add_part(repeat, atom);
    return repeat;
}

static regex *read_choice(parser *self) {
    regex *choice = new_node(self, REGEX_CHOICE);
    do {
        regex *sequence = new_node(self, REGEX_SEQUENCE);
        while (has_more(self) && !sees(self, "|") && !sees(self, ")")) {
            add_part(sequence, read_term(self));
        }
        add_part(choice, sequence);
    } while (has_more(self) && take(self, "|"));
    return choice;
}

static regex *anchored(parser *self, regex *tree) {
    regex *sequence = new_node(self, REGEX_SEQUENCE);
    add_part(sequence, new_node(self, REGEX_START));
    add_part(sequence, tree);
    return sequence;
}

static const lookahead *read_lookaheads(parser *self) {
    if (!sees(self, "^(?=") && !sees(self, "^(?!")) {
        return NULL;
    }
    take(self, "^");
    const lookahead *last = NULL;
    while (has_more(self) && (sees(self, "(?=") || sees(self, "(?!"))) {
        lookahead *added = build_alloc(self->build, 1, sizeof *added);
        take(self, "(");
        regex *node = read_lookahead(self);
        bool negative = node->kind == REGEX_NOT_AHEAD;
        node->kind = REGEX_SEQUENCE;
        *added = (lookahead){anchored(self, node), negative, last};
        last = added;
    }
    return last;
}

parsed_pattern regex_parse(builder *build, str pattern) {
    parser self = {.build = build, .text = pattern};
    const lookahead *last = read_lookaheads(&self);
    regex *tree = read_choice(&self);
    if (has_more(&self)) {
        malformed(&self, "a stray )");
    }
    if (last && tree->last_part->previous) {
        unsupported(&self, "a lookahead in a pattern with a | outside its groups");
    }
    return (parsed_pattern){last ? anchored(&self, tree) : tree, last};
}
