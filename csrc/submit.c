/* The one way in for every call, blocking or not: a queue, which one thread at a time drives.
 *
 * A call begins on its caller's thread. A thread that waits for a call drives the queue itself.
 * The server thread takes over when nobody does, and it alone runs the futures' callbacks. */
#include "engine.h"

#include <math.h>

#define LOOK_NS 1000000        /* how often the server looks for a small call that nobody drives */
#define IDLE_LOOKS 4           /* it stops after so many with no new one, as looking takes 1% of a core */
#define IDLE_NS 1000000000     /* it then ends, unless it is called within this time */
#define SIGNAL_CHECK_NS 20000000

PyObject *raise_ended(Engine *engine) {
    PyException_SetTraceback(engine->ended, Py_None);
    return raise_error(Py_NewRef(engine->ended));
}

static PyObject *call_dispatcher(Engine *engine, const char *name, PyObject *argument) {
    return PyObject_CallMethod(engine->dispatcher ? engine->dispatcher : Py_None, name, argument ? "(O)" : NULL, argument);
}

static int is_shared(PyObject *error) {
    PyObject *shared = PyObject_CallOneArg(hooks.is_shared, error);
    Py_XDECREF(shared);
    return shared == Py_True;
}

/* After any error that the others do not share, this task is out of step with them. */
PyObject *leave_unless_shared(Engine *engine) {
    PyObject *error = take_error();
    if (is_shared(error)) return raise_error(error);
    /* A second exception must neither be lost nor keep the task in the group. */
    for (int tries = 0; tries < 3; tries++) {
        if (PyErr_Occurred()) {
            PyObject *second = take_error();
            if (second != error) PyException_SetContext(second, error);
            else Py_DECREF(error);
            error = second;
        }
        PyObject *left = call_dispatcher(engine, "abandon", error);
        Py_XDECREF(left);
        if (left) break;
    }
    return PyErr_Occurred() ? (Py_DECREF(error), NULL) : raise_error(error);
}

/* A bad timeout or on_failure is for Python to refuse. */
static int has_plain_options(Operation *op) {
    PyObject *timeout = op->timeout, *on_failure = op->on_failure;
    double seconds = timeout == Py_None ? 1 : PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout) ? PyFloat_AsDouble(timeout) : 0;
    if (seconds == -1) PyErr_Clear();
    return seconds > 0 && (on_failure == Py_None || (PyUnicode_CheckExact(on_failure) && (!PyUnicode_CompareWithASCIIString(on_failure, "raise") ||
                                                                                          !PyUnicode_CompareWithASCIIString(on_failure, "heal"))));
}

static void pop(Engine *engine) {
    Operation *op = engine->first;
    if (!(engine->first = op->next)) engine->last = NULL;
    op->next = NULL;
    Py_DECREF(op);
}

/* Ends the first call with its result, which this takes over, or else with the exception that is set. */
static int settle(Engine *engine, Operation *op, PyObject *result) {
    if (!result) leave_unless_shared(engine);
    PyObject *error = result ? NULL : take_error();
    int is_out = error && engine->ended;
    operation_release(op);
    /* A future that is kept must not keep the inputs. */
    PyObject **inputs[] = {&op->value, &op->out, &op->given_out, &op->argument, &op->shares};
    for (size_t i = 0; !op->is_blocking && i < sizeof inputs / sizeof *inputs; i++) Py_SETREF(*inputs[i], Py_NewRef(Py_None));
    if (op->settled) Py_XDECREF(result); /* the task has left, which ended the call */
    else {
        op->result = result, op->settled = 1, op->finished = !op->watcher;
        Py_XSETREF(op->error, Py_XNewRef(error));
        Py_XSETREF(op->view, Py_NewRef(engine->view));
        if (op->finished) pop(engine);
    }
    event_set(engine->changed);
    if (end_call(engine->state)) return Py_XDECREF(error), -1;
    if (is_out) return raise_error(error), -1;
    return Py_XDECREF(error), 0;
}

