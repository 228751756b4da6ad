/* The end of a layer that is `scaled`, as Gemma 4's are. It takes the place of the reduce after the feed-forward block,
 * and its tensors have that block's last slots. The rules of block.h apply. */
#pragma once

#include "lib/model/blocks/block.h"

/* `slots` and `block` are the feed-forward block's. */
void layer_end_declare(tensor_spec *slots, const model_spec *model, const block_spec *block);
/* The block has left this rank's term in the buffer `partial`, and with normed branches that of its experts in
 * `branch`. Every rank has the whole residual, before and afterwards. Collective. */
MUST_USE status layer_end_run(const network *net, int32_t layer);
