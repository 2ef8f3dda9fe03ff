"""One data link between two tasks, over TCP, TLS or shared memory."""
