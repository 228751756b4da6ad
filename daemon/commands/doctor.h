/* `lockstepd doctor`: reports on this machine, then forms the configured world and has it test its collectives. */
#pragma once

#include "daemon/config/config.h"

/* Prints to standard output, and fails if it found a fault. It reads nothing of the model or its adapters. */
MUST_USE status doctor_run(const config *settings);
