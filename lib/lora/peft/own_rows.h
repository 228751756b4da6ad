/* Works out the rows of the embedding and the head that an adapter has in place of the base's. Whatever PEFT's option
 * was, an end of the model comes to
 *
 *   the file's matrix, or else the base's;   then the trained tokens' rows over it;   then LoRA's term, and DoRA's
 * gains
 *
 * Only the rows that differ from the base's before the last step are kept, with that step applied. The module stays for
 * the other tokens. A new token that the file has no row for gets the mean of the base's rows, as
 * resize_token_embeddings gives it.
 *
 * The object borrows from the request and the file, and belongs to the thread that made it. */
#pragma once

#include "lib/lora/peft.h"
#include "lib/lora/peft/tensors.h"

typedef struct own_rows own_rows;

/* Compares the file with the base, sets the shapes in `vocabulary`, and takes a module out of the selection if no token
 * is left for it. The caller frees `*out`, also after an error. */
MUST_USE status own_rows_plan(own_rows **out, packed_vocabulary *vocabulary, peft_selection *selection,
                              const peft_request *request, const peft_options *options, const peft_tensors *tensors);
/* Whether other weights of the base could give other rows. */
bool own_rows_depend_on_base(const own_rows *self);
/* After packed_create has given `vocabulary` its offsets. */
MUST_USE status own_rows_fill(own_rows *self, char *packed, const packed_vocabulary *vocabulary);
/* Accepts NULL. */
void own_rows_free(own_rows *self);
