#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/log.h"
#include "tests/unit/unit.h"

/* What one call writes, after its time. */
static const char *logged(log_level level, const char *message) {
    static char line[256];
    int capture = memfd_create("log", 0), original = dup(STDERR_FILENO);
    ck_assert(capture >= 0 && original >= 0);
    dup2(capture, STDERR_FILENO);
    log_write(level, "%s", message);
    dup2(original, STDERR_FILENO);
    memset(line, 0, sizeof line);
    ck_assert_int_ge(pread(capture, line, sizeof line - 1, 0), 0);
    close(original);
    close(capture);
    return line + strcspn(line, " ");
}

START_TEST(a_message_is_one_line_of_plain_text) {
    log_setup("rank 1", LOG_LEVEL_INFO);
    ck_assert_str_eq(logged(LOG_LEVEL_INFO, "é %s\r\nerror"), " info rank 1: é %s\\x0d\\nerror\n");
    ck_assert_str_eq(logged(LOG_LEVEL_ERROR, "\033[2J\xC2\x9B\u2028\xFF"),
                     " error rank 1: \\x1b[2J\\xc2\\x9b\\xe2\\x80\\xa8\\xff\n");
}

START_TEST(levels_below_the_threshold_are_dropped) {
    log_setup("front", LOG_LEVEL_WARNING);
    ck_assert_str_eq(logged(LOG_LEVEL_INFO, "quiet"), "");
    ck_assert_str_eq(logged(LOG_LEVEL_WARNING, "loud"), " warning front: loud\n");
}

START_TEST(context_keeps_an_errors_code) {
    errno = ENOENT;
    status error = status_context(status_errno("cannot open %s", "a"), "model %d", 7);
    ck_assert_int_eq(error->code, STATUS_NOT_FOUND);
    expect_error(error, "model 7: cannot open a: No such file or directory");
    expect_ok(status_context(STATUS_OK, "unused"));
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("log");
    TCase *tests = tcase_create("log");
    tcase_add_test(tests, a_message_is_one_line_of_plain_text);
    tcase_add_test(tests, levels_below_the_threshold_are_dropped);
    tcase_add_test(tests, context_keeps_an_errors_code);
    suite_add_tcase(suite, tests);
    return suite;
}
