#include "daemon/commands/machine_report.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "daemon/cluster/environment.h"
#include "lib/base/file.h"

#define SHARED_MEMORY "/dev/shm"
/* Labels are padded to this, and further lines of an entry are indented by it. */
#define LABEL "%-16s"

enum {
    LARGEST_FILES = 5,
    LEAST_FREE_MIB = 1024, /* of a GPU; a CUDA context and NCCL take most of that */
    LEAST_DESCRIPTORS = 1024,
    STAT_BLOCK_BYTES = 512,
};

typedef enum { WARNING, FAULT } severity;

typedef struct {
    const config *settings;
    machine_report found;
    gpu_list gpus;
    bool lacks_p2p; /* between some of this node's GPUs in use */
} machine_check;

PRINTF_LIKE(4, 5)
static void advise(machine_check *self, severity level, const char *remedy, const char *format, ...) {
    self->found.faults += level == FAULT;
    printf(LABEL, level == FAULT ? "FAULT" : "warning");
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n" LABEL "%s\n", "  remedy", remedy);
}

static bool uses_gpus(const machine_check *self) {
    return self->found.ranks.backend == BACKEND_CUDA;
}

/* GPUs. */

static void print_versions(const backend_versions *versions) {
    strbuf module = {0};
    status_free(file_read_text(&module, "/sys/module/nvidia/version", 64));
    str release = str_trim(strbuf_view(&module));
    printf(LABEL "%.*s", "NVIDIA driver", STR_ARG(release));
    if (versions->driver) {
        printf("%sfor CUDA %d.%d", release.len ? ", " : "", versions->driver / 1000, versions->driver % 1000 / 10);
    }
    puts(release.len || versions->driver ? "" : "not found");
    strbuf_free(&module);
    if (!versions->runtime) {
        printf(LABEL "not loaded\n" LABEL "not loaded\n", "CUDA runtime", "NCCL");
        return;
    }
    printf(LABEL "%d.%d\n", "CUDA runtime", versions->runtime / 1000, versions->runtime % 1000 / 10);
    printf(LABEL "%d.%d.%d\n", "NCCL", versions->collectives / 10000, versions->collectives / 100 % 100,
           versions->collectives % 100);
}

static void print_gpu(const gpu_list *gpus, int32_t ordinal) {
    const backend_device *gpu = &gpus->devices[ordinal];
    printf(LABEL "%s: %.0f of %.0f MiB free; peer access to", ordinal ? "" : "GPUs", gpu->name, in_mib(gpu->free_bytes),
           in_mib(gpu->total_bytes));
    for (int32_t other = 0; other < gpus->count; other++) {
        if (gpu->peer_access >> other & 1) {
            printf(" %d", other);
        }
    }
    puts(gpu->peer_access ? "" : " none");
}

/* Of the ranks on this node. Replicas exchange nothing, so they need no access to each other's GPUs. */
static void judge_gpus_in_use(machine_check *self) {
    const placement *ranks = &self->found.ranks;
    int32_t count = placement_ranks_per_node(ranks);
    const int32_t *devices = ranks->node_devices;
    int32_t per_replica = placement_world_ranks_per_node(ranks);
    uint64_t partners[BACKEND_MAX_DEVICES] = {0}; /* of each GPU in use: those of its replicas, and itself */
    for (const int32_t *device = devices; device < devices + count; device++) {
        if (*device >= self->gpus.count) {
            advise(self, FAULT, "Correct world.devices, world.tensor_parallel or CUDA_VISIBLE_DEVICES",
                   "the settings need GPU %d, but the last visible one is GPU %d", *device, self->gpus.count - 1);
            self->found.can_form = false;
            return;
        }
        const int32_t *replica = device - (device - devices) % per_replica;
        for (int32_t rank = 0; rank < per_replica; rank++) {
            partners[*device] |= UINT64_C(1) << replica[rank];
        }
    }
    for (int32_t ordinal = 0; ordinal < self->gpus.count; ordinal++) {
        const backend_device *gpu = &self->gpus.devices[ordinal];
        uint64_t others = partners[ordinal] & ~(UINT64_C(1) << ordinal);
        self->lacks_p2p |= others && nvidia_p2p_disabled_by();
        if (partners[ordinal] && gpu->free_bytes < LEAST_FREE_MIB * MIB) {
            advise(self, FAULT, "Stop the process that nvidia-smi shows on it, or choose others with world.devices",
                   "GPU %d has less than %d MiB free", ordinal, LEAST_FREE_MIB);
        }
        if (others & ~gpu->peer_access) {
            self->lacks_p2p = true;
            advise(self, WARNING, "Choose GPUs that `nvidia-smi topo -p2p r` shows as OK with world.devices",
                   "GPU %d cannot reach the memory of all the others in use, which slows collectives", ordinal);
        }
    }
}

