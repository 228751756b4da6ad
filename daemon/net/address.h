/* TCP addresses as plain data, and sockets that listen on them. Any thread may call these. */
#pragma once

#include <net/if.h>
#include <stdint.h>
#include <sys/socket.h>

#include "lib/base/status.h"

typedef struct {
    char host[64]; /* numeric */
    int32_t port;
} net_address;

typedef struct {
    char text[80];
} address_text;

/* Listens on a host's first address that can be bound, and tells which. Port 0 takes a free one. The caller closes the
 * socket. Looking up a name blocks. */
MUST_USE status address_listen(int *socket_out, net_address *bound, const char *host, int32_t port);
/* A host's first address. It blocks too. */
MUST_USE status address_resolve(net_address *out, const char *host, int32_t port);

/* Each is zeroed if the socket has no such end. */
net_address address_of_socket(int socket);
net_address address_of_peer(int socket);
MUST_USE status address_parse(struct sockaddr_storage *out, const net_address *address);
/* "127.0.0.1:80" or "[::1]:80". */
address_text address_format(const net_address *address);

/* The interface that has this address. Loopback stands for the wildcard, since that is how local peers reach it. */
void address_interface(char name[IF_NAMESIZE], const net_address *address);
