/* The families that Lockstep serves. FAMILY(x) stands for the model_family named x_family, in a file of this folder.
 * family.c includes this list twice, to declare the families and to make its table. */
FAMILY(llama)
FAMILY(mistral)
FAMILY(qwen2)
FAMILY(qwen3)
FAMILY(phi3)
FAMILY(gemma2)
FAMILY(gemma3_text)
FAMILY(gemma3)
FAMILY(granite)
FAMILY(qwen3_vl)
FAMILY(ministral3)
FAMILY(mistral3)
