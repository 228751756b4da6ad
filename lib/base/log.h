/* The process's log, on standard error. Any thread may write; log_setup is called before threads start. Control
 * characters in a message are escaped, so that one call is always one line. */
#pragma once

#include "lib/base/status.h"

typedef enum { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR } log_level;

/* `source` names the process in each line, such as "front" or "rank 1". It is copied. */
void log_setup(const char *source, log_level threshold);
void log_write(log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
