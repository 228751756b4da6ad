/* sentence-transformers saves its own files beside an adapter, and they may name another pooling than the model's. The
 * ranks pool every request alike, so such an adapter would get other vectors than it was trained to give. Any thread
 * may call this. */
#pragma once

#include "daemon/cluster/served_model.h"
#include "lib/lora/peft.h"

/* Refuses such an adapter. One without those files passes, and so does any for a model that gives no embeddings. */
MUST_USE status pooling_check(const peft_request *request, const served_model *model);
