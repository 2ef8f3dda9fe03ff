/* Moves bytes through an open TLS session on a socket, with no need of the GIL. */
#pragma once
#include "native.h"

#include <sys/uio.h>

typedef struct TlsStream TlsStream;

/* As sendmsg() without blocking. Bytes count as sent only once the kernel has all their ciphertext,
 * so the next call must begin with those that did not count. */
ssize_t tls_send(TlsStream *stream, int fd, const struct iovec *parts, int count);
/* As recvmsg() without blocking. It reads ahead, so polling helps only after it has given EAGAIN. */
ssize_t tls_receive(TlsStream *stream, int fd, const struct iovec *parts, int count);
/* Whether it has encrypted bytes that do not yet count as sent, and that nothing can take back. */
int tls_has_unsent(const TlsStream *stream);
/* Whether a receive would give bytes or an error that polling the socket does not show. */
int tls_has_read_ahead(TlsStream *stream);
