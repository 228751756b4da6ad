#include "tests/kernels/cases/cases.h"

const shape LATENT_SHAPES[] = {{0}};
