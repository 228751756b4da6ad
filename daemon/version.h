/* The release of this program. */
#pragma once

#define LOCKSTEP_VERSION "0.1.0"
