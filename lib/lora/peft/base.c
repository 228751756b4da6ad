#include "lib/lora/peft/base.h"

#include <math.h>
#include <omp.h>
#include <pthread.h>
#include <sys/resource.h>

#include "lib/base/log.h"
#include "lib/checkpoint/slices.h"
#include "lib/lora/peft/low_rank.h"

enum { BLOCK_ROWS = 32, QUANTIZED_READ_BYTES = 16 << 20, MAX_THREADS = 16, THREAD_NICENESS = 5 };

status peft_go_on(const peft_request *request) {
    return request->cancelled && *request->cancelled ? status_fail(STATUS_IO, "the load was cancelled") : STATUS_OK;
}

status peft_blame_base(const peft_request *request, status cause) {
    if (!cause || !request->hides_paths) {
        return cause;
    }
    log_warning("%s", cause->message);
    status_free(cause);
    return status_fail(STATUS_IO, "the model's files have changed or cannot be read; the server's log has the cause");
}

status peft_read_base(const peft_request *request, float *to, size_t stride, tensor_slice slice) {
    TRY(peft_go_on(request));
    return peft_blame_base(request, slice_read(request->base, to, DTYPE_F32, stride, &slice));
}

/* Threads take whole modules in turn. */
typedef struct {
    const peft_request *request;
    char *packed;
    const packed_modules *modules;
    atomic_size_t next;
    atomic_bool failed;
    status *errors; /* [modules] */
} gain_job;

static low_rank_factor factor_of(const char *packed, const packed_tensor *tensor, bool transposed) {
    return (low_rank_factor){packed + tensor->offset, tensor->type, tensor->rows, tensor->columns, transposed};
}

/* Some schemes store a matrix transposed, and reading any of its rows then passes over all of it. Otherwise it is best
 * to read no more than stays in the cache. */
static int32_t rows_per_read(const tensor_spec *base, size_t stride) {
    size_t rows = format_is_quantized(base->stored.format) ? QUANTIZED_READ_BYTES / sizeof(float) / stride : 0;
    return (int32_t)ROUND_UP(MIN_OF(rows + 1, (size_t)base->rows.size), BLOCK_ROWS);
}

/* A table has its outputs as columns, and every other matrix has them as rows. */
static status sum_squares(double *sums, const gain_job *job, const packed_module *module) {
    const tensor_spec *base = &job->request->model->tensors[module->tensor];
    bool embeds = base->use == TENSOR_TABLE;
    low_rank_factor a = factor_of(job->packed, &module->a, embeds), b = factor_of(job->packed, &module->b, embeds);
    low_rank change = low_rank_make(embeds ? &a : &b, embeds ? &b : &a, module->scale);
    int32_t at_once = rows_per_read(base, change.stride);
    float *rows = mem_alloc(at_once * change.stride, sizeof *rows);
    status error = STATUS_OK;
    for (int32_t first = 0; first < change.rows && !error; first += at_once) {
        tensor_slice slice = {.tensor = module->tensor, .first_row = first, .expert = module->expert};
        slice.rows = MIN_OF(at_once, change.rows - first);
        slice.columns = change.columns;
        error = peft_read_base(job->request, rows, change.stride, slice);
        for (int32_t done = 0; done < slice.rows && !error; done += BLOCK_ROWS) {
            low_rank_add_squares(sums, &change, rows + done * change.stride, first + done,
                                 MIN_OF(BLOCK_ROWS, slice.rows - done), embeds);
        }
    }
    free(rows);
    low_rank_free(&change);
    return error;
}

static status refuse_norm(const architecture *model, const packed_module *module, int32_t output, double norm) {
    const tensor_spec *base = &model->tensors[module->tensor];
    const name_prefixes *prefixes = family_prefixes(model->family);
    stored_name name = {.module = tensor_module_name(model, prefixes, base)};
    for (int32_t form = 0; base->experts && !name.of_one_expert; form++) {
        tensor_stored_name(&name, model, prefixes, base, form, module->expert); /* only such modules can have DoRA */
    }
    return status_fail(STATUS_INVALID, "DoRA divides output %d of %s by its norm, which is %g",
                       base->experts ? output : tensor_stored_row(base, output), name.module.text, norm);
}

static status finish_module(const gain_job *job, const packed_module *module) {
    float *gains = (float *)(job->packed + module->gains.offset);
    double *sums = mem_alloc(module->gains.rows, sizeof *sums);
    status error = sum_squares(sums, job, module);
    for (int32_t i = 0; i < module->gains.rows && !error; i++) {
        double norm = sqrt(sums[i]);
        gains[i] = (float)(gains[i] / norm);
        if (!isfinite(norm) || !isfinite(gains[i])) {
            error = refuse_norm(job->request->model, module, i, norm);
        }
    }
    free(sums);
    return error;
}

static void work(gain_job *job) {
    for (size_t index = 0; !job->failed && (index = job->next++) < job->modules->count;) {
        job->errors[index] = finish_module(job, &job->modules->items[index]);
        if (job->errors[index]) {
            job->failed = true;
        }
    }
}

/* On Linux the priority is the thread's own, so the threads that serve requests go first. */
static void *work_politely(void *job) {
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS);
    work(job);
    return NULL;
}

status peft_finish_gains(const peft_request *request, void *packed, const packed_modules *modules) {
    gain_job job = {request, packed, modules, .errors = mem_alloc(modules->count, sizeof(status))};
    pthread_t threads[MAX_THREADS];
    int wanted = MIN_OF(omp_get_num_procs(), MAX_THREADS), started = 0;
    while (started < wanted && pthread_create(&threads[started], NULL, work_politely, &job) == 0) {
        started++;
    }
    while (started > 0) {
        pthread_join(threads[--started], NULL);
    }
    work(&job); /* all of it, if no thread could be started */
    status first = STATUS_OK;
    for (size_t i = modules->count; i-- > 0;) {
        if (job.errors[i]) {
            status_free(first);
            first = job.errors[i];
        }
    }
    free(job.errors);
    return first;
}
