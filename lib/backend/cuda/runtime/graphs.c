/* The CUDA graphs of the passes, one for each pass and bucket. Those for plain decodes are captured at the start.
 * Drafts bring many more buckets than a server meets, so theirs are captured at first use. All ranks of a stage see the
 * same steps, and so capture and drop the same graphs. */
#include <string.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

/* Of those that are captured at first use. Their memory comes out of the memory plan's reserve. */
enum { MAX_LAZY_GRAPHS = 96 };

status graphs_capture(backend *self, cudaGraphExec_t *out, backend_pass *pass, void *context) {
    CUDA_TRY(cudaStreamBeginCapture(self->queue.stream, cudaStreamCaptureModeRelaxed));
    status result = pass(context);
    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(self->queue.stream, &graph);
    if (!result && !error) {
        error = cudaGraphInstantiate(out, graph, 0);
    }
    if (graph) {
        cudaGraphDestroy(graph);
    }
    TRY(result);
    return cuda_check(error, "capturing a CUDA graph");
}

/* CUDA frees a graph that is still running only once it has ended. */
static void make_room(step_state *steps) {
    pass_graph *oldest = NULL;
    int32_t count = 0;
    VEC_EACH (candidate, &steps->graphs) {
        if (candidate->is_lazy) {
            oldest = !oldest || candidate->last_step < oldest->last_step ? candidate : oldest;
            count++;
        }
    }
    if (oldest && count == MAX_LAZY_GRAPHS) {
        cudaGraphExecDestroy(oldest->graph);
        *oldest = steps->graphs.items[--steps->graphs.count];
    }
}

status graphs_get(backend *self, cudaGraphExec_t *out, const graph_key *key, backend_pass *queue) {
    step_state *steps = &self->steps;
    VEC_EACH (candidate, &steps->graphs) {
        if (memcmp(&candidate->key, key, sizeof *key) == 0) {
            candidate->last_step = steps->submitted;
            *out = candidate->graph;
            return STATUS_OK;
        }
    }
    make_room(steps);
    TRY(graphs_capture(self, out, queue, self));
    VEC_PUSH(&steps->graphs, ((pass_graph){*key, steps->submitted > 0, steps->submitted, *out}));
    CUDA_TRY(cudaGraphUpload(*out, self->queue.stream));
    return STATUS_OK;
}

void graphs_close(backend *self) {
    VEC_EACH (captured, &self->steps.graphs) {
        cudaGraphExecDestroy(captured->graph);
    }
    VEC_FREE(&self->steps.graphs);
}
