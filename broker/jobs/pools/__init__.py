"""The rules of pools, which run many jobs inside a few allocations.

A pool's allocation is an internal job whose script is the *runner*. It is submitted, polled and cancelled
like any job. A job that goes to a pool gets an `Allocation` with a `share`, which no scheduler sees. Each of
its attempts then takes these steps:

    waits in the pool's queue -> is assigned to a runner -> is fed to that runner -> starts -> ends

An assignment is stored before the feed is written. An assigned attempt is freed again only by *taking it
back*: the broker takes the lock that the runner would need, and feeds it next time under the following lock.
So no attempt can start twice, however often and wherever it is fed.

`state.py` indexes all this in memory, `packing.py` assigns attempts, `progress.py` applies what runners and
locks show, and `scaling.py` decides how many allocations a pool has.
"""
