/* The table of configuration keys, and how their values are read. The table is private to daemon/config; the
 * functions on text at the end also serve the command line and the key files. Pure: any thread may call these. */
#pragma once

#include "daemon/config/config.h"

enum { CONFIG_QUOTED_BYTES = 80 }; /* of the operator's text, in a message */

typedef struct config_key config_key;

/* One value on its way into a config. */
typedef struct {
    const config_key *key;
    str text;           /* not empty; without outer quotes or white space */
    const char *folder; /* where relative paths start; NULL for the working directory */
    arena *pool;        /* for whatever the field points to */
} config_value;

/* Its error says what is wrong with the value; the caller adds the key and the place. */
typedef status config_parser(void *field, const config_value *value);

/* What becomes of an engine setting in a world of several nodes, each of which has a config of its own. */
typedef enum {
    NODES_AGREE,      /* a node whose value differs from node 0's is turned away */
    NODES_FOLLOW,     /* it may differ, and all ranks get node 0's */
    NODES_KEEP_THEIRS /* it may differ, and ranks get that of their own node */
} config_node_rule;

struct config_key {
    const char *section, *name;
    config_parser *parse;
    size_t offset, size;        /* of its field in a config */
    const char *fallback;       /* the default, as one would write it; NULL leaves the field zero */
    int32_t least, most;        /* of an integer */
    const char *const *choices; /* NULL-terminated; for an enum, in the order of its values */
    bool reloads;               /* SIGHUP applies it */
    config_node_rule nodes;     /* only for a field of `engine` */
};

config_parser config_parse_text, config_parse_path, config_parse_model, config_parse_names, config_parse_origins,
    config_parse_integer, config_parse_boolean, config_parse_choice, config_parse_address, config_parse_devices,
    config_parse_json, config_parse_share;

extern const config_key config_keys[];
extern const size_t config_key_count;

/* Both ignore letter case, and take '-' for '_'. An error gives the nearest valid name. */
MUST_USE status config_check_section(str section);
MUST_USE status config_find_key(const config_key **out, str section, str name);
/* The NAME of adapter.NAME, and empty for any other section. */
str config_adapter_name(str section);

/* What to use in place of an option of vLLM's, as the end of a message. NULL if `written` is none. The caller frees it.
 */
char *config_advise_on_vllm_option(str written, bool as_flag);

/* A letter of a name, as names are compared. */
int config_fold(char letter);
/* Of NULL-terminated candidates, the one that the fewest edits turn `name` into. */
const char *config_nearest(str name, const char *const *candidates);
/* Without white space at its ends, and without one pair of quotes around all of it. */
str config_unquote(str text);
/* A NUL-terminated copy in `pool`. */
const char *config_keep(arena *pool, str text);
