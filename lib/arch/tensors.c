#include "lib/arch/tensors.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

static size_t bytes_for(int32_t tensor_count) {
    return sizeof(architecture) + (size_t)tensor_count * sizeof(tensor_spec);
}

/* NULL unless it is a drafter whose names are not those of an ordinary model. */
static const drafter_layout *layout_of(const architecture *model) {
    return drafter_layout_at(model->spec.drafter.layout);
}

static const char *module_of(const architecture *model, const char *role) {
    const char *own = layout_of(model) ? family_find_module(layout_of(model)->modules, role) : NULL;
    return own ? own : family_module(model->family, role);
}

/* Gives the last tensor its place in its module, which it may share with tensors before it in its block. */
static void place_in_module(architecture *self) {
    tensor_spec *last = &self->tensors[self->tensor_count - 1];
    const char *name = module_of(self, last->role);
    for (int32_t back = 1; back < self->tensor_count && last[-back].block == last->block; back++) {
        if (strcmp(module_of(self, last[-back].role), name) == 0 &&
            memcmp(last[-back].numbers, last->numbers, sizeof last->numbers) == 0) {
            last->part_distance = back;
            last->first_row = last[-back].module_rows;
            break;
        }
    }
    for (tensor_spec *part = last; part; part = part->part_distance ? part - part->part_distance : NULL) {
        part->module_rows = last->first_row + last->rows.size;
        part->alternates = last->part_distance && last->experts && self->family->alternates_gate_and_up;
    }
}

void architecture_add(architecture **self, int32_t block, const tensor_spec *slots, int32_t slot_count) {
    architecture *model = *self = mem_resize(*self, 1, bytes_for((*self)->tensor_count + slot_count));
    for (int32_t slot = 0; slot < slot_count; slot++) {
        if (slots[slot].rows.size) {
            tensor_spec *tensor = &model->tensors[model->tensor_count++];
            *tensor = slots[slot];
            tensor->block = block;
            tensor->slot = slot;
            tensor->adapter_module = model->adaptable_count;
            model->adaptable_count += tensor->adaptable;
            place_in_module(model);
        }
    }
}

architecture *architecture_copy(const architecture *self) {
    return mem_copy(self, 1, bytes_for(self->tensor_count));
}

const tensor_spec *architecture_head(const architecture *self) {
    const tensor_spec *head = self->tensors;
    while (head->block != BLOCK_INDEX_HEAD || head->use != TENSOR_LINEAR) {
        head++;
    }
    return head;
}

bool architecture_borrows(const architecture *self, const tensor_spec *tensor) {
    return (self->borrows_embedding && tensor == architecture_embedding(self)) ||
           (self->borrows_head && tensor == architecture_head(self));
}

uint32_t architecture_quantized_formats(const architecture *self) {
    uint32_t formats = 0;
    TENSORS_EACH (tensor, self) {
        if (format_is_quantized(tensor->stored.format) && tensor_is_in_layer(tensor)) {
            formats |= 1u << tensor->stored.format;
        }
    }
    return formats;
}

/* Blocks of this size lie within those of both. A size of 0 stands for all, and so is a multiple of every other. */
static int32_t common_block(int32_t size, int32_t other) {
    while (other) {
        int32_t rest = size % other;
        size = other;
        other = rest;
    }
    return size;
}

tensor_storage tensor_storage_join(tensor_storage first, tensor_storage second) {
    bool scatters_alike =
        first.scatter == second.scatter && (!first.scatter || first.block_columns == second.block_columns);
    return (tensor_storage){
        .format = format_is_quantized(first.format) ? first.format : second.format,
        .block_rows = common_block(first.block_rows, second.block_rows),
        .block_columns = common_block(first.block_columns, second.block_columns),
        .scale_type = first.scale_type == second.scale_type ? first.scale_type : DTYPE_F32,
        .scatter = first.scatter,
        .has_zeros = first.has_zeros || second.has_zeros,
        .is_mixed = first.is_mixed || second.is_mixed || first.format != second.format || !scatters_alike,
    };
}

const tensor_spec *architecture_experts(const architecture *self) {
    TENSORS_EACH (tensor, self) {
        if (tensor->experts && tensor->cut.of_columns) {
            return tensor;
        }
    }
    return NULL;
}

