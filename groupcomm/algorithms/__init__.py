"""Who sends what to whom, as data. Pure: no arrays, sockets, threads or clocks."""
