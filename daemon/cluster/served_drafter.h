/* Which drafter the settings ask for, and its files: that of model.drafter, or else the MTP layer in the model's own.
 * It is part of a served_model, which opens it in two steps, so that one that cannot fit is refused before the model's
 * weights are fetched. After that it does not change, and any thread may read it. */
#pragma once

#include "daemon/config/config.h"
#include "lib/checkpoint/checkpoint.h"
#include "lib/hub/hub.h"
#include "lib/text/tokenizer.h"

/* Zeroed without a drafter. */
typedef struct {
    architecture *architecture; /* from config.json, and corrected from the weight files if they are at hand */
    char *folder;               /* on this machine; NULL for an MTP layer */
    bool has_weights;           /* they are at hand */
} served_drafter;

/* What is known of the model before its weights are. */
typedef struct {
    const architecture *architecture;
    const char *folder;
    const tokenizer *tokenizer;
} drafter_target;

/* Blocks while a hub id downloads, with the watcher and `skip_weights` of `like`. The caller closes `out`, also after
 * an error. */
MUST_USE status served_drafter_find(served_drafter *out, const config *settings, const drafter_target *target,
                                    const hub_request *like);
/* In its place, for other weights of a model that has found `source` before. */
void served_drafter_copy(served_drafter *out, const served_drafter *source);
/* Adds it to the model's checkpoint. An MTP layer that only `speculation = auto` asks for is left out if the files lack
 * it, and with a warning if it cannot be used. */
MUST_USE status served_drafter_open(served_drafter *self, const config *settings, checkpoint *target);
void served_drafter_close(served_drafter *self);
