#include "lib/text/grammar/charset.h"

#include <pthread.h>
#include <utf8proc.h>

#include "lib/base/mem.h"

enum { MAX_RUNS = 8192 }; /* Unicode 15 has about 3,300 */

/* The first character of each run of one category. */
static int32_t run_starts[MAX_RUNS + 1];
static size_t run_count;
static pthread_once_t runs_once = PTHREAD_ONCE_INIT;

static int compare_ranges(const void *left, const void *right) {
    return ((const interval *)left)->low - ((const interval *)right)->low;
}

static void add_joined(interval_vec *set, interval range) {
    if (range.low > range.high) {
        return;
    }
    interval *last = set->count > 0 ? &set->items[set->count - 1] : NULL;
    if (last && range.low <= last->high + 1) {
        last->high = MAX_OF(last->high, range.high);
    } else {
        VEC_PUSH(set, range);
    }
}

void charset_tidy(interval_vec *set) {
    if (set->count > 1) {
        qsort(set->items, set->count, sizeof *set->items, compare_ranges);
    }
    interval_vec tidy = {0};
    VEC_EACH (range, set) {
        add_joined(&tidy, (interval){range->low, MIN_OF(range->high, FIRST_SURROGATE - 1)});
    }
    VEC_EACH (range, set) {
        add_joined(&tidy, (interval){MAX_OF(range->low, LAST_SURROGATE + 1), range->high});
    }
    VEC_FREE(set);
    *set = tidy;
}

void charset_invert(interval_vec *set) {
    charset_tidy(set);
    int32_t from = 0;
    VEC_EACH (range, set) {
        interval gap = {from, range->low - 1};
        from = range->high + 1;
        *range = gap;
    }
    VEC_PUSH(set, (interval){from, LAST_CHARACTER});
    charset_tidy(set);
}

static void find_runs(void) {
    int previous = -1;
    for (int32_t character = 0; character <= LAST_CHARACTER && run_count < MAX_RUNS; character++) {
        int category = utf8proc_category(character);
        if (category != previous) {
            run_starts[run_count++] = character;
        }
        previous = category;
    }
    run_starts[run_count] = LAST_CHARACTER + 1;
}

bool charset_add_category(interval_vec *set, str name) {
    pthread_once(&runs_once, find_runs);
    size_t before = set->count;
    for (size_t run = 0; run < run_count && name.len > 0; run++) {
        if (str_starts_with((str){utf8proc_category_string(run_starts[run]), 2}, name)) {
            VEC_PUSH(set, (interval){run_starts[run], run_starts[run + 1] - 1});
        }
    }
    return set->count > before;
}
