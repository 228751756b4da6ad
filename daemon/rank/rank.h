/* The entry points of the processes that the front starts by running this program again: a rank, and the child that
 * lists the GPUs. They are not for users, and --help leaves them out. main calls these before anything else:
 *
 *     if (rank_is_command(argc, argv)) {
 *         return rank_main(argc, argv);
 *     }
 */
#pragma once

#include <stdbool.h>

bool rank_is_command(int argc, char **argv);
/* Sets up its own log and signals. Returns the exit status. */
int rank_main(int argc, char **argv);
