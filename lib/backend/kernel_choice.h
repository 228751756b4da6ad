/* Which kernels the CUDA backend launches for an operation. Every threshold between two kernels is here or in a file
 * like it: experts_choice.h for experts, and tile_choice.h and band_choice.h within one family of GEMMs. The functions
 * are pure and need no CUDA, so that their tests run anywhere; the files in cuda/ only launch what they are told. */
#pragma once

#include "lib/backend/operations.h"

/* The sizes that kernels are built for, and that the choices therefore depend on. */
enum {
    ONE_ROW_LOADS = 8, /* of 16 bytes of weights, that a thread of the one-row GEMM holds */
    ONE_ROW_MAX_THREADS = 512,
    MAX_ROW_TERMS = 1 << 19,     /* weight rows for which EXPAND_ONE has room */
    FEW_EXPANDED_ROWS = 64,      /* up to here the wait for an adapter's weights is all the cost of expanding */
    SHRINK_ROUND_COLUMNS = 1024, /* that a block of the shrinking kernel loads at once */
    SHRINK_MAX_SPLITS = 16,
    SHRINK_SPLIT_ROWS = 2048,    /* the most splits times rows, unless there is only one split */
    MAX_HELD_ACTIVATION = 32768, /* the widest row that a block holds in registers until it knows the row's scale */
};

/* What a choice needs to know of the step and the device. */
typedef struct {
    int32_t rows;        /* with a CUDA graph's padding; for GEMM_LOGITS, the outputs */
    bool adapted;        /* some row has an adapter */
    bool multiplies_fp8; /* as in backend_device */
} step_facts;

typedef enum {
    GEMM_BY_ONE_ROW,        /* gemm/one_row.cu */
    GEMM_BY_BANDS_ONE_ROW,  /* gemm/bands_one_row.cu */
    GEMM_BY_FEW_ROWS,       /* gemm/few_rows.cu */
    GEMM_BY_NARROW,         /* gemm/narrow.cu */
    GEMM_BY_HOPPER_TILES,   /* tiled_hopper/ */
    GEMM_BY_PORTABLE_TILES, /* the tiled kernel that every GPU runs */
    GEMM_BY_CUBLAS,         /* bf16 weights and input */
    GEMM_BY_CUBLAS_FP8,     /* FP8 weights, and the input's codes */
    GEMM_BY_DEQUANTIZING,   /* gemm/dequantize.cu into the weight scratch, and then as GEMM_BY_CUBLAS */
} gemm_kernel;

/* The second half of the adapters' work; each is a file in lora/. */
typedef enum { EXPAND_NONE, EXPAND_ONE, EXPAND_FEW, EXPAND_MANY } expand_kernel;

typedef enum {
    FINISH_NONE,              /* the GEMM, or the expanding kernel, does the whole epilogue */
    FINISH_ACTIVATE,          /* a pass from the result scratch to the output's values */
    FINISH_ACTIVATE_TO_CODES, /* the same to its codes alone */
    FINISH_LOGITS,            /* a pass that applies the bias, the scale and the cap */
} finish_kernel;

/* In the order of the launches. */
typedef struct {
    /* If either is set, one pass applies the norm. Otherwise what comes next applies it, if there is one. */
    bool norms_to_values, norms_to_codes;
    bool quantizes_blocks; /* a pass fills the block scratch, from which the GEMM takes its input as codes */
    gemm_kernel gemm;
    bool reads_codes;      /* the GEMM takes the codes and row scales of its input activation */
    int32_t depth;         /* of GEMM_BY_ONE_ROW: the loads in which a thread spans a row of weights */
    int32_t shrink_splits; /* of the columns, with adapters */
    bool shrinks_beside;   /* the GEMM, and not before or after it */
    expand_kernel expand;
    finish_kernel finish;
    bool quantizes_out; /* a last pass fills the output's codes from its values */
} gemm_choice;

typedef enum {
    REDUCE_BY_PEERS,  /* one kernel over the ranks' memory does all of the operation */
    REDUCE_BY_NCCL,   /* an all-reduce, which a lone rank skips, and then a kernel for the rest */
    REDUCE_BY_SHARES, /* a reduce-scatter, that kernel on each rank's share of the rows, and an all-gather */
} reduce_method;

/* Whether the step fills and reads this activation's codes. */
bool step_quantizes(step_facts step, const activation *rows);
/* Whether cuBLASLt can take a format only through the weight scratch. */
bool gemm_needs_dequantizing(weight_format format, bool input_has_codes);
/* How many of a matrix's rows pass through the weight scratch at once. */
int32_t dequantized_slab_rows(const matrix *weight);
/* Of the operation's pointers it looks only at which are NULL. */
gemm_choice choose_gemm(const gemm_op *op, step_facts step, bool has_hopper_tiles);
/* `peers_are_faster` is what the timing at start-up found for this many bytes. */
reduce_method choose_reduce(const reduce_op *op, int32_t rows, int32_t tp_size, bool peers_are_faster);
