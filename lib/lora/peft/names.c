#include "lib/lora/peft/names.h"

#include <string.h>

enum { QUOTED_BYTES = 200 };

const char *peft_tensor_name(const safetensor *tensor) {
    return tensor->name.ptr + strlen(PEFT_PREFIX);
}

/* Empty for a name without the prefix. */
static str name_in_model(const safetensor *tensor) {
    return str_starts_with(tensor->name, STR(PEFT_PREFIX))
               ? (str){peft_tensor_name(tensor), tensor->name.len - strlen(PEFT_PREFIX)}
               : STR("");
}

status peft_names_init(peft_names *self, const safetensors *file, const architecture *model) {
    *self = (peft_names){.file = file};
    for (size_t i = 0; i < file->count; i++) {
        str name = file->tensors[i].name;
        if (map_get(&self->unclaimed, name)) {
            return status_fail(STATUS_INVALID, "the tensor %.*s is there twice",
                               STR_ARG(str_excerpt(name, QUOTED_BYTES)));
        }
        map_put(&self->unclaimed, name, &file->tensors[i]);
        if (!self->prefixes) {
            self->prefixes = tensor_name_prefixes(model, name_in_model(&file->tensors[i]));
        }
    }
    self->prefixes = self->prefixes ? self->prefixes : family_prefixes(model->family);
    return STATUS_OK;
}

void peft_names_free(peft_names *self) {
    map_free(&self->unclaimed);
    strbuf_free(&self->name);
}

static str stored(peft_names *self, const module_name *module, const char *suffix) {
    strbuf_truncate(&self->name, 0);
    strbuf_printf(&self->name, PEFT_PREFIX "%s.%s", module->text, suffix);
    return strbuf_view(&self->name);
}

bool peft_names_has(peft_names *self, const module_name *module, const char *suffix) {
    return map_get(&self->unclaimed, stored(self, module, suffix));
}

bool peft_names_has_factor(peft_names *self, const module_name *module) {
    return peft_names_has(self, module, "lora_A.weight") || peft_names_has(self, module, "lora_B.weight");
}

const safetensor *peft_names_claim(peft_names *self, const module_name *module, const char *suffix) {
    return map_remove(&self->unclaimed, stored(self, module, suffix));
}

const safetensor *peft_names_stray(const peft_names *self, const architecture *model) {
    for (const safetensor *tensor = self->file->tensors; tensor < self->file->tensors + self->file->count; tensor++) {
        if (map_get(&self->unclaimed, tensor->name) && !tensor_name_is_foreign(model, name_in_model(tensor))) {
            return tensor;
        }
    }
    return NULL;
}
