#include "daemon/cluster/spawn.h"

#include <stdio.h>
#include <string.h>

#include "daemon/cluster/environment.h"

status spawn_prepare(const spawn_site *site) {
    const placement *ranks = site->ranks;
    if (!placement_uses_node(ranks, site->settings->world.node_rank)) {
        return STATUS_OK;
    }
    TRY(environment_check_shared_memory(ranks, "/dev/shm"));
    int32_t count = placement_world_ranks_per_node(ranks);
    char share[32] = "", replica[32] = "";
    if (placement_spans_nodes(ranks)) {
        snprintf(share, sizeof share, " of %d", ranks->world_size);
    }
    if (ranks->replicas > 1) {
        snprintf(replica, sizeof replica, " for replica %d", ranks->replica);
    }
    log_info("starting %d %s rank%s%s%s%s; the rendezvous is %s, on interface %s", count, backend_name(ranks->backend),
             count == 1 ? "" : "s", share, replica, environment_under_mps(ranks) ? " under MPS" : "",
             address_format(&site->rendezvous).text, site->interface);
    const char *chosen = getenv("NCCL_SOCKET_IFNAME");
    if (chosen && ranks->backend == BACKEND_CUDA) {
        log_info("NCCL takes its interface from NCCL_SOCKET_IFNAME=%s instead", chosen);
    }
    return STATUS_OK;
}

settings_message spawn_settings(const spawn_site *site, uint32_t incarnation, int32_t leader_port) {
    return (settings_message){
        .engine = site->settings->engine,
        .incarnation = incarnation,
        .world_size = site->ranks->world_size,
        .replica = site->ranks->replica,
        .cuda = site->ranks->backend == BACKEND_CUDA,
        .tests_collectives = !site->model,
        .rendezvous_port = leader_port,
        .promised_context = site->max_context,
        .peer_sizes = site->peer_sizes,
    };
}

status spawn_rank(child **out, uv_loop_t *loop, const spawn_site *site, settings_message rank_settings,
                  child_options options) {
    config_apply_per_node(&rank_settings.engine, site->settings);
    rank_settings.node = site->settings->world.node_rank;
    rank_settings.device = placement_device_of(site->ranks, rank_settings.rank);
    rank_settings.ranks_on_device = placement_ranks_on_device(site->ranks, rank_settings.rank);
    rank_settings.world_ranks_on_device = placement_world_ranks_on_device(site->ranks, rank_settings.rank);
    rank_settings.allowed_bytes = placement_allowed_bytes(site->ranks, rank_settings.rank);
    rank_settings.under_mps = environment_under_mps(site->ranks);
    rank_settings.rendezvous_host = str_of(site->rendezvous.host);
    memcpy(rank_settings.secret, site->secret, sizeof rank_settings.secret);

    char number[16];
    snprintf(number, sizeof number, "%d", placement_global_rank(site->ranks, rank_settings.rank));
    environment variables = environment_for_rank(site->ranks, rank_settings.rank, site->interface);
    options.command = CHILD_COMMAND_RANK;
    options.argument = number;
    options.environment = variables.items;
    model_files files = site->model ? site->model->rank_files : (model_files){0};
    status error = child_spawn_with_files(out, loop, &options, files.items, files.count);
    environment_free(&variables);
    TRY(status_context(error, "rank %s", number));
    child_send(*out, &(message){.type = MESSAGE_SETTINGS, .settings = rank_settings});
    return STATUS_OK;
}