/* A driver of an older major version lists no GPU. Whether a GPU needs PTX shows when its rank loads the kernels. */
static void judge_versions(machine_check *self) {
    const backend_versions *versions = &self->gpus.versions;
    if (!nvidia_driver_compiles_ptx(versions)) {
        advise(self, WARNING, "Upgrade the driver, or build with a toolkit that is no newer than it",
               "the driver is for CUDA %d.%d, older than the toolkit's %d.%d, so it runs only GPUs for which the "
               "backend has machine code",
               versions->driver / 1000, versions->driver % 1000 / 10, versions->runtime / 1000,
               versions->runtime % 1000 / 10);
    }
}

/* `unusable` is why no GPU is listed, if none is. */
static void place_ranks(machine_check *self, status unusable) {
    const config *settings = self->settings;
    if (unusable && *self->gpus.sign && settings->world.backend != CONFIG_BACKEND_CPU) {
        advise(self, FAULT, "Do as that says; or set world.backend = cpu, without world.devices",
               "an NVIDIA GPU is installed (%s), but cannot be used: %s", self->gpus.sign, unusable->message);
        return;
    }
    if (unusable && (settings->world.backend == CONFIG_BACKEND_CUDA || settings->world.devices.count)) {
        advise(self, FAULT,
               "Install NVIDIA's driver, CUDA and NCCL, and start a container with --gpus all; or set world.backend = "
               "cpu, without world.devices",
               "the settings ask for a GPU, and none is usable");
        return;
    }
    status error = placement_resolve(&self->found.ranks, settings);
    self->found.can_form = !error;
    if (error) {
        advise(self, FAULT, "Fit the settings of [world] to the GPUs above", "%s", error->message);
        status_free(error);
    } else if (uses_gpus(self)) {
        judge_versions(self);
        judge_gpus_in_use(self);
    }
}

static void check_gpus(machine_check *self) {
    status error = placement_list_gpus(&self->gpus);
    print_versions(&self->gpus.versions);
    if (error) {
        printf(LABEL "none: %s\n", "GPUs", error->message);
        self->gpus.count = 0;
    }
    for (int32_t ordinal = 0; ordinal < self->gpus.count; ordinal++) {
        print_gpu(&self->gpus, ordinal);
    }
    place_ranks(self, error);
    status_free(error);
}

/* Shared memory. */

typedef struct {
    uint64_t bytes;
    uid_t owner;
    char name[NAME_MAX + 1];
} shared_file;

/* `largest` is in falling order, and has one place to spare. */
static void keep_if_large(shared_file *largest, const char *name, const struct stat *facts) {
    shared_file file = {.bytes = (uint64_t)facts->st_blocks * STAT_BLOCK_BYTES, .owner = facts->st_uid};
    snprintf(file.name, sizeof file.name, "%s", name);
    size_t at = LARGEST_FILES;
    for (; at > 0 && largest[at - 1].bytes < file.bytes; at--) {
        largest[at] = largest[at - 1];
    }
    largest[at] = file;
}

static void print_largest_files(void) {
    DIR *folder = opendir(SHARED_MEMORY);
    if (!folder) {
        return;
    }
    shared_file largest[LARGEST_FILES + 1] = {0};
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct stat facts;
        if (fstatat(dirfd(folder), entry->d_name, &facts, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(facts.st_mode)) {
            keep_if_large(largest, entry->d_name, &facts);
        }
    }
    closedir(folder);
    for (const shared_file *file = largest; file < largest + LARGEST_FILES && file->bytes; file++) {
        strbuf quoted = {0}; /* anyone can name a file there */
        json_write_string(&quoted, str_of(file->name));
        printf(LABEL "%.1f MiB in %s of user %u\n", "", in_mib(file->bytes), quoted.ptr, file->owner);
        strbuf_free(&quoted);
    }
}

