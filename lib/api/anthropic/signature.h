/* The signature of a thinking block. Clients expect one and hand it back unread. Ours proves nothing, since a client
 * may write any history that it likes; its use is to carry thinking that the client asked not to be shown. Pure: any
 * thread may call these. */
#pragma once

#include "lib/base/mem.h"
#include "lib/base/str.h"

/* Appends a JSON string. `omitted` is the thinking that the block itself leaves out, and may be empty. */
void signature_write(strbuf *out, str omitted);
/* Gives that thinking back, in `pool`; it is empty for another server's signature. False for one of ours that was
 * damaged. */
bool signature_read(str *omitted, arena *pool, str signature);