/* Runs the first call as far as the native code can take it. True if it has ended. */
static int run_natively(Engine *engine, Operation *op, int wait) {
    if (!op->begun) {
        op->begun = 1, engine->begun++;
        if (may_begin(engine->state) && !engine->detour && op->entry == engine->view && has_plain_options(op)) operation_start(op);
    }
    if (op->status == BLOCKED) operation_advance(op, wait);
    return op->committed;
}

/* Drives the first call, as this thread's own. -1 if that has taken the task out. */
static int drive(Engine *engine, int wait) {
    Operation *op = (Operation *)Py_NewRef(engine->first);
    unsigned long owner = engine->owner;
    char in_callback = engine->in_callback;
    int failed = 0;
    engine->owner = PyThread_get_thread_ident(), engine->in_callback = 0;
    if (run_natively(engine, op, wait)) failed = settle(engine, op, operation_finish(op));
    else if (wait) failed = settle(engine, op, call_dispatcher(engine, "resume", operation_exposed(op)));
    engine->owner = owner, engine->in_callback = in_callback;
    Py_DECREF(op);
    return failed;
}

static void call_watcher(Operation *op) {
    PyObject *watcher = op->watcher, *called;
    op->watcher = NULL;
    if (!(called = PyObject_CallNoArgs(watcher))) PyErr_WriteUnraisable(watcher);
    Py_XDECREF(called), Py_DECREF(watcher);
    op->finished = 1;
}

/* On the server's thread: ends the first call, and runs its future's callbacks. */
static void serve_first(Engine *engine) {
    Operation *op = (Operation *)Py_NewRef(engine->first);
    if (!op->settled && drive(engine, 1)) PyErr_Clear(); /* its future has the error */
    if (engine->first == op) {
        unsigned long owner = engine->owner;
        char in_callback = engine->in_callback;
        engine->owner = engine->server, engine->in_callback = 1;
        pop(engine), call_watcher(op);
        engine->owner = owner, engine->in_callback = in_callback;
    }
    event_set(engine->changed);
    Py_DECREF(op);
}

static void call_server(Engine *engine) {
    if (engine->first && !engine->first->is_blocking) event_set(engine->work);
}

/* Returns 1 once the call has finished, 0 at the deadline, or -1 with an exception set. */
static int await(Engine *engine, Operation *op, double deadline) {
    unsigned long me = PyThread_get_thread_ident();
    while (!op->finished) {
        Operation *first = engine->first;
        unsigned long seen = engine->changed->count;
        if (first && engine->owner == me && engine->in_callback && !first->is_blocking) serve_first(engine);
        else if (engine->owner == me) return refuse("nested call");
        else if (first && !engine->owner && !first->watcher && (first == op || !first->is_blocking) && deadline == INFINITY) {
            if (drive(engine, 1)) return -1;
        } else {
            double left = deadline - (double)now_ns();
            if (left <= 0) return 0;
            if (!engine->owner) call_server(engine);
            Py_BEGIN_ALLOW_THREADS
            event_sleep(engine->changed, seen, left < SIGNAL_CHECK_NS ? (int64_t)left : SIGNAL_CHECK_NS);
            Py_END_ALLOW_THREADS
            if (PyErr_CheckSignals()) return -1;
        }
    }
    if (engine->first && !engine->owner) call_server(engine);
    return 1;
}

static void push(Engine *engine, Operation *op) {
    Operation **place = engine->last ? &engine->last->next : &engine->first;
    /* A callback's call goes ahead of a blocking one, which on another task may not be queued yet. */
    if (engine->in_callback && engine->owner == PyThread_get_thread_ident())
        for (place = &engine->first; *place && !(*place)->is_blocking;) place = &(*place)->next;
    if (!(op->next = *place)) engine->last = op;
    *place = (Operation *)Py_NewRef(op);
}

