# `make` builds build/lockstepd, and the CUDA backend beside it where nvcc is found. README.md lists the other targets.
# Each target installs the packages that it lacks, and says which.

BUILD ?= build
# Each process of the tests would otherwise compile torch and the clients' SDKs anew, where a container has set this.
unexport PYTHONDONTWRITEBYTECODE
SANITIZE ?=
CFLAGS ?= -O2 -g
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Extra arguments for the daemon, pytest or the benchmark.
ARGS ?=
# An interpreter that already has tests/requirements.txt saves making one.
PYTHON ?= .venv/bin/python
PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/etc,$(PREFIX)/etc)
DEB_FOLDER ?= $(BUILD)
DEB_VERSION ?= $(shell cut -s -d '"' -f 2 daemon/version.h)
DEB_MAINTAINER ?= Lockstep <root@localhost>
JOBS ?= $(shell nproc)
# What `make test` and `make test-sanitize` run, and how many of its files side by side.
TESTS ?= tests
TEST_JOBS ?= 2
CUDA_HOME ?= $(patsubst %/bin/nvcc,%,$(firstword $(realpath $(shell command -v nvcc) /usr/local/cuda/bin/nvcc)))
# Where NCCL's include and lib folders are, if neither the toolkit nor the system has them.
NCCL_HOME ?=
# Machine code for Ampere, Hopper and, where nvcc knows it, Blackwell; and PTX that the driver compiles for other GPUs.
# Blackwell's is assembled from that PTX, which saves compiling each kernel twice more.
BLACKWELL = $(filter sm_100 sm_120,$(shell $(CUDA_HOME)/bin/nvcc --list-gpu-code))
CUDA_ARCHS ?= -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a \
	$(addprefix -gencode=arch=compute_90$(COMMA)code=,compute_90 $(BLACKWELL))
