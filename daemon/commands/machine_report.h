/* The report on this machine with which `lockstepd doctor` begins, on standard output. It changes nothing. */
#pragma once

#include "daemon/cluster/placement.h"

typedef struct {
    placement ranks; /* zeroed if they could not be placed */
    bool can_form;
    int32_t faults; /* each was printed with its remedy */
} machine_report;

machine_report machine_report_print(const config *settings);
