/* A key's responses form trees, whose leaves are the ends of its conversations. Only leaves wait in the key's queue,
 * oldest first. When a leaf goes and its predecessor becomes one, that joins the queue, so an abandoned conversation is
 * eaten from its end, and using one costs the same however long it is. */
#include "lib/api/openai/responses/store.h"

#include <pthread.h>
#include <string.h>

#include "lib/base/map.h"

/* Stands for the record, its place in the index, its account and malloc's headers, with plenty to spare. It also bounds
 * the number of responses, and with it the time that making room for a large one can take. */
enum { RECORD_BYTES = 2048 };

typedef struct store_account {
    content_hash sender;
    size_t bytes;
    size_t place; /* in the heap */
    TAILQ_HEAD(, response_record) leaves;
} store_account;

struct response_store {
    size_t limit;
    pthread_mutex_t lock; /* for all below */
    size_t bytes;
    uint64_t uses;
    map listed;                /* by index_key */
    map accounts;              /* by sender: those that hold anything */
    VEC(store_account *) heap; /* the same, with the largest first */
};

typedef struct {
    content_hash sender;
    response_id id;
} index_key;

_Static_assert(sizeof(index_key) == sizeof(content_hash) + sizeof(response_id), "a map's key must have no padding");

response_record *response_record_new(response_id id, content_hash sender, response_record *previous) {
    response_record *self = mem_alloc(1, sizeof *self);
    *self = (response_record){.id = id,
                              .sender = sender,
                              .previous = previous,
                              .bytes = RECORD_BYTES,
                              .earlier_bytes = previous ? previous->earlier_bytes + previous->bytes : 0,
                              .references = 1};
    return self;
}

void response_record_set_settings(response_record *self, str settings) {
    if (self->previous && str_equal(self->previous->settings, settings)) {
        self->settings = self->previous->settings;
        return;
    }
    self->own_settings = str_copy(settings);
    self->settings = (str){self->own_settings, settings.len};
    self->bytes += settings.len;
}

void response_record_release(response_record *self) {
    while (self && atomic_fetch_sub(&self->references, 1) == 1) {
        response_record *previous = self->previous;
        free(self->input.items);
        free(self->output.items);
        free(self->own_settings);
        free(self);
        self = previous;
    }
}

/* The accounts. */

static void place_account(response_store *self, store_account *account, size_t place) {
    self->heap.items[place] = account;
    account->place = place;
}

/* After its `bytes` have changed. */
static void rank_account(response_store *self, store_account *account) {
    store_account **heap = self->heap.items;
    size_t at = account->place;
    for (; at > 0 && heap[(at - 1) / 2]->bytes < account->bytes; at = (at - 1) / 2) {
        place_account(self, heap[(at - 1) / 2], at);
    }
    for (size_t child; (child = 2 * at + 1) < self->heap.count; at = child) {
        child += child + 1 < self->heap.count && heap[child + 1]->bytes > heap[child]->bytes;
        if (heap[child]->bytes <= account->bytes) {
            break;
        }
        place_account(self, heap[child], at);
    }
    place_account(self, account, at);
}

static store_account *open_account(response_store *self, const content_hash *sender) {
    store_account *account = map_get(&self->accounts, MAP_KEY(*sender));
    if (!account) {
        account = mem_alloc(1, sizeof *account);
        *account = (store_account){.sender = *sender, .place = self->heap.count};
        TAILQ_INIT(&account->leaves);
        map_put(&self->accounts, MAP_KEY(*sender), account);
        VEC_PUSH(&self->heap, account); /* NOLINT(bugprone-sizeof-expression) */
    }
    return account;
}

static void close_account(response_store *self, store_account *account) {
    store_account *last = self->heap.items[--self->heap.count];
    if (last != account) {
        place_account(self, last, account->place);
        rank_account(self, last);
    }
    map_remove(&self->accounts, MAP_KEY(account->sender));
    free(account);
}

/* The responses. One that is counted is in its account's queue exactly if it has no successor, and is listed then. */

static response_record *look_up(const response_store *self, const content_hash *sender, response_id id) {
    index_key key = {*sender, id};
    return map_get(&self->listed, MAP_KEY(key));
}

static void unlist(response_store *self, response_record *response) {
    index_key key = {response->sender, response->id};
    map_remove(&self->listed, MAP_KEY(key));
    response->is_listed = false;
}

