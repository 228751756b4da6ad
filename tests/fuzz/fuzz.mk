# The fuzz targets: tests/fuzz/fuzz_NAME.c, with its seeds in corpus/NAME and its words in dictionaries/NAME.dict.
# An ordinary build links each with replay.c, and `make fuzz` with libFuzzer.

# What each target links.
fuzzed_anthropic := $(call objects,tests/fuzz/vocabularies.c) $(api)
fuzzed_checkpoint := $(call objects,tests/fuzz/rank_weights.c daemon/cluster/adapters/tokenizer_recipe.c) $(model) $(api)
fuzzed_config := $(call module,daemon/config) $(call objects,daemon/front/access/keys.c) $(base)
fuzzed_embeddings := $(call objects,tests/fuzz/vocabularies.c lib/checkpoint/sentence_model.c) $(api)
fuzzed_grammar := $(call objects,tests/fuzz/vocabularies.c) $(text)
fuzzed_messages := $(proto)
fuzzed_requests := $(call objects,tests/fuzz/vocabularies.c) $(api)
fuzzed_responses := $(call objects,tests/fuzz/vocabularies.c) $(api)
fuzzed_template := $(call objects,tests/fuzz/vocabularies.c) $(chat)
fuzzed_tokenizer := $(call objects,tests/fuzz/vocabularies.c) $(text)
fuzzed_turns := $(call objects,tests/fuzz/vocabularies.c) $(chat)
# The functions that it stands in front of.
wrapped_checkpoint := folder_let_settle
wrapped_template := jinja_render

FUZZ_TARGETS := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
TARGET ?= $(FUZZ_TARGETS)
SECONDS ?= 300
FUZZ_DRIVER := tests/fuzz/replay.c
FUZZ_BUILD := $(BUILD)/fuzz

.PHONY: fuzz

test-programs: $(addprefix $(BUILD)/tests/fuzz/fuzz_,$(FUZZ_TARGETS))

$(BUILD)/tests/fuzz/fuzz_%: $(BUILD)/obj/tests/fuzz/fuzz_%.c.o $(call objects,tests/fuzz/fuzz.c $(FUZZ_DRIVER)) \
		$$(fuzzed_$$*)
	$(call link,$(foreach name,arena_alloc $(wrapped_$*),-Xlinker --wrap=$(name)))

# Inputs that reach new code are kept in the build folder, so a later run goes on from them.
fuzz:
	@.tools/install-packages build
	@.tools/install-packages fuzz
	@$(MAKE) $(IN_PARALLEL) BUILD=$(FUZZ_BUILD) CC=clang-14 CUDA_HOME= WARNINGS=-w CFLAGS='-O1 -g' \
		SANITIZE=fuzzer,address,undefined FUZZ_DRIVER=tests/fuzz/mutator.c \
		$(addprefix $(FUZZ_BUILD)/tests/fuzz/fuzz_,$(TARGET))
	@set -e; for name in $(TARGET); do \
		echo "Fuzzing $$name for $(SECONDS) s"; \
		mkdir -p $(FUZZ_BUILD)/corpus/$$name; \
		OMP_THREAD_LIMIT=1 KMP_WARNINGS=0 UBSAN_OPTIONS=print_stacktrace=1 $(FUZZ_BUILD)/tests/fuzz/fuzz_$$name \
			-max_total_time=$(SECONDS) -timeout=20 -rss_limit_mb=2048 -max_len=4096 -len_control=20 \
			-print_final_stats=1 -artifact_prefix=$(FUZZ_BUILD)/$$name- \
			$$(find tests/fuzz/dictionaries -name $$name.dict -printf -dict=%p) $(ARGS) \
			$(FUZZ_BUILD)/corpus/$$name tests/fuzz/corpus/$$name; \
	done
