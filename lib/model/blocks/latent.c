#include "lib/model/blocks/block.h"

const block_type latent_block = {0};
