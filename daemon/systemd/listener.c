#include "daemon/systemd/listener.h"

#include <string.h>
#include <systemd/sd-daemon.h>

bool listener_is_passed(void) {
    return sd_listen_fds(0) > 0;
}

status listener_open(int *socket_out, net_address *bound, const config *settings) {
    int passed = sd_listen_fds(0);
    if (passed == 0) {
        config_address wanted = settings->server.listen;
        return status_context(address_listen(socket_out, bound, wanted.host, wanted.port), "server.listen is %s:%d",
                              wanted.host, wanted.port);
    }
    if (passed < 0) {
        return status_fail(STATUS_INVALID, "cannot take the socket of LISTEN_FDS: %s", strerror(-passed));
    }
    if (passed > 1) {
        return status_fail(STATUS_INVALID,
                           "systemd has passed %d sockets, and lockstepd takes one; in a drop-in for the socket unit, "
                           "put an empty ListenStream= before the new one",
                           passed);
    }
    if (sd_is_socket_inet(SD_LISTEN_FDS_START, AF_UNSPEC, SOCK_STREAM, 1, 0) <= 0) {
        return status_fail(STATUS_INVALID, "the socket that systemd has passed does not listen on TCP; the socket unit "
                                           "needs ListenStream=HOST:PORT and Accept=no");
    }
    *socket_out = SD_LISTEN_FDS_START;
    *bound = address_of_socket(*socket_out);
    log_info("using the socket from systemd in place of server.listen");
    return STATUS_OK;
}
