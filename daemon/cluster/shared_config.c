#include "daemon/cluster/shared_config.h"

#include <sodium.h>
#include <string.h>

#include "daemon/cluster/environment.h"
#include "daemon/version.h"

enum { SHOWN_BYTES = 40, FINGERPRINT_BYTES = 16 };

#define FIRST_MODEL_LINE "drafter="

char *shared_config_describe(const config *settings, const placement *ranks, const served_model *model) {
    char hex[2 * FINGERPRINT_BYTES + 1] = "";
    if (model) {
        uint8_t fingerprint[CHECKPOINT_FINGERPRINT_BYTES];
        checkpoint_fingerprint(model->checkpoint, fingerprint);
        sodium_bin2hex(hex, sizeof hex, fingerprint, FINGERPRINT_BYTES);
    }
    /* Only the first difference is reported, so a setting comes before the values that are derived from it. */
    strbuf out = {0};
    strbuf_printf(&out, "version=%s\n", LOCKSTEP_VERSION);
    strbuf_printf(&out, "command=%s\n", model ? "to serve" : "doctor");
    strbuf_printf(&out, "world.nodes=%d\n", ranks->nodes);
    strbuf_printf(&out, "world.replicas=%d\n", ranks->replicas);
    strbuf_printf(&out, "world.backend=%s\n", backend_name(ranks->backend));
    config_write_shared(&out, settings);
    strbuf_printf(&out, "world.tensor_parallel=%d\n", ranks->world_size / ranks->stages);
    strbuf_printf(&out, "use of MPS=%s\n", environment_under_mps(ranks) ? "on" : "off");
    const architecture *drafter = model ? model->drafter.architecture : NULL;
    strbuf_printf(&out, FIRST_MODEL_LINE "%s\n",
                  drafter_kind_name(drafter ? drafter->spec.drafter.kind : DRAFTER_NONE));
    strbuf_printf(
        &out,
        "checkpoint's fingerprint (of config.json, model.rope_scaling, the pooling and the tensors' types%s)=%s\n",
        drafter ? ", also the drafter's" : "", hex);
    return out.ptr;
}

str shared_config_without_model(str described) {
    str mark = STR("\n" FIRST_MODEL_LINE);
    const char *found = memmem(described.ptr, described.len, mark.ptr, mark.len);
    return str_slice(described, 0, found ? (size_t)(found + 1 - described.ptr) : described.len);
}

/* What comes before the separator, or else everything. `rest` moves past it. */
static str take_until(str *rest, char separator) {
    const char *found = memchr(rest->ptr, separator, rest->len);
    str taken = str_slice(*rest, 0, found ? (size_t)(found - rest->ptr) : rest->len);
    *rest = str_slice(*rest, taken.len + (found != NULL), rest->len);
    return taken;
}

status shared_config_compare(str theirs, str ours) {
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
