/* Where ranks are placed, and what they need from their environment. */
#include <stdlib.h>
#include <sys/statvfs.h>

#include "daemon/cluster/environment.h"
#include "tests/unit/unit.h"

#define GIB (1024 * MIB)
/* Its arguments are the fields of a placement, up to `nodes`. */
#define PLACED(count, ...)                                                                                             \
    { __VA_ARGS__, .replicas = (count) }

static const placement SHARED = PLACED(1, BACKEND_CUDA, 3, {0, 1, 0}, 1, 1),
                       APART = PLACED(1, BACKEND_CUDA, 2, {0, 1}, 1, 1),
                       ON_NODES = PLACED(1, BACKEND_CUDA, 4, {0, 1}, 1, 2),
                       SHARED_ON_NODES = PLACED(1, BACKEND_CUDA, 4, {0}, 1, 2),
                       ON_CPU = PLACED(1, BACKEND_CPU, 2, {0}, 1, 1),
                       TWO_TO_A_NODE = PLACED(4, BACKEND_CUDA, 2, {0, 1, 1, 2}, 1, 2),
                       TWO_NODES_EACH = PLACED(2, BACKEND_CUDA, 4, {5, 3}, 1, 4);

static status four_gpus(gpu_list *out) {
    out->count = 4;
    for (int32_t gpu = 0; gpu < out->count; gpu++) {
        out->devices[gpu].free_bytes = (60 + gpu) * GIB;
    }
    return STATUS_OK;
}

static status no_gpus(gpu_list *out) {
    out->count = 0;
    return status_fail(STATUS_DEVICE, "no driver");
}

static status unusable_gpu(gpu_list *out) {
    *out = (gpu_list){.sign = "/dev/nvidia0"};
    return status_fail(STATUS_DEVICE, "no NCCL");
}

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the fields are in the order of the cases' columns */
static const struct {
    config_backend backend;
    int32_t tensor_parallel;
    config_devices devices;
    status (*listing)(gpu_list *out); /* NULL where listing would be a waste of seconds */
    placement expected;
    const char *error;
    int32_t stages, nodes, replicas; /* 0 for one */
} CASES[] = {
    {CONFIG_BACKEND_AUTO, .listing = four_gpus, .expected = PLACED(1, BACKEND_CUDA, 4, {0, 1, 2, 3}, 1, 1)},
    {CONFIG_BACKEND_AUTO, 3, .listing = four_gpus, .expected = PLACED(1, BACKEND_CUDA, 3, {0, 1, 2}, 1, 1)},
    {CONFIG_BACKEND_AUTO, 5, .listing = four_gpus, .error = "world.tensor_parallel is 5, but only 4 GPUs are visible"},
    {CONFIG_BACKEND_AUTO, .listing = no_gpus, .expected = PLACED(1, BACKEND_CPU, 1, {0}, 1, 1)},
    {CONFIG_BACKEND_AUTO, .listing = unusable_gpu, .error = "installed (/dev/nvidia0), but cannot be used: no NCCL"},
    {CONFIG_BACKEND_AUTO, 3, .listing = no_gpus, .expected = PLACED(1, BACKEND_CPU, 3, {0}, 1, 1)},
    {CONFIG_BACKEND_AUTO, 3, {{2, 0, 2}, 3}, .expected = PLACED(1, BACKEND_CUDA, 3, {2, 0, 2}, 1, 1)},
    {CONFIG_BACKEND_CUDA, .listing = four_gpus, .expected = PLACED(1, BACKEND_CUDA, 4, {0, 1, 2, 3}, 1, 1)},
    {CONFIG_BACKEND_CUDA, .listing = no_gpus, .error = "no usable GPU: no driver"},
    {CONFIG_BACKEND_CUDA, 2, .expected = PLACED(1, BACKEND_CUDA, 2, {0, 1}, 1, 1)},
    {CONFIG_BACKEND_CPU, .expected = PLACED(1, BACKEND_CPU, 1, {0}, 1, 1)},
    {CONFIG_BACKEND_CPU, 4, .expected = PLACED(1, BACKEND_CPU, 4, {0}, 1, 1)},
    {CONFIG_BACKEND_AUTO, .stages = 2, .listing = four_gpus,
     .expected = PLACED(1, BACKEND_CUDA, 4, {0, 1, 2, 3}, 2, 1)},
    {CONFIG_BACKEND_AUTO, .stages = 3, .listing = four_gpus, .expected = PLACED(1, BACKEND_CUDA, 3, {0, 1, 2}, 3, 1)},
    {CONFIG_BACKEND_AUTO, .stages = 5, .listing = four_gpus, .error = "so this node has 5 ranks, but only 4 GPUs"},
    {CONFIG_BACKEND_AUTO, .nodes = 2, .listing = four_gpus, .expected = PLACED(1, BACKEND_CUDA, 8, {0, 1, 2, 3}, 1, 2)},
    {CONFIG_BACKEND_AUTO,
     2,
     {{3, 1}, 2},
     .stages = 2,
     .nodes = 2,
     .expected = PLACED(1, BACKEND_CUDA, 4, {3, 1}, 2, 2)},
    {CONFIG_BACKEND_CPU, .stages = 3, .nodes = 2, .expected = PLACED(1, BACKEND_CPU, 6, {0}, 3, 2)},
    {CONFIG_BACKEND_AUTO, .replicas = 2, .listing = four_gpus,
     .expected = PLACED(2, BACKEND_CUDA, 2, {0, 1, 2, 3}, 1, 1)},
    {CONFIG_BACKEND_AUTO, .replicas = 3, .listing = four_gpus, .expected = PLACED(3, BACKEND_CUDA, 1, {0, 1, 2}, 1, 1)},
    {CONFIG_BACKEND_AUTO, .replicas = 5, .listing = four_gpus,
     .error = "world.replicas is 5, so this node has 5 ranks"},
    {CONFIG_BACKEND_CUDA, 1, .replicas = 2, .expected = PLACED(2, BACKEND_CUDA, 1, {0, 1}, 1, 1)},
    {CONFIG_BACKEND_CPU, .replicas = 2, .nodes = 4, .expected = PLACED(2, BACKEND_CPU, 2, {0}, 1, 4)},
    {CONFIG_BACKEND_CUDA,
     1,
     {{1, 0, 1}, 3},
     .replicas = 3,
     .listing = four_gpus,
     .expected =
         {BACKEND_CUDA, 1, {1, 0, 1}, 1, 1, .replicas = 3, .allowed_bytes = {61 * GIB / 2, 60 * GIB, 61 * GIB / 2}}},
};

