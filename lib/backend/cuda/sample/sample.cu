/* Sampling and logprobs by the rules of sampling.h, a block for each output. Nothing is sorted, and every sum has a
 * fixed order, so all ranks sample the same token. */
#include "lib/backend/cuda/runtime/primitives.cuh"
#include "lib/backend/sampling.h"

namespace {

constexpr int THREADS = 1024;
constexpr int LOADS = 4; /* vectors that a thread has in flight */

/* Integers in the order of the floats. */
__device__ unsigned ordered(float value) {
    unsigned bits = __float_as_uint(value + 0.0f); /* minus zero equals zero */
    return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}

__device__ float unordered(unsigned key) {
    return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u));
}

struct candidate {
    float value = -INFINITY;
    int token = 0;

    /* Tokens come in rising order, so the lowest of equals stays. */
    __device__ void offer(float other_value, int other_token) {
        if (other_value > value) {
            *this = {other_value, other_token};
        }
    }
};

__device__ candidate warp_best(candidate mine) {
    unsigned key = __reduce_max_sync(ALL_LANES, ordered(mine.value));
    return {unordered(key), __reduce_min_sync(ALL_LANES, ordered(mine.value) == key ? mine.token : INT_MAX)};
}

__device__ candidate block_best(candidate mine) {
    __shared__ float values[THREADS / WARP];
    __shared__ int tokens[THREADS / WARP];
    mine = warp_best(mine);
    __syncthreads();
    if (threadIdx.x % WARP == 0) {
        values[threadIdx.x / WARP] = mine.value;
        tokens[threadIdx.x / WARP] = mine.token;
    }
    __syncthreads();
    return warp_best({values[threadIdx.x % WARP], tokens[threadIdx.x % WARP]});
}

/* One output's logits, which lie in a piece for each rank. */
struct vocabulary {
    const float *logits;
    size_t rank_stride;
    int shard_width, size;
    const uint32_t *marks; /* NULL without a history */
    const float *biases;
    const uint32_t *mask; /* NULL if any token may be sampled */
    const batch_output &output;
    const int32_t *drafts; /* that count as generated, though the marks do not have them yet */
    int draft_count;

    __device__ float logit(int token) const {
        return logits[token / shard_width * rank_stride + token % shard_width];
    }

    __device__ float adjusted(int token) const {
        if (mask && !(sampling_mask_bits(mask, token) & 1)) {
            return -INFINITY;
        }
        uint32_t mark = marks ? sampling_mark_after(marks[token], token, drafts, draft_count) : 0;
        return sampling_adjust(logit(token), mark, biases, &output);
    }

    /* `loaded` are the marks that scan loads from `first_token` on. Few threads have any of the drafts among theirs. */
    __device__ void mark_drafts(uint4 (&loaded)[LOADS], int first_token) const {
#pragma unroll 1
        for (int draft = 0; draft < draft_count; draft++) {
            unsigned offset = drafts[draft] - first_token;
            if (offset % (THREADS * 4) >= 4) {
                continue;
            }
#pragma unroll
            for (unsigned i = 0; i < LOADS; i++) {
                auto marked = [&](uint32_t mark, unsigned word) {
                    return offset == i * THREADS * 4 + word ? sampling_mark_generated(mark) : mark;
                };
                loaded[i] = {marked(loaded[i].x, 0), marked(loaded[i].y, 1), marked(loaded[i].z, 2),
                             marked(loaded[i].w, 3)};
            }
        }
    }

    /* Calls visit(token, logit, adjusted logit) for this thread's tokens, in rising order. */
    template <bool ADJUST, bool MASK = false, typename Visit> __device__ void scan(Visit visit) const {
        const float *piece = logits;
        for (int first = 0; first < size; first += shard_width, piece += rank_stride) {
            int count = min(shard_width, size - first);
            for (int base = threadIdx.x * 4; base < count; base += LOADS * THREADS * 4) {
                uint4 values[LOADS], token_marks[LOADS];
                uint32_t allowed = 0; /* a bit for each of the values */
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    int at = base + i * THREADS * 4;
                    values[i] = at < count ? *(const uint4 *)(piece + at) : uint4{};
                    token_marks[i] = ADJUST && at < count ? *(const uint4 *)(marks + first + at) : uint4{};
                    allowed |= MASK && at < count ? (sampling_mask_bits(mask, first + at) & 0xF) << i * 4 : 0;
                }
                if (ADJUST) {
                    mark_drafts(token_marks, first + base);
                }
#pragma unroll
                for (int i = 0; i < LOADS * 4; i++) {
                    int at = base + i / 4 * THREADS * 4 + i % 4;
                    float value = __uint_as_float(word_of(values[i / 4], i % 4));
                    if (at < count) {
                        float adjusted = sampling_adjust(value, word_of(token_marks[i / 4], i % 4), biases, &output);
                        visit(first + at, value, !MASK || (allowed >> i & 1) ? adjusted : -INFINITY);
                    }
                }
            }
        }
    }

    template <typename Visit> __device__ void each(Visit visit) const {
        if (mask) {
            marks ? scan<true, true>(visit) : scan<false, true>(visit);
        } else {
            marks ? scan<true>(visit) : scan<false>(visit);
        }
    }
};