/* A predecessor was mostly last used to make the successor that has just gone, and is then the oldest of all. */
static void enqueue(response_record *leaf) {
    const response_record *oldest = TAILQ_FIRST(&leaf->account->leaves);
    if (oldest && leaf->last_used < oldest->last_used) {
        TAILQ_INSERT_HEAD(&leaf->account->leaves, leaf, link);
    } else {
        TAILQ_INSERT_TAIL(&leaf->account->leaves, leaf, link);
    }
}

/* With it go the predecessors that were only held for its sake. */
static void drop_leaf(response_store *self, response_record *leaf) {
    store_account *account = leaf->account;
    unlist(self, leaf);
    TAILQ_REMOVE(&account->leaves, leaf, link);
    while (leaf && !leaf->is_listed) {
        response_record *previous = leaf->previous;
        account->bytes -= leaf->bytes;
        self->bytes -= leaf->bytes;
        leaf->account = NULL;
        response_record_release(leaf);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the store has its own reference to `previous` */
        leaf = previous && --previous->successors == 0 ? previous : NULL;
    }
    if (leaf) {
        enqueue(leaf);
    }
    account->bytes > 0 ? rank_account(self, account) : close_account(self, account);
}

/* Its predecessors may have gone while it was generated. Their memory is counted again, but their ids stay unknown. */
static void count_chain(response_store *self, store_account *account, response_record *response) {
    for (; response && !response->account; response = response->previous) {
        response->account = account;
        atomic_fetch_add(&response->references, 1);
        account->bytes += response->bytes;
        self->bytes += response->bytes;
        response_record *previous = response->previous;
        if (previous && previous->successors++ == 0 && previous->account) {
            TAILQ_REMOVE(&account->leaves, previous, link);
        }
    }
    rank_account(self, account);
}

/* Of equal users, the one that asks for room gives way. */
static void make_room(response_store *self, const content_hash *sender, size_t limit) {
    while (self->bytes > limit) {
        const store_account *own = map_get(&self->accounts, MAP_KEY(*sender)), *largest = self->heap.items[0];
        drop_leaf(self, TAILQ_FIRST(own && own->bytes == largest->bytes ? &own->leaves : &largest->leaves));
    }
}

response_store *response_store_with_limit(size_t bytes) {
    response_store *self = mem_alloc(1, sizeof *self);
    *self = (response_store){.limit = bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
    return self;
}

response_store *response_store_new(void) {
    return response_store_with_limit(RESPONSE_STORE_MIB * MIB);
}

void response_store_free(response_store *self) {
    if (!self) {
        return;
    }
    make_room(self, &(content_hash){0}, 0);
    map_free(&self->listed);
    map_free(&self->accounts);
    VEC_FREE(&self->heap);
    free(self);
}

size_t response_store_chain_limit(const response_store *self) {
    return self->limit / RESPONSE_CHAIN_SHARE;
}

size_t response_store_bytes(response_store *self) {
    pthread_mutex_lock(&self->lock);
    size_t bytes = self->bytes;
    pthread_mutex_unlock(&self->lock);
    return bytes;
}

void response_store_keep(response_store *self, response_record *response) {
    index_key key = {response->sender, response->id};
    pthread_mutex_lock(&self->lock);
    count_chain(self, open_account(self, &response->sender), response);
    map_put(&self->listed, MAP_KEY(key), response);
    response->is_listed = true;
    response->last_used = ++self->uses;
    enqueue(response);
    make_room(self, &response->sender, self->limit);
    pthread_mutex_unlock(&self->lock);
}

response_record *response_store_find(response_store *self, const content_hash *sender, response_id id) {
    pthread_mutex_lock(&self->lock);
    response_record *found = look_up(self, sender, id);
    if (found) {
        atomic_fetch_add(&found->references, 1);
        found->last_used = ++self->uses;
    }
    if (found && found->successors == 0) {
        TAILQ_REMOVE(&found->account->leaves, found, link);
        enqueue(found);
    }
    pthread_mutex_unlock(&self->lock);
    return found;
}

bool response_store_delete(response_store *self, const content_hash *sender, response_id id) {
    pthread_mutex_lock(&self->lock);
    response_record *found = look_up(self, sender, id);
    bool existed = found != NULL;
    if (found && found->successors > 0) {
        unlist(self, found);
    } else if (found) {
        /* A client that takes back its last turn goes on from the one before. */
        if (found->previous) {
            found->previous->last_used = ++self->uses;
        }
        drop_leaf(self, found);
    }
    pthread_mutex_unlock(&self->lock);
    return existed;
}
