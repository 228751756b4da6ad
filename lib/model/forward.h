/* The forward pass, written once for every backend and family. It keeps the residual, the norms and the sums over
 * ranks, and leaves the rest to the blocks. Only the thread that submits steps calls these. */
#pragma once

#include "lib/model/network.h"

/* A backend_pass over a network: from the batch's tokens, or the rows of the stage before, to its outputs' results and
 * its embeddings, or the rows of the stage after. */
status forward_pass(void *context);
/* The operation with which the last stage's pass ends. */
sample_op forward_sample_op(const network *net);
