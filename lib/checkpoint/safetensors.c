#include "lib/checkpoint/safetensors.h"

#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/json.h"

enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000, /* the format's own limit */
    MAX_HEADER_VALUES = 1 << 21,  /* 8 or 9 for each tensor */
    BUFFER_BYTES = 256 << 10,     /* stays in a core's cache */
    SKIP_BYTES = 16 << 10,        /* a gap between rows that costs more to copy than a system call does */
    QUOTED_BYTES = 200,
};

static const struct {
    const char *name;
    dtype type;
} readable_types[] = {{"F32", DTYPE_F32}, {"BF16", DTYPE_BF16}, {"F16", DTYPE_F16}, {"F8_E4M3", DTYPE_F8}};

/* These hold packed codes, zero points, exponents and indices, whose meaning a quantization scheme gives. */
static const struct {
    const char *name;
    int32_t bytes;
} raw_types[] = {{"U8", 1}, {"I8", 1}, {"F8_E8M0", 1}, {"I32", 4}, {"I64", 8}};

/* What else ends up under a safetensors name, by its first bytes. */
static const struct {
    const char *start, *complaint;
} impostors[] = {
    {GIT_LFS_POINTER_START, GIT_LFS_POINTER_ADVICE},
    {"GGUF", "is a GGUF file, which is not supported; use the model's safetensors release"},
    {"PK\x03\x04", "is a PyTorch or zip archive, not a safetensors file"},
    {"<!", "is a web page, not a safetensors file; download it again"},
};

status safetensors_read_bytes(const safetensors *file, void *to, size_t bytes, int64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file->descriptor, (char *)to + done, bytes - done, offset + (off_t)done);
        if (got > 0) {
            done += (size_t)got;
        } else if (got == 0) {
            return status_fail(STATUS_IO, "%s was truncated while it was being read", file->path);
        } else if (errno != EINTR) {
            return status_errno("cannot read %s", file->path);
        }
    }
    return STATUS_OK;
}

static status truncated(const safetensors *file, int64_t file_bytes, int64_t needed) {
    return status_fail(STATUS_INVALID,
                       "%s is truncated: it has %" PRId64 " bytes and needs at least %" PRId64 "; download it again",
                       file->path, file_bytes, needed);
}

static status read_header_length(const safetensors *file, int64_t file_bytes, int64_t *header_bytes) {
    union {
        uint64_t length;
        char bytes[32];
    } start = {0};
    str seen = {start.bytes, MIN_OF(sizeof start.bytes, (size_t)file_bytes)};
    TRY(safetensors_read_bytes(file, start.bytes, seen.len, 0));
    uint64_t length = le64toh(start.length);
    if (length > MAX_HEADER_BYTES || (seen.len > LENGTH_BYTES && start.bytes[LENGTH_BYTES] != '{')) {
        const char *complaint = "is not a safetensors file: it does not start with a header";
        for (size_t i = 0; i < COUNT_OF(impostors); i++) {
            complaint = str_starts_with(seen, str_of(impostors[i].start)) ? impostors[i].complaint : complaint;
        }
        return status_fail(STATUS_INVALID, "%s %s", file->path, complaint);
    }
    *header_bytes = (int64_t)length;
    int64_t needed = LENGTH_BYTES + *header_bytes;
    return needed > file_bytes ? truncated(file, file_bytes, needed) : STATUS_OK;
}

/* A list of at most `max_count` sizes, each small enough that adding two cannot overflow. */
static bool is_size_list(const json *list, size_t max_count) {
    if (!json_is(list, JSON_ARRAY) || list->count > max_count) {
        return false;
    }
    JSON_EACH (item, list) {
        if (item->type != JSON_INTEGER || item->integer < 0 || item->integer > INT64_MAX / 2) {
            return false;
        }
    }
    return true;
}

