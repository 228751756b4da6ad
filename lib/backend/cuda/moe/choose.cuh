/* How one warp turns a row's logits into its experts and their weights.
 *
 * A lane holds SHARE adjacent experts. Each score becomes an unsigned key of the same order, so that one instruction
 * finds the warp's best. Of equal keys the lowest lane's first wins, which is the lowest expert. Nothing depends on
 * timing, so every rank gets the same bits. */
#pragma once

#include "lib/backend/cuda/moe/launchers.h"
#include "lib/backend/cuda/runtime/primitives.cuh"

/* No float has either key, since a sum's NaN is positive. */
constexpr unsigned KEY_ABSENT = 0;  /* past the last expert, or already taken */
constexpr unsigned KEY_DROPPED = 1; /* in a group that was not chosen */

__device__ inline unsigned key_of(float value) {
    return __float_as_uint(value) ^ (__float_as_int(value) >> 31 | 0x80000000u);
}

__device__ inline float value_of(unsigned key) {
    return __uint_as_float(key ^ (~((int)key >> 31) | 0x80000000u));
}

template <int SHARE> __device__ inline unsigned best_of_lane(const unsigned (&keys)[SHARE]) {
    unsigned best = keys[0];
#pragma unroll
    for (int i = 1; i < SHARE; i++) {
        best = max(best, keys[i]);
    }
    return best;
}

template <int SHARE> __device__ inline unsigned best_of_warp(const unsigned (&keys)[SHARE]) {
    return __reduce_max_sync(ALL_LANES, best_of_lane(keys));
}

/* Removes the warp's best key. Returns its index in the lane that held it, and -1 in the others. */
template <int SHARE> __device__ inline int take_best(unsigned (&keys)[SHARE]) {
    unsigned mine = best_of_lane(keys), lower_lanes = (1u << threadIdx.x % WARP) - 1;
    int at = 0;
#pragma unroll
    for (int i = SHARE - 1; i >= 0; i--) {
        at = keys[i] == mine ? i : at;
    }
    bool is_best = mine == __reduce_max_sync(ALL_LANES, mine);
    unsigned holders = __ballot_sync(ALL_LANES, is_best);
    at = is_best && !(holders & lower_lanes) ? at : -1;
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        keys[i] = i == at ? KEY_ABSENT : keys[i];
    }
    return at;
}

/* Lane g gets the score of group g, and the groups are then chosen as experts are. */
template <int SHARE> __device__ inline void drop_groups(unsigned (&keys)[SHARE], const routing_rule &rule) {
    static_assert(EXPERTS_MAX_GROUPS <= WARP);
    int lane = threadIdx.x % WARP, size = rule.count / rule.groups, groups[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        groups[i] = (lane * SHARE + i) / size;
    }
    unsigned group_key[1] = {KEY_ABSENT};
#pragma unroll 1
    for (int g = 0; g < rule.groups; g++) {
        unsigned members[SHARE];
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            members[i] = groups[i] == g ? keys[i] : KEY_ABSENT;
        }
        float score = value_of(best_of_warp(members));
        if (size > 1 && !rule.groups_by_best) {
            take_best(members);
            score += value_of(best_of_warp(members));
        }
        group_key[0] = lane == g ? key_of(score) : group_key[0];
    }
    bool is_kept = false;
#pragma unroll 1
    for (int g = 0; g < rule.chosen_groups; g++) {
        is_kept |= take_best(group_key) == 0;
    }
    unsigned kept = __ballot_sync(ALL_LANES, is_kept);
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        keys[i] = keys[i] == KEY_ABSENT || kept >> groups[i] & 1 ? keys[i] : KEY_DROPPED;
    }
}

struct choice_arguments {
    int32_t *experts;
    float *weights;
    const float *choice_bias, *expert_scales;
    const device_row *rows;
    uint8_t *touched;
    routing_rule rule;
    float logit_scale;
    int routes; /* of a row: the chosen experts, and a shared one if that is folded in */