COMMA := ,
# NVIDIA's and conda's layouts. Debian's toolkit is in /usr, where the compiler looks by itself.
CUDA_ROOTS := $(if $(CUDA_HOME),$(filter-out /usr,$(NCCL_HOME) $(CUDA_HOME) \
	$(wildcard $(CUDA_HOME)/targets/*-linux $(CUDA_HOME)/extras/CUPTI)))
CUDA_INCLUDE_FOLDERS := $(wildcard $(CUDA_ROOTS:%=%/include))
CUDA_LINK_FLAGS := $(foreach folder,$(wildcard $(foreach root,$(CUDA_ROOTS),$(root)/lib64 $(root)/lib)), \
	-L$(folder) -Xlinker -rpath=$(folder))

PACKAGES := libuv libmicrohttpd gnutls libcjson inih libpcre2-8 libutf8proc libsodium libcurl libsystemd libxxhash
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wstrict-prototypes \
	-Wmissing-prototypes -Wformat=2 -Wundef -Wvla -Werror
SOURCE_FLAGS = -std=c11 -D_GNU_SOURCE -I. -fopenmp \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES))) $(addprefix -isystem ,$(CUDA_INCLUDE_FOLDERS))
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
LIBS = -Wl,--as-needed $(shell pkg-config --libs $(PACKAGES)) -fopenmp -pthread -ldl -lm

# Their C files need CUDA's headers.
CUDA_FOLDERS := $(wildcard lib/backend/cuda/*) tests/simulated tests/trace
sources = $(sort $(shell find $(1) -name '*.c' $(CUDA_FOLDERS:%=-not -path '%/*')))
objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))
module = $(call objects,$(call sources,$(1)))

# Each module with those that it may use.
base := $(call module,lib/base)
proto := $(call module,proto) $(base)
text := $(call module,lib/text) $(base)
chat := $(call module,lib/chat) $(text)
backend := $(call module,lib/backend) $(base)
model := $(call module,lib/model lib/lora lib/checkpoint lib/arch) $(proto) $(backend)
hub := $(call module,lib/hub) $(model)
sched := $(call module,lib/sched) $(proto)
api := $(call module,lib/api) $(proto) $(chat)
daemon := $(filter-out %/main.c.o,$(call module,daemon)) $(hub) $(sched) $(api)

CUDA_BACKEND := $(if $(CUDA_HOME),$(BUILD)/liblockstep-cuda.so)
CUDA_OBJECTS := $(call objects,$(wildcard lib/backend/cuda/*/*.c lib/backend/cuda/*/*.cu)) \
	$(call objects,$(addprefix lib/backend/,formats.c nvidia.c) $(wildcard lib/backend/*_choice.c lib/backend/*_work.c)) \
	$(call objects,lib/backend/cpu/machine.c) \
	$(call objects,$(addprefix lib/base/,status.c mem.c str.c vec.c file.c dtype.c))

UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/*/test_*.c))
TEST_TOOLS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*/*.c))
CUDA_BACKEND_LINKS := $(if $(CUDA_HOME),$(patsubst %,$(BUILD)/tests/%/liblockstep-cuda.so,collectives kernels tools/model))
CUDA_TEST_LIBRARIES := $(if $(CUDA_HOME),$(addprefix $(BUILD)/tests/,trace/libcuda-trace.so simulated/liblockstep-cuda.so))
SOURCE_FOLDERS := daemon lib proto tests
TIDY_STAMPS = $(addprefix $(BUILD)/tidy/,$(call sources,$(SOURCE_FOLDERS)) \
	$(if $(CUDA_HOME),$(wildcard $(CUDA_FOLDERS:%=%/*.c))))
TEST_PACKAGES := all test-packages $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
PRINT_SITE := import site; print(site.getsitepackages()[0])
IN_PARALLEL = --no-print-directory --silent $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

.PHONY: all programs test-programs run install deb test test-long test-clients test-quantizers test-sanitize test-threads \
	test-gpu bench lint build-packages test-packages clean
.SECONDARY:
.SECONDEXPANSION:
.DELETE_ON_ERROR:

# The packages come first, and only then a second make that asks pkg-config about them.
all: build-packages
	@$(MAKE) $(IN_PARALLEL) programs

build-packages:
	@.tools/install-packages build
	@$(if $(CUDA_HOME),.tools/install-packages cuda $(CUDA_HOME)/bin/nvcc $(CUDA_INCLUDE_FOLDERS))

programs: $(BUILD)/lockstepd $(CUDA_BACKEND)

test-programs: $(UNIT_TESTS) $(TEST_TOOLS) $(BUILD)/tests/kernels/kernels $(BUILD)/tests/collectives/collectives \
	$(CUDA_BACKEND_LINKS) $(CUDA_TEST_LIBRARIES)

run: all
	@$(BUILD)/lockstepd --model $(MODEL) $(ARGS)

# A config that is there already stays.
install: all
	@echo "Installing into $(DESTDIR)$(PREFIX), with the config in $(DESTDIR)$(SYSCONFDIR)/lockstep"
	@install -D -t "$(DESTDIR)$(PREFIX)/bin" $(BUILD)/lockstepd
	@$(if $(CUDA_BACKEND),install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/lockstep" $(CUDA_BACKEND))
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/systemd/system" systemd/*.service systemd/*.socket
	@install -D -m 644 systemd/lockstep.sysusers "$(DESTDIR)$(PREFIX)/lib/sysusers.d/lockstep.conf"
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/man/man8" docs/lockstepd.8
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/lockstep" CHANGELOG.md
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/lockstep/docs" docs/*.md docs/*.svg
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/lockstep/config" config/*
	@install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/lockstep/proto" proto/openapi.yaml
	@sed -i -e 's|/usr/bin/lockstepd|$(PREFIX)/bin/lockstepd|' -e 's|/usr/share/doc/|$(PREFIX)/share/doc/|' \
		-e 's|/etc/lockstep/|$(SYSCONFDIR)/lockstep/|' "$(DESTDIR)$(PREFIX)/share/man/man8/lockstepd.8" \
		"$(DESTDIR)$(PREFIX)/lib/systemd/system/lockstep.service" "$(DESTDIR)$(PREFIX)/lib/systemd/system/lockstep@.service"
	@test -e "$(DESTDIR)$(SYSCONFDIR)/lockstep/lockstep.ini" || \
		install -D -m 644 -t "$(DESTDIR)$(SYSCONFDIR)/lockstep" config/lockstep.ini

deb: all
	@rm -rf "$(DEB_FOLDER)/deb"
	@$(MAKE) --no-print-directory --old-file=all install PREFIX=/usr SYSCONFDIR=/etc DESTDIR="$(DEB_FOLDER)/deb/root"
	@.tools/deb/pack "$(DEB_FOLDER)/deb" "$(DEB_VERSION)" "$(DEB_MAINTAINER)" $(if $(CUDA_HOME),"$(CUDA_HOME)/bin/nvcc")

define pytest
@$(MAKE) $(IN_PARALLEL) test-programs
LOCKSTEP_BUILD=$(BUILD) $(PYTHON) -m pytest $(TESTS) --junitxml=$(BUILD)/junit.xml $(1) $(ARGS)
endef

test: $(TEST_PACKAGES) build/tools/promtool build/tools/prometheus build/tools/haproxy
	+$(call pytest,--numprocesses=$(TEST_JOBS) --dist=loadfile)

test-long: export LOCKSTEP_LONG := 1
test-long: test test-clients test-quantizers
	@$(MAKE) --no-print-directory test-sanitize LOCKSTEP_LONG=
	@$(MAKE) --no-print-directory test-threads LOCKSTEP_LONG=

test-clients: $(TEST_PACKAGES) .venv/clients/installed
	LOCKSTEP_BUILD=$(BUILD) .venv/clients/bin/python -m pytest tests/clients $(ARGS)

test-quantizers: $(TEST_PACKAGES) .venv/quantizers/installed
	LOCKSTEP_BUILD=$(BUILD) .venv/quantizers/bin/python -m pytest tests/quantizers $(ARGS)

test-sanitize:
	@$(MAKE) --no-print-directory test BUILD=$(BUILD)/sanitize SANITIZE=address,undefined CUDA_HOME=

# libgomp is not instrumented, so each rank computes on one thread.
test-threads: $(TEST_PACKAGES)
	@$(MAKE) $(IN_PARALLEL) programs BUILD=$(BUILD)/threads SANITIZE=thread CFLAGS='-O1 -g1' CUDA_HOME=
	OMP_NUM_THREADS=1 TSAN_OPTIONS=atexit_sleep_ms=0 LOCKSTEP_BUILD=$(BUILD)/threads \
		$(PYTHON) -m pytest @tests/threads/selection.txt --junitxml=$(BUILD)/threads/junit.xml \
		--numprocesses=$(TEST_JOBS) $(ARGS)

# Faults must never be dealt under MPS, and the soak of the collectives would take hours without it.
test-gpu: $(TEST_PACKAGES)
	+$(call pytest,--backend=cuda -m gpu)
	+$(call pytest,--backend=cuda -k test_collectives --mps --junitxml=$(BUILD)/junit-mps.xml)

bench: $(TEST_PACKAGES)
	@$(MAKE) $(IN_PARALLEL) $(BUILD)/tests/tools/backend/read_bandwidth $(BUILD)/tests/collectives/collectives \
		$(CUDA_BACKEND_LINKS)
	LOCKSTEP_BUILD=$(BUILD) $(PYTHON) -m tests.bench $(ARGS)

# clang-tidy 14 cannot parse CUDA 13's C++, so the kernels answer to nvcc's warnings alone.
lint: $(TEST_PACKAGES)
	@.tools/install-packages lint
	.tools/check-layers
	$(PYTHON) -m ruff check tests
	$(PYTHON) -m ruff format --check tests
	find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' | xargs clang-format-14 --dry-run --Werror
	@$(MAKE) $(IN_PARALLEL) $(TIDY_STAMPS)

# The analyzer follows a third of its usual number of paths through each function, which halves the time.
TIDY_FLAGS ?= -Xclang -analyzer-config -Xclang max-nodes=75000
$(BUILD)/tidy/%: % .clang-tidy $(BUILD)/obj/%.o
	@echo "clang-tidy $<"
	@said=$$(clang-tidy-14 --quiet $< -- $(SOURCE_FLAGS) $(TIDY_FLAGS) 2>&1) || { echo "$$said"; exit 1; }
	@mkdir -p $(@D) && touch $@

.venv/installed: tests/requirements.txt | test-packages
	@echo "Installing into .venv with pip: $$(cut -d= -f1 $< | xargs)"
	@python3 -m venv .venv && .venv/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	@touch $@

# An environment over that of the tests: it shares torch, and the outside tools' pins change nothing there.
.venv/clients/installed .venv/quantizers/installed: .venv/%/installed: tests/%/requirements.txt | $(TEST_PACKAGES)
	@echo "Installing into $(@D) with pip: $$(cut -d= -f1 $< | xargs)"
	@$(PYTHON) -m venv $(@D)
	@$(PYTHON) -c '$(PRINT_SITE)' > "$$($(@D)/bin/python -c '$(PRINT_SITE)')/tests.pth"
	@$(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	@touch $@

build/tools/promtool build/tools/prometheus build/tools/haproxy: | test-packages
	@.tools/install-packages $(@F) $(@D)

test-packages: build-packages
	@.tools/install-packages test

# A program looks for the CUDA backend beside itself.
$(BUILD)/tests/%/liblockstep-cuda.so: $(CUDA_BACKEND)
	@mkdir -p $(@D) && ln -srf $< $@

define link
@mkdir -p $(@D)
@echo "link $@"
@$(CC) $(SANITIZER_FLAGS) $(LDFLAGS) -o $@ $^ $(LIBS) $(1)
endef

$(BUILD)/lockstepd: $(call objects,daemon/main.c) $(daemon)
	$(link)

ifneq ($(findstring address,$(SANITIZE)),)
# Unrolled and instrumented, these take over a minute to compile.
$(call objects,$(wildcard lib/backend/cpu/level_*.c)): override CFLAGS := -O1 -g1
endif

ifeq ($(SANITIZE),thread)
$(BUILD)/lockstepd: $(call module,tests/threads)
# The arithmetic synchronizes with nothing, and would take most of the time.
arithmetic := $(call objects,$(wildcard $(patsubst %,lib/backend/cpu/%.c,level_* attend latent delta gemm lora sample)))
$(arithmetic): SANITIZER_FLAGS :=
$(arithmetic): override CFLAGS := -O2 -g
endif

# A test's folder names the module that it links. Other C files in a unit test's folder are its helpers.
$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.c.o $(call objects,tests/unit/main.c) $$($$(*D)) \
		$$(call objects,$$(filter-out $$(wildcard tests/unit/*/test_*),$$(wildcard tests/unit/$$(*D)/*.c)))
	$(call link,$(shell pkg-config --libs check))

$(BUILD)/tests/tools/%: $(BUILD)/obj/tests/tools/%.c.o $$($$(*D))
	$(link)

$(BUILD)/tests/kernels/kernels: $(call module,tests/kernels) $(backend)
	$(link)

$(BUILD)/tests/collectives/collectives: $(call module,tests/collectives) $(backend)
	$(call link,$(foreach name,malloc calloc realloc aligned_alloc mmap,-Xlinker --wrap=$(name)))

$(BUILD)/tests/trace/libcuda-trace.so: $(call objects,tests/trace/cuda_trace.c)
	$(call link,-shared $(CUDA_LINK_FLAGS) -lcupti)

# The backend's C code over simulated libraries. A linker script makes each call that they leave out succeed.
$(BUILD)/tests/simulated/liblockstep-cuda.so: $(call objects,tests/simulated/libraries.c) $(CUDA_OBJECTS)
	@mkdir -p $(@D)
	@echo "link $@"
	@{ nm -j --undefined-only $(filter %.c.o,$^) | grep -E '^(cuda|nccl|cublas)'; \
		nm -jg --defined-only $(filter %.cu.o,$^) | grep '^[a-z]'; } | \
		sed 's/.*/PROVIDE_HIDDEN(& = simulated_success);/' > $@.ld
	@$(CC) -shared -o $@ $(filter %.c.o,$^) $@.ld -Xlinker --no-undefined $(LIBS)

# NCCL is named with its version, since NVIDIA's wheels have no libnccl.so.
$(BUILD)/liblockstep-cuda.so: $(CUDA_OBJECTS)
	@echo "link $@"
	@$(CUDA_HOME)/bin/nvcc -shared -o $@ $^ -Xlinker --as-needed,--no-undefined $(CUDA_LINK_FLAGS) \
		-lcublasLt -l:libnccl.so.2 -lutf8proc -lgomp

$(call objects,daemon/front/page.c): $(wildcard daemon/front/page/*)

$(BUILD)/obj/%.c.o: %.c
	@mkdir -p $(@D)
	@echo "cc   $<"
	@$(CC) $(SOURCE_FLAGS) $(WARNINGS) $(SANITIZER_FLAGS) $(CFLAGS) -fPIC -fvisibility=hidden -MMD -MP -c -o $@ $<

$(BUILD)/obj/%.cu.o: %.cu
	@mkdir -p $(@D)
	@echo "nvcc $<"
	@$(CUDA_HOME)/bin/nvcc -std=c++17 -O3 -I. $(CUDA_ARCHS) -Werror all-warnings \
		-Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Wno-psabi,-Werror -MMD -MP -c -o $@ $<

include tests/fuzz/fuzz.mk

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
