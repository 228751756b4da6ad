#include "lib/model/network.h"

layer_pages network_layer_pages(const network *self, int32_t layer) {
    int32_t listed = self->first_kv_layer + layer;
    const kv_place *place = &self->kv_layout.places[listed];
    return (layer_pages){self->kv + kv_layer_offset(&self->kv_layout, listed, self->kv_blocks),
                         (int32_t)self->kv_layout.cell_bytes, place->group, place->table};
}

state_place network_layer_state(const network *self, int32_t layer) {
    const kv_layout *layout = &self->kv_layout;
    const kv_place *place = &layout->places[self->first_kv_layer + layer];
    return (state_place){.pool = self->kv,
                         .cell_bytes = layout->cell_bytes,
                         .plane_bytes = layout->cell_bytes * self->kv_blocks,
                         .planes = layout->planes,
                         .cell_pieces = place->cell_pieces,
                         .first_piece = place->offset};
}

void *network_column(const network *self, const void *rows, int32_t column) {
    return (char *)rows + (size_t)column * dtype_size(backend_activation_type(self->interface->kind));
}
