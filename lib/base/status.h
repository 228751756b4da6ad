/* The one result type. NULL is success; anything else is an error that the receiver owns, and must return, pass to
 * status_context or release with status_free. Any thread may use these. */
#pragma once

typedef enum {
    STATUS_INVALID = 1, /* malformed input */
    STATUS_UNSUPPORTED, /* well-formed input that asks for something not implemented */
    STATUS_LIMIT,       /* input past a stated bound, or too little memory or disk */
    STATUS_NOT_FOUND,
    STATUS_IO,
    STATUS_DEVICE,
} status_code;

typedef struct status_error {
    status_code code;
    char message[]; /* NUL-terminated, without a final newline */
} status_error;

typedef status_error *status;

#define STATUS_OK ((status)0)
#define MUST_USE __attribute__((warn_unused_result))
#define PRINTF_LIKE(format_index, first_argument) __attribute__((format(printf, format_index, first_argument)))

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        status try_status = (call);                                                                                    \
        if (try_status) {                                                                                              \
            return try_status;                                                                                         \
        }                                                                                                              \
    } while (0)

MUST_USE __attribute__((returns_nonnull)) status status_fail(status_code code, const char *format, ...)
    PRINTF_LIKE(2, 3);

/* "<format>: <strerror(errno)>", as STATUS_NOT_FOUND for ENOENT and STATUS_IO otherwise. */
MUST_USE __attribute__((returns_nonnull)) status status_errno(const char *format, ...) PRINTF_LIKE(1, 2);

/* Consumes `cause` and returns "<format>: <its message>" with the same code. Success passes through. */
MUST_USE status status_context(status cause, const char *format, ...) PRINTF_LIKE(2, 3);

void status_free(status error);
