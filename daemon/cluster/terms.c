#include "daemon/cluster/terms.h"

#include <sodium.h>
#include <string.h>

#include "daemon/cluster/environment.h"
#include "daemon/version.h"

enum { SHOWN_BYTES = 40, FINGERPRINT_BYTES = 16 };

char *terms_describe(const config *settings, const placement *ranks, const assets *model) {
    static const char *const collectives[] = {
        [COLLECTIVES_AUTO] = "auto", [COLLECTIVES_NCCL] = "nccl", [COLLECTIVES_PEER] = "peer"};
    char hex[2 * FINGERPRINT_BYTES + 1] = "";
    if (model) {
        uint8_t fingerprint[CHECKPOINT_FINGERPRINT_BYTES];
        checkpoint_fingerprint(model->checkpoint, fingerprint);
        sodium_bin2hex(hex, sizeof hex, fingerprint, FINGERPRINT_BYTES);
    }
    /* A term with no text is a number. Causes come before what follows from them. */
    const struct {
        const char *name, *text;
        int32_t number;
    } terms[] = {
        {"version", .text = LOCKSTEP_VERSION},
        {"command", .text = model ? "to serve" : "doctor"},
        {"world.nodes", .number = ranks->nodes},
        {"world.backend", .text = backend_name(ranks->backend)},
        {"world.pipeline_parallel", .number = ranks->stages},
        {"world.tensor_parallel", .number = ranks->world_size / ranks->stages},
        {"world.collectives", .text = collectives[settings->world.collectives]},
        {"world.step_timeout_seconds", .number = settings->world.step_timeout_seconds},
        {"use of MPS", .text = environment_under_mps(ranks) ? "on" : "off"},
        {"model.max_context", .number = settings->model.max_context},
        {"model.quantization", .text = settings->model.quantization == CONFIG_PRECISION_FP8 ? "fp8" : "none"},
        {"model.kv_dtype", .text = settings->model.kv_dtype == CONFIG_PRECISION_FP8 ? "fp8" : "auto"},
        {"scheduler.max_sequences", .number = settings->scheduler.max_sequences},
        {"scheduler.max_batch_tokens", .number = settings->scheduler.max_batch_tokens},
        {"scheduler.prefix_cache", .text = settings->scheduler.prefix_cache ? "true" : "false"},
        {"scheduler.speculation",
         .text = settings->scheduler.speculation == CONFIG_SPECULATION_NGRAM ? "ngram" : "off"},
        {"lora.max_rank", .number = settings->lora.max_rank},
        {"lora.memory_mb", .number = settings->lora.memory_mb},
        {"checkpoint's fingerprint (of config.json, model.rope_scaling and the tensors' types)", .text = hex},
    };
    strbuf out = {0};
    for (size_t index = 0; index < COUNT_OF(terms); index++) {
        if (terms[index].text) {
            strbuf_printf(&out, "%s=%s\n", terms[index].name, terms[index].text);
        } else {
            strbuf_printf(&out, "%s=%d\n", terms[index].name, terms[index].number);
        }
    }
    return out.ptr;
}

/* What comes before the separator, or else everything. `rest` moves past it. */
static str take_until(str *rest, char separator) {
    const char *found = memchr(rest->ptr, separator, rest->len);
    str taken = str_slice(*rest, 0, found ? (size_t)(found - rest->ptr) : rest->len);
    *rest = str_slice(*rest, taken.len + (found != NULL), rest->len);
    return taken;
}

status terms_compare(str theirs, str ours) {
    while (ours.len) {
        str their_value = take_until(&theirs, '\n'), our_value = take_until(&ours, '\n');
        str their_name = take_until(&their_value, '='), name = take_until(&our_value, '=');
        their_value = str_equal(their_name, name) ? their_value : STR("not stated");
        if (!str_equal(their_value, our_value)) {
            return status_fail(STATUS_INVALID, "its %.*s is %.*s, but node 0's is %.*s", STR_ARG(name),
                               STR_ARG(str_excerpt(their_value, SHOWN_BYTES)), STR_ARG(our_value));
        }
    }
    return STATUS_OK;
}
