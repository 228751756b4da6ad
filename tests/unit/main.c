#include <stdlib.h>

#include "tests/unit/unit.h"

void unit_expect_ok(status result, const char *file, int line) {
    ck_assert_msg(!result, "%s:%d: %s", file, line, result->message);
}

void unit_expect_error(status result, const char *fragment, const char *file, int line) {
    ck_assert_msg(result, "%s:%d: no error; expected \"%s\"", file, line, fragment);
    ck_assert_msg(strstr(result->message, fragment), "%s:%d: \"%s\" lacks \"%s\"", file, line, result->message,
                  fragment);
    status_free(result);
}

int main(void) {
    SRunner *runner = srunner_create(unit_suite());
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