static bool shape_fills_bytes(const safetensor *tensor) {
    int64_t bytes = tensor->element_bytes;
    for (int32_t i = 0; i < tensor->dimensions; i++) {
        if (__builtin_mul_overflow(bytes, tensor->shape[i], &bytes)) {
            return false;
        }
    }
    return bytes == tensor->bytes;
}

static status parse_tensor(safetensor *tensor, const json *entry, int64_t data_start) {
    const json *type = json_get(entry, "dtype"), *shape = json_get(entry, "shape");
    const json *offsets = json_get(entry, "data_offsets");
    if (!json_is(type, JSON_STRING) || !is_size_list(shape, SAFETENSORS_MAX_DIMENSIONS) || !is_size_list(offsets, 2) ||
        offsets->count != 2 || offsets->items[0].integer > offsets->items[1].integer) {
        return status_fail(STATUS_INVALID, "its dtype, shape or data_offsets is missing or malformed");
    }
    tensor->type_name = type->text;
    tensor->offset = data_start + offsets->items[0].integer;
    tensor->bytes = offsets->items[1].integer - offsets->items[0].integer;
    JSON_EACH (size, shape) {
        tensor->shape[tensor->dimensions++] = size->integer;
    }
    for (size_t i = 0; i < COUNT_OF(readable_types); i++) {
        if (str_is(type->text, readable_types[i].name)) {
            tensor->readable = true;
            tensor->type = readable_types[i].type;
            tensor->element_bytes = (int32_t)dtype_size(tensor->type);
        }
    }
    for (size_t i = 0; i < COUNT_OF(raw_types); i++) {
        tensor->element_bytes = str_is(type->text, raw_types[i].name) ? raw_types[i].bytes : tensor->element_bytes;
    }
    if (tensor->element_bytes && !shape_fills_bytes(tensor)) {
        return status_fail(STATUS_INVALID, "its shape does not match its %" PRId64 " bytes", tensor->bytes);
    }
    return STATUS_OK;
}

static int compare_position(const void *left, const void *right) {
    const safetensor *a = left, *b = right;
    int64_t difference = a->offset != b->offset ? a->offset - b->offset : a->bytes - b->bytes;
    return (difference > 0) - (difference < 0);
}

static status check_layout(safetensors *file, int64_t data_start, int64_t file_bytes) {
    qsort(file->tensors, file->count, sizeof *file->tensors, compare_position);
    int64_t end = data_start;
    for (size_t i = 0; i < file->count; i++) {
        const safetensor *tensor = &file->tensors[i];
        if (tensor->offset != end) {
            return status_fail(STATUS_INVALID, "%s is damaged: tensor %.*s does not start where the one before it ends",
                               file->path, STR_ARG(str_excerpt(tensor->name, QUOTED_BYTES)));
        }
        end += tensor->bytes;
    }
    if (end < file_bytes) {
        return status_fail(STATUS_INVALID, "%s is damaged: %" PRId64 " bytes follow its last tensor", file->path,
                           file_bytes - end);
    }
    return end > file_bytes ? truncated(file, file_bytes, end) : STATUS_OK;
}

static status parse_header(safetensors *file, const json **header, int64_t header_bytes) {
    char *text = mem_alloc((size_t)header_bytes, 1);
    status error = safetensors_read_bytes(file, text, (size_t)header_bytes, LENGTH_BYTES);
    if (!error) {
        error = json_parse(header, &file->pool, (str){text, (size_t)header_bytes}, MAX_HEADER_VALUES);
        error = status_context(error, "%s has a bad header", file->path);
    }
    free(text);
    return error;
}