weight_count architecture_layer_weights(const architecture *self) {
    weight_count count = {0};
    TENSORS_EACH (tensor, self) {
        if (tensor->experts) {
            int32_t chosen = spec_block(&self->spec, tensor->block)->experts.routing.chosen;
            count.experts += tensor_weights(tensor);
            count.chosen += tensor_weights(tensor) / tensor->experts * chosen;
        } else if (tensor_is_multiplied(tensor) && tensor_is_in_layer(tensor)) {
            count.dense += tensor_weights(tensor);
        }
    }
    return count;
}

int32_t tensor_stored_row(const tensor_spec *tensor, int32_t row) {
    if (tensor->alternates) {
        return 2 * row + (tensor->first_row > 0);
    }
    int32_t pairs = tensor->interleave.rotary_dim / 2;
    int32_t element = pairs ? row % tensor->interleave.head_dim : 0;
    if (element < 2 * pairs) {
        row += 2 * (element % pairs) + element / pairs - element;
    }
    if (tensor->turns) {
        int32_t run = tensor->rows.size / tensor->turns;
        return row / run * (tensor->module_rows / tensor->turns) + tensor->first_row / tensor->turns + row % run;
    }
    return tensor->first_row + row;
}

const name_prefixes *architecture_prefixes(const architecture *self) {
    return layout_of(self) ? layout_of(self)->prefixes : family_prefixes(self->family);
}

/* Puts the numbers into a name of a drafter's layout. */
static module_name number_name(const char *pattern, int32_t layer, const uint8_t *numbers) {
    module_name name = {{0}};
    for (size_t length = 0; *pattern && length + sizeof "255" < sizeof name.text; pattern++) {
        if (*pattern == '@' || *pattern == '#') {
            length += (size_t)snprintf(name.text + length, sizeof name.text - length, "%d",
                                       *pattern == '@' ? layer : *numbers++);
        } else {
            name.text[length++] = *pattern;
        }
    }
    return name;
}

static module_name drafter_name(const architecture *model, const name_prefixes *prefixes, const tensor_spec *tensor,
                                const char *own) {
    bool is_head = tensor->block == BLOCK_INDEX_HEAD && tensor->use == TENSOR_LINEAR;
    bool in_layer = tensor_is_in_layer(tensor);
    module_name pattern;
    snprintf(pattern.text, sizeof pattern.text, "%s%s%s%s", is_head ? prefixes->head : prefixes->body,
             in_layer ? layout_of(model)->layer : "", in_layer ? "." : "", own);
    int32_t layer = model->spec.drafter.first_layer + MAX_OF(spec_layer_of(tensor->block), 0);
    return number_name(pattern.text, layer, tensor->numbers);
}

static module_name full_name(const architecture *model, const name_prefixes *prefixes, const tensor_spec *tensor,
                             const char *layers, const char *own) {
    module_name name;
    if (layout_of(model)) {
        name = drafter_name(model, prefixes, tensor, own);
    } else if (tensor_is_in_layer(tensor)) {
        snprintf(name.text, sizeof name.text, "%s%s.%d.%s", prefixes->body, layers, spec_layer_of(tensor->block), own);
    } else {
        bool is_head = tensor == architecture_head(model);
        snprintf(name.text, sizeof name.text, "%s%s", is_head ? prefixes->head : prefixes->body, own);
    }
    return name;
}

module_name tensor_module_name(const architecture *model, const name_prefixes *prefixes, const tensor_spec *tensor) {
    return full_name(model, prefixes, tensor, family_module(model->family, "layers"), module_of(model, tensor->role));
}

bool tensor_stored_name(stored_name *out, const architecture *model, const name_prefixes *prefixes,
                        const tensor_spec *tensor, int32_t form, int32_t expert) {
    const char *layers = family_module(model->family, "layers");
    const char *other_layers = tensor_is_in_layer(tensor) ? family_file_module(model->family, "layers", 0) : NULL;
    if (other_layers) { /* each form comes under both names of the list of layers */
        layers = form % 2 ? other_layers : layers;
        form /= 2;
    }
    const char *own = family_file_module(model->family, tensor->role, form);
    bool is_vector = tensor->use == TENSOR_FLOATS || tensor->is_parameter;
    if (!own) {
        /* In memory, transformers holds a layer's experts as parameters of one module. */
        *out = (stored_name){full_name(model, prefixes, tensor, layers, module_of(model, tensor->role)),
                             .is_parameter = is_vector || tensor->experts};
        return form == 0 || family_file_module(model->family, tensor->role, form - 1);
    }
    const char *star = strchr(own, '*');
    module_name numbered;
    if (star) {
        snprintf(numbered.text, sizeof numbered.text, "%.*s%d%s", (int)(star - own), own, expert, star + 1);
    }
    *out =
        (stored_name){full_name(model, prefixes, tensor, layers, star ? numbered.text : own), is_vector, star != NULL};
    return true;
}