/* call(kind, value, out, argument, root, weight, timeout, on_failure) makes a blocking call. */
PyObject *engine_call(Engine *engine, PyObject *const *args, Py_ssize_t count) {
    if (engine->ended) return raise_ended(engine);
    int is_owner = engine->owner && engine->owner == PyThread_get_thread_ident();
    if (is_owner || engine->has_blocking) return refuse(is_owner && engine->in_callback ? "call in a callback" : "nested call"), NULL;
    Operation *op = operation_new(engine, args, count);
    if (!op) return leave_unless_shared(engine);
    op->is_blocking = engine->has_blocking = 1;
    push(engine, op);
    int failed = await(engine, op, INFINITY) < 0;
    engine->has_blocking = 0;
    if (!failed && op->view != engine->shown && !engine->ended) {
        PyObject *shown = call_dispatcher(engine, "show", op->view);
        failed = !shown;
        Py_XDECREF(shown);
    }
    PyObject *result = failed ? NULL : op->error ? raise_error(Py_NewRef(op->error)) : Py_NewRef(op->result);
    Py_CLEAR(op->error);
    Py_DECREF(op);
    return failed ? leave_unless_shared(engine) : result;
}

/* The caller may refill its containers at once. One that cannot be copied is refused in its turn. */
static int copy_in_place(PyObject **value) {
    if (*value == Py_None || PyArray_CheckExact(*value) || PyUnicode_CheckExact(*value)) return 0;
    PyObject *copy = copy_containers(*value), *error = copy ? NULL : take_error();
    if (copy) Py_SETREF(*value, copy);
    if (error && !is_shared(error)) return PyErr_Occurred() ? Py_DECREF(error) : (void)raise_error(error), -1;
    return Py_XDECREF(error), 0;
}

/* start(...) takes what call() does, and returns the Operation, which has begun if it could. */
PyObject *engine_start(Engine *engine, PyObject *const *args, Py_ssize_t count) {
    Operation *op = operation_new(engine, args, count);
    if (!op) return NULL;
    int in_place = op->out == op->value, failed = copy_in_place(&op->value) || copy_in_place(&op->argument);
    if (in_place) Py_SETREF(op->out, Py_NewRef(op->value));
    else failed = failed || copy_in_place(&op->out);
    if (!failed && !engine->has_server && !engine->ended) {
        engine->has_server = 1;
        PyObject *started = call_dispatcher(engine, "start_server", NULL);
        failed = !started;
        Py_XDECREF(started);
    }
    if (!failed && engine->ended) failed = !raise_ended(engine);
    if (failed) return Py_DECREF(op), NULL;
    push(engine, op);
    if (engine->first == op && !engine->owner && drive(engine, 0)) return Py_DECREF(op), NULL;
    /* A small call is left to its caller for a moment, since waking the server costs more. */
    int is_left = engine->first == op && op->status == BLOCKED && op->nbytes <= QUICK_BYTES;
    engine->left += (unsigned long)is_left;
    if (!engine->owner && !(is_left && engine->is_looking)) call_server(engine);
    return operation_exposed(op);
}

/* wait(timeout) is False if the time ran out. */
PyObject *operation_wait(Operation *op, PyObject *timeout) {
    if (op->finished) Py_RETURN_TRUE;
    double seconds = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    int finished = await(op->engine, op, seconds == INFINITY ? seconds : (double)now_ns() + seconds * 1e9);
    return finished < 0 ? leave_unless_shared(op->engine) : PyBool_FromLong(finished);
}

/* watch(function) has the server call it when the call ends. False if that is past. */
PyObject *operation_watch(Operation *op, PyObject *watcher) {
    if (op->settled) Py_RETURN_FALSE;
    Py_XSETREF(op->watcher, Py_NewRef(watcher));
    if (!op->engine->owner) call_server(op->engine);
    Py_RETURN_TRUE;
}

/* A watcher lets the waiters go before it runs code that may take any time. */
PyObject *operation_publish(Operation *op, PyObject *Py_UNUSED(args)) {
    op->finished = 1;
    event_set(op->engine->changed);
    Py_RETURN_NONE;
}

