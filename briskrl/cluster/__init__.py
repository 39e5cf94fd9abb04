"""Workers on other machines, through Dask.

A Dask worker hosts an actor, the `Relay`, which starts an ordinary worker process and passes its
messages on. So a pool treats that process as one of its own, but for the memory that it lacks.
"""