static bool starts_with_module(str name, const char *prefix, const char *module) {
    size_t start = strlen(prefix), end = start + strlen(module);
    return name.len > end && name.ptr[end] == '.' && str_starts_with(name, str_of(prefix)) &&
           str_is(str_slice(name, start, end), module);
}

/* A prefix alone proves nothing, since one may be empty, or the start of another. */
const name_prefixes *tensor_name_prefixes(const architecture *model, str name) {
    const model_family *family = model->family;
    for (const name_prefixes *prefixes = family_prefixes(family); prefixes->body; prefixes++) {
        if (starts_with_module(name, prefixes->body, family_module(family, "layers")) ||
            starts_with_module(name, prefixes->body, family_module(family, architecture_embedding(model)->role)) ||
            (*prefixes->head &&
             starts_with_module(name, prefixes->head, family_module(family, architecture_head(model)->role)))) {
            return prefixes;
        }
    }
    return NULL;
}

static bool is_in_mtp_layer(const architecture *model, str name) {
    const model_spec *spec = &model->spec;
    for (int32_t layer = spec->layer_count; layer < spec->layer_count + spec->mtp_layers; layer++) {
        module_name start;
        snprintf(start.text, sizeof start.text, "%s%s.%d.", family_prefixes(model->family)->body,
                 family_module(model->family, "layers"), layer);
        if (str_starts_with(name, str_of(start.text))) {
            return true;
        }
    }
    return false;
}

static bool starts_with_any(str name, const char *const *prefixes) {
    bool found = false;
    for (const char *const *prefix = prefixes; prefix && *prefix; prefix++) {
        found |= str_starts_with(name, str_of(*prefix));
    }
    return found;
}

/* Early versions of transformers made these modules in every layer, so published files and adapters have them. */
static bool is_of_unused_kv(const architecture *model, const name_prefixes *prefixes, int32_t layer, str name) {
    static const char *const roles[] = {"attention.key", "attention.value", "attention.key_norm"};
    module_name start;
    snprintf(start.text, sizeof start.text, "%s%s.%d.", prefixes->body, family_module(model->family, "layers"), layer);
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        found |= starts_with_module(name, start.text, family_module(model->family, roles[i]));
    }
    return found;
}

static bool is_foreign_to_drafter(const architecture *model, str name) {
    const drafter_layout *layout = layout_of(model);
    const drafter_spec *spec = &model->spec.drafter;
    bool found = false;
    if (layout->within) {
        module_name start;
        snprintf(start.text, sizeof start.text, "%s%s", layout->prefixes->body, layout->within);
        found =
            !str_starts_with(name, str_of(number_name(start.text, spec->first_layer, model->tensors->numbers).text));
    }
    for (const char *const *pattern = layout->unread; pattern && *pattern; pattern++) {
        found |= fnmatch(*pattern, name.ptr, 0) == 0;
    }
    /* The first number in a name of Medusa's is the head. Its authors' files have more than config.json counts. */
    const char *number = spec->kind == DRAFTER_MEDUSA ? strpbrk(name.ptr, "0123456789") : NULL;
    return found || (number && strtol(number, NULL, 10) >= spec->heads);
}

bool tensor_name_is_foreign(const architecture *model, str name) {
    if (layout_of(model)) {
        return is_foreign_to_drafter(model, name);
    }
    const model_family *family = model->family;
    bool found = starts_with_any(name, family->foreign_prefixes) || starts_with_any(name, family->unread_prefixes) ||
                 is_in_mtp_layer(model, name);
    for (int32_t layer = 0; layer < model->spec.layer_count && !found; layer++) {
        const name_prefixes *prefixes = spec_shares_kv(&model->spec, layer) ? tensor_name_prefixes(model, name) : NULL;
        found = prefixes && is_of_unused_kv(model, prefixes, layer, name);
    }
    return found;
}
