/* Python's values as a template sees them, and the state of one rendering, which owns them all. Values are passed by
 * copy and, but for namespaces and generators, never change. One thread uses a run.
 *
 * The first failure sticks to the run. Functions then go on returning harmless values, and loops end early, so that
 * only the run's owner has to look at the error. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/map.h"
#include "lib/base/vec.h"

enum {
    JINJA_MAX_DEPTH = 1024, /* of statements, expressions, macro calls and values, together */
    JINJA_MAX_STEPS = 50 * 1000 * 1000,
    JINJA_BYTES_PER_STEP = 16,
    JINJA_MAX_TEXT_MIB = 32,
    JINJA_MAX_MEMORY_MIB = 256,
};

/* No UTF-8 holds this byte, so no request can send it. */
#define JINJA_OWN_TEXT_MARK '\xFF'

/* Starts zeroed. */
typedef struct {
    arena pool;
    VEC(map *) indexes; /* of large dicts */
    status error;
    size_t steps;
    int depth;
    int line; /* of the template, for messages */
} jinja_run;

typedef enum {
    JINJA_UNDEFINED,
    JINJA_ABSENT, /* an argument that was not passed; never seen by a template */
    JINJA_NONE,
    JINJA_BOOL,
    JINJA_INTEGER,
    JINJA_REAL,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_RANGE,
    JINJA_VIEW,      /* a dict's keys, values or items: a list that cannot be indexed */
    JINJA_GENERATOR, /* what select and map give: always true, without a length, and read once */
    JINJA_DICT,
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_FUNCTION,
    JINJA_METHOD, /* named but not called, as in `schema.items` */
} jinja_type;

/* Storage with spare room at its ends. A string or list that reaches the edge of the part in use grows in place, unseen
 * by the shorter values that share the slab. That keeps `ns.text = ns.text + piece` linear. */
typedef struct {
    char *data; /* for text, `capacity` bytes and then a flag for each: did it come from the request? */
    size_t begin, end, capacity;                   /* in bytes or items */
    size_t counted_begin, counted_end, characters; /* the last range of text that was measured */
} jinja_slab;

typedef struct jinja_value {
    uint8_t type;      /* a jinja_type */
    bool from_request; /* for text in a slab, the slab's flags hold instead */
    bool markup;       /* text that passed `safe`, and so escapes whatever is added to it */
    int32_t stride;    /* between a list's items or a range's numbers, so that slices copy nothing */
    union {
        int64_t integer; /* also a bool's value and a range's start */
        double real;
        const char *bytes; /* UTF-8 */
        const struct jinja_value *items;
        const str *name;               /* of what was undefined, or NULL */
        struct jinja_value *remaining; /* of a generator: a list */
        struct jinja_dict *dict;       /* also of a namespace */
        struct jinja_loop *loop;
        const struct jinja_macro *macro;
        const struct jinja_builtin *function;
    };
    size_t count; /* of bytes or items; otherwise zero */
    jinja_slab *slab;
} jinja_value;

typedef struct jinja_entry {
    jinja_value key, value;
    struct jinja_entry *next;
} jinja_entry;

typedef struct jinja_dict {
    jinja_entry *first, *last; /* in order of insertion */
    size_t count;
    map *index; /* of the string keys, once there are many */
} jinja_dict;

/* The empty or only value of a type that needs no storage. */
#define JINJA_EMPTY(kind) ((jinja_value){.type = (kind), .stride = 1})
#define JINJA_LITERAL(literal) jinja_string(STR(literal))

/* run.c */

/* Releases every value, and returns the first failure. */
MUST_USE status jinja_run_finish(jinja_run *run);
/* Records a failure at the current line, and returns undefined. */
jinja_value jinja_fail(jinja_run *run, const char *format, ...) PRINTF_LIKE(2, 3);
/* Fails with "<action> <the value's type>", or with the name of an undefined value. */
jinja_value jinja_fail_type(jinja_run *run, const char *action, jinja_value value);
/* These return false once the run has failed. */
bool jinja_spend(jinja_run *run, size_t steps);
bool jinja_spend_bytes(jinja_run *run, size_t bytes);
bool jinja_can_hold_text(jinja_run *run, size_t bytes);
bool jinja_can_allocate(jinja_run *run, size_t bytes);
/* Takes a step and a level of depth. Only if it returns true, jinja_leave must follow. */
bool jinja_enter(jinja_run *run);
void jinja_leave(jinja_run *run);
/* A small zeroed block. Past the bound on memory the run fails, but the block is still given. */
__attribute__((returns_nonnull)) void *jinja_allocate(jinja_run *run, size_t size);

/* value.c */

jinja_value jinja_bool(bool truth);
jinja_value jinja_integer(int64_t number);
jinja_value jinja_real(double number);
/* Template text. The bytes are borrowed. */
jinja_value jinja_string(str text);
jinja_value jinja_pair(jinja_run *run, jinja_value first, jinja_value second);
jinja_value jinja_generator(jinja_run *run, jinja_value list);
/* Borrows the tree's strings. Text between two JINJA_OWN_TEXT_MARKs is never the request's. */
jinja_value jinja_from_json(jinja_run *run, const json *tree, bool from_request);

const char *jinja_type_name(jinja_value value);
bool jinja_truth(jinja_value value);
/* As in Python, a bool is both. */
bool jinja_is_integer(jinja_value value);
bool jinja_is_number(jinja_value value);
double jinja_number(jinja_value value);
/* A list, a tuple or a range. */
bool jinja_is_indexable(jinja_value value);
/* Whether an optional argument was passed, and is not none. */
bool jinja_is_given(jinja_value value);
/* Each fails the run unless the value has that type, and then returns zero or empty text. */
int64_t jinja_expect_integer(jinja_run *run, jinja_value value);
jinja_value jinja_expect_string(jinja_run *run, jinja_value value);

/* `kind` is JINJA_DICT or JINJA_NAMESPACE. */
jinja_value jinja_dict_new(jinja_run *run, jinja_type kind);
/* NULL if absent. */
jinja_value *jinja_dict_find(jinja_run *run, const jinja_dict *dict, jinja_value key);
void jinja_dict_put(jinja_run *run, jinja_dict *dict, jinja_value key, jinja_value value);

typedef enum { JINJA_KEYS, JINJA_VALUES, JINJA_PAIRS } jinja_dict_part;
jinja_value jinja_dict_list(jinja_run *run, const jinja_dict *dict, jinja_dict_part part);

/* sequence.c */

/* Of a list, a tuple, a range or a view. */
jinja_value jinja_item(jinja_value list, size_t index);
/* Extends `*whole` by `tail`: both are text, or both have items. */
void jinja_append(jinja_run *run, jinja_value *whole, jinja_value tail);
void jinja_push(jinja_run *run, jinja_value *list, jinja_value item);
/* What a loop over the value would visit, for jinja_item. It uses up a generator. */
jinja_value jinja_iterate(jinja_run *run, jinja_value value);
size_t jinja_length(jinja_run *run, jinja_value value);
/* `value[index]` of text or a list; undefined past either end. */
jinja_value jinja_index(jinja_run *run, jinja_value value, int64_t index);
/* `value[start:stop:step]`; each bound may be absent or none. */
jinja_value jinja_slice(jinja_run *run, jinja_value value, jinja_value start, jinja_value stop, jinja_value step);

/* The list's items in the stable order of `keys`, a list of the same length. */
jinja_value jinja_sort(jinja_run *run, jinja_value list, jinja_value keys, bool reverse);
