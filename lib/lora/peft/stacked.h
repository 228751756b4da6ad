/* The factors that PEFT saves for a parameter that stacks a layer's E experts. At rank r, they are
 *
 *   lora_A  [E * r, inputs]    whose row e * r + j is row j of expert e's `a`
 *   lora_B  [outputs, r * E]   whose column j * E + e is column j of expert e's `b`
 *
 * Some releases took the parameter's outputs for its inputs. Their adapters work all the same, but are the transpose of
 * this: lora_A has a column for each output and gives `b`, and lora_B has a row for each input and gives `a`.
 *
 * Pure: any thread may call these. */
#pragma once

#include "lib/lora/peft/targets.h"

/* Tells the two forms apart by the shape of any matrix that is not square, and otherwise by the release of PEFT. Fails
 * if that leaves a doubt. The sources have their tensors, as far as the file does. */
MUST_USE status stacks_are_transposed(bool *out, const peft_selection *selection, const peft_options *options,
                                      const architecture *model);

/* Fills the modules of all experts of `first`'s tensor, which follow it, from all of lora_A and lora_B as they are
 * stored.
 */
void stack_unpack(char *packed, const packed_module *first, const tensor_spec *base, const void *lora_a,
                  const void *lora_b, bool transposed);
