/* TlsStream: passes bytes between a socket and OpenSSL, several records to a system call.
 *
 * The session is pyOpenSSL's, which has made the handshake. groupcomm/transport/links/tls.py gives the
 * addresses of that OpenSSL's functions, so the extension is not linked with any. */
#include "tls.h"

#include "sockets.h"

#define RECORD_BYTES (16 << 10)
#define BATCH_BYTES (256 << 10) /* of plaintext for one system call; more would leave the cache */
#define INCOMING_BYTES (BATCH_BYTES + RECORD_BYTES)
#define CALL_BYTES (4 << 20) /* after this much, the caller may see to signals and other links */

/* A session, the buffer of its output, and the functions for them. As `_compiled_stream` in tls.py. */
typedef struct {
    void *ssl, *output;
    int (*SSL_read)(void *ssl, void *bytes, int length);
    int (*SSL_peek)(void *ssl, void *bytes, int length);
    int (*SSL_write)(void *ssl, const void *bytes, int length);
    int (*SSL_want_read)(const void *ssl);
    void (*SSL_set_bio)(void *ssl, void *input, void *output);
    void *(*BIO_new_mem_buf)(const void *bytes, int length);
    long (*BIO_set_mem_eof_return)(void *bio, int result);
    long (*BIO_get_mem_data)(void *bio, char **bytes);
    int (*BIO_read)(void *bio, void *bytes, int length);
    void (*ERR_clear_error)(void);
} OpenSsl;

struct TlsStream {
    PyObject_HEAD
    PyObject *owner; /* keeps the session alive */
    OpenSsl openssl;
    pthread_mutex_t mutex; /* one thread may read while another writes, but not both in OpenSSL */

    size_t unsent; /* how much plaintext the session's output stands for */
    int send_error;

    char *incoming;
    int is_starved; /* the session has used up all that was read */
    int receive_error;
};

/* A place in a list of parts. */
typedef struct {
    const struct iovec *part, *end;
    size_t offset;
} Place;

static char *address_of(const Place *place) { return (char *)place->part->iov_base + place->offset; }
static size_t rest_of_part(const Place *place) { return place->part->iov_len - place->offset; }

static void skip(Place *place, size_t length) {
    for (place->offset += length; place->part < place->end && place->offset >= place->part->iov_len; place->part++)
        place->offset -= place->part->iov_len;
}

static int fail(TlsStream *self) { return self->openssl.ERR_clear_error(), ECONNABORTED; }

/* Gives the next record's plaintext. Small parts are joined in `joined`, as each record has a cost. */
static const char *next_record(Place *place, char *joined, size_t *length) {
    const char *bytes = address_of(place);
    if (rest_of_part(place) >= RECORD_BYTES || place->part + 1 == place->end)
        return skip(place, *length = Py_MIN(rest_of_part(place), RECORD_BYTES)), bytes;
    for (*length = 0; *length < RECORD_BYTES && place->part < place->end;) {
        size_t more = Py_MIN(rest_of_part(place), RECORD_BYTES - *length);
        memcpy(joined + *length, address_of(place), more);
        *length += more, skip(place, more);
    }
    return joined;
}

/* Takes one record beyond a batch, so that a frame's header leaves no tiny batch over. */
static int encrypt_batch(TlsStream *self, Place place) {
    char joined[RECORD_BYTES];
    for (size_t length; place.part < place.end && self->unsent <= BATCH_BYTES; self->unsent += length) {
        const char *bytes = next_record(&place, joined, &length);
        if (self->openssl.SSL_write(self->openssl.ssl, bytes, (int)length) != (int)length) return fail(self);
    }
    return 0;
}

/* Sends straight from the session's output. Only a read removes bytes from that, and one onto the
 * same address copies nothing. */
