/* Shared by the unit tests. Each test_*.c is a program of its own that defines unit_suite; main.c runs it. */
#pragma once

#include <check.h>
#include <string.h>

#include "lib/base/status.h"

Suite *unit_suite(void);

/* Fails the test, with the error's message, unless `result` is success. */
void unit_expect_ok(status result, const char *file, int line);
/* Fails the test unless `result` is an error whose message holds `fragment`. Frees it. */
void unit_expect_error(status result, const char *fragment, const char *file, int line);

#define expect_ok(call) unit_expect_ok(call, __FILE__, __LINE__)
#define expect_error(call, fragment) unit_expect_error(call, fragment, __FILE__, __LINE__)
