#include "lib/backend/cpu/machine.h"

#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

typedef struct {
    double cores, total_bytes, free_bytes;
} allowance;

/* What follows `key` on the first line that holds it, for the caller to free. NULL if there is no such file or line. */
static char *read_field(const char *folder, const char *name, const char *key) {
    char *path = str_format("%s/%s", folder, name);
    strbuf text = {0};
    status_free(file_read_text(&text, path, MIB));
    const char *found = text.len ? strstr(text.ptr, key) : NULL;
    char *field = NULL;
    if (found) {
        found += strlen(key);
        field = str_copy((str){found, strcspn(found, "\n")});
    }
    strbuf_free(&text);
    free(path);
    return field;
}

/* NaN, which fmin ignores, if it is absent or says "no limit" as "max" or -1. */
static double read_number(const char *folder, const char *name, const char *key) {
    char *field = read_field(folder, name, key);
    if (!field) {
        return NAN;
    }
    char *end;
    double number = strtod(field, &end);
    bool valid = end != field && number >= 0;
    free(field);
    return valid ? number : NAN;
}

/* Usage counts the page cache, which the kernel gives back on demand. */
static void limit_memory(allowance *limits, double limit, double usage, double cached) {
    limits->total_bytes = fmin(limits->total_bytes, limit);
    limits->free_bytes = fmin(limits->free_bytes, limit - fmax(usage - fmax(cached, 0), 0));
}

static void apply_unified(allowance *limits, const char *group) {
    limits->cores = fmin(limits->cores, read_number(group, "cpu.max", "") / read_number(group, "cpu.max", " "));
    limit_memory(limits, read_number(group, "memory.max", ""), read_number(group, "memory.current", ""),
                 read_number(group, "memory.stat", "\nactive_file ") +
                     read_number(group, "memory.stat", "\ninactive_file "));
}

static void apply_legacy_cpu(allowance *limits, const char *group) {
    limits->cores =
        fmin(limits->cores, read_number(group, "cpu.cfs_quota_us", "") / read_number(group, "cpu.cfs_period_us", ""));
}

static void apply_legacy_memory(allowance *limits, const char *group) {
    limit_memory(limits, read_number(group, "memory.limit_in_bytes", ""),
                 read_number(group, "memory.usage_in_bytes", ""),
                 read_number(group, "memory.stat", "total_active_file ") +
                     read_number(group, "memory.stat", "total_inactive_file "));
}

static const struct {
    const char *key; /* before the group's path in /proc/self/cgroup */
    const char *mount;
    void (*apply)(allowance *limits, const char *group);
} HIERARCHIES[] = {
    {"0::", "", apply_unified},
    {":cpu,cpuacct:", "/cpu", apply_legacy_cpu},
    {":cpu:", "/cpu", apply_legacy_cpu},
    {":memory:", "/memory", apply_legacy_memory},
};

/* A group is bound by each of its ancestors too. */
static void apply_control_groups(allowance *limits, const char *root) {
    for (size_t i = 0; i < COUNT_OF(HIERARCHIES); i++) {
        char *path = read_field(root, "proc/self/cgroup", HIERARCHIES[i].key);
        for (char *cut = path; cut;) {
            char *group = str_format("%s/sys/fs/cgroup%s%s", root, HIERARCHIES[i].mount, path);
            HIERARCHIES[i].apply(limits, group);
            free(group);
            cut = strrchr(path, '/');
            if (cut) {
                *cut = '\0';
            }
        }
        free(path);
    }
}

int32_t machine_core_count(const char *root) {
    allowance limits = {.cores = omp_get_num_procs()};
    apply_control_groups(&limits, root);
    return (int32_t)fmax(1, round(limits.cores));
}

status machine_describe(backend_device *out, const char *root) {
    allowance limits = {.total_bytes = 1024 * read_number(root, "proc/meminfo", "MemTotal:"),
                        .free_bytes = 1024 * read_number(root, "proc/meminfo", "MemAvailable:")};
    if (isnan(limits.total_bytes + limits.free_bytes)) {
        return status_fail(STATUS_IO, "cannot read MemTotal and MemAvailable from %s/proc/meminfo", root);
    }
    apply_control_groups(&limits, root);
    *out =
        (backend_device){.total_bytes = (size_t)limits.total_bytes, .free_bytes = (size_t)fmax(limits.free_bytes, 0)};
    char *model = read_field(root, "proc/cpuinfo", "model name\t: ");
    snprintf(out->name, sizeof out->name, "%s", model ? model : "CPU");
    free(model);
    return STATUS_OK;
}
