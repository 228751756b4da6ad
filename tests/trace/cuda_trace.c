/* Loaded by the CUDA driver through CUDA_INJECTION64_PATH. Writes a process's allocations, copies, memsets and kernels,
 * those of libraries and graphs included, to CUDA_TRACE_FOLDER/PID as lines of "NANOSECONDS KIND DETAIL". The times are
 * those of the real-time clock, and the lines are in no order. */
#include <cupti.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER_BYTES = 8 << 20, PATH_BYTES = 4096 };

static FILE *trace;
static uint64_t clock_offset_ns;

static void note(uint64_t time_ns, const char *kind, const char *detail) {
    fprintf(trace, "%lu %s %s\n", time_ns + clock_offset_ns, kind, detail);
}

static void note_call(void *context, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    (void)context, (void)domain, (void)id;
    const CUpti_CallbackData *call = data;
    uint64_t now_ns = 0;
    if (call->callbackSite == CUPTI_API_ENTER) {
        cuptiGetTimestamp(&now_ns);
        note(now_ns, "allocation", call->functionName);
    }
}

static void watch_allocators(CUpti_SubscriberHandle subscriber, CUpti_CallbackDomain domain, CUpti_CallbackId count) {
    static const char *const PREFIXES[] = {"cuMemAlloc", "cuMemCreate",   "cuMemHostAlloc",  "cuMemHostRegister",
                                           "cudaMalloc", "cudaHostAlloc", "cudaHostRegister"};
    for (CUpti_CallbackId id = 1; id < count; id++) {
        const char *name = NULL;
        bool is_named = cuptiGetCallbackName(domain, id, &name) == CUPTI_SUCCESS && name;
        for (size_t i = 0; is_named && i < sizeof PREFIXES / sizeof *PREFIXES; i++) {
            if (strncmp(name, PREFIXES[i], strlen(PREFIXES[i])) == 0) {
                cuptiEnableCallback(1, subscriber, domain, id);
            }
        }
    }
}

/* Newer versions of a record keep these fields where they are. */
static void note_activity(const CUpti_Activity *record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        const CUpti_ActivityKernel9 *kernel = (const void *)record;
        note(kernel->start, "kernel", kernel->name);
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const CUpti_ActivityMemcpy5 *copy = (const void *)record;
        note(copy->start, "copy", copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD ? "upload" : "other");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
        note(((const CUpti_ActivityMemcpyPtoP4 *)record)->start, "copy", "peer");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        note(((const CUpti_ActivityMemset4 *)record)->start, "memset", "-");
    }
}

static void lend_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = BUFFER_BYTES;
    *most_records = 0;
}

static void read_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t used_bytes) {
    (void)context, (void)stream, (void)bytes;
    for (CUpti_Activity *record = NULL; cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS;) {
        note_activity(record);
    }
    free(buffer);
}

static void finish(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fflush(trace);
}

__attribute__((visibility("default"))) int InitializeInjection(void);

int InitializeInjection(void) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/%d", getenv("CUDA_TRACE_FOLDER"), getpid());
    trace = fopen(path, "w");
    CUpti_SubscriberHandle subscriber;
    if (!trace || cuptiSubscribe(&subscriber, note_call, NULL) != CUPTI_SUCCESS) {
        return 0;
    }
    watch_allocators(subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_SIZE);
    watch_allocators(subscriber, CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_SIZE);
    cuptiActivityRegisterCallbacks(lend_buffer, read_buffer);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY2);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);

    struct timespec now;
    uint64_t cupti_ns = 0;
    cuptiGetTimestamp(&cupti_ns);
    clock_gettime(CLOCK_REALTIME, &now);
    clock_offset_ns = (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec - cupti_ns;
    return atexit(finish) == 0;
}