static status load(safetensors *file) {
    struct stat info;
    if (fstat(file->descriptor, &info) != 0) {
        return status_errno("cannot open %s", file->path);
    }
    if (!S_ISREG(info.st_mode)) {
        return status_fail(STATUS_INVALID, "%s is not a regular file", file->path);
    }
    file->bytes = info.st_size;
    int64_t header_bytes = 0;
    const json *header = NULL;
    TRY(read_header_length(file, info.st_size, &header_bytes));
    TRY(parse_header(file, &header, header_bytes));
    assert(json_is(header, JSON_OBJECT));
    int64_t data_start = LENGTH_BYTES + header_bytes;
    file->tensors = arena_alloc(&file->pool, header->count, sizeof *file->tensors);
    JSON_EACH (entry, header) {
        if (!str_is(entry->key, "__metadata__")) {
            safetensor *tensor = &file->tensors[file->count++];
            *tensor = (safetensor){.file = file, .name = entry->key};
            TRY(status_context(parse_tensor(tensor, entry, data_start), "%s: tensor %.*s", file->path,
                               STR_ARG(str_excerpt(entry->key, QUOTED_BYTES))));
        }
    }
    return check_layout(file, data_start, info.st_size);
}

status safetensors_open(safetensors **out, const char *path) {
    /* Without O_NONBLOCK, a named pipe would hang here. */
    return safetensors_adopt(out, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), path);
}

status safetensors_adopt(safetensors **out, int descriptor, const char *path) {
    *out = NULL;
    if (descriptor < 0) {
        return status_errno("cannot open %s", path);
    }
    safetensors *file = mem_alloc(1, sizeof *file);
    file->path = arena_format(&file->pool, "%s", path);
    file->descriptor = descriptor;
    status error = load(file);
    if (error) {
        safetensors_close(file);
    }
    *out = error ? NULL : file;
    return error;
}

void safetensors_close(safetensors *file) {
    if (!file) {
        return;
    }
    close(file->descriptor);
    arena_free(&file->pool);
    free(file);
}

