#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/cluster/process_state.h"
#include "tests/unit/unit.h"

START_TEST(a_process_is_exiting_from_its_death_until_it_is_waited_for) {
    prctl(PR_SET_NAME, ") 4 4 4 4 4 4 4"); /* which the child inherits, and which looks like the fields after it */
    pid_t child = fork();
    if (child == 0) {
        pause();
        _exit(0);
    }
    ck_assert(!process_is_exiting(child));
    kill(child, SIGKILL);
    siginfo_t info;
    ck_assert_int_eq(waitid(P_PID, child, &info, WEXITED | WNOWAIT), 0);
    ck_assert(process_is_exiting(child));
    ck_assert_int_eq(waitpid(child, NULL, 0), child);
    ck_assert(!process_is_exiting(child));
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("process state");
    TCase *tests = tcase_create("exit");
    tcase_add_test(tests, a_process_is_exiting_from_its_death_until_it_is_waited_for);
    suite_add_tcase(suite, tests);
    return suite;
}
