/* Everything that the daemon's processes say to each other. A frame is a 32-bit length, then that many bytes: the
 * message's type and its fields. Decoding checks the form of a message; whether its values make sense is for the
 * receiver to judge. Pure: any thread may call these.
 *
 * An incarnation is one set of rank processes, from their start to their end. The first has the number 1, and each
 * recovery starts the next. Messages that can cross a recovery carry that number, so that those of ranks that are
 * gone can be dropped. Between nodes they also carry a number for their world, which the front never uses twice.
 * Ranks are numbered within their world. */
#pragma once

#include "lib/base/status.h"
#include "lib/base/str.h"
#include "proto/counters.h"
#include "proto/plan.h"
#include "proto/settings.h"

enum {
    /* Changes whenever a message does. The messages up to MESSAGE_REFUSAL never change, except for what follows a
     * hello's version, so that two releases can always tell each other why they do not fit. */
    PROTOCOL_VERSION = 16,
    FRAME_HEADER_BYTES = 4,
    FRAME_MAX_HANDSHAKE_BYTES = 512, /* until a peer is admitted */
    FRAME_MAX_HELLO_BYTES = 4096,    /* from a caller that has proved the secret */
    FRAME_MAX_BYTES = 256 << 20,
    MESSAGE_DIGEST_BYTES = 32,
};

/* The times that ranks keep, and that whoever watches them relies on. */
enum {
    RANK_HEARTBEAT_MS = 200,
    RANK_STOP_MS = 10000, /* a rank that is stopping gives up once it has made no progress for this long */
};

typedef enum {
    /* The handshake on every TCP connection, in order. */
    MESSAGE_CHALLENGE, /* listener: digest.nonce */
    MESSAGE_PROOF,     /* caller, then listener: digest */
    MESSAGE_HELLO,     /* caller */
    MESSAGE_WELCOME,   /* listener */
    MESSAGE_REFUSAL,   /* listener, in place of its proof or welcome: text */
    /* Between the leader and the other ranks. */
    MESSAGE_GATHER, /* text: one rank's bytes to the leader, everyone's back */
    MESSAGE_PLAN,
    MESSAGE_RESULTS, /* of the oldest step in flight, from the first rank of a pipeline's last stage */
    MESSAGE_STOP,    /* also from the front to each rank */
    /* From the front. */
    MESSAGE_SETTINGS,
    MESSAGE_SUBMIT, /* request */
    MESSAGE_CANCEL, /* id */
    /* To the front. */
    MESSAGE_HEARTBEAT,
    MESSAGE_READY,
    MESSAGE_REPORT,
    MESSAGE_FAILURE,
    MESSAGE_DEVICES,
    /* An adapter's way into the pool, in order. */
    MESSAGE_FETCH,   /* leader to front */
    MESSAGE_ADAPTER, /* front to each rank, on the socket for adapters; the packed bytes follow it, in no frame */
    MESSAGE_PLACED,  /* each rank to front */
    MESSAGE_FETCHED, /* front to leader */
    /* For `lockstepd doctor`. */
    MESSAGE_VERSIONS,    /* to the front, before the devices or the failure to list them */
    MESSAGE_DOCTOR_LINE, /* leader to front: text, a part of the report */
    /* Between the front and another node, either way. The front also sends settings, to have a rank started. */
    MESSAGE_KEEPALIVE,
    MESSAGE_RELAY,
    MESSAGE_FAREWELL, /* text: why the sender is leaving; empty if the front stops in order */
    /* From the leader to the other ranks, after a plan with late outputs. */
    MESSAGE_MASKS,
    /* About a version of the weights, of which every node holds a copy. */
    MESSAGE_MANIFEST,     /* weights: a node's answer to the next. One that holds no version gets a refusal */
    MESSAGE_OPEN_WEIGHTS, /* weights, from the front */
    MESSAGE_DROP_WEIGHTS, /* id: the version */
    MESSAGE_DROP_WORLD,   /* id, from the front to a node: no more ranks of that world will start */
    MESSAGE_RESET_CACHE,  /* front to leader: empty the prefix cache, before any later submit */
    MESSAGE_TYPE_COUNT,
} message_type;

typedef struct {
    uint8_t nonce[MESSAGE_DIGEST_BYTES], proof[MESSAGE_DIGEST_BYTES];
} digest_message;

typedef enum {
    HELLO_RANK,     /* a rank calls another. All but `rank` must be the same throughout a world */
    HELLO_NODE,     /* a node calls the front, with its number as `rank`, and its `shared_config` */
    HELLO_ADAPTERS, /* a node calls the front for the adapters of one `rank` in one `incarnation` */
} hello_role;

typedef struct {
    uint32_t version; /* if it is not ours, the rest is zero */
    uint32_t incarnation;
    int32_t rank, world_size;
    bool cuda;
    int32_t collectives_version;
    uint8_t fingerprint[MESSAGE_DIGEST_BYTES];
    hello_role role;
    str shared_config;
    uint32_t world; /* the front's number for it with HELLO_ADAPTERS; a rank gives its replica */
} hello_message;