/* drain() waits for the calls that have been started, unless a blocking call is under way. */
PyObject *engine_drain(Engine *engine, PyObject *Py_UNUSED(args)) {
    int in_own_call = engine->owner == PyThread_get_thread_ident() && !engine->in_callback;
    if (!engine->last || engine->has_blocking || in_own_call) Py_RETURN_NONE;
    Operation *op = (Operation *)Py_NewRef(engine->last);
    PyObject *waited = operation_wait(op, Py_None);
    Py_DECREF(op);
    return waited;
}

/* Without the GIL: returns when there is work, or when no call has been left to its caller for a while. */
static void look_for_work(Engine *engine, unsigned long seen, unsigned long *left) {
    for (int idle = 0; idle < IDLE_LOOKS;) {
        unsigned long begun = __atomic_load_n(&engine->begun, __ATOMIC_RELAXED), before = *left;
        *left = __atomic_load_n(&engine->left, __ATOMIC_RELAXED);
        idle = *left == before ? idle + 1 : 0;
        if (event_sleep(engine->work, seen, LOOK_NS)) return;
        int is_waiting = __atomic_load_n(&engine->first, __ATOMIC_RELAXED) && !__atomic_load_n(&engine->owner, __ATOMIC_RELAXED);
        if (is_waiting && begun == __atomic_load_n(&engine->begun, __ATOMIC_RELAXED)) return;
    }
}

/* serve() is the body of the server's thread. */
PyObject *engine_serve(Engine *engine, PyObject *Py_UNUSED(args)) {
    engine->server = PyThread_get_thread_ident();
    unsigned long left = engine->left;
    for (int wanted = 1; !engine->ended && (wanted || engine->first);) {
        while (engine->first && !engine->owner && !engine->first->is_blocking) serve_first(engine);
        unsigned long seen = engine->work->count;
        if (engine->ended) break;
        int looks = engine->is_looking = left != engine->left;
        wanted = 1;
        Py_BEGIN_ALLOW_THREADS
        if (looks) look_for_work(engine, seen, &left);
        else wanted = event_sleep(engine->work, seen, IDLE_NS);
        Py_END_ALLOW_THREADS
    }
    engine->is_looking = 0;
    engine->has_server = 0, engine->server = 0;
    Py_RETURN_NONE;
}

/* end(error) fails every call, now and later, and returns those whose watchers must be told. */
PyObject *engine_end(Engine *engine, PyObject *error) {
    PyObject *watched = PyList_New(0);
    if (!watched || engine->ended) return watched;
    engine->ended = Py_NewRef(error), engine->state->attention = 1;
    for (Operation *op; (op = engine->first); pop(engine)) {
        if (!op->settled) {
            Py_XSETREF(op->error, Py_NewRef(error));
            Py_XSETREF(op->view, Py_NewRef(engine->view));
        }
        op->settled = 1, op->finished = !op->watcher || PyList_Append(watched, (PyObject *)op);
    }
    PyErr_Clear();
    event_set(engine->changed), event_set(engine->work);
    return watched;
}

/* For a caller that has no threads, as the simulator. step() drives the first call without waiting,
 * and returns it if it needs Python. settle(result, error) then ends it. */
PyObject *engine_step(Engine *engine, PyObject *Py_UNUSED(args)) {
    if (engine->first && drive(engine, 0)) return NULL;
    return Py_NewRef(engine->first ? (PyObject *)engine->first : Py_None);
}

PyObject *engine_settle(Engine *engine, PyObject *args) {
    PyObject *result, *error;
    if (!PyArg_ParseTuple(args, "OO", &result, &error)) return NULL;
    if (!engine->first) return PyErr_BadArgument(), NULL;
    Operation *op = (Operation *)Py_NewRef(engine->first);
    int failed = settle(engine, op, error == Py_None ? Py_NewRef(result) : raise_error(Py_NewRef(error)));
    Py_DECREF(op);
    return failed ? NULL : Py_NewRef(Py_None);
}