/* The k-th largest adjusted logit, found a digit at a time by counting. */
__device__ float kth_largest(const vocabulary &tokens, unsigned k) {
    constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;
    __shared__ unsigned counts[DIGITS], chosen, larger;
    unsigned prefix = 0;
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        if (threadIdx.x < DIGITS) {
            counts[threadIdx.x] = 0;
        }
        __syncthreads();
        tokens.each([&](int, float, float adjusted) {
            unsigned key = ordered(adjusted) >> shift;
            if (key >> DIGIT_BITS == prefix) {
                atomicAdd(&counts[key % DIGITS], 1);
            }
        });
        __syncthreads();
        if (threadIdx.x < DIGITS) {
            unsigned above = 0;
            for (int digit = threadIdx.x + 1; digit < DIGITS; digit++) {
                above += counts[digit];
            }
            if (above < k && above + counts[threadIdx.x] >= k) {
                chosen = threadIdx.x;
                larger = above;
            }
        }
        __syncthreads();
        prefix = prefix << DIGIT_BITS | chosen;
        k -= larger;
    }
    return unordered(prefix);
}

/* Whether the token's noisy score is surely below `reached`, at under half the cost of its noise. With u the uniform of
 * sampling_noise, the noise is at most -log(u). Here u is rounded down, and the margin is far wider than any rounding.
 */
__device__ bool falls_short(uint64_t key, int token, float score, float reached) {
    constexpr float MARGIN = 0.01f;
    uint32_t bits = sampling_noise_bits(key, token);
    float uniform = __uint_as_float(bits >> 9 | __float_as_uint(1)) - 1;
    return uniform > exp2_fast((score - reached + MARGIN) * LOG2_E);
}

/* The best noisy score over a superset of top-p's tokens is their best too, provided that it is one of them. So sample,
 * check, and only on a miss sample again from the tokens above the one that missed: seldom more than once. */
template <bool MAPS> __device__ int sample_token(const vocabulary &tokens, const sample_op &op, float largest) {
    const batch_output &output = tokens.output;
    float floor = output.top_k > 0 && output.top_k < tokens.size ? kth_largest(tokens, output.top_k) : -INFINITY;
    float coolness = 1 / output.temperature, least_score = logf(output.min_p), pool_floor = floor;
    uint64_t key = sampling_noise_key(output.noise_stream, output.position);
    /* A noisy score that some token has. Threads race to raise it, which decides only which losers are passed over. */
    __shared__ volatile float reached;
    for (;;) {
        if (threadIdx.x == 0) {
            reached = -INFINITY;
        }
        __syncthreads();
        candidate best;
        float known = -INFINITY; /* as this thread last saw it */
        tokens.each([&](int token, float, float adjusted) {
            float score = (adjusted - largest) * coolness;
            if (!(adjusted >= pool_floor && score >= fmaxf(least_score, -SAMPLING_NOISE_SPAN))) {
                return;
            }
            if (int id = MAPS ? sample_target_id(&op, token) : token; !falls_short(key, id, score, known)) {
                float noisy = score + sampling_noise(key, id);
                best.offer(noisy, token);
                reached = known = fmaxf(noisy, reached);
            }
        });
        int token = block_best(best).token;
        float picked = tokens.adjusted(token), above = 0, total = 0;
        if (output.top_p >= 1 || picked >= largest) {
            return token;
        }
        tokens.each([&](int, float, float adjusted) {
            float score = (adjusted - largest) * coolness;
            float weight = adjusted >= floor && score >= least_score ? __expf(score) : 0;
            total += weight;
            above += adjusted > picked ? weight : 0;
        });
        above = block_sum(above);
        if (above < output.top_p * block_sum(total)) {
            return token;
        }
        pool_floor = nextafterf(picked, INFINITY);
    }
}

