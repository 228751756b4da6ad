/* Settling and accepting, by the rules of drafts.h. Other kernels read their batch, and the KV of earlier positions,
 * before they wait for their inputs. So neither of these overlaps the work before or after it, which also parts one
 * pass from the next. */
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int THREADS = 128;

/* Each list of a batch has a row of the grid, so that their chains of dependent loads run side by side. */
enum { ROWS, OUTPUTS, OWN_OUTPUTS, RUNS, ITEMS, TILES = ITEMS + BATCH_MAX_GROUPS, LISTS = TILES + BATCH_MAX_GROUPS };

/* The thread's entry of a list, if it has one, is changed on its way. */
template <typename Entry, typename Change>
__device__ void settle_entry(const Entry *to, const Entry *from, int count, Change change) {
    if (int index = blockIdx.x * THREADS + threadIdx.x; index < count) {
        Entry entry = from[index];
        change(entry, index);
        const_cast<Entry *>(to)[index] = entry;
    }
}

/* `to` may be `from`, since no thread changes what another reads. Padding entries name row 0, and stay padding. */
__global__ void settle(const __grid_constant__ device_batch to, const __grid_constant__ device_batch from,
                       delta_run *runs, int run_count) {
    const draft_memory *memory = &from.drafts;
    auto sequence_of = [&](int row) { return &from.sequences[from.rows[row].sequence].planned; };
    auto shift_of = [&](int row) { return drafts_shift(memory, sequence_of(row), from.is_drafters); };
    auto move_output = [&](batch_output &output, int) { output.position += shift_of(output.row); };
    int list = blockIdx.y;
    if (list == ROWS) {
        settle_entry(to.rows, from.rows, from.row_count, [&](device_row &row, int index) {
            if (row.is_real) {
                row.token = drafts_token(memory, row.slot, row.token);
                row.position += shift_of(index);
                row.source += drafts_passed(memory, sequence_of(index));
            }
            if (!from.is_drafters) {
                memory->tokens[index] = row.token;
            }
        });
    } else if (list == OUTPUTS) {
        settle_entry(to.outputs, from.outputs, from.output_count, move_output);
    } else if (list == OWN_OUTPUTS) {
        settle_entry(to.own_outputs, from.own_outputs, from.own_outputs ? from.output_count : 0, move_output);
    } else if (list == RUNS) {
        settle_entry<delta_run>(runs, runs, run_count, [&](delta_run &run, int) {
            if (run.rows && sequence_of(run.first_row)->unsettled) {
                delta_settle(&run.state, run.rows, shift_of(run.first_row));
            }
        });
    } else if (list < TILES) {
        const attention_work &work = from.attention[list - ITEMS];
        settle_entry<decode_item>(to.attention[list - ITEMS].items, work.items, work.counts.items,
                                  [&](decode_item &item, int) { item.position += shift_of(item.row); });
    } else {
        const attention_work &work = from.attention[list - TILES];
        settle_entry<prefill_tile>(to.attention[list - TILES].tiles, work.tiles, work.counts.tiles,
                                   [&](prefill_tile &tile, int) { tile.position += shift_of(tile.first_row); });
    }
}

/* A thread for each sequence. */
__global__ void accept(const __grid_constant__ device_batch step, const int32_t *caps) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index < step.sequence_count && step.sequences[index].planned.rows) {
        device_sequence in = step.sequences[index];
        batch_outcome outcome = {};
        outcome.accepted =
            drafts_accept(&step.drafts, &in.planned, index, caps ? caps[index] : in.planned.rows, in.uses_history);
        step.report->outcomes[index] = outcome;
    }
}

template <typename Kernel, typename... Arguments>
cudaError_t launch_alone(Kernel kernel, dim3 grid, kernel_queue *queue, Arguments... arguments) {
    queue->after_collective = true;
    cudaError_t error = launch(kernel, grid, THREADS, 0, queue, arguments...);
    queue->after_collective = true;
    return error;
}

} // namespace

cudaError_t launch_settle(const device_batch *to, const device_batch *from, const delta_work *recurrent,
                          kernel_queue *queue) {
    int longest = max(max(from->row_count, from->output_count), recurrent->counts.short_runs);
    for (const attention_work &work : from->attention) {
        longest = max(longest, max(work.counts.items, work.counts.tiles));
    }
    return launch_alone(settle, dim3(divide_up(longest, THREADS), LISTS), queue, *to, *from, recurrent->short_runs,
                        recurrent->counts.short_runs);
}

cudaError_t launch_accept(const device_batch *step, const int32_t *caps, kernel_queue *queue) {
    return launch_alone(accept, divide_up(step->sequence_count, THREADS), queue, *step, caps);
}
