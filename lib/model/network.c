#include "lib/model/network.h"

layer_pages network_layer_pages(const network *self, int32_t layer) {
    const kv_place *place = &self->kv_layout.places[layer];
    return (layer_pages){self->kv + kv_layer_offset(&self->kv_layout, layer, self->kv_blocks),
                         (int32_t)self->kv_layout.layer_page_bytes, place->group, place->table};
}

state_place network_layer_state(const network *self, int32_t layer) {
    (void)self, (void)layer;
    return (state_place){0};
}
