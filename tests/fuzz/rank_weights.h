/* Loads a checkpoint as ranks do, but into plain host memory, for the fuzz target `checkpoint`. One thread only. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

/* For both kinds of backend and each rank of a few worlds: a share of the model or its drafter that loads must decode
 * to the numbers that reading the same part of the checkpoint as floats gives, and its padding to zeros. */
void fuzz_check_rank_weights(const checkpoint *source);