static int flush(TlsStream *self, int fd) {
    char *bytes;
    long length = self->openssl.BIO_get_mem_data(self->openssl.output, &bytes);
    ssize_t sent = send(fd, bytes, (size_t)length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno;
    if (self->openssl.BIO_read(self->openssl.output, bytes, (int)sent) != sent) return fail(self);
    return sent < length ? EAGAIN : 0;
}

static int send_batch(TlsStream *self, int fd, Place place) {
    pthread_mutex_lock(&self->mutex);
    int error = self->unsent ? 0 : encrypt_batch(self, place);
    if (!error) error = flush(self, fd);
    pthread_mutex_unlock(&self->mutex);
    return error;
}

/* A lasting error is kept for the next call, since this one may have bytes to report first. */
static ssize_t outcome(size_t moved, int error, int *lasting) {
    if (error == EINTR) error = EAGAIN;
    if (error != EAGAIN) *lasting = error;
    return moved || !error ? (ssize_t)moved : (errno = error, -1);
}

ssize_t tls_send(TlsStream *self, int fd, const struct iovec *parts, int count) {
    Place place = {parts, parts + count, 0};
    size_t moved = 0;
    int error = self->send_error;
    for (skip(&place, 0); !error && place.part < place.end && moved < CALL_BYTES;) {
        if ((error = send_batch(self, fd, place))) break;
        skip(&place, self->unsent), moved += self->unsent, self->unsent = 0;
    }
    return outcome(moved, error, &self->send_error);
}

int tls_has_unsent(const TlsStream *self) { return self->unsent != 0; }

/* Has the session read `incoming` where it lies, which spares a copy. The session frees its last input. */
static int set_input(TlsStream *self, size_t length) {
    void *input = self->openssl.BIO_new_mem_buf(self->incoming, (int)length);
    if (!input) return fail(self);
    self->openssl.BIO_set_mem_eof_return(input, -1); /* its end means that more is to come */
    self->openssl.SSL_set_bio(self->openssl.ssl, input, self->openssl.output);
    return 0;
}

/* Takes all the plaintext that fits. `length` is that of new bytes in `incoming`, if there are any. */
static int decrypt_batch(TlsStream *self, size_t length, Place *place, size_t *moved) {
    pthread_mutex_lock(&self->mutex);
    int error = length ? set_input(self, length) : 0;
    for (self->is_starved = 0; !error && !self->is_starved && place->part < place->end;) {
        int got = self->openssl.SSL_read(self->openssl.ssl, address_of(place), (int)Py_MIN(rest_of_part(place), RECORD_BYTES));
        if (got > 0) skip(place, (size_t)got), *moved += (size_t)got;
        else if (!(self->is_starved = self->openssl.SSL_want_read(self->openssl.ssl))) error = fail(self);
    }
    pthread_mutex_unlock(&self->mutex);
    return error;
}

ssize_t tls_receive(TlsStream *self, int fd, const struct iovec *parts, int count) {
    Place place = {parts, parts + count, 0};
    size_t moved = 0;
    int error = self->receive_error;
    for (skip(&place, 0); !error && place.part < place.end && moved < CALL_BYTES;) {
        ssize_t got = 0;
        if (self->is_starved && !(got = recv(fd, self->incoming, INCOMING_BYTES, MSG_DONTWAIT))) break;
        error = got < 0 ? errno : decrypt_batch(self, (size_t)got, &place, &moved);
    }
    return outcome(moved, error, &self->receive_error);
}

int tls_has_read_ahead(TlsStream *self) {
    char first;
    pthread_mutex_lock(&self->mutex);
    int has_bytes = !self->is_starved && self->openssl.SSL_peek(self->openssl.ssl, &first, 1) > 0;
    int is_bad = !self->is_starved && !has_bytes && !self->openssl.SSL_want_read(self->openssl.ssl);
    if (is_bad) self->openssl.ERR_clear_error();
    pthread_mutex_unlock(&self->mutex);
    return has_bytes || is_bad;
}

static PyObject *move(TlsStream *self, PyObject *args, const char *format, ssize_t (*how)(TlsStream *, int, const struct iovec *, int)) {
    int fd, error;
    Py_buffer buffer;
    ssize_t moved;
    if (!PyArg_ParseTuple(args, format, &fd, &buffer)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    moved = how(self, fd, &(struct iovec){buffer.buf, (size_t)buffer.len}, 1), error = errno;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return moved < 0 ? (errno = error, PyErr_SetFromErrno(PyExc_OSError)) : PyLong_FromSsize_t(moved);
}

/* send(descriptor, bytes) and recv_into(descriptor, buffer), as a socket's methods. */
static PyObject *send_bytes(TlsStream *self, PyObject *args) { return move(self, args, "iy*", tls_send); }
static PyObject *recv_into(TlsStream *self, PyObject *args) { return move(self, args, "iw*", tls_receive); }

static PyObject *pending(TlsStream *self, PyObject *Py_UNUSED(args)) { return PyBool_FromLong(tls_has_read_ahead(self)); }

/* TlsStream(owner, addresses), where the bytes of `addresses` are an OpenSsl. From now on
 * nothing else may use the session. */
static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *owner;
    const char *addresses;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "Oy#", &owner, &addresses, &length)) return NULL;
    if (length != sizeof(OpenSsl)) return PyErr_BadArgument(), NULL;
    TlsStream *self = (TlsStream *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    pthread_mutex_init(&self->mutex, NULL);
    memcpy(&self->openssl, addresses, sizeof(OpenSsl));
    self->owner = Py_NewRef(owner);
    if (!(self->incoming = malloc(INCOMING_BYTES))) return Py_DECREF(self), PyErr_NoMemory();
    return (PyObject *)self;
}

static void dealloc(TlsStream *self) {
    free(self->incoming);
    pthread_mutex_destroy(&self->mutex);
    Py_XDECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject TlsStreamType = {
    TYPE("TlsStream", TlsStream),
    .tp_new = new,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("send", send_bytes, METH_VARARGS), METHOD("recv_into", recv_into, METH_VARARGS),
                                  METHOD("pending", pending, METH_NOARGS), {0}},
};
