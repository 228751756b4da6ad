/* The program on every node but the first. It serves no HTTP: it joins the front, and runs this node's ranks for it. */
#pragma once

#include "daemon/cluster/placement.h"

/* Returns once the front has ended or is lost, or on SIGTERM or SIGINT, and the ranks are gone. */
MUST_USE status node_serve(const config *settings, const config_sources *sources);
/* The same for `lockstepd doctor`, whose ranks open no model. */
MUST_USE status node_test_collectives(const config *settings, const placement *ranks);
