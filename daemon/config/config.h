/* The operator's settings: defaults, then the INI file, then --model and --set. Everything is validated by the time
 * that config_load returns. A config owns all that it points to and never changes, so any thread may read it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"
#include "lib/base/vec.h"
#include "proto/settings.h"

enum { CONFIG_MAX_RANKS = 64 };
_Static_assert((int)CONFIG_MAX_RANKS <= LOG_MAX_RANKS, "each rank has a log");

typedef enum { CONFIG_BACKEND_AUTO, CONFIG_BACKEND_CUDA, CONFIG_BACKEND_CPU } config_backend;

/* What server.metric_prefix may be, and then NULL. */
extern const char *const config_metric_prefixes[];

typedef struct {
    const char *host; /* an IPv4 or IPv6 address without brackets, or a name for getaddrinfo */
    int32_t port;     /* 0 asks for a free one */
} config_address;

typedef struct {
    const char **items;
    size_t count;
} config_names;

typedef struct {
    int32_t items[CONFIG_MAX_RANKS];
    int32_t count;
} config_devices;

typedef struct {
    const char *text; /* NULL, like `object`, if not set */
    const json *object;
} config_json;

typedef struct {
    const char *name;      /* unlike any other adapter's, and any of the model's */
    const char *path;      /* a folder or a hub id */
    const char *as_folder; /* where it would be if it were a folder, spelt so that it is no hub id */
    bool is_spelt_as_id;   /* as a/b, so only the folder `a` keeps it from being read as a hub id */
} config_adapter;

typedef struct {
    struct {
        const char *path;             /* a folder or a hub id */
        const char *as_folder;        /* as in config_adapter */
        const char *revision;         /* NULL for the hub's default */
        const char *update_directory; /* NULL turns off new weights through the API */
        const char *drafter;          /* a folder, or a hub id that may end in @REVISION; or NULL */
        const char *drafter_as_folder;
        config_names names;    /* at least one, by default the path as it was written; any others are aliases */
        bool is_named_by_path; /* model.name is not set. After a reload, the name is still that of the first path */
        /* What a caller who may see no path knows the model as: the first name, or local/FOLDER if that is a path by
         * default. */
        const char *public_name;
        config_json rope_scaling, template_kwargs, generation_config;
        const char *chat_template; /* a file that replaces the model's template, or NULL */
        const char *tool_syntax;   /* replaces the one that is learnt from the template, or NULL */
    } model;
    struct {
        config_address listen; /* beyond loopback only with api_key_file or allow_anonymous */
        bool allow_anonymous;
        config_names allowed_origins; /* as browsers spell them; "*" only with api_key_file */
        const char *api_key_file, *admin_key_file, *metrics_key_file; /* or NULL */
        const char *tls_cert, *tls_key;                               /* both or neither */
        const char *state_directory;                                  /* NULL for the default */
        int32_t client_timeout_seconds;
        int32_t drain_seconds, drain_notice_seconds;
        int32_t max_body_mb;
        int32_t max_queue; /* generations that may wait beyond those that run */
        int metric_prefix; /* an index into config_metric_prefixes */
    } server;
    struct {
        config_backend backend;
        int32_t tensor_parallel;   /* 0: what fills the visible GPUs, or the least on the CPU. `devices` settles it */
        config_devices devices;    /* one GPU ordinal for each rank of a node; none if not set */
        config_address rendezvous; /* by default 127.0.0.1 and a free port */
        const char *secret_file;   /* NULL for a random secret */
        int32_t max_restarts;
        int32_t nodes, node_rank; /* with several nodes, there is a secret file and the rendezvous has a port */
        int32_t replicas;         /* copies of the world, which lie over the devices and the nodes in order */
    } world;
    struct {
        const char *directory;  /* NULL turns off loading through the API */
        int32_t host_memory_mb; /* 0: a quarter of the host's */
    } lora;
    engine_settings engine; /* the keys of any section that the ranks work by */
    VEC(config_adapter) adapters;
    const char *file; /* that was given with -c, or NULL */
    log_options log;
    arena pool;
} config;

/* What the command line gave. Borrowed only for config_load. */
typedef struct {
    const char *file;            /* -c, or NULL */
    const char *model;           /* --model, or NULL */
    const char *const *settings; /* each --set's SECTION.KEY=VALUE */
    size_t setting_count;
    bool needs_no_model; /* model.path may then stay NULL, with no names */
} config_sources;

/* An error gives the file and line, or the option, and the nearest valid name. It leaves nothing to free. */
MUST_USE status config_load(config *out, const config_sources *sources);
/* The same, and a difference from `running` in any key that only a start can apply is an error that names them all. */
MUST_USE status config_reload(config *out, const config_sources *sources, const config *running);
void config_free(config *self);

/* Appends a line "SECTION.KEY=VALUE" for each engine setting that must be the same on all nodes of a world. */
void config_write_shared(strbuf *out, const config *self);
/* `engine` comes from node 0. Replaces the settings that each node decides for itself with this node's. */
void config_apply_per_node(engine_settings *engine, const config *self);

/* Whether stages of so many ranks make replicas that these nodes can hold, and that the experts can be dealt over. */
MUST_USE status config_check_shape(const config *self, int32_t tensor_parallel);
/* Whether only this machine reaches an address. Names are not looked up: what they resolve to may change. */
bool config_is_loopback(const char *host);
/* Whether requests with that `model` go to the base, so that no adapter can have it. */
bool config_is_model_name(const config *self, const char *name);