/* All that a rank needs to start: the operator's settings, and its place in the world. */
typedef struct {
    engine_settings engine;
    uint32_t incarnation;
    int32_t rank, world_size; /* both span all stages and nodes */
    int32_t node, device;
    int32_t ranks_on_device, world_ranks_on_device; /* of all replicas, and of its own world */
    uint64_t allowed_bytes;                         /* its part of a device that replicas share, or 0 */
    int32_t replica;
    uint32_t world, version; /* only for another node: the front's numbers for the rank's world and its weights */
    bool cuda, under_mps;
    bool tests_collectives; /* for `lockstepd doctor`, in place of opening a model */
    str rendezvous_host;
    int32_t rendezvous_port;
    uint8_t secret[MESSAGE_DIGEST_BYTES];
    /* What the first incarnation decided, and later ones must keep. Both are 0 until the first is ready. */
    int32_t promised_context; /* that clients were told of */
    uint32_t peer_sizes;      /* its choice of collectives, as in backend_device */
} settings_message;

typedef struct {
    uint64_t ticks; /* changes whenever the rank gets further */
    uint64_t finished_step;
    uint64_t resident_bytes;
    bool busy; /* it has work, so `ticks` ought to change */
    str phase; /* what it is doing, such as "loading weights" */
    /* The same for placing an adapter, which goes on beside the steps. */
    uint64_t placing_ticks;
    bool placing;
    uint64_t step_ns; /* what the finished steps took together */
} heartbeat_message;

typedef struct {
    str name;
    uint64_t free_bytes, total_bytes;
    uint64_t peer_access;
    bool unified_memory, multiplies_fp8;
} device_message;

typedef struct {
    int32_t driver, runtime, collectives;
} versions_message;

typedef struct {
    plan_limits limits;
    uint64_t weight_bytes, kv_bytes, buffer_bytes;
    device_message device;
    uint64_t adapter_bytes;
    int32_t pipeline_stage, first_layer, layer_count;
    int32_t first_expert, expert_count, expert_width; /* its share of each layer that has experts */
    int32_t vocab_size;     /* with the tokens that adapters may add; a mask has a bit for each */
    uint32_t peer_sizes;    /* as in backend_device */
    bool has_room_for_twin; /* its share of the device would hold a second rank like it, on other weights */
} ready_message;

/* From the leader, once a step, and whenever else its counts change. */
typedef struct {
    engine_counters counters;
    generation_event_vec events;
} report_message;

typedef struct {
    bool may_be_echo; /* it is an input or output error, which the failure of another rank also causes */
    str phase, cause;
} failure_message;

typedef struct {
    content_hash adapter;
    int32_t unit;
    uint64_t after_steps; /* the steps up to this one may read the adapter that lay there, so they must end first */
} fetch_message;

typedef struct {
    int32_t unit;
    uint64_t after_steps, bytes;
} adapter_message;

typedef struct {
    content_hash adapter;
    bool placed; /* on every rank; otherwise on none, since all who wanted it were cancelled and its bytes are gone */
} fetched_message;

typedef enum {
    RELAY_MESSAGE, /* either way. text: a frame of the rank's link, without its header */
    RELAY_KILL,    /* from the front */
    RELAY_LEADER,  /* from the front, if the leader is on a third node. text and port: where that listens */
    RELAY_STARTED, /* to the front, as are the rest. pid and device; for a leader also text and port, as above */
    RELAY_LOST,    /* text: what ended the rank's link */
    RELAY_EXITED,  /* text: how, or empty for status 0 */
} relay_kind;

/* About a rank on another node. */
typedef struct {
    relay_kind kind;
    uint32_t incarnation;
    int32_t rank, pid, device;
    str text;
    uint32_t world;
    int32_t port;
} relay_message;

typedef struct {
    uint32_t version;
    str update_name; /* from the front: within model.update_directory, or empty for model.path */
    /* From the node: why it does not hold the version, or else its shared config and the hash of each weight file. */
    str failure, shared_config, manifest;
} weights_message;

typedef struct {
    message_type type;
    union {
        digest_message digest;
        hello_message hello;
        str text;
        step_plan plan;
        plan_masks masks;
        step_results results;
        settings_message settings;
        generation request;
        uint64_t id;
        heartbeat_message heartbeat;
        ready_message ready;
        report_message report;
        failure_message failure;
        VEC(device_message) devices;
        fetch_message fetch;
        adapter_message adapter;
        fetched_message fetched;
        relay_message relay;
        versions_message versions;
        weights_message weights;
    };
} message;

/* Appends one frame. */
void message_encode(strbuf *out, const message *source);
/* The length that a frame's first FRAME_HEADER_BYTES give. */
size_t message_frame_length(const char *header);
/* `body` is a frame without its header. The message owns its vecs and borrows its texts from `body`. An error leaves
 * nothing to free. */
MUST_USE status message_decode(message *out, str body);
/* Of a decoded message. A receiver that keeps a plan or a request zeroes it here first. */
void message_free(message *self);

const char *message_name(message_type type);