#define ENLARGE_SHARED_MEMORY                                                                                          \
    "Enlarge it with `mount -o remount,size=SIZE /dev/shm`, or stop the programs that fill it, which may hold files "  \
    "that no longer have a name"

/* NCCL may link such GPUs through host memory that is not in /dev/shm, so only forming the world can show a fault. */
static void judge_room_without_p2p(machine_check *self) {
    const placement *ranks = &self->found.ranks;
    shard_grid grid = placement_grid(ranks);
    status shortage = nvidia_check_shared_bytes(nvidia_free_shared_bytes(SHARED_MEMORY),
                                                placement_ranks_per_node(ranks), grid.stages > 1 && grid.tp_size > 1);
    if (shortage) {
        advise(self, WARNING, ENLARGE_SHARED_MEMORY, "%s", shortage->message);
        status_free(shortage);
    }
}

static void check_shared_memory(machine_check *self) {
    struct statvfs usage;
    printf(LABEL, SHARED_MEMORY);
    if (statvfs(SHARED_MEMORY, &usage)) {
        puts(strerror(errno));
    } else if (!usage.f_blocks) {
        puts("no size limit");
    } else {
        printf("%.1f of %.1f MiB used\n", in_mib((usage.f_blocks - usage.f_bavail) * usage.f_frsize),
               in_mib(usage.f_blocks * usage.f_frsize));
    }
    print_largest_files();
    status error = environment_check_shared_memory(&self->found.ranks, SHARED_MEMORY);
    if (error) {
        advise(self, FAULT, ENLARGE_SHARED_MEMORY, "%s", error->message);
        self->found.can_form = false;
        status_free(error);
    } else if (self->lacks_p2p) {
        judge_room_without_p2p(self);
    }
}

/* Limits. */

static void print_amount(rlim_t amount, rlim_t unit, const char *unit_name) {
    if (amount == RLIM_INFINITY) {
        printf("unlimited");
    } else {
        printf("%llu%s", (unsigned long long)(amount / unit), unit_name);
    }
}

static struct rlimit print_limit(const char *label, int resource, rlim_t unit, const char *unit_name) {
    struct rlimit limit = {0};
    getrlimit(resource, &limit);
    printf(LABEL, label);
    print_amount(limit.rlim_cur, unit, unit_name);
    printf(" (hard limit: ");
    print_amount(limit.rlim_max, unit, unit_name);
    puts(")");
    return limit;
}

static bool may_use_infiniband(void) {
    const char *disabled = getenv("NCCL_IB_DISABLE");
    glob_t adapters = {0};
    bool present = glob("/sys/class/infiniband/*", 0, NULL, &adapters) == 0;
    globfree(&adapters);
    return present && !(disabled && strcmp(disabled, "1") == 0);
}

/* Only registering memory with a network adapter counts against this limit; CUDA's own pinning does not. */
static void check_locked_memory(machine_check *self) {
    struct rlimit limit = print_limit("locked memory", RLIMIT_MEMLOCK, 1024, " KiB");
    if (limit.rlim_cur != RLIM_INFINITY && uses_gpus(self) && self->found.ranks.world_size > 1) {
        advise(self, placement_spans_nodes(&self->found.ranks) && may_use_infiniband() ? FAULT : WARNING,
               "Use `ulimit -l unlimited`, LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 for a container",
               "NCCL needs unlimited locked memory to use InfiniBand or RoCE");
    }
}

/* The front raises its own limit to the hard one. */
static void check_descriptors(machine_check *self) {
    rlim_t most = print_limit("open files", RLIMIT_NOFILE, 1, "").rlim_max;
    int32_t queued = self->settings->server.max_queue;
    const char *remedy =
        "Use `ulimit -n 65536`, LimitNOFILE=65536 under systemd, or --ulimit nofile=65536 for a container";
    if (most < LEAST_DESCRIPTORS) {
        advise(self, FAULT, remedy, "fewer than %d open files leave too little room for ranks and clients",
               LEAST_DESCRIPTORS);
    } else if (most < (rlim_t)queued + LEAST_DESCRIPTORS) {
        advise(self, WARNING, remedy, "open files may run out before server.max_queue (%d) is reached", queued);
    }
}

machine_report machine_report_print(const config *settings) {
    machine_check self = {.settings = settings};
    check_gpus(&self);
    check_shared_memory(&self);
    check_locked_memory(&self);
    check_descriptors(&self);
    return self.found;
}
