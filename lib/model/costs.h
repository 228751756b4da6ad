/* What a step costs, as the scheduler is told: estimates from a model's shapes and a device's nominal speeds. They
 * follow from the whole model, so every rank gets the same figures. A token waits for all stages of a pipeline, so only
 * the `tp_size` ranks of one stage share a step's time. Pure: any thread may call these. */
#pragma once

#include "lib/model/budget.h"

/* Sets paced_rows, attention_parity and wave_rows, for lib/sched/pacing.h. It reads max_context. */
void costs_choose_pace(plan_limits *out, const architecture *model, int32_t tp_size, backend_kind kind,
                       const engine_settings *settings);
/* In microseconds: a step that decodes, or for a drafter one pass that drafts. */
plan_cost costs_of_pass(const architecture *model, int32_t tp_size, backend_kind kind, const engine_settings *settings,
                        int32_t max_context);
