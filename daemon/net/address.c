#include "daemon/net/address.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <uv.h>

static net_address from_sockaddr(const struct sockaddr *raw) {
    net_address address = {0};
    if (raw->sa_family != AF_INET && raw->sa_family != AF_INET6) {
        return address;
    }
    bool is_v4 = raw->sa_family == AF_INET;
    socklen_t size = is_v4 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    getnameinfo(raw, size, address.host, sizeof address.host, NULL, 0, NI_NUMERICHOST);
    address.port =
        ntohs(is_v4 ? ((const struct sockaddr_in *)raw)->sin_port : ((const struct sockaddr_in6 *)raw)->sin6_port);
    return address;
}

static net_address socket_end(int socket, bool remote) {
    struct sockaddr_storage storage = {0};
    struct sockaddr *raw = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    int failed = remote ? getpeername(socket, raw, &size) : getsockname(socket, raw, &size);
    return failed ? (net_address){0} : from_sockaddr(raw);
}

net_address address_of_socket(int socket) {
    return socket_end(socket, false);
}

net_address address_of_peer(int socket) {
    return socket_end(socket, true);
}

/* -1 with errno set on failure. */
static int listen_on(const struct addrinfo *candidate) {
    int listener = socket(candidate->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0) {
        return -1;
    }
    int on = 1;
    if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        bind(listener, candidate->ai_addr, candidate->ai_addrlen) || listen(listener, SOMAXCONN)) {
        int cause = errno;
        close(listener);
        errno = cause;
        return -1;
    }
    return listener;
}

static status look_up(struct addrinfo **found, const char *host, int32_t port) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int code = getaddrinfo(host, service, &hints, found);
    return code ? status_fail(STATUS_NOT_FOUND, "cannot resolve \"%s\": %s", host, gai_strerror(code)) : STATUS_OK;
}

status address_resolve(net_address *out, const char *host, int32_t port) {
    struct addrinfo *found;
    TRY(look_up(&found, host, port));
    *out = from_sockaddr(found->ai_addr);
    freeaddrinfo(found);
    return STATUS_OK;
}

status address_listen(int *socket_out, net_address *bound, const char *host, int32_t port) {
    struct addrinfo *found;
    TRY(look_up(&found, host, port));
    int listener = -1;
    for (const struct addrinfo *candidate = found; candidate && listener < 0; candidate = candidate->ai_next) {
        listener = listen_on(candidate);
    }
    status error = listener < 0 ? status_errno("cannot listen on %s, port %d", host, port) : STATUS_OK;
    freeaddrinfo(found);
    *socket_out = listener;
    *bound = address_of_socket(listener);
    return error;
}

status address_parse(struct sockaddr_storage *out, const net_address *address) {
    if (uv_ip4_addr(address->host, address->port, (struct sockaddr_in *)out) &&
        uv_ip6_addr(address->host, address->port, (struct sockaddr_in6 *)out)) {
        return status_fail(STATUS_INVALID, "\"%s\" is no IP address", address->host);
    }
    return STATUS_OK;
}

address_text address_format(const net_address *address) {
    address_text out;
    snprintf(out.text, sizeof out.text, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d", address->host, address->port);
    return out;
}

void address_interface(char name[IF_NAMESIZE], const net_address *address) {
    snprintf(name, IF_NAMESIZE, "lo");
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces)) {
        return;
    }
    for (const struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        net_address own = entry->ifa_addr ? from_sockaddr(entry->ifa_addr) : (net_address){0};
        if (strcmp(own.host, address->host) == 0) {
            snprintf(name, IF_NAMESIZE, "%s", entry->ifa_name);
            break;
        }
    }
    freeifaddrs(interfaces);
}