static void print_shape(strbuf *out, const int64_t *shape, int32_t dimensions) {
    strbuf_add_char(out, '[');
    for (int32_t i = 0; i < dimensions; i++) {
        strbuf_printf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    strbuf_add_char(out, ']');
}

int64_t safetensor_rows(const safetensor *tensor) {
    return tensor->dimensions ? tensor->shape[0] : 1;
}

safetensor safetensor_at(const safetensor *tensor, int64_t index) {
    assert(tensor->dimensions > 0 && index >= 0 && index < tensor->shape[0]);
    safetensor part = *tensor;
    part.bytes /= tensor->shape[0];
    part.offset += index * part.bytes;
    part.shape[--part.dimensions] = 0;
    memcpy(part.shape, tensor->shape + 1, (size_t)part.dimensions * sizeof *part.shape);
    return part;
}

bool safetensor_is(const safetensor *tensor, const char *type_name) {
    return str_is(tensor->type_name, type_name);
}

status safetensor_expect_type(const safetensor *tensor, const char *type_name) {
    if (!safetensor_is(tensor, type_name)) {
        return status_fail(STATUS_UNSUPPORTED, "%s: %s is stored as %.*s, but its quantization scheme calls for %s",
                           tensor->file->path, tensor->name.ptr, STR_ARG(str_excerpt(tensor->type_name, QUOTED_BYTES)),
                           type_name);
    }
    return STATUS_OK;
}

status safetensor_expect_wide(const safetensor *tensor) {
    if (!tensor->readable || tensor->type == DTYPE_F8) {
        return status_fail(STATUS_UNSUPPORTED, "%s: %s is stored as %.*s; only BF16, F16 and F32 are supported",
                           tensor->file->path, tensor->name.ptr, STR_ARG(str_excerpt(tensor->type_name, QUOTED_BYTES)));
    }
    return STATUS_OK;
}

status safetensor_expect_sizes(const safetensor *tensor, const int64_t *shape, int32_t dimensions) {
    if (tensor->dimensions == dimensions && memcmp(tensor->shape, shape, (size_t)dimensions * sizeof *shape) == 0) {
        return STATUS_OK;
    }
    strbuf shapes = {0};
    print_shape(&shapes, tensor->shape, tensor->dimensions);
    strbuf_add(&shapes, STR(", but the configuration calls for "));
    print_shape(&shapes, shape, dimensions);
    status error = status_fail(STATUS_INVALID, "%s: %s has shape %s", tensor->file->path, tensor->name.ptr, shapes.ptr);
    strbuf_free(&shapes);
    return error;
}

status safetensor_expect_shape(const safetensor *tensor, int64_t rows, int64_t columns) {
    return safetensor_expect_sizes(tensor, (int64_t[]){rows, columns}, columns ? 2 : 1);
}

status safetensor_expect(const safetensor *tensor, int64_t rows, int64_t columns) {
    TRY(safetensor_expect_wide(tensor));
    return safetensor_expect_shape(tensor, rows, columns);
}

/* Where a slice's rows go. */
typedef struct {
    char *start;
    size_t pitch;
    bool converts; /* to `type` */
    dtype type;
} destination;

/* A slice in bytes. */
typedef struct {
    const safetensor *tensor;
    int64_t offset;
    size_t rows, columns;
    size_t row_bytes, file_pitch;
} transfer;

static status read_through_buffer(const transfer *job, destination to) {
    bool skip_gaps = job->file_pitch - job->row_bytes >= SKIP_BYTES;
    size_t batch = skip_gaps ? 1 : MIN_OF(job->rows, DIVIDE_UP(BUFFER_BYTES, job->file_pitch));
    char *buffer = mem_resize(NULL, batch, job->file_pitch);
    status error = STATUS_OK;
    for (size_t first = 0; first < job->rows && !error; first += batch) {
        size_t rows = MIN_OF(batch, job->rows - first);
        error = safetensors_read_bytes(job->tensor->file, buffer, (rows - 1) * job->file_pitch + job->row_bytes,
                                       job->offset + (int64_t)(first * job->file_pitch));
        for (size_t row = 0; row < rows && !error; row++) {
            char *line = to.start + (first + row) * to.pitch;
            if (to.converts) {
                dtype_convert(line, to.type, buffer + row * job->file_pitch, job->tensor->type, job->columns);
            } else {
                memcpy(line, buffer + row * job->file_pitch, job->row_bytes);
            }
        }
    }
    free(buffer);
    return error;
}

static status read_slice(const safetensor *tensor, destination to, safetensor_slice slice) {
    assert(slice.first_row >= 0 && slice.rows >= 0 && slice.first_row + slice.rows <= safetensor_rows(tensor));
    if (slice.rows == 0 || slice.columns == 0) {
        return STATUS_OK;
    }
    int64_t size = tensor->element_bytes, pitch = tensor->bytes / safetensor_rows(tensor);
    assert(size && slice.first_column >= 0 && slice.columns > 0 &&
           (slice.first_column + slice.columns) * size <= pitch);
    transfer job = {
        .tensor = tensor,
        .offset = tensor->offset + slice.first_row * pitch + slice.first_column * size,
        .rows = (size_t)slice.rows,
        .columns = (size_t)slice.columns,
        .row_bytes = (size_t)(slice.columns * size),
        .file_pitch = (size_t)pitch,
    };
    if (!to.converts && job.row_bytes == job.file_pitch && to.pitch == job.file_pitch) {
        return safetensors_read_bytes(tensor->file, to.start, job.rows * job.row_bytes, job.offset);
    }
    return read_through_buffer(&job, to);
}

status safetensor_read(const safetensor *tensor, void *to, dtype type, size_t stride, safetensor_slice slice) {
    return read_slice(tensor, (destination){to, stride * dtype_size(type), type != tensor->type, type}, slice);
}

status safetensor_read_raw(const safetensor *tensor, void *to, size_t pitch, safetensor_slice slice) {
    return read_slice(tensor, (destination){.start = to, .pitch = pitch}, slice);
}