START_TEST(the_settings_and_the_gpus_decide) {
    log_setup("test", LOG_LEVEL_ERROR);
    config settings = {.engine.pipeline_parallel = MAX_OF(CASES[_i].stages, 1),
                       .world = {CASES[_i].backend, CASES[_i].tensor_parallel, CASES[_i].devices,
                                 .nodes = MAX_OF(CASES[_i].nodes, 1), .replicas = MAX_OF(CASES[_i].replicas, 1)}};
    placement ranks;
    status result = placement_resolve_with(&ranks, &settings, CASES[_i].listing);
    if (CASES[_i].error) {
        expect_error(result, CASES[_i].error);
    } else {
        expect_ok(result);
        ck_assert_mem_eq(&ranks, &CASES[_i].expected, sizeof ranks);
    }
}
END_TEST

START_TEST(ranks_on_one_device_are_counted) {
    ck_assert_int_eq(placement_ranks_on_device(&SHARED, 0), 2);
    ck_assert_int_eq(placement_ranks_on_device(&SHARED, 1), 1);
    ck_assert_int_eq(placement_ranks_on_device(&ON_CPU, 1), 2);
    ck_assert_int_eq(placement_ranks_on_device(&ON_NODES, 2), 1);
    ck_assert_int_eq(placement_ranks_on_device(&SHARED_ON_NODES, 2), 2);
}
END_TEST

START_TEST(replicas_lie_over_the_devices_and_nodes_in_order) {
    placement last = placement_of_replica(&TWO_TO_A_NODE, 3);
    ck_assert_int_eq(placement_global_rank(&last, 1), 7);
    ck_assert_int_eq(placement_node_of(&last, 0), 1);
    ck_assert_int_eq(placement_device_of(&last, 1), 2);
    ck_assert_int_eq(placement_ranks_on_device(&last, 0), 2);
    ck_assert_int_eq(placement_world_ranks_on_device(&last, 0), 1);
    ck_assert(!placement_spans_nodes(&last) && !placement_uses_node(&last, 0) && placement_uses_node(&last, 1));

    last = placement_of_replica(&TWO_NODES_EACH, 1);
    ck_assert_int_eq(placement_node_of(&last, 1), 2);
    ck_assert_int_eq(placement_node_of(&last, 2), 3);
    ck_assert_int_eq(placement_device_of(&last, 2), 5);
    ck_assert(placement_spans_nodes(&last) && !placement_uses_node(&last, 1) && placement_uses_node(&last, 3));
}
END_TEST