    choice_arguments(const route_op *op, const route_state *state, const device_batch *step)
        : experts(op->out.experts), weights(op->out.weights), choice_bias(op->choice_bias),
          expert_scales(op->expert_scales), rows(step->rows),
          touched(state->touched + state->uncounted * EXPERTS_MAX_COUNT), rule(op->rule),
          logit_scale(op->logit_scale ? op->logit_scale : 1), routes(op->out.chosen) {}
};

constexpr int CHOOSING_WARPS = 8; /* the first of a block */

template <int SHARE> struct expert_chooser {
    float choice_bias[SHARE];
    bool is_padding;

    __device__ static int expert_at(int i) {
        return threadIdx.x % WARP * SHARE + i;
    }

    /* It reads nothing that the step writes. */
    __device__ void fetch(const choice_arguments &op, int row) {
        is_padding = !op.rows[row].is_real;
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            choice_bias[i] = op.choice_bias && expert_at(i) < op.rule.count ? op.choice_bias[expert_at(i)] : 0;
        }
        if (op.expert_scales && expert_at(0) < op.rule.count) {
            prefetch_to_l2(op.expert_scales + expert_at(0));
        }
    }

    /* Turns the logits into scores, and says whether all were finite. If not, the scores are those of equal logits. */
    __device__ static bool score(float (&values)[SHARE], const routing_rule &rule) {
        bool finite = true;
        unsigned keys[SHARE];
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            values[i] = expert_at(i) < rule.count ? values[i] : -INFINITY;
            finite &= expert_at(i) >= rule.count || isfinite(values[i]);
            keys[i] = key_of(values[i]);
        }
        finite = __all_sync(ALL_LANES, finite);
        bool is_softmax = rule.scoring == SCORING_SOFTMAX;
        float largest = value_of(best_of_warp(keys)), sum = 0;
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            values[i] = __expf(is_softmax ? values[i] - largest : -values[i]);
            sum += values[i];
        }
        sum = is_softmax ? lanes_sum(sum) : 0;
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            values[i] = finite ? __fdividef(is_softmax ? values[i] : 1, is_softmax ? sum : 1 + values[i]) : 0;
        }
        return finite;
    }

    /* `values` are the lane's logits. Those past the last expert may be anything. `shared_weight` is that of the route
     * after the chosen ones, if there is one. */
    __device__ void choose(const choice_arguments &op, int row, float (&values)[SHARE], float shared_weight) const {
        struct __align__(8) route {
            int expert;
            float score;
        };
        __shared__ route of_warp[CHOOSING_WARPS][EXPERTS_MAX_CHOSEN];
        const routing_rule &rule = op.rule;
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            values[i] *= op.logit_scale;
        }
        bool finite = score(values, rule);
        unsigned keys[SHARE];
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            keys[i] = expert_at(i) < rule.count ? key_of(values[i] + choice_bias[i]) : KEY_ABSENT;
        }
        if (__builtin_expect(rule.groups > 1, false)) {
            drop_groups(keys, rule);
        }
        route *routes = of_warp[threadIdx.x / WARP];
#pragma unroll 1
        for (int r = 0; r < rule.chosen; r++) {
            int at = take_best(keys);
            float taken = 0;
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                taken = i == at ? values[i] : taken;
            }
            if (at >= 0) {
                routes[r] = {expert_at(at), taken};
            }
        }
        __syncwarp();
        int lane = threadIdx.x % WARP;
        route mine = lane < rule.chosen ? routes[lane] : route{};
        float scale = op.expert_scales ? rule.scale * op.expert_scales[mine.expert] : rule.scale;
        float sum = rule.normalizes ? lanes_sum<EXPERTS_MAX_CHOSEN>(mine.score) + 1e-20f : 1;
        if (lane < op.routes) {
            size_t pair = (size_t)row * op.routes + lane;
            bool is_chosen = lane < rule.chosen;
            op.experts[pair] = is_padding ? -1 : is_chosen ? mine.expert : rule.count;
            op.weights[pair] = !finite ? NAN : is_chosen ? __fdividef(mine.score, sum) * scale : shared_weight;
            if (!is_padding && is_chosen) {
                op.touched[mine.expert] = 1;
            }
        }
    }
};