/* `mine` is the best of this thread's tokens. Only the thread whose token was taken looks for its next. */
__device__ void report_logprobs(batch_result *result, const vocabulary &tokens, candidate mine, int token) {
    candidate best = block_best(mine);
    float largest = best.value, total = 0;
    tokens.scan<false>([&](int, float logit, float) { total += __expf(logit - largest); });
    float log_total = logf(block_sum(total));
    int count = min(tokens.output.top_logprobs, tokens.size);
    if (threadIdx.x == 0) {
        result->logprob = tokens.logit(token) - largest - log_total;
        result->top_count = count;
    }
    for (int i = 0; i < count; i++, best = block_best(mine)) {
        if (mine.token == best.token && mine.value == best.value) {
            result->top_tokens[i] = best.token;
            result->top_logprobs[i] = best.value - largest - log_total;
            mine = {};
            tokens.scan<false>([&](int other, float logit, float) {
                if (logit < best.value || (logit == best.value && other > best.token)) {
                    mine.offer(logit, other);
                }
            });
        }
    }
}

__device__ void propose(const device_batch &step, const batch_output &output, int token) {
    slot_drafts &slot = step.drafts.slots[output.slot];
    slot.outcome.drafts[output.draft] = token;
    step.report->outcomes[slot.sequence].drafts[output.draft] = token;
}

/* The kernel is short of registers, so each of these is an instance that lacks the code of the others. */
enum sampler_role { PLAIN, MARKS_DRAFTS, PROPOSES };

template <sampler_role ROLE>
__global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ sample_op op, const float *logits,
                                                  int tp_size, bool late, const __grid_constant__ device_batch step) {
    __shared__ batch_output output;
    __shared__ device_row row;
    __shared__ int32_t drafts[BATCH_MAX_DRAFTS];
    if (threadIdx.x == 0) {
        output = step.outputs[blockIdx.x];
        row = step.rows[output.row];
        for (int i = 0; ROLE == MARKS_DRAFTS && output.uses_history && i < row.drafts; i++) {
            drafts[i] = step.rows[output.row - i].token;
        }
    }
    batch_result *result = step.report->results + blockIdx.x;
    __syncthreads();
    wait_for_inputs();
    if (output.slot < 0 || output.late != late) {
        return;
    }
    uint32_t *marks =
        ROLE != PROPOSES && output.uses_history ? op.marks + (size_t)output.slot * tp_size * op.shard_width : nullptr;
    vocabulary tokens = {logits + (size_t)blockIdx.x * op.shard_width,
                         (size_t)gridDim.x * op.shard_width,
                         op.shard_width,
                         op.vocab_size,
                         marks,
                         op.biases + output.slot * SAMPLING_BIAS_SLOTS,
                         ROLE != PROPOSES && output.masked
                             ? op.masks + (size_t)output.mask * sampling_mask_words(op.vocab_size)
                             : nullptr,
                         output,
                         drafts,
                         ROLE == MARKS_DRAFTS ? row.drafts : 0};

    candidate likeliest, greedy;
    float poison = 0; /* NaN once any logit is not finite */
    tokens.each([&](int token, float logit, float adjusted) {
        poison = fmaf(logit, 0, poison);
        likeliest.offer(logit, token);
        greedy.offer(adjusted, token);
    });
    bool finite = !__syncthreads_or(isnan(poison));
    bool samples = output.target == BATCH_SAMPLE;
    int token = finite && !samples ? output.target : 0;
    if (finite && samples) {
        greedy = block_best(greedy);
        token = output.temperature > 0 && greedy.value > -INFINITY
                    ? sample_token<ROLE == PROPOSES>(tokens, op, greedy.value)
                    : greedy.token;
    }
    if (ROLE == PROPOSES) {
        if (threadIdx.x == 0) {
            propose(step, output, finite ? sample_target_id(&op, token) : 0);
        }
        return;
    }
    if (finite && output.top_logprobs >= 0) {
        report_logprobs(result, tokens, likeliest, token);
    } else if (threadIdx.x == 0) {
        result->logprob = 0;
        result->top_count = 0;
    }

    __syncthreads(); /* nobody still reads the marks */
    if (threadIdx.x == 0) {
        result->token = token;
        result->finite = finite;
        step.drafts.samples[output.row] = finite ? token : DRAFTS_NOT_FINITE;
        bool is_kept = samples && !row.is_checked;
        if (is_kept) {
            op.last_tokens[output.slot] = token;
        }
        if (is_kept && marks && finite) {
            marks[token] = sampling_mark_generated(marks[token]);
        }
    }
}

} // namespace

cudaError_t launch_sample(const sample_op *op, int32_t tp_size, bool late, const device_batch *step,
                          kernel_queue *queue) {
    const float *logits = tp_size == 1 ? op->logits : op->gathered;
    auto kernel = step->is_drafters ? sample<PROPOSES> : step->marks_drafts ? sample<MARKS_DRAFTS> : sample<PLAIN>;
    return launch(kernel, step->output_count, THREADS, 0, queue, *op, logits, tp_size, late, *step);
}