static void expect_environment(const placement *ranks, int32_t rank, const char *expected) {
    environment variables = environment_for_rank(ranks, rank, "eth1");
    strbuf text = {0};
    for (char **entry = variables.items; *entry; entry++) {
        strbuf_printf(&text, "%s%s", text.len ? " " : "", *entry);
    }
    ck_assert_str_eq(text.ptr, expected);
    strbuf_free(&text);
    environment_free(&variables);
}

START_TEST(nccl_is_told_of_shared_gpus_and_of_the_interface) {
    clearenv();
    setenv("HOME", "/home", 1);
    expect_environment(&ON_CPU, 0, "HOME=/home OMP_WAIT_POLICY=passive");
    expect_environment(&APART, 1, "HOME=/home NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_SOCKET_IFNAME==eth1");
    /* Each replica has a communicator of its own, within one node and with no GPU twice. */
    expect_environment(&TWO_TO_A_NODE, 1,
                       "HOME=/home NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_SOCKET_IFNAME==eth1");
    expect_environment(
        &SHARED, 1,
        "HOME=/home NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_HOSTID=lockstep-rank-1 NCCL_SOCKET_IFNAME=lo "
        "NCCL_IB_DISABLE=1");
    expect_environment(
        &ON_NODES, 3,
        "HOME=/home NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_GRAPH_REGISTER=0 NCCL_HOSTID=lockstep-node-1 "
        "NCCL_SOCKET_IFNAME==eth1");
    expect_environment(
        &SHARED_ON_NODES, 3,
        "HOME=/home NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_GRAPH_REGISTER=0 NCCL_HOSTID=lockstep-rank-3 "
        "NCCL_SOCKET_IFNAME==eth1");
}
END_TEST

START_TEST(the_operators_variables_stay) {
    clearenv();
    setenv("NCCL_HOSTID", "box", 1);
    setenv("NCCL_SOCKET_IFNAME", "ib0", 1);
    expect_environment(&APART, 1, "NCCL_HOSTID=box NCCL_SOCKET_IFNAME=ib0 NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0");
    expect_environment(
        &SHARED, 2,
        "NCCL_SOCKET_IFNAME=ib0 NCCL_RAS_ENABLE=0 NCCL_RUNTIME_CONNECT=0 NCCL_HOSTID=box-rank-2 NCCL_IB_DISABLE=1");
}
END_TEST

/* In place of the C library's, since mounting a small tmpfs takes privileges. The "path" is the free MiB. */
int statvfs(const char *restrict file, struct statvfs *restrict buf) {
    size_t blocks = strtoul(file, NULL, 10) * MIB / 4096;
    *buf = (struct statvfs){.f_frsize = 4096, .f_blocks = 2 * blocks, .f_bavail = blocks};
    return 0;
}

START_TEST(too_little_shared_memory_is_refused_with_the_size_needed) {
    expect_error(environment_check_shared_memory(&SHARED, "64"), "has 64 MiB free, but NCCL needs 99 MiB for 3 ranks");
    expect_ok(environment_check_shared_memory(&SHARED, "99"));
    expect_ok(environment_check_shared_memory(&SHARED, "0")); /* a tmpfs without a limit */
    expect_ok(environment_check_shared_memory(&ON_CPU, "1"));
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("placement");
    TCase *tests = tcase_create("placement");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, the_settings_and_the_gpus_decide, 0, COUNT_OF(CASES));
    tcase_add_test(tests, ranks_on_one_device_are_counted);
    tcase_add_test(tests, replicas_lie_over_the_devices_and_nodes_in_order);
    tcase_add_test(tests, nccl_is_told_of_shared_gpus_and_of_the_interface);
    tcase_add_test(tests, the_operators_variables_stay);
    tcase_add_test(tests, too_little_shared_memory_is_refused_with_the_size_needed);
    suite_add_tcase(suite, tests);
    return suite;
}
