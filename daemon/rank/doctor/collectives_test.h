/* What a rank does for `lockstepd doctor` in place of opening a model: it checks and times each collective. The
 * collectives under test may be faulty, so the ranks exchange their results over the host's all-gather instead. It
 * runs on the step thread. */
#pragma once

#include "lib/base/str.h"
#include "lib/model/model.h"

/* Receives the context of the backend's host, and one line of the report. Only the world's first rank calls it. */
typedef void report_line_writer(void *context, str line);

/* Collective. It opens and closes the backend, and fails, once the report is complete, on each rank that got a wrong
 * result. */
MUST_USE status collectives_test_run(const model_options *options, report_line_writer *write_line);
